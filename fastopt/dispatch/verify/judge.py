"""Judges some pieces of one span against the reference's step from the same stored state."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from fastopt.arrays.memory import on_host
from fastopt.backends.reference import step
from fastopt.backends.reference.pieces import Piece, Values
from fastopt.backends.spans import Extras, Span
from fastopt.errors import VerificationError
from fastopt.formats import int8, rounding
from fastopt.formats.dtypes import FLOAT16, FLOAT32, FLOAT64, INT8_CODES, wide_dtype

from .bounded import Bounded

NORM_TOLERANCE = 1e-5


def _read_clock(span: Span) -> tuple[int, list[float]]:
    steps, carried = on_host(span.clock)[0].item()
    return steps, carried.tolist()


def _gradient(piece: Piece) -> Bounded:
    """Its terms are summed in the kernel's arithmetic, and may cancel or overflow."""
    span, value = piece.span, piece.gradient()
    wide, own = wide_dtype(span.weights.dtype), wide_dtype(span.grad.dtype)  # type: ignore[union-attr]
    limits, tiny = np.finfo(min(wide, own)), float(np.finfo(min(wide, own)).tiny)
    if span.source is None:
        return Bounded(value, 0.5 * float(np.finfo(wide).eps) * np.abs(value) + tiny, wide)
    eps, has_products = float(np.finfo(wide).eps), "row_weights" in span.source.sides()
    if span.is_outer:  # which is multiplied out in its factors' arithmetic
        eps, has_products = float(limits.eps), True
    # A factor that flushes to zero takes its whole product with it.
    floor = tiny / eps if has_products else 0.0
    terms, size = piece.gradient(np.ones_like), piece.gradient(lambda x: np.abs(x) + floor)
    roundings = terms + has_products
    radius = (roundings - 0.5) * eps * size + terms * tiny
    is_finite = piece.gradient(lambda x: x * 0) == 0
    unknown = (roundings > 1) & (size > limits.max / 2) & is_finite
    radius[unknown] = np.inf
    return Bounded(np.where(unknown, 0, value), radius, wide)


def agree(norm: float, expected: float, budget: float) -> bool:
    if not math.isfinite(expected):
        return not math.isfinite(norm)
    return abs(norm - expected) <= budget or expected + budget == math.inf


def _storage_error(span: Span, name: str, values: np.ndarray) -> Any:
    """How far the storage format may move a value: to either neighbour."""
    dtype = (span.weights if name == "weights" else span.state[name]).dtype
    if dtype.itemsize > 2:
        return 0.0
    if name == "weights" and "low_bits" in span.state:
        return rounding.spacing(values, dtype) / 2**14 if dtype == FLOAT16 else 0.0
    if dtype != INT8_CODES:
        return rounding.spacing(values, dtype) + float(np.finfo(FLOAT32).tiny)
    top = int8.per_element(int8.per_block(np.nan_to_num(values)), values.size)
    signed = next(declared.signed for declared in span.rule.states if declared.name == name)
    return values / 8 + top * (2.0**-17 if signed else 2.0**-31) + 2.0**-122


class Before(NamedTuple):
    """What a step will read of one piece."""

    piece: Piece
    values: Values
    gradient: Bounded


class Judge:
    """It is made before the step. A subclass first judges what the whole tensor shares, and then
    lets the pieces be judged by the kernel's own result for that."""

    def __init__(self, span: Span, pieces: Sequence[Piece], extras: Extras, backend: str) -> None:
        self.span, self._extras, self._backend = span, extras, backend
        self.before = [Before(piece, piece.read(), _gradient(piece)) for piece in pieces]
        self.steps, self._carried = _read_clock(span)

    def compare(self, applied: bool, clip: float) -> bool:
        """Returns whether the guard must have held an element back."""
        any_held = applied and self.compare_step(self._moment(clip))
        for piece, old, _ in self.before:
            for name, values in () if applied else piece.read().items():
                self._compare_array(piece, name, values, old[name], 0.0)
            if self._extras.zero_grads and not self.span.is_outer:
                left = piece.gradient(lambda x: np.abs(np.nan_to_num(x, nan=1.0)))
                self._compare_array(piece, "the zeroed gradient", left, np.zeros_like(left), 0.0)
        self.require("the step count", _read_clock(self.span)[0], self.steps + applied)
        return any_held

    def _moment(self, clip: float) -> step.Moment:
        for *_, gradient in self.before:
            # Kernels flush a factor this small, although they split it in two.
            smallest = max(np.finfo(FLOAT64).tiny, float(np.finfo(gradient.dtype).tiny) * 2.0**-64)
            if clip / (self._extras.grad_scale or 1) < 2 * smallest:
                gradient.radius = gradient.radius + abs(gradient.value)
        return step.Moment(
            Bounded(self.steps + 1.0, 0.0, FLOAT64), self._carried, clip, self._extras
        )

    def compare_step(self, now: step.Moment) -> bool:
        return any([self.compare_piece(own, now) for own in self.before])

    def advance(self, own: Before, now: step.Moment, estimate: Any = None) -> tuple[Values, Any]:
        start = {name: Bounded.stored(x, own.gradient.dtype) for name, x in own.values.items()}
        return step.advance(self.span, start, own.gradient, now, estimate)

    def compare_piece(self, own: Before, now: step.Moment) -> bool:
        span, (piece, old, _), gradient = self.span, own, now.admit(own.gradient)
        found, (new, left) = piece.read(), self.advance(own._replace(gradient=gradient), now)
        start = {name: Bounded.stored(values, gradient.dtype) for name, values in old.items()}
        for (name, expected), kept in zip(left.carried.items(), _read_clock(span)[1], strict=False):
            if not math.isclose(kept, np.asarray(expected), rel_tol=1e-12, abs_tol=1e-300):
                self.fail(name, kept, np.asarray(expected))

        # Within rounding of overflow, keeping an element and moving it are both right.
        limit, finite = step.value_limit(span), np.isfinite(gradient.value)
        in_doubt = np.zeros_like(finite)
        for bounded in new.values():
            near_limit = ~(np.abs(bounded.value) + bounded.radius < limit)
            has_planes = near_limit.ndim > finite.ndim
            in_doubt |= finite & (near_limit.any(0) if has_planes else near_limit)

        held = step.guard(span, old, {name: x.value for name, x in new.items()}, gradient.value)
        for name, bounded in new.items():
            is_per_row = bounded.value.shape[-1] != finite.shape[-1]
            doubt = in_doubt.any(1, keepdims=True) if is_per_row else in_doubt
            value = np.where(held[name], old[name], bounded.value)
            radius = np.where(held[name], start[name].radius, bounded.radius)
            new[name] = Bounded(value, np.where(doubt, np.inf, radius), bounded.dtype)
        weights = new["weights"]
        if "ema" in old:
            new["ema"] = step.average(span, start["ema"], weights)

        for name, bounded in new.items():
            wanted = bounded.value
            if name == "weights":
                wanted = rounding.saturate(span.weights.dtype, wanted)
            if name in ("weights", "ema"):  # the guard leaves a weight that was out of range alone
                is_free = in_doubt & (np.abs(old["weights"]) >= limit) & np.isinf(found[name])
                wanted = np.where(is_free, found[name], wanted)
            budget = bounded.radius + _storage_error(span, name, np.abs(wanted) + bounded.radius)
            self._compare_array(piece, name, found[name], wanted, budget)
        if span.copy is not None:
            self._compare_copy(piece, weights)
        return bool((~finite).any())

    def _compare_copy(self, piece: Piece, weights: Bounded) -> None:
        found, limits = piece.read_array(piece.span.copy), ml_dtypes.finfo(piece.span.copy.dtype)  # type: ignore[union-attr]
        reach = np.abs(weights.value) + weights.radius
        flushed = float(np.finfo(FLOAT32).tiny) * (limits.bits < 64)
        floor = max(float(limits.smallest_subnormal), flushed)
        budget = weights.radius + reach * float(limits.eps) * 0.51 + floor
        overflowed = np.isinf(found) & ~(reach < float(limits.max))
        wanted = np.where(overflowed, found, weights.value)
        self._compare_array(piece, "the copy", found, wanted, budget)

    def _compare_array(
        self, piece: Piece, name: str, found: np.ndarray, wanted: np.ndarray, budget: Any
    ) -> None:
        close = np.isfinite(found) & ~(np.abs(found - wanted) > budget)
        right = close | (found == wanted) | (np.isnan(found) & np.isnan(wanted))
        if not right.all():
            at = int(np.argmin(right))
            per_value = max(piece.indices.size // found.size, 1)  # above 1 for a row's state
            index = piece.indices[at * per_value % piece.indices.size] // per_value
            self.fail(f"{name} at index {index}", found.flat[at], wanted.flat[at])

    def require(self, what: str, found: Any, wanted: Any) -> None:
        if found != wanted:
            self.fail(what, found, wanted)

    def fail(self, what: str, found: Any, wanted: Any) -> None:
        raise VerificationError(
            f"{self.span.rule.name} on the {self._backend} backend is wrong for {self.span.label}: "
            f"{what} is {found}, but the reference gives {wanted}"
        )
