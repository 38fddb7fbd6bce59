"""Judges a tensor's sums, and a matrix's factors, within their error bounds."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from fastopt.arrays.memory import memory_of
from fastopt.backends import sums
from fastopt.backends.reference import step
from fastopt.backends.reference.factors import Factors
from fastopt.backends.reference.pieces import Piece, Values
from fastopt.backends.spans import Extras, Span
from fastopt.formats.dtypes import FLOAT64
from fastopt.state.layout import FACTORS

from .bounded import UNDERFLOW, Bounded
from .judge import NORM_TOLERANCE, Before, Judge, agree


class SumsJudge(Judge):
    def __init__(
        self, span: Span, pieces: Sequence[Piece], extras: Extras, backend: str, has_all: bool
    ) -> None:
        """The sums themselves can only be judged if it `has_all` of the tensor's pieces."""
        super().__init__(span, pieces, extras, backend)
        self._has_all = has_all
        self._factors = self._old_factors = self._read_factors()

    def _read_factors(self) -> Factors | None:
        return Factors(self.span, self.steps + 1.0) if self.span.rule.is_factored else None

    def compare_step(self, now: step.Moment) -> bool:
        assert self.span.sums is not None
        now = now._replace(totals=memory_of(self.span.sums).take(self.span.sums, slice(sums.ROWS)))
        old = self._old_factors
        new = self._factors = self._read_factors()
        if self._has_all:
            is_spoilt = bool(old and new and self._compare_factors(old, new, now))
            self._compare_totals(now, is_spoilt)
        return super().compare_step(now)

    def advance(self, own: Before, now: step.Moment, estimate: Any = None) -> tuple[Values, Any]:
        if self._factors:
            estimate = self._factors.estimate(
                own.piece, partial(Bounded.stored, dtype=own.gradient.dtype)
            )
            # Kernels add up the mean of col_var one float64 at a time.
            estimate.radius += self._factors.width * np.finfo(FLOAT64).eps * estimate.value
        return super().advance(own, now, estimate)

    def _compare_factors(self, old: Factors, new: Factors, now: step.Moment) -> bool:
        """Returns whether a bad gradient must have left them as they were."""
        dtype, squares = self.before[0].gradient.dtype, []
        for piece, values, gradient in self.before:
            weights = Bounded.stored(values["weights"], dtype)
            squares.append((piece, step.conditioned(self.span, weights, gradient, now)[1]))
        lines = old.line_sums((piece, x.value) for piece, x in squares)
        radii, limits = old.line_sums((piece, x.radius) for piece, x in squares), np.finfo(dtype)
        is_spoilt = not old.in_range(lines)
        expected = old.values if is_spoilt else old.advanced(lines, old.height)
        for name, found, wanted, radius, terms in zip(
            FACTORS, new.values, expected, radii, (old.width, old.height), strict=True
        ):
            rounding = (terms + 4) * float(limits.eps) * wanted + UNDERFLOW * float(limits.tiny)
            budget = 0 if is_spoilt else radius / terms + rounding
            for at in np.flatnonzero(np.isnan(found) | (np.abs(found - wanted) > budget)):
                self.fail(f"{name} at index {at}", found[at], wanted[at])
        return is_spoilt

    def _compare_totals(self, now: step.Moment, is_spoilt: bool) -> None:
        self.require("the tensor's size", now.totals[sums.SIZE], self.span.weights.size)
        found = np.sqrt(now.totals[sums.SQUARES :])
        by_piece = [self.advance(own, now)[1].measured for own in self.before]
        measured = list(zip(*by_piece, strict=True))
        # The squares are float64, and may overflow or flush to zero.
        norms = [np.sqrt(sum(np.square(x.value).sum() for x in pieces)) for pieces in measured]
        flushed = math.sqrt(self.span.weights.size * np.finfo(FLOAT64).tiny)
        radii = [step.norm_of(x.radius for x in pieces) + flushed for pieces in measured]
        if is_spoilt or not np.isfinite(norms).all():
            self.require("the tensor's sums being finite", np.isfinite(found).all(), False)
        elif np.isfinite(radii).all():
            for norm, wanted, radius in zip(found, norms, radii, strict=False):
                if not agree(norm, wanted, radius + NORM_TOLERANCE * wanted):
                    self.fail("a norm over the tensor", norm, wanted)
