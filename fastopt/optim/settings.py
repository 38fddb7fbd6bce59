"""The options that every optimizer takes, beside its rule's."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

from fastopt import backends, validation
from fastopt.backends.spans import Extras
from fastopt.formats.dtypes import state_dtype_name
from fastopt.rules.base import require_rule
from fastopt.system import threads

_CHECKS: dict[str, Callable[[str, Any], Any]] = {
    "backend": partial(validation.choice, choices=("auto", *backends.NAMES)),
    "threads": partial(validation.integer, lowest=1),
    "check": partial(validation.choice, choices=("probe", "sample", "full", "off")),
    "on_nonfinite": partial(validation.choice, choices=(None, "raise", "skip")),
    "max_grad_norm": validation.bound,
    "max_grad_value": validation.bound,
    "ema_decay": validation.fraction,
    "state_dtype": state_dtype_name,
    "master_weights": validation.flag,
    "seed": partial(validation.integer, lowest=0, highest=2**64 - 1),
}
OPTIONS = tuple(_CHECKS)
MOST_SKIPS = 100  # more than a halving loss scale needs to get back in range


@dataclass(frozen=True, kw_only=True)
class Settings:
    """docs/reference.md describes each option."""

    backend: str = "auto"
    threads: int | None = None
    check: str = "probe"
    on_nonfinite: str | None = None
    max_grad_norm: float | None = None
    max_grad_value: float | None = None
    ema_decay: float | None = None
    state_dtype: Any = None
    master_weights: bool = True
    seed: int = 0

    def __post_init__(self) -> None:
        for name, check in _CHECKS.items():
            if getattr(self, name) is not None or getattr(Settings, name) is not None:
                object.__setattr__(self, name, check(name, getattr(self, name)))

    @classmethod
    def for_rule(cls, rule: Any, options: dict[str, Any], owner: str, *others: str) -> Self:
        """A constructor's arguments, checked. `others` are the options that are the front's own."""
        require_rule(rule)
        validation.known_options(owner, options, (*OPTIONS, *others))
        return cls(**{name: value for name, value in options.items() if name not in others})

    def extras(
        self,
        grad_scale: float | None,
        zero_grads: bool,
        squared_norm: float | None,
        openmp: tuple[int, int, int] | None,
    ) -> Extras:
        scaled = grad_scale is not None
        if squared_norm is not None and squared_norm < 0:  # NaN and infinity are verdicts
            raise ValueError(f"squared_norm must not be negative, not {squared_norm}")
        return Extras(
            grad_scale=validation.positive("grad_scale", grad_scale) if scaled else None,
            max_grad_norm=self.max_grad_norm,
            max_grad_value=self.max_grad_value,
            squared_norm=squared_norm,
            skip_nonfinite=self.on_nonfinite == "skip" or (scaled and self.on_nonfinite is None),
            most_skips=MOST_SKIPS if self.on_nonfinite is None else 0,
            zero_grads=validation.flag("zero_grads", zero_grads),
            seed=self.seed,
            threads=threads.allowed(self.threads),
            openmp=openmp,
        )
