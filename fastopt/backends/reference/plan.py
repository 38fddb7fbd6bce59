"""The reference as a backend."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from fastopt.arrays.gradients import Masked
from fastopt.arrays.memory import Array
from fastopt.backends import plan, sums
from fastopt.backends.spans import Outcome, Span
from fastopt.formats import rounding
from fastopt.formats.dtypes import MAX_STATES, wide_dtype
from fastopt.state.layout import FACTORS

from .factors import Factors
from .pieces import Piece, Pieces, Values
from .step import (
    Moment,
    advance,
    average,
    clip_factor,
    conditioned,
    gradient_norm,
    guard,
    is_refused,
)


def describe() -> str:
    return "the float64 reference"


class Plan(plan.Plan):
    def __init__(self, spans: Sequence[Span], counter: Array) -> None:
        self._spans, self._counter = spans, counter
        self.sums = [span.sums for span in spans]
        self._row_sums: dict[int, np.ndarray] = {}  # by a span's id, between two phases

    @np.errstate(all="ignore")
    def squared_norm(self) -> float:
        return float(np.square(gradient_norm(self._spans)))

    @np.errstate(all="ignore")
    def step(self) -> Outcome:
        extras, norm = self.extras, None
        if extras.needs_norm:
            given = extras.squared_norm
            norm = gradient_norm(self._spans) if given is None else math.sqrt(given)
            norm /= extras.grad_scale or 1
        refused = is_refused(norm, extras, self._spans)
        active = [(i, span) for i, span in enumerate(self._spans) if span.grad is not None]
        clip = clip_factor(norm, extras)
        for _, span in () if refused else active:
            if span.rule.is_factored and self._has_phase(sums.SUM_COLUMNS):
                self._sum_lines(span, clip)
            if span.rule.sums_tensor and self._has_phase(sums.SUM_TENSORS):
                self._sum_tensor(span, clip)
        if not self._has_phase(sums.UPDATE):
            return int(self._counter[0]), norm, False, None
        culprits = [self._worst_span()] if refused and not extras.skip_nonfinite else []
        if not refused:
            culprits = [i for i, span in active if self._update(span, clip)]
            self._counter += extras.counted
        for _, span in active if extras.zero_grads else ():
            _zero_gradient(span)
        return int(self._counter[0]), norm, not refused, min(culprits, default=None)

    def _worst_span(self) -> int:
        norms = np.array([gradient_norm([span]) for span in self._spans])
        if not np.isfinite(norms).all():
            return int(np.argmin(np.isfinite(norms)))
        return int(np.argmax(norms)) if self.extras.squared_norm is None else -1

    def _has_phase(self, phase: int) -> bool:
        return self.extras.phase in (sums.WHOLE_STEP, phase)

    def _moment(self, span: Span, clip: float) -> Moment:
        steps, carried = span.clock[0].item()
        # A NumPy scalar divides by zero as kernels do.
        return Moment(np.float64(steps + 1), carried.tolist(), clip, self.extras)

    def _sum_lines(self, span: Span, clip: float) -> None:
        assert span.sums is not None
        now = self._moment(span, clip)
        factors = Factors(span, now.t)
        self._row_sums[span.id], columns = factors.line_sums(
            (piece, conditioned(span, old["weights"], grad, now)[1])
            for piece, old, grad in _contents(span)
        )
        span.sums[sums.ROWS : sums.COLUMNS + columns.size] = factors.height, *columns

    def _sum_tensor(self, span: Span, clip: float) -> None:
        assert span.sums is not None
        now, totals = self._moment(span, clip), span.sums[: sums.ROWS]
        totals[:] = span.weights.size, 0, 0
        if span.rule.is_factored and not self._advance_factors(span, Factors(span, now.t)):
            totals[sums.SQUARES :] = np.nan
        factors = Factors(span, now.t) if span.rule.is_factored else None
        for piece, old, grad in _contents(span):
            _, left = advance(span, old, grad, now, factors and factors.estimate(piece))
            for i, values in enumerate(left.measured):
                totals[sums.SQUARES + i] += np.square(values).sum()

    def _advance_factors(self, span: Span, factors: Factors) -> bool:
        """Returns False, and leaves them as they are, if their sums show a bad gradient."""
        assert span.sums is not None
        height, columns = span.sums[sums.ROWS], span.sums[sums.COLUMNS :]
        lines = [self._row_sums.pop(span.id), columns[: span.state["col_var"].size]]
        if height and factors.width and factors.in_range(lines):
            for name, values in zip(FACTORS, factors.advanced(lines, height), strict=True):
                span.state[name][:] = _flushed(span, values)
        return factors.in_range(lines)

    def _update(self, span: Span, clip: float) -> bool:
        """Returns whether the guard held any element back."""
        now, seed, any_held = self._moment(span, clip), self.extras.seed, False
        step = int(span.clock["step"][0]) + 1
        if span.sums is not None:
            now = now._replace(totals=span.sums[: sums.ROWS])
        factors = Factors(span, now.t) if span.rule.is_factored else None
        noise = rounding.noise(seed, span.id, step, np.zeros(1), MAX_STATES)[0] - 0.5
        for piece, old, grad in _contents(span):
            grad = now.admit(grad)
            new, _ = advance(span, old, grad, now, factors and factors.estimate(piece))
            for name, held in guard(span, old, new, grad).items():
                any_held |= bool(held.any())
                new[name] = np.where(held, old[name], _flushed(span, new[name]))
            if "ema" in old:
                new["ema"] = average(span, old["ema"], new["weights"], noise)
            piece.write(new, seed, step)
        if span.rule.carried:  # which advance even when no row is touched
            empty = np.zeros((0, 1))
            _, left = advance(span, dict.fromkeys(("weights", *span.state), empty), empty, now)
            span.clock["carried"][0, : len(left.carried)] = list(left.carried.values())
        span.clock["step"] = step
        return any_held


def _zero_gradient(span: Span) -> None:
    assert span.grad is not None
    if isinstance(span.source, Masked):
        span.grad.reshape(span.source.mask.size, span.row_width)[span.source.mask] = 0
    elif not span.is_outer:
        span.grad[...] = 0


def _contents(span: Span) -> Iterator[tuple[Piece, Values, np.ndarray]]:
    for piece in Pieces(span):
        yield piece, piece.read(), piece.gradient()


def _flushed(span: Span, values: np.ndarray) -> np.ndarray:
    return np.where(np.abs(values) < np.finfo(wide_dtype(span.weights.dtype)).tiny, 0, values)
