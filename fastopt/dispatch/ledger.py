"""Reports how steps went. A device finishes them later, so a ledger follows those in flight."""

import atexit
import os
import sys
import warnings
import weakref
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from fastopt.backends.plan import PendingOutcome
from fastopt.backends.spans import Extras, Outcome
from fastopt.errors import NonFiniteGradientError

from .validate import Parameter


class StepInfo(NamedTuple):
    """How a step went."""

    step: int  # steps applied so far, this one included
    lr: float  # of the first group
    grad_norm: float | None  # unscaled, before clipping; None when no norm was needed
    skipped: bool


@dataclass(slots=True)
class Skips:
    """Counts the steps that were dropped in a row."""

    count: int = 0

    def note(self, applied: bool, extras: Extras) -> NonFiniteGradientError | None:
        self.count = 0 if applied else self.count + extras.counted
        if extras.skip_nonfinite and 0 < extras.most_skips <= self.count:
            return NonFiniteGradientError(None, False, skipped=self.count)
        return None


@dataclass(slots=True)
class _Step:
    """What the calls of one step share. However many of them fail, it is reported once."""

    error: NonFiniteGradientError | None = None
    reported: bool = False

    def note(self, outcome: Outcome, parameters: Sequence[Parameter]) -> None:
        steps, _, applied, culprit = outcome
        if culprit is not None and (self.error is None or self.error.parameter is None):
            label = parameters[culprit].label if culprit >= 0 else None
            self.error = NonFiniteGradientError(label, applied, steps + (not applied))


@dataclass(slots=True)
class _Call:
    outcome: PendingOutcome
    step: _Step
    parameters: Sequence[Parameter]
    extras: Extras
    assumed: bool  # whether the ledger's count takes it to have been applied


class PendingStepInfo(Sequence[Any]):
    """Stands for the `StepInfo` of a step on a GPU. Reading any field but `lr` waits for that step,
    and raises its error unless that was reported already."""

    __slots__ = ("_call", "_ledger", "lr")
    _fields = StepInfo._fields

    def __init__(self, call: _Call, lr: float, ledger: "Ledger") -> None:
        self._call, self.lr = call, lr
        self._ledger = ledger  # which must not warn of an error that may yet be read here

    def _values(self) -> tuple[int, float, float | None, bool]:
        steps, norm, applied, _ = self._call.outcome.get()
        return steps, self.lr, norm, not applied

    def __getitem__(self, index: Any) -> Any:
        call, step = self._call, self._call.step
        step.note(call.outcome.get(), call.parameters)
        if step.error and not step.reported:
            step.reported = True
            raise step.error
        return self._values()[index]

    step = property(lambda self: self[0])
    grad_norm = property(lambda self: self[2])
    skipped = property(lambda self: self[3])

    def __len__(self) -> int:
        return len(self._fields)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, tuple | PendingStepInfo) and self[:] == other[:]

    def __hash__(self) -> int:
        return hash(self[:])

    def _asdict(self) -> dict[str, Any]:
        return dict(zip(self._fields, self[:], strict=True))

    def __reduce__(self) -> tuple[Any, ...]:
        return StepInfo, self[:]

    def __repr__(self) -> str:
        fields = zip(self._fields, self._values(), strict=True)
        return f"StepInfo({', '.join(f'{name}={value!r}' for name, value in fields)})"


class LateReporter(ABC):
    """Learns of errors late. One that is unreported when this object or the process ends can no
    longer be raised, so it becomes a warning."""

    _process: int | None = None  # if a subclass failed before it came to call `__init__`

    def __init__(self) -> None:
        self._process = os.getpid()  # a forked child cannot use its parent's device
        _reporters.add(self)

    @abstractmethod
    def settle(self) -> None:
        """Wait for the device, and raise any error that has yet to be reported."""

    def warn_of_unreported(self) -> None:
        try:
            if self._process == os.getpid():
                self.settle()
        except NonFiniteGradientError as error:
            warnings.warn(f"nothing read this error: {error}", RuntimeWarning, stacklevel=3)

    def __del__(self, is_exiting: Callable[[], bool] = sys.is_finalizing) -> None:
        if not is_exiting():  # by then, modules have lost their globals
            self.warn_of_unreported()


_reporters: weakref.WeakSet[LateReporter] = weakref.WeakSet()


@atexit.register
def _warn_at_exit() -> None:
    for reporter in list(_reporters):
        reporter.warn_of_unreported()


class Ledger(LateReporter):
    """One dispatcher's calls in flight, oldest first."""

    def __init__(self, skips: Skips) -> None:
        super().__init__()
        self._calls: deque[_Call] = deque()
        self._failed: list[_Step] = []
        self._step, self._skips = _Step(), skips
        self._steps = 0  # if every call in flight is applied

    def restart_at(self, steps: int) -> None:
        self._steps = steps
        for call in self._calls:
            call.assumed = False

    def steps(self, exact: bool) -> int:
        """Waits for steps that may be skipped; if `exact`, also for those that may be refused."""
        while any(
            call.assumed and (call.extras.needs_norm if exact else call.extras.skip_nonfinite)
            for call in self._calls
        ):
            self._retire()
        return self._steps

    def hand_over(self, successor: "Ledger") -> None:
        self.restart_at(0)
        successor._calls.extendleft(reversed(self._calls))
        successor._failed[:0] = self._failed
        self._calls, self._failed = deque(), []

    def add(
        self, outcome: PendingOutcome, parameters: Sequence[Parameter], extras: Extras, lr: float
    ) -> Any:
        """Enter a call that is queued already. It raises for earlier steps that are known to have
        failed, so that the weights do not depend on when that became known."""
        calls = self._calls
        if extras.counted:  # else it is a later bucket of the same step
            self._step = _Step()
            self._steps += 1
        call = _Call(outcome, self._step, parameters, extras, extras.counted)
        calls.append(call)
        while calls[0].step is not call.step and calls[0].outcome.is_ready():
            self._retire()
        if self._failed and extras.counted:
            self._report(call.step)
        return PendingStepInfo(call, lr, self)

    def settle(self) -> None:
        while self._calls:
            self._retire()
        self._report(None)

    def _retire(self) -> None:
        call = self._calls[0]
        outcome = call.outcome.get()
        self._calls.popleft()
        self._steps -= call.assumed and not outcome[2]
        call.step.note(outcome, call.parameters)
        call.step.error = self._skips.note(outcome[2], call.extras) or call.step.error
        if call.step.error and not (self._failed and self._failed[-1] is call.step):
            self._failed.append(call.step)

    def _report(self, present: _Step | None) -> None:
        while self._failed and self._calls and self._calls[0].step is self._failed[-1]:
            self._retire()  # another of its buckets may know the parameter
        errors = [step.error for step in self._failed if step.error and not step.reported]
        for step in self._failed:
            step.reported = True
        self._failed.clear()
        if errors:
            error = errors[0] if present is None else errors[0].reported_later()
            if errors[1:]:
                error.add_note(f"{len(errors) - 1} of the steps after it had bad gradients too.")
            raise error
