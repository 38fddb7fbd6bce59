"""A torch.optim.Optimizer whose steps run in fastopt's kernels."""

import weakref
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT, StateDict

from fastopt import validation
from fastopt.dispatch.dispatcher import StepInfo
from fastopt.optim.groups import GroupOptions
from fastopt.optim.settings import OPTIONS, Settings
from fastopt.rules import AdamW, Rule
from fastopt.rules.base import require_rule

from .sharding import enclosing_zero
from .state import StateForm, exported
from .stepper import Stepper, TorchGroups, labels_of, parse_groups, refuse_whole_options

# torch's choices of how a step runs, as opposed to what it computes.
SWITCHES = {"foreach": None, "fused": None, "capturable": False, "differentiable": False}
_REFUSED = {
    "differentiable": "autograd cannot see inside fastopt's kernels",
    "capturable": "a CUDA graph would freeze the rate and the other hyperparameters",
}


class Optimizer(torch.optim.Optimizer):
    """Any rule, as a torch optimizer.

        opt = fastopt.torch.Optimizer(model.parameters(), fastopt.rules.Adam(), max_grad_norm=1.0)

    The options are those of `fastopt.Optimizer`, and `norm_group`: a process group in which every
    rank optimizes other parameters, and over which the norm is therefore summed.

    `last_step` is the `StepInfo` of the latest call of `step`, or None if that had nothing to do.
    """

    def __init__(self, params: ParamsT, rule: Rule, **options: Any) -> None:
        require_rule(rule)
        validation.known_options(type(self).__name__, options, (*OPTIONS, *SWITCHES, "norm_group"))
        self._rule = rule
        self._settings = Settings(**{name: options[name] for name in OPTIONS if name in options})
        self._start(options.get("norm_group"), enclosing_zero())
        super().__init__(params, self._group_defaults(options))

    def _start(self, norm_group: Any = None, zero: Any = None) -> None:
        self._norm_group = zero.process_group if zero and norm_group is None else norm_group
        outer = weakref.ref(zero) if zero else lambda: None
        self._stepper = Stepper(
            self._rule,
            self._settings,
            self._norm_group,
            ids=lambda: getattr(outer(), "param_groups", None),
        )
        self.last_step: StepInfo | None = None

    def _group_defaults(self, options: Mapping[str, Any]) -> dict[str, Any]:
        own = {name: getattr(self._settings, name) for name in ("ema_decay", "state_dtype")}
        return {
            **self._rule.hyperparameters,
            **{name: value for name, value in own.items() if value is not None},
            **{name: options[name] for name in SWITCHES if name in options},
        }

    @property
    def _step_supports_amp_scaling(self) -> bool:
        """As in torch, only on request: unscaling here hides skipped steps from Accelerate."""
        return bool(self.defaults.get("fused"))

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        super().add_param_group(param_group)
        try:
            self._check_group(self.param_groups[-1])
        except Exception:
            self.param_groups.pop()
            raise

    def _check_group(self, group: dict[str, Any]) -> None:
        for name, reason in _REFUSED.items():
            if group.get(name):
                raise ValueError(f"{name}=True is not supported: {reason}")
        refuse_whole_options(group, self._settings)
        (options,) = parse_groups([group], self._rule, self._settings).options
        if "state_dtype" in group:
            group["state_dtype"] = options.storage.state_dtype

    @torch.compiler.disable
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Take one step. Returns the loss that `closure` computes, if there is one."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        with self._stepper.lock:
            self.last_step = None
            # A GradScaler sets these two for the length of the call.
            scale, overflowed = getattr(self, "grad_scale", None), getattr(self, "found_inf", None)
            if not overflowed:
                scale = None if scale is None else float(scale)
                self.last_step = self._stepper.step(self.param_groups, self.state, scale)
        return loss

    def state_dict(self) -> StateDict:
        return self._state_dict(portable=False)

    def portable_state_dict(self) -> StateDict:
        """A `state_dict` with int8 state decoded, for torch's optimizers or for other shards."""
        return self._state_dict(portable=True)

    def _state_dict(self, portable: bool) -> StateDict:
        @torch.no_grad()
        def export(_: Any, saved: StateDict) -> None:
            groups, state = saved["param_groups"], saved["state"]
            if portable:
                groups = [{**group, "state_dtype": None} for group in groups]
                for group in saved["param_groups"]:
                    group.pop("state_dtype", None)
            for key, (param, label, options) in self._members(groups).items():
                if own := state.get(key):
                    if portable:
                        own = StateForm(param, label, options).conform(own, owned=own)
                    state[key] = exported(param, own)

        with self._stepper.lock, self.register_state_dict_post_hook(export, prepend=True):
            self._stepper.settle()
            return super().state_dict()

    def load_state_dict(self, state_dict: StateDict) -> None:
        """Takes torch's state dicts too. One that does not fit changes nothing."""
        state: dict[Any, Any] = {}

        # torch would cast all state to the weights' dtype, so it gets to see none.
        def set_state_aside(_: Any, saved: StateDict) -> StateDict:
            groups = self._loaded_groups(saved["param_groups"])
            state.update(self._loaded_state(saved["state"], groups))
            return {"state": {}, "param_groups": groups}

        with (
            self._stepper.lock,
            self.register_load_state_dict_pre_hook(set_state_aside),
            self.register_load_state_dict_post_hook(lambda _: self.state.update(state), True),
        ):
            super().load_state_dict(state_dict)

    def _loaded_groups(self, saved_groups: TorchGroups) -> list[dict[str, Any]]:
        """Options that the saved groups lack stay as they are, and so does the way a step runs."""
        sizes = [[len(x["params"]) for x in each] for each in (saved_groups, self.param_groups)]
        if sizes[0] != sizes[1]:
            raise ValueError(f"the saved groups have {sizes[0]} parameters, but these {sizes[1]}")
        fixed = (*SWITCHES, *(["decoupled_weight_decay"] if type(self._rule) is AdamW else []))
        return [
            {**own, **{key: value for key, value in saved.items() if key not in fixed}}
            for saved, own in zip(saved_groups, self.param_groups, strict=True)
        ]

    def _members(self, saved_groups: TorchGroups) -> dict[Any, tuple[Tensor, str, GroupOptions]]:
        """What each key of a state dict stands for, under the options in `saved_groups`."""
        # A scheduler that has run past its end leaves a negative rate, which only a step refuses.
        unsigned = [{**group, "lr": abs(group["lr"])} for group in saved_groups]
        options = parse_groups(unsigned, self._rule, self._settings).options
        labels = labels_of(self.param_groups)
        return {
            key: (param, next(labels), chosen)
            for saved, own, chosen in zip(saved_groups, self.param_groups, options, strict=True)
            for key, param in zip(saved["params"], own["params"], strict=True)
        }

    @torch.no_grad()
    def _loaded_state(self, saved: Mapping[Any, Any], groups: TorchGroups) -> dict[Any, Any]:
        members = self._members(groups)
        state = {key: own for key, own in saved.items() if key not in members}
        for key, (param, label, options) in members.items():
            if own := saved.get(key):
                form = StateForm(param, label, options)
                form.require_complete(own)
                state[param] = form.conform(own, owned=self.state.get(param, {}))
        return state

    def __getstate__(self) -> dict[str, Any]:
        if self._norm_group is not None:
            raise TypeError("an optimizer in a process group cannot be copied: use state_dict")
        self._stepper.settle()
        return {**super().__getstate__(), "_rule": self._rule, "_settings": self._settings}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "_rule" in state:  # load_state_dict comes here too, with only the state and the groups
            self._start()
