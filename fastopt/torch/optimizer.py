"""A torch.optim.Optimizer whose steps run in fastopt's kernels."""

import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT, StateDict

from fastopt import validation
from fastopt.dispatch.ledger import StepInfo
from fastopt.optim.groups import completed, parse_group, rule_of
from fastopt.optim.settings import Settings
from fastopt.rules.base import Rule
from fastopt.system.interrupts import uninterrupted

from . import modes, state_dicts
from .backward import BackwardStepper, Handle
from .engine import TorchEngine, check_group
from .options import OWN_SWITCHES, TORCH_SWITCHES, defaults_for, engine_class_for
from .rows import replace
from .sharding import ZERO, caller_in, refuse_flat_shards
from .state import refuse_complex

_PICKLED = "_rule", "_settings", "_engine_class", "_applies_lr_scale"


class Optimizer(torch.optim.Optimizer):
    """Any rule, as a torch optimizer.

        opt = fastopt.torch.Optimizer(model.parameters(), fastopt.rules.Adam(), max_grad_norm=1.0)

    The options are those of `fastopt.Optimizer`, and these:

    - `norm_group`: a process group in which every rank optimizes other parameters, and over which
      the norm is therefore summed.
    - `capturable`: whether a CUDA graph may capture a step.
    - `offload`: whether the state of CUDA parameters is kept, and stepped, on the host.
    - `apply_lr_scale`: whether a step multiplies each group's rate by its `lr_scale`.

    `last_step` is the `StepInfo` of the latest call of `step`, or None if that had nothing to do.
    """

    __module__ = "fastopt.torch"
    _engine_class = TorchEngine
    _applies_lr_scale = False

    def __init__(self, params: ParamsT, rule: Rule, *, given: Any = None, **options: Any) -> None:
        self._rule, name = rule, type(self).__name__
        self._settings = Settings.for_rule(rule, options, name, *TORCH_SWITCHES, *OWN_SWITCHES)
        self._engine_class = engine_class_for(options)
        scales = validation.flag("apply_lr_scale", options.get("apply_lr_scale", False))
        if scales and options.get("capturable"):
            raise ValueError("replays would not follow lr_scale: under capturable=True, scale lr")
        self._applies_lr_scale = scales
        self._start(options.get("norm_group"), caller_in(ZERO))
        super().__init__(params, defaults_for(rule, self._settings, options, given))

    def _start(self, norm_group: Any = None, zero: Any = None) -> None:
        self._norm_group = zero.process_group if zero and norm_group is None else norm_group
        outer = self._zero = weakref.ref(zero) if zero else lambda: None
        self._engine = self._engine_class(
            self._rule,
            self._settings,
            self._norm_group,
            all_groups=lambda: getattr(outer(), "param_groups", None),
        )
        self._engine.applies_lr_scale = self._applies_lr_scale
        self.last_step: StepInfo | None = None

    @property
    def _step_supports_amp_scaling(self) -> bool:
        """As in torch, only on request, since unscaling here hides skipped steps from Accelerate.
        But a rank whose scaler skipped the call would leave the others waiting for its norm."""
        return bool(self.defaults.get("fused")) or self._norm_group is not None

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if not isinstance(param_group, dict):
            return super().add_param_group(param_group)  # which refuses it
        given = set(param_group)
        try:
            self._add_group(param_group)
        except BaseException:
            # Left in the dict, these defaults would pass for the caller's under another rule.
            for key in param_group.keys() - given - {"param_names"}:
                del param_group[key]
            raise

    def _add_group(self, param_group: dict[str, Any]) -> None:
        if "rule" in param_group:
            param_group.update(completed(param_group, self._rule, self.defaults))
        super().add_param_group(param_group)
        group = self.param_groups.pop()
        check_group(group, self._settings)
        options = parse_group(group, self._rule, self._settings, is_new=True)
        if options.rule.needs_whole_tensor:
            refuse_flat_shards(options.rule, group["params"], is_under_deepspeed=False)
        for param in group["params"]:
            refuse_complex(param, options.rule)
            if not torch.nn.parameter.is_lazy(param):
                options.rule.for_shape(param.shape)  # under Muon, it refuses all but matrices
        if self._applies_lr_scale:
            validation.amount("lr_scale", group.get("lr_scale", 1.0))
        if modes.is_schedule_free(options.rule):
            modes.mark_training(group, options.rule)
        if "state_dtype" in group:
            group["state_dtype"] = options.storage.state_dtype
        self.param_groups.append(group)
        if self._engine.in_backward:
            self._engine.in_backward.follow_parameters()

    @torch.compiler.disable
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Take one step. Returns the loss that `closure` computes, if there is one."""
        try:
            if closure is None:
                return self._step()
            with torch.enable_grad():
                loss = closure()
            self._step()
            return loss
        except BaseException:
            # A GradScaler removes these only after a step that returns, and would scale twice.
            for name in ("grad_scale", "found_inf") if "found_inf" in vars(self) else ():
                delattr(self, name)
            raise

    def _step(self) -> Any:
        engine = self._engine
        if engine.in_backward and engine.in_backward.end_step():
            return
        with engine.lock:
            if engine.in_step or engine.is_held:
                engine.wait_for_step()
            modes.require_training(self.param_groups, "step")
            try:
                engine.in_step, self.last_step = True, None
                # A GradScaler sets these two for the length of the call.
                scale, found = getattr(self, "grad_scale", None), getattr(self, "found_inf", 0)
                self.last_step = engine.step_on(self.param_groups, self.state, scale, found)
            finally:
                engine.in_step = False
        if engine.in_backward:
            engine.in_backward.free_gradients()

    def step_in_backward(self) -> Handle:
        """Until `handle.remove()`, apply and free each gradient while `backward` runs.

            handle = opt.step_in_backward()

        The training loop stays as it is: `step` ends each step, and reports it. Whatever needs all
        gradients at once is refused.
        """
        with self._engine.exclusive():
            return Handle(self._engine.in_backward or BackwardStepper(self, self._engine))

    @contextmanager
    def accumulating(self) -> Iterator[None]:
        """A block in which `backward` only adds to the gradients, even under `step_in_backward`.

            with opt.accumulating():
                loss.backward()

        It is for the micro-batches before the last.
        """
        engine = self._engine
        if engine.in_backward:
            engine.in_backward.end_pass()
        before, engine.accumulates = engine.accumulates, True
        try:
            yield
        finally:
            engine.accumulates = before

    def zero_grad(self, set_to_none: bool = True) -> None:
        super().zero_grad(set_to_none)
        if self._engine.in_backward:
            self._engine.in_backward.refuse_dropping()

    def train(self) -> None:
        """Leave eval mode: give the parameters back the values that training goes on from."""
        if not modes.is_training(self.param_groups):
            with self._engine.exclusive(), uninterrupted():
                self._switch_mode([])

    def eval(self) -> None:
        """Until `train()`, put their averages in the parameters of a schedule-free rule.

        Trainers call this on any optimizer, so for other rules it does nothing: see `averaged`.
        """
        if modes.is_training(self.param_groups) and (numbers := self._schedule_free_groups()):
            with self._engine.exclusive(), uninterrupted():
                self._switch_mode(numbers)

    def averaged(self) -> AbstractContextManager[None]:
        """A block in which the parameters hold their averages. Afterwards they have their old bits.

            with opt.averaged():
                validate()

        The average is the moving one in a group with `ema_decay`, and else the rule's own.
        """
        afterwards: list[int] = []

        def enter() -> None:
            options = enumerate(map(self._engine.options_of, self.param_groups))
            numbers = [number for number, x in options if x.storage.ema or x.rule.averaging]
            if not numbers:
                raise ValueError(
                    "there is no average: give ema_decay, or use a rule that keeps one"
                )
            if not modes.is_training(self.param_groups):
                afterwards.extend(self._schedule_free_groups())
            self._switch_mode(numbers, with_ema=True)

        return self._engine.averaging(enter, lambda: self._switch_mode(afterwards))

    def _schedule_free_groups(self) -> list[int]:
        rules = (rule_of(group, self._rule) for group in self.param_groups)
        return [number for number, rule in enumerate(rules) if modes.is_schedule_free(rule)]

    def _switch_mode(self, averaged: list[int], with_ema: bool = False) -> None:
        modes.switch(self._engine, self.param_groups, self.state, averaged, with_ema)
        if zero := self._zero():  # whose ranks have each changed only their own parameters
            for outer, own in zip(zero.param_groups, self.param_groups, strict=True):
                outer.pop(modes.TRAIN_MODE, None)
                outer.update({x: own[x] for x in own.keys() & {modes.TRAIN_MODE}})
            zero._sync_params()

    def replace(self, old: Tensor, new: Tensor, rows: Any = None) -> None:
        """Train `new` in the place of `old`, from which it may differ in its number of rows.

            opt.replace(points, torch.nn.Parameter(points[kept]), rows=kept)

        `new[i]` goes on with the state of `old[rows[i]]`, or with fresh state where that is -1.
        With no `rows`, the leading rows go on and the rest are fresh. The values in `new` are the
        caller's to fill in, before this call. After rebinding `old.data`, pass `old` as both.
        """
        engine, groups = self._engine, self.param_groups
        with engine.exclusive(), uninterrupted():
            modes.require_training(groups, "replace")
            if self._zero() or engine.is_under_deepspeed:
                raise ValueError("replace cannot change the partitions of a ZeRO optimizer")
            replace(engine, groups, self.state, old, new, rows)
            if engine.in_backward:
                engine.in_backward.follow_parameters()

    def share_memory(self) -> None:
        """Start all state now, and move it to shared memory, for processes that train together."""
        with self._engine.exclusive():
            self._engine.start_all(self.param_groups, self.state)
            for state in self.state.values():
                for tensor in filter(torch.is_tensor, state.values()):
                    tensor.share_memory_()

    def state_dict(self) -> StateDict:
        return self._state_dict(portable=False)

    def portable_state_dict(self) -> StateDict:
        """A `state_dict` with int8 state decoded, for torch's optimizers or for other shards."""
        return self._state_dict(portable=True)

    def _state_dict(self, portable: bool) -> StateDict:
        def export(_: Any, saved: StateDict) -> None:
            groups, _ = self._engine.resident(self.param_groups, {})
            state_dicts.export(saved, groups, self._rule, self._settings, portable)

        engine = self._engine
        with engine.exclusive(changes=False), self.register_state_dict_post_hook(export, True):
            engine.settle()
            if not engine.in_step:
                engine.start_switched_on(self.param_groups, self.state)
            return super().state_dict()

    def load_state_dict(self, state_dict: StateDict) -> None:
        """Takes torch's state dicts too. One that does not fit changes nothing."""
        state: dict[Any, Any] = {}

        # torch would cast all state to the weights' dtype, so it gets to see none.
        def set_state_aside(_: Any, saved: StateDict) -> StateDict:
            fixed = list(TORCH_SWITCHES)
            live = self._engine.resident(self.param_groups, self.state)
            groups, loaded = state_dicts.take_in(saved, *live, self._rule, self._settings, fixed)
            state.update(loaded)
            return {"state": {}, "param_groups": groups}

        def install(_: Any) -> None:
            self._engine.install(self.param_groups, self.state, state)

        with (
            self._engine.exclusive(),
            self.register_load_state_dict_pre_hook(set_state_aside),
            self.register_load_state_dict_post_hook(install, True),
        ):
            super().load_state_dict(state_dict)
            self._engine.unfit()

    def __getstate__(self) -> dict[str, Any]:
        if self._norm_group is not None:
            raise TypeError("an optimizer in a process group cannot be copied: use state_dict")
        self._engine.settle()
        own = {name: getattr(self, name) for name in _PICKLED}
        return {**super().__getstate__(), **own}

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return self._engine.deepcopy(self, memo)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "_rule" in state:  # load_state_dict comes here too, with only the state and the groups
            self._start()
