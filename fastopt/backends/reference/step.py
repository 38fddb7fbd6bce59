"""One step on decoded values: the extras, the rule and the guard."""

import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from fastopt.backends.spans import Extras, Span
from fastopt.formats.dtypes import FLOAT64, wide_dtype
from fastopt.formats.rounding import inwards

from .pieces import Piece, Pieces, Values
from .rules import Step, clamp, descent


def norm_of(arrays: Iterable[np.ndarray]) -> float:
    """The L2 norm, without overflow or underflow on the way."""
    total = 0.0
    for array in arrays:
        peak = float(np.abs(array).max())
        ordinary = 0 < peak < math.inf
        part = peak * math.sqrt(np.square(array / peak).sum()) if ordinary else peak
        total = math.hypot(total, part) if math.isfinite(total + part * 0) else total + part
    return total


def gradient_norm(spans: Iterable[Span]) -> float:
    def summed(piece: Piece) -> np.ndarray:
        """A sum of terms may overflow the gradient's own arithmetic."""
        x, wide = piece.gradient(), wide_dtype(piece.span.grad.dtype)  # type: ignore[union-attr]
        return np.where(np.abs(x) > np.finfo(wide).max, np.inf, x)

    return norm_of(summed(piece) for span in spans for piece in Pieces(span))


def clip_factor(norm: float | None, extras: Extras) -> float:
    if norm is None or extras.max_grad_norm is None:
        return 1.0
    return min(1.0, extras.max_grad_norm / (norm + 1e-6))


def is_refused(norm: float | None, extras: Extras, spans: Sequence[Span]) -> bool:
    """Whether the norm shows a gradient that is not finite, or whose square could overflow."""
    if norm is None:
        return False
    limit = 2.0**511 if all(span.weights.dtype == FLOAT64 for span in spans) else 2.0**63
    largest = min(norm * clip_factor(norm, extras), extras.max_grad_value or math.inf)
    return not math.isfinite(norm) or largest >= limit


def value_limit(span: Span) -> float:
    """Stored values stay below half of the largest float, so that no rounding reaches infinity."""
    stored = [span.weights, *(span.state[declared.name] for declared in span.rule.states)]
    return 2.0**1023 if all(array.dtype == FLOAT64 for array in stored) else 2.0**127


def _overflowing(x: Any, dtype: np.dtype) -> Any:
    """NaN wherever the kernels' arithmetic could not hold x."""
    beyond = np.abs(np.asarray(x)) > np.finfo(dtype).max
    return x + np.where(beyond, np.nan, 0) if beyond.any() else x


class Moment(NamedTuple):
    """What all the pieces of a span share in one step."""

    t: Any
    carried: Sequence[float]
    clip: float
    extras: Extras
    totals: np.ndarray = np.ones(3)

    def admit(self, grad: Any) -> Any:
        """A tensor whose sums are not finite stays put, as if all its gradients were bad."""
        return grad if np.isfinite(self.totals).all() else grad * np.nan


def conditioned(span: Span, weights: Any, grad: Any, now: Moment) -> tuple[Any, Any]:
    """The gradient that the rule sees, and its square."""
    rule, extras, wide = span.rule, now.extras, wide_dtype(span.weights.dtype)
    g = _overflowing(grad, wide)
    if extras.grad_scale is not None or now.clip != 1:
        g = _overflowing(g / (extras.grad_scale or 1) * now.clip, wide)
    if extras.max_grad_value is not None:
        g = clamp(g, -extras.max_grad_value, extras.max_grad_value)
    if rule.maximize:
        g = -g
    if rule.outer_decay == "l2":
        g = g + rule.weight_decay * weights
    return g, _overflowing(g * g, wide)


def advance(
    span: Span, old: Values, grad: Any, now: Moment, estimate: Any = None
) -> tuple[Values, Step]:
    """The weights and state after the step, before the guard; and what else the rule left.

    A factored rule needs the `estimate` of each element's mean g².
    """
    rule, lr, weights, new = span.rule, span.group.lr, old["weights"], {}
    g, g2 = conditioned(span, weights, grad, now)
    poison = np.asarray(g2) * 0  # a square that overflows spoils the tensor's sums
    for reduction in rule.reductions:
        if reduction.over == "row":
            g2 = np.mean(g2, axis=1, keepdims=True)
        elif reduction.over == "factors":
            g2 = estimate
        else:
            window = [g2, *old["history"]]
            g2, new["history"] = sum(window[1:], g2), np.stack(window[:-1])

    decayed = weights * (1 - lr * rule.weight_decay) if rule.outer_decay == "decoupled" else weights
    state = {declared.name: old[declared.name] for declared in rule.states}
    carried = dict(zip(rule.carried, now.carried, strict=False) if now.t > 1 else rule.carried)
    seen, tiny = decayed if rule.returns_weight else weights, 2 / value_limit(span)
    bounds = inwards(rule.bounds, span.weights.dtype) if rule.bounds else None
    x = Step(seen, g, g2, state, now.t, lr, carried, tiny, bounds, now.totals)
    moved = descent(rule, x) if rule.returns_weight else decayed - descent(rule, x)
    x.measured = [value + poison for value in x.measured]
    return {**new, **state, "weights": x.project(moved)}, x


def guard(span: Span, old: Values, new: Values, grad: np.ndarray) -> dict[str, np.ndarray]:
    """For each array, the elements that must keep their old values."""
    limit, rule = value_limit(span), span.rule
    names = "weights", *(state.name for state in rule.states)
    bad = {name: ~(np.abs(new[name]) < limit) for name in names}
    held = ~np.isfinite(grad) | (bad.pop("weights") & (np.abs(old["weights"]) < limit))
    if rule.outer_decay == "l2":  # which adds the weight to g
        held = held | ~np.isfinite(old["weights"])
    for bad_state in bad.values():
        held = held | bad_state
    # A row's own state moves on past a bad element, unless that state is itself out of range.
    per_row = [state.name for state in rule.states if state.per == "row"]
    bad_row = np.any([bad[name] for name in per_row], axis=0)
    return {name: bad_row if name in per_row else held for name in new}


def average(span: Span, ema: Any, weights: Any, noise: float = 0.0) -> Any:
    """Noise in (−½, ½) makes it round stochastically, when it is stored as the nearest float."""
    decay, gap, wide = span.group.ema_decay or 0.0, weights - ema, wide_dtype(span.weights.dtype)
    move = (1 - decay) * gap
    if noise:
        nearest = (ema + move).astype(wide)
        neighbour = np.nextafter(nearest, np.finfo(wide).max * (1 if noise > 0 else -1))
        move += abs(noise) * (neighbour - nearest).astype(FLOAT64)
    # With no decay, or no finite gap, the average starts again from the weight.
    return np.where(np.isfinite(np.asarray(gap)) & (decay > 0), ema + move, weights)
