"""`capturable=True`: a step inside `torch.cuda.graph`.

State, kernels and the plan are made beside the capture, so the graph holds only the step itself.
"""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from fastopt import backends
from fastopt.dispatch.ledger import LateReporter, PendingStepInfo
from fastopt.dispatch.plans import Call
from fastopt.errors import NonFiniteGradientError
from fastopt.optim.groups import is_mutable, rule_of
from fastopt.optim.settings import Settings
from fastopt.rules import Rule

from .engine import TorchEngine, TorchGroups, TorchState, labels_of


def _is_capturing() -> bool:
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


@contextmanager
def _beside_the_capture() -> Iterator[None]:
    """Work in this block runs at once, on the one stream that can never be captured."""
    stream = torch.cuda.default_stream()
    queue = backends.load("cuda").current_memory().queue
    with queue.beside_capture(), torch.cuda.stream(stream):
        yield
        stream.synchronize()


def _obstacle(groups: TorchGroups, rule: Rule, device: torch.device) -> str | None:
    """Why a replay could not do what an ordinary step does."""
    params = (param for group in groups for param in group["params"])
    for param, label in zip(params, labels_of(groups), strict=True):
        if (grad := param.grad) is None:
            continue
        if isinstance(param, DTensor):
            return f"{label} is a DTensor, and the host adds up the ranks' norms"
        if param.device != device:
            return f"{label} is on {param.device}, and the graph on {device}"
        if grad.is_sparse:
            return f"the gradient of {label} is sparse, and the host sorts its rows"
        if grad.is_conj() or grad.is_neg():
            return f"the gradient of {label} is a lazily negated or conjugated view"
    for group in groups:
        own = rule_of(group, rule)
        if own.orthogonalises:
            return f"the host directs {own.name}'s products: step its parameters outside the graph"
        for name in (*own.hyperparameters, "ema_decay"):
            value = group.get(name)
            is_followed = name == "lr" and isinstance(value, Tensor) and value.device == device
            if is_mutable(value) and not (is_followed or isinstance(value, list)):
                return f"replays would not follow {name}: only lr may be a tensor, on {device}"
    return None


class _CapturedStep(LateReporter):
    """All that one graph's replays use, and what they leave to report."""

    def __init__(self, engine: TorchEngine, call: Call, has_scaler: bool) -> None:
        extras = engine.extras(None, False)
        if has_scaler:
            extras = extras._replace(grad_scale=1.0, skip_nonfinite=True)
        # A new batch has a plan of its own, and ordinary steps will get another.
        engine.fit(call)
        engine.unfit()
        if len(engine.batches) > 1:
            raise RuntimeError("a step cannot be captured with parameters on several devices")
        (self._batch,) = engine.batches.values()
        ready: Any = self._batch.plan(call, extras)
        if ready.validated.staging.copied:
            raise RuntimeError(
                "a step cannot be captured unless all weights are dense in memory, and their "
                "gradients and state have the same strides"
            )
        self._replayed, self._device = backends.load("cuda").Replayed(ready.plan), call[0][0].device
        self._grad_scale = torch.from_dlpack(self._replayed.grad_scale())
        self.rates = [entry["lr"] for entry in engine.groups.entries]
        self._rate_copies = [
            (torch.from_dlpack(target), rate)
            for group, rate in zip(engine.groups.groups, self.rates, strict=True)
            if isinstance(rate, Tensor) and (target := self._replayed.rate_of(group)) is not None
        ]
        self.state: TorchState = {
            param: {key: value for key, value in own.items() if isinstance(value, Tensor)}
            for param, own in zip(engine.active, call[3], strict=True)
        }
        # A tensor of the state may get new storage, and replays would go on writing the old.
        self._held = [(x, key, own[key].detach()) for x, own in self.state.items() for key in own]
        # A replay that may be refused is counted, to tell afterwards whether it was.
        self._may_refuse = extras.needs_norm and not extras.skip_nonfinite
        self._attempts = torch.tensor(self._batch.dispatcher.steps_taken(), device=self._device)
        super().__init__()

    def _stream(self) -> int:
        return backends.load("cuda").torch_stream(self._device.index)

    @torch.no_grad()
    def capture(self, scale: Tensor | None, found_inf: Any) -> None:
        for target, rate in self._rate_copies:
            target.copy_(rate.reshape(1))
        if isinstance(found_inf, Tensor):  # a scale of NaN makes the step skip
            scale = torch.where(found_inf != 0, torch.nan, 1.0 if scale is None else scale)
            self._grad_scale.copy_(scale.reshape(1))
        if self._may_refuse:
            self._attempts.add_(1)
        self._batch.counters.around(lambda: self._replayed.capture(self._stream()))

    def uses(self, state: TorchState) -> bool:
        return all(
            isinstance(now := state.get(param, {}).get(key), Tensor)
            and now.data_ptr() == held.data_ptr()
            for param, key, held in self._held
        )

    def steps(self) -> int:
        return int(torch.stack([own["step"] for own in self.state.values()]).max())

    def values(self) -> tuple[int, float, float | None, bool]:
        _, norm, applied, _ = self._replayed.outcome(self._stream())
        return self.steps(), float(self.rates[0]), norm, not applied

    def settle(self) -> None:
        if _is_capturing():  # as it may be when the garbage collector calls
            return
        steps, _, _, culprit = self._replayed.outcome(self._stream())
        if culprit is not None:
            applied = not self._may_refuse or self._attempts.item() == steps
            self._replayed.acquit(self._stream())
            self._attempts.fill_(steps)
            label = self._batch.dispatcher.parameters[culprit].label if culprit >= 0 else None
            raise _replay_error(label, applied)


def _replay_error(label: str | None, applied: bool) -> NonFiniteGradientError:
    error = NonFiniteGradientError(label, applied)
    error.add_note("This holds for one or more replays of a CUDA graph, since it was last checked.")
    return error


class _LatestReplay(PendingStepInfo):
    """A `StepInfo` that describes the latest replay, whenever it is read."""

    def __init__(self, captured: _CapturedStep) -> None:
        self._captured = captured

    lr = property(lambda self: float(self._captured.rates[0]))

    def _values(self) -> tuple[int, float, float | None, bool]:
        return self._captured.values()

    def __getitem__(self, index: Any) -> Any:
        self._captured.settle()
        return self._values()[index]


class CapturableEngine(TorchEngine):
    def __init__(
        self, rule: Rule, settings: Settings, partition: Any, all_groups: Callable[[], Any]
    ) -> None:
        super().__init__(rule, settings, partition, all_groups)
        self._is_partitioned = partition is not None
        self._captured: list[_CapturedStep] = []  # kept for good, since their graphs may live on
        self._current: list[_CapturedStep] = []  # those that use the optimizer's present state

    def step_on(self, groups: TorchGroups, state: TorchState, scale: Any, found_inf: Any) -> Any:
        if not _is_capturing():
            for batch in self.batches.values() if self._current and self.is_fitted else ():
                batch.dispatcher.set_steps_taken(self._current[-1].steps())
            return super().step_on(groups, state, scale, found_inf)
        self._require_capturable(groups)
        with _beside_the_capture():
            call = self.call(groups, state)
            self.follow_edits()
            if all(grad is None for grad in call[1]):
                return None
            captured = _CapturedStep(self, self.tidy(call), isinstance(found_inf, Tensor))
        self._captured.append(captured)
        self._current.append(captured)
        captured.capture(scale, found_inf)
        return _LatestReplay(captured)

    def _require_capturable(self, groups: TorchGroups) -> None:
        device = torch.device("cuda", torch.cuda.current_device())
        reason = _obstacle(groups, self.groups.rule, device)
        if self._is_partitioned:
            reason = "the host adds up the norms of the ranks in its process group"
        elif self.settings.check in ("sample", "full"):
            reason = f"check={self.settings.check!r} compares each step on the host"
        if reason:
            raise RuntimeError(f"this step cannot be captured in a CUDA graph: {reason}")

    def fit(self, call: Call) -> None:
        super().fit(call)
        if self._current:
            self._warn_of_outdated(dict(zip(self.active, call[3], strict=True)))

    @torch.no_grad()
    def install(self, groups: TorchGroups, state: TorchState, loaded: TorchState) -> None:
        """Loaded values go into the tensors that graphs use, so that replays go on from them."""
        for captured in self._current:
            for group, rate in zip(groups, captured.rates, strict=False):
                if isinstance(rate, Tensor):
                    group["lr"] = rate.fill_(float(group["lr"]))
            for param, tensors in captured.state.items():
                for key, old in tensors.items():
                    new = loaded.get(param, {}).get(key)
                    if isinstance(new, Tensor) and (new.shape, new.dtype) == (old.shape, old.dtype):
                        loaded[param][key] = old.copy_(new)
        super().install(groups, state, loaded)
        self._warn_of_outdated(state)

    def _warn_of_outdated(self, state: TorchState) -> None:
        earlier = self._current
        self._current = [captured for captured in earlier if captured.uses(state)]
        if len(self._current) < len(earlier):
            message = "the optimizer's state has moved since its step was captured in a CUDA graph"
            warnings.warn(f"{message}: capture it again", RuntimeWarning, stacklevel=1)

    def settle(self) -> None:
        super().settle()
        for captured in self._captured:
            captured.settle()
