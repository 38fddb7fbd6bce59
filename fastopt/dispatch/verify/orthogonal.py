"""What Muon's iteration should give for one matrix, and how far rounding may take it from that."""

import math
from collections.abc import Sequence

import ml_dtypes
import numpy as np

from fastopt.arrays.layout import inverse_of
from fastopt.backends.reference import muon
from fastopt.backends.spans import Span
from fastopt.rules import Muon

from .bounded import Bounded

# How many times its type's epsilon each step may be off. The wide types have room for long runs
# in the Gram form, which multiply rounding errors by their gain.
_EPSILONS = {2: 1.5, 4: 4000.0, 8: 4000.0}


def as_matrix(span: Span, flat: np.ndarray) -> np.ndarray:
    walked = flat.reshape([span.shape[axis] for axis in span.order])
    return walked.transpose(inverse_of(span.order)).reshape(span.shape[0], -1)


def expected_direction(
    span: Span, pieces: Sequence[Bounded], precision: np.dtype
) -> tuple[np.ndarray, float]:
    """X from the pieces of U, and a bound on the norm of its error in that `precision`."""
    rule, wide = span.rule, pieces[0].dtype
    assert isinstance(rule, Muon)
    u = as_matrix(span, np.concatenate([piece.value for piece in pieces]))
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
