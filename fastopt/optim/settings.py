"""The options that every optimizer takes, beside its rule's."""

from dataclasses import dataclass, fields
from typing import Any

from fastopt import backends, validation
from fastopt.backends.spans import Extras
from fastopt.formats.dtypes import state_dtype_name
from fastopt.system import threads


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
        validation.choice("backend", self.backend, ("auto", *backends.NAMES))
        validation.choice("check", self.check, ("probe", "sample", "full", "off"))
        validation.choice("on_nonfinite", self.on_nonfinite, (None, "raise", "skip"))
        optional = {
            "threads": lambda name, value: validation.integer(name, value, 1),
            "max_grad_norm": validation.bound,
            "max_grad_value": validation.bound,
            "ema_decay": validation.fraction,
            "state_dtype": state_dtype_name,
        }
        checked: dict[str, Any] = {
            "master_weights": validation.flag("master_weights", self.master_weights),
            "seed": validation.integer("seed", self.seed, 0, 2**64 - 1),
        }
        for name, check in optional.items():
            if getattr(self, name) is not None:
                checked[name] = check(name, getattr(self, name))
        for name, value in checked.items():
            object.__setattr__(self, name, value)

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
            zero_grads=validation.flag("zero_grads", zero_grads),
            seed=self.seed,
            threads=threads.allowed(self.threads),
            openmp=openmp,
        )


OPTIONS = tuple(option.name for option in fields(Settings))
