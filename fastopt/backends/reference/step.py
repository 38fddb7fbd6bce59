"""One step on decoded values: the extras, the rule and the guard."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from fastopt.backends.spans import Extras, Span
from fastopt.formats.dtypes import FLOAT64, wide_dtype

from .pieces import Piece, Pieces, Values
from .rules import Step, descent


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
        """Duplicate rows may overflow the gradient's own arithmetic."""
        x, wide = piece.merge(piece.stored_gradient()), wide_dtype(piece.span.grad.dtype)  # type: ignore[union-attr]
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
    stored = [span.weights, *(span.state[declared.name] for declared in span.group.rule.states)]
    return 2.0**1023 if all(array.dtype == FLOAT64 for array in stored) else 2.0**127


def _overflowing(x: Any, dtype: np.dtype) -> Any:
    """NaN wherever the kernels' arithmetic could not hold x."""
    beyond = np.abs(np.asarray(x)) > np.finfo(dtype).max
    return x + np.where(beyond, np.nan, 0) if beyond.any() else x


def advance(
    span: Span, old: Values, grad: Any, t: Any, mu_product: float, clip: float, extras: Extras
) -> tuple[Values, Any]:
    """The weights and state after step t, before the guard; and the clock's new product."""
    rule, lr, wide = span.group.rule, span.group.lr, wide_dtype(span.weights.dtype)
    weights, new = old["weights"], {}

    g = _overflowing(grad, wide)
    if extras.grad_scale is not None or clip != 1:
        g = _overflowing(g / (extras.grad_scale or 1) * clip, wide)
    if extras.max_grad_value is not None:
        g = np.minimum(np.maximum(g, -extras.max_grad_value), extras.max_grad_value)
    if rule.maximize:
        g = -g
    if rule.weight_decay and not rule.decoupled_weight_decay:
        g = g + rule.weight_decay * weights

    g2 = _overflowing(g * g, wide)
    for reduction in rule.reductions:
        if reduction.over == "row":
            g2 = np.mean(g2, axis=1, keepdims=True)
        else:
            window = [g2, *old["history"]]
            g2, new["history"] = sum(window[1:], g2), np.stack(window[:-1])

    decays = rule.weight_decay and rule.decoupled_weight_decay
    decayed = weights * (1 - lr * rule.weight_decay) if decays else weights
    state = {declared.name: old[declared.name] for declared in rule.states}
    seen, tiny = decayed if rule.returns_weight else weights, 2 / value_limit(span)
    x = Step(seen, g, g2, state, t, lr, mu_product if t > 1 else 1.0, tiny)
    moved = descent(rule, x) if rule.returns_weight else decayed - descent(rule, x)
    return {**new, **state, "weights": moved}, x.mu_product


def guard(span: Span, old: Values, new: Values, grad: np.ndarray) -> dict[str, np.ndarray]:
    """For each array, the elements that must keep their old values."""
    limit, rule = value_limit(span), span.group.rule
    names = "weights", *(state.name for state in rule.states)
    bad = {name: ~(np.abs(new[name]) < limit) for name in names}
    held = ~np.isfinite(grad) | (bad.pop("weights") & (np.abs(old["weights"]) < limit))
    if rule.weight_decay and not rule.decoupled_weight_decay:  # which adds the weight to g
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
