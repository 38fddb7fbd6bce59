"""Learning-rate schedules. Each is called with k, the number of steps taken so far.

opt = fastopt.Adam(params, lr=Warmup(Cosine(1e-3, 1e-5, steps=9000), steps=1000))
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, fields
from functools import partial
from typing import Any, NamedTuple, Self

from . import validation
from .validation import Rate

__all__ = [
    "Cosine", "Exponential", "Linear", "Performance", "Plateau", "Power", "Verdict", "Warmup",
]  # fmt: skip

_count = partial(validation.integer, lowest=0)

# A field means the same in every schedule that has it. Those not listed are amounts.
_CHECKS: dict[str, Callable[[str, Any], Any]] = {
    "schedule": validation.rate,
    "scale": validation.positive,
    "factor": validation.decay,
    "halving": validation.flag,
    "mode": partial(validation.choice, choices=("min", "max")),
    "threshold_mode": partial(validation.choice, choices=("rel", "abs")),
    "best": lambda name, value: None if value is None else validation.number(name, value),
    **dict.fromkeys(("steps", "patience", "cooldown", "bad_epochs", "cooldown_left"), _count),
}


class Verdict(NamedTuple):
    """What a schedule makes of an epoch's validation loss."""

    accept: bool  # if not, go back to the last accepted weights
    stop: bool


# Schedules compare by identity: two that are equal now may observe different losses later.
@dataclass(eq=False)
class Schedule(ABC):
    """A function from steps taken to a rate, whose fields are all that a checkpoint needs."""

    @abstractmethod
    def __call__(self, k: int) -> float: ...

    def __setattr__(self, name: str, value: Any) -> None:
        if type(self) in BUILTIN:
            validation.known_options(type(self).__name__, [name], self.__dataclass_fields__)
            value = _CHECKS.get(name, validation.amount)(name, value)
        super().__setattr__(name, value)

    @classmethod
    def from_fields(cls, values: Mapping[str, Any]) -> Self:
        schedule = cls(**{x.name: values[x.name] for x in fields(cls) if x.init})
        for name, value in values.items():
            setattr(schedule, name, value)
        return schedule


@dataclass(eq=False)
class _Ramp(Schedule):
    """Goes from `start` to `end` in `steps`, and stays there."""

    start: float
    end: float
    steps: int

    def __call__(self, k: int) -> float:
        return self.end if k >= self.steps else self._at(k / self.steps)

    @abstractmethod
    def _at(self, progress: float) -> float: ...


class Linear(_Ramp):
    """start + (end − start) k/steps, and then `end`."""

    def _at(self, progress: float) -> float:
        return self.start + (self.end - self.start) * progress


class Exponential(_Ramp):
    """start (end/start)^(k/steps), and then `end`."""

    def __init__(self, start: float, end: float, steps: int) -> None:
        super().__init__(
            validation.positive("start", start), validation.positive("end", end), steps
        )

    def _at(self, progress: float) -> float:
        return self.start ** (1 - progress) * self.end**progress  # end/start could overflow


class Cosine(_Ramp):
    """end + (start − end)(1 + cos(πk/steps))/2, and then `end`."""

    def _at(self, progress: float) -> float:
        return self.end + (self.start - self.end) * ((1 + math.cos(math.pi * progress)) / 2)


@dataclass(eq=False)
class Power(Schedule):
    """start (1 + k/scale)^(−power)."""

    start: float
    scale: float
    power: float = 1.0

    def __call__(self, k: int) -> float:
        return self.start * (1 + k / self.scale) ** -self.power


@dataclass(eq=False)
class Warmup(Schedule):
    """Climbs in `steps` equal parts to the first rate of `schedule`, and then starts that.

    `schedule` is a number or any function from steps to a rate.
    """

    schedule: Rate
    steps: int

    def __call__(self, k: int) -> float:
        later = self.schedule
        if k < self.steps and isinstance(later, _Ramp) and not later.steps:
            later = later.start  # which such a ramp never gives: it is at its end at once
        rate = later(max(k - self.steps, 0)) if callable(later) else later
        return rate * ((k + 1) / self.steps) if k < self.steps else rate

    def observe(self, loss: float) -> Verdict:
        """Pass a validation loss on to `schedule`."""
        for observer in observers([self.schedule]):
            return observer.observe(loss)
        raise TypeError(f"{self.schedule!r} observes no losses")


@dataclass(eq=False)
class _Adaptive(Schedule):
    """Holds its rate until a validation loss changes it."""

    start: float
    rate: float = field(init=False)
    best: float | None = field(init=False, default=None)

    def __post_init__(self) -> None:
        self.rate = self.start

    def __call__(self, k: int) -> float:
        return self.rate


@dataclass(eq=False)
class Plateau(_Adaptive):
    """Multiplies the rate by `factor` after more than `patience` epochs with no improvement.

    Arguments and rates are those of torch's ReduceLROnPlateau. It never rejects or stops.
    """

    factor: float = 0.1
    patience: int = 10
    threshold: float = 1e-4
    threshold_mode: str = "rel"
    cooldown: int = 0
    min_lr: float = 0.0
    eps: float = 1e-8
    mode: str = "min"
    bad_epochs: int = field(init=False, default=0)
    cooldown_left: int = field(init=False, default=0)

    def observe(self, loss: float) -> Verdict:
        """Call this after each epoch."""
        loss = validation.number("the validation loss", loss)
        if self._improves(loss):
            self.best, self.bad_epochs = loss, 0
        else:
            self.bad_epochs += 1
        if self.cooldown_left:
            self.cooldown_left, self.bad_epochs = self.cooldown_left - 1, 0
        if self.bad_epochs > self.patience:
            reduced = max(self.rate * self.factor, self.min_lr)
            if self.rate - reduced > self.eps:
                self.rate = reduced
            self.cooldown_left, self.bad_epochs = self.cooldown, 0
        return Verdict(accept=True, stop=False)

    def _improves(self, loss: float) -> bool:
        sign = 1 if self.mode == "min" else -1
        if self.best is None:
            return sign * loss < math.inf
        margin = sign * self.threshold
        bar = self.best * (1 - margin) if self.threshold_mode == "rel" else self.best - margin
        return sign * loss < sign * bar


@dataclass(eq=False)
class Performance(_Adaptive):
    """The halving of Kaldi's nnet1. An epoch that does not lower the validation loss is rejected.

    Once an epoch improves it by less than the fraction `start_improvement`, every epoch multiplies
    the rate by `factor`, until one improves it by less than `stop_improvement`.
    """

    factor: float = 0.5
    start_improvement: float = 0.01
    stop_improvement: float = 0.001
    halving: bool = field(init=False, default=False)

    def observe(self, loss: float) -> Verdict:
        """Call this with the untrained model's loss, and then after each epoch."""
        loss, previous = validation.number("the validation loss", loss), self.best
        if previous is None:
            if not math.isfinite(loss):
                raise ValueError(f"the untrained model's validation loss is {loss}")
            self.best = loss
            return Verdict(accept=True, stop=False)

        accept, improvement = loss < previous, 0.0
        if accept:
            self.best = loss
            improvement = (previous - loss) / abs(previous) if previous else math.inf
        if self.halving and improvement < self.stop_improvement:
            return Verdict(accept, stop=True)
        self.halving = self.halving or improvement < self.start_improvement
        if self.halving:
            self.rate *= self.factor
        return Verdict(accept, stop=False)


BUILTIN: tuple[type[Schedule], ...] = (
    Linear, Exponential, Cosine, Power, Warmup, Plateau, Performance,
)  # fmt: skip


def observers(rates: Iterable[Any]) -> list[Any]:
    """The schedules among `rates` that take validation losses, each once, under any warm-up."""
    found = {}
    for rate in rates:
        while isinstance(rate, Warmup):
            rate = rate.schedule
        if hasattr(rate, "observe"):
            found[id(rate)] = rate
    return list(found.values())
