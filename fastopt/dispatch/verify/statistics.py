"""What a step's reductions over one tensor should give, with their error bounds."""

from collections.abc import Sequence

import numpy as np

from fastopt.backends.reference import step
from fastopt.backends.reference.factors import Factors
from fastopt.backends.reference.pieces import Piece, Values
from fastopt.formats.dtypes import FLOAT64

from .bounded import UNDERFLOW, Bounded


def expected_factors(
    old: Factors, before: Sequence[tuple[Piece, Values, Bounded]], now: step.Moment
) -> tuple[list[Bounded], bool]:
    """The new row_var and col_var, and whether a bad gradient has left them as they were."""
    dtype, squares = before[0][2].dtype, []
    for piece, values, gradient in before:
        weights = Bounded.stored(values["weights"], dtype)
        squares.append((piece, step.conditioned(piece.span, weights, gradient, now)[1]))
    sums = old.line_sums((piece, x.value) for piece, x in squares)
    if not old.in_range(sums):
        return [Bounded(values, 0.0, dtype) for values in old.values], True
    radii, limits = old.line_sums((piece, x.radius) for piece, x in squares), np.finfo(dtype)
    lines = zip(old.advanced(sums, old.height), radii, (old.width, old.height), strict=True)
    floor = UNDERFLOW * float(limits.tiny)
    return [
        Bounded(new, radius / terms + (terms + 4) * float(limits.eps) * new + floor, dtype)
        for new, radius, terms in lines
    ], False


def expected_norms(measured: Sequence[Sequence[Bounded]]) -> list[Bounded]:
    """From each piece's measured values. Their squares are float64, and may overflow or flush."""
    norms = []
    for pieces in zip(*measured, strict=True):
        squares = sum(np.square(x.value).sum() for x in pieces)
        flushed = sum(x.value.size for x in pieces) * np.finfo(FLOAT64).tiny
        radius = step.norm_of(x.radius for x in pieces) + np.sqrt(flushed)
        norms.append(Bounded(np.sqrt(squares), radius, FLOAT64))
    return norms
