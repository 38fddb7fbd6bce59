"""Muon, whose step takes matrix products and so has no kernel of its own."""

from dataclasses import dataclass
from typing import Any, Self

from fastopt import validation
from fastopt.state.declaration import State

from .base import Rule
from .options import ANY_NUMBER, FLAG, FRACTION, always, integer, option

Triple = tuple[float, float, float]

_ADJUSTMENTS = ("original", "match_rms_adamw")


def _is_sequence(value: Any) -> bool:
    return hasattr(value, "__len__") and getattr(value, "ndim", 1) > 0 and type(value) is not str


def _triple(name: str, value: Any) -> tuple[float, ...]:
    if not _is_sequence(value) or len(value) != 3:
        raise TypeError(f"{name} must be 3 numbers, or 3 for each step, not {value!r}")
    return tuple(ANY_NUMBER.at_step(f"{name}[{i}]", x) for i, x in enumerate(value))


def _coefficients(name: str, value: Any) -> tuple[Any, ...]:
    if _is_sequence(value) and any(map(_is_sequence, value)):
        return tuple(_triple(f"{name}[{i}]", x) for i, x in enumerate(value))
    return _triple(name, value)


def _adjustment(name: str, value: Any) -> str | None:
    return None if value is None else validation.choice(name, value, _ADJUSTMENTS)


def _decoupled(name: str, value: Any) -> bool:
    if not FLAG.at_step(name, value):
        raise ValueError(f"Muon's weight decay is always decoupled: leave {name} at True")
    return True


@dataclass(frozen=True)
class Muon(Rule):
    """Momentum with its singular values pushed towards 1. It is for the matrices of hidden layers.

        m ← μm + (1 − μ)g      U = (1 − μ)g + μm under nesterov, else m      X = U / max(‖U‖, ε)
        `ns_steps` times:  A = XXᵀ      X ← aX + (bA + cA²)X
        θ ← θ(1 − ηλ) − ηsX

    `ns_coefficients` is (a, b, c), or one such triple for each step. s is √max(1, rows / columns),
    or 0.2 √max(rows, columns) under `adjust_lr_fn="match_rms_adamw"`. The axes after the first
    count as one. Other parameters go in a group such as `{"params": others, "rule": "AdamW"}`.

    Jordan et al., 2024; Liu et al., 2025.
    """

    weight_decay: float = 0.1
    momentum: float = option(0.95, FRACTION)
    nesterov: bool = True
    ns_coefficients: Triple | tuple[Triple, ...] = option(
        (3.4445, -4.775, 2.0315), always(_coefficients)
    )
    eps: float = 1e-7
    ns_steps: int = option(5, integer(0, 99))
    adjust_lr_fn: str | None = option(None, always(_adjustment, (None, "match_rms_adamw")))
    decoupled_weight_decay: bool = option(True, always(_decoupled), kw_only=True)

    orthogonalises = True
    needs_dense = "its step depends on the whole matrix"
    demo_lr = 0.05

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require_triple_per_step()

    def edited(self, **values: Any) -> Self:
        rule = super().edited(**values)
        rule._require_triple_per_step()
        return rule

    def _require_triple_per_step(self) -> None:
        if (count := len(self.triples)) != self.ns_steps:
            raise ValueError(
                f"ns_coefficients has {count} triples, but ns_steps is {self.ns_steps}: "
                "give one triple, or one for each step"
            )

    @property
    def triples(self) -> tuple[Triple, ...]:
        """Each iteration's a, b and c."""
        given: Any = self.ns_coefficients
        return given if isinstance(given[0], tuple) else (given,) * self.ns_steps

    @property
    def scalars(self) -> dict[str, Any]:
        return {"lr": self.lr}  # no kernel reads this rule's record

    def for_shape(self, shape: tuple[int, ...]) -> Self:
        if len(shape) < 2:
            raise ValueError(
                f"Muon needs two axes or more, but a parameter has shape {tuple(shape)}. Put such "
                'parameters in a group with another rule: {"params": others, "rule": "AdamW"}'
            )
        return self

    def declare_states(self) -> tuple[State, ...]:
        # torch keeps no step count beside this buffer, as for SGD.
        return (State("momentum_buffer", signed=True, restarts_count=True),)
