"""Judges Muon's iteration on one matrix, within the distance that rounding may take it."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import ml_dtypes
import numpy as np

from fastopt.arrays.layout import inverse_of
from fastopt.backends.reference import muon, step
from fastopt.backends.reference.pieces import Values
from fastopt.backends.spans import Span
from fastopt.formats.dtypes import FLOAT64
from fastopt.rules import Muon

from .bounded import Bounded
from .judge import Before, Judge

# How many times its type's epsilon each step may be off. The wide types have room for long runs
# in the Gram form, which multiply rounding errors by their gain.
_EPSILONS = {2: 1.5, 4: 4000.0, 8: 4000.0}


class MuonJudge(Judge):
    """Once X has passed, momentum and weights are judged by it, as tightly as any rule's."""

    result: Callable[[], np.ndarray]  # gives the X that the step moved by

    def compare_step(self, now: step.Moment) -> bool:
        span, rule, found = self.span, self.span.rule, self.result()
        assert isinstance(rule, Muon)
        x, first_run = found.astype(FLOAT64), now._replace(totals=np.zeros(()))
        norm = step.norm_of(step.conditioned(span, 0, g.value, now)[0] for *_, g in self.before)
        # How near the gradient is to the size from which its matrix stays put.
        excess = norm / (2.0**511 if span.weights.dtype == FLOAT64 else 2.0**63)
        if not excess < 1.01:
            self.require("the matrix staying put", bool(np.isnan(x).all()), True)
        else:
            if not span.whole and excess < 0.99:
                pieces = [self.advance(own, first_run)[1].measured[0] for own in self.before]
                wanted, budget = _expected_direction(span, pieces, found.dtype)
                distance = float(np.linalg.norm(_as_matrix(span, x) - wanted))
                if not distance <= budget and budget < math.inf:
                    self.fail("the distance of X", distance, f"at most {budget}")
            if not np.isfinite(x).all():  # an overflow in the iteration leaves nothing to judge by
                return False
        x = muon.scaled(rule, x, (span.whole or span).shape)
        moments = (now._replace(totals=x[own.piece.elements]) for own in self.before)
        return any(list(map(self.compare_piece, self.before, moments)))

    def advance(self, own: Before, now: step.Moment, estimate: Any = None) -> tuple[Values, Any]:
        """ηλ reaches the kernels as (ηs)(λ / s), which rounds in float64."""
        new, left = super().advance(own, now)
        decay = np.abs(self.span.group.lr * self.span.rule.weight_decay * own.values["weights"])
        new["weights"].radius = new["weights"].radius + 2 * np.finfo(FLOAT64).eps * decay
        return new, left


def _as_matrix(span: Span, flat: np.ndarray) -> np.ndarray:
    walked = flat.reshape([span.shape[axis] for axis in span.order])
    return walked.transpose(inverse_of(span.order)).reshape(span.shape[0], -1)


def _expected_direction(
    span: Span, pieces: Sequence[Bounded], precision: np.dtype
) -> tuple[np.ndarray, float]:
    """X from the pieces of U, and a bound on the norm of its error in that `precision`."""
    rule, wide = span.rule, pieces[0].dtype
    assert isinstance(rule, Muon)
    u = _as_matrix(span, np.concatenate([piece.value for piece in pieces]))
    x, norm = muon.orthogonalised(rule, u, wide), float(np.linalg.norm(u))
    if not (np.isfinite(x).all() and norm < math.sqrt(np.finfo(wide).max) / 4):
        return x, math.inf
    norm = max(norm, muon.smallest_norm(rule, wide))
    doubt = math.hypot(*(np.linalg.norm(piece.radius) for piece in pieces)) / norm
    start = (u if u.shape[0] < u.shape[1] else u.T) / norm
    singular = np.sqrt(np.linalg.eigvalsh(start @ start.T).clip(0))
    rounding = float(ml_dtypes.finfo(precision).eps) * _EPSILONS[precision.itemsize]
    return x, _error_bound(rule, singular, doubt, rounding)


def _error_bound(rule: Muon, s: np.ndarray, doubt: float, rounding: float) -> float:
    """Follows each singular value s, and the error along its direction, through the steps.

    A step stretches that error by the polynomial's slope, or by its ratio to s where the error
    turns the direction. Its rounding adds a share of s itself, and of the whole matrix: that is why
    a matrix of nearly low rank gets a far wider bound.
    """

    def noise(s: np.ndarray) -> np.ndarray:
        return rounding * (abs(s) + np.sqrt(np.mean(s * s))) / 2

    error = 2 * doubt / math.sqrt(s.size) + noise(s)
    for a, b, c in rule.triples:
        ends = [np.square(np.clip(abs(s) + side * error, 0, abs(s).max())) for side in (-1, 0, 1)]
        slopes = [abs(a + 3 * b * r + 5 * c * r * r) for r in ends]
        ratio = a + b * s**2 + c * s**4
        s = s * ratio
        error = np.max([*slopes, abs(ratio)], axis=0) * error + noise(s)
    return float(np.nan_to_num(np.linalg.norm(error), nan=np.inf, posinf=np.inf))
