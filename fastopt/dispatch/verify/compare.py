"""Compares one real step with the reference's step from the same stored state."""

import math
import random
from collections.abc import Sequence
from functools import partial
from typing import Any

import ml_dtypes
import numpy as np

from fastopt.arrays.memory import memory_of, on_host
from fastopt.backends import sums
from fastopt.backends.plan import Plan
from fastopt.backends.reference import muon, step
from fastopt.backends.reference.factors import Factors
from fastopt.backends.reference.pieces import Piece, Pieces, Values
from fastopt.backends.spans import Extras, Outcome, Span
from fastopt.errors import VerificationError
from fastopt.formats import int8, rounding
from fastopt.formats.dtypes import BLOCK, FLOAT16, FLOAT32, FLOAT64, INT8_CODES, wide_dtype
from fastopt.rules import Muon
from fastopt.state.layout import FACTORS

from .bounded import Bounded
from .orthogonal import as_matrix, expected_direction
from .statistics import expected_factors, expected_norms

SAMPLES = 4  # blocks or rows that "sample" compares in each step
NORM_TOLERANCE = 1e-5

_sampler = random.Random()  # its own, to leave the host's random state alone


def _sample(spans: Sequence[Span]) -> list[Piece]:
    choices = [Pieces(span, BLOCK) for span in spans]
    if not any(choices):
        return []
    chosen = _sampler.choices(choices, weights=[len(pieces) for pieces in choices], k=SAMPLES)
    # Tails are where kernels go wrong, so one sample is always a last piece.
    tail = chosen.pop()
    found = [tail[len(tail) - 1], *(pieces[_sampler.randrange(len(pieces))] for pieces in chosen)]
    # Muon can only be judged on a whole matrix, which is slow, so one is enough.
    matrices = [piece.span for piece in found if piece.span.rule.orthogonalises]
    found = [piece for piece in found if not piece.span.rule.orthogonalises]
    return found + [piece for span in matrices[:1] for piece in Pieces(span)]


def _read_clock(span: Span) -> tuple[int, list[float]]:
    steps, carried = on_host(span.clock)[0].item()
    return steps, carried.tolist()


def _gradient(piece: Piece) -> Bounded:
    """Duplicate rows are summed in the kernel's arithmetic, and may cancel or overflow."""
    wide, stored = wide_dtype(piece.span.weights.dtype), piece.stored_gradient()
    terms, size = piece.merge(np.ones_like(stored)), piece.merge(np.abs(stored))
    limits = np.finfo(min(wide, wide_dtype(piece.span.grad.dtype)))  # type: ignore[union-attr]
    radius = (terms - 0.5) * float(np.finfo(wide).eps) * size + terms * float(limits.tiny)
    unknown = (terms > 1) & (size > limits.max / 2) & (piece.merge(stored * 0) == 0)  # all finite
    radius[unknown] = np.inf
    return Bounded(np.where(unknown, 0, piece.merge(stored)), radius, wide)


def _norm_coarseness(span: Span) -> float:
    """The norm sums duplicates in the gradient's arithmetic, which may be the narrower one."""
    narrower = span.rows is not None and span.grad.dtype != span.weights.dtype == FLOAT64  # type: ignore[union-attr]
    return float(np.finfo(FLOAT32).eps / np.finfo(FLOAT64).eps) if narrower else 1.0


def _agree(norm: float, expected: float, budget: float) -> bool:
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


class Check:
    """Copies what a step will read, so that `compare` can judge the step afterwards."""

    @np.errstate(all="ignore")
    def __init__(
        self,
        spans: Sequence[Span],
        extras: Extras,
        backend: str,
        full: bool,
        copies: int = 1,
        whole: bool = True,
    ) -> None:
        """The step may be on several `copies` of these spans, which all count in its norm. A
        tensor's statistics are judged under `full`, unless the spans are not `whole` but shards."""
        self._spans, self._extras, self._backend, self._full = spans, extras, backend, full
        self._copies = copies
        pieces = [piece for span in spans for piece in Pieces(span)] if full else _sample(spans)
        self._before = [(piece, piece.read(), _gradient(piece)) for piece in pieces]
        self._clocks = {id(piece.span): _read_clock(piece.span) for piece in pieces}
        self._summed: dict[int, list[tuple[Piece, Values, Bounded]]] = {}
        for before in self._before if full and whole else ():
            if before[0].span.rule.sums_tensor:
                self._summed.setdefault(id(before[0].span), []).append(before)
        self._old_factors = self._read_factors()
        self._matrices: dict[int, list[tuple[Piece, Values, Bounded]]] = {}  # by a span's position
        positions = {id(span): position for position, span in enumerate(spans)}
        for before in self._before:
            if before[0].span.rule.orthogonalises:
                self._matrices.setdefault(positions[id(before[0].span)], []).append(before)
        self._directions: dict[int, np.ndarray | None] = {}

    def watch(self, plan: Plan) -> None:
        """Call it before the step, if any span follows Muon."""
        self._watched = plan.watch(self._matrices)

    def _read_factors(self) -> dict[int, Factors]:
        spans = (x for x in self._spans if id(x) in self._clocks and x.rule.is_factored)
        return {id(span): Factors(span, self._clocks[id(span)][0] + 1.0) for span in spans}

    @np.errstate(all="ignore")
    def compare(self, outcome: Outcome) -> None:
        _, norm, applied, culprit = outcome
        if self._extras.needs_norm:
            self._compare_norm(norm)
        refused = step.is_refused(norm, self._extras, self._spans)
        self._require(self._spans[0], "the verdict 'applied'", applied, not refused)
        clip, any_held = step.clip_factor(norm, self._extras), False
        self._factors = self._read_factors()
        for *_, gradient in self._before:
            # Kernels flush a factor this small, although they split it in two.
            smallest = max(np.finfo(FLOAT64).tiny, float(np.finfo(gradient.dtype).tiny) * 2.0**-64)
            if clip / (self._extras.grad_scale or 1) < 2 * smallest:
                gradient.radius = gradient.radius + abs(gradient.value)
        for before in self._summed.values() if applied else ():
            self._compare_statistics(before, clip)
        for position, before in self._matrices.items() if applied else ():
            direction = self._judge_direction(before, self._watched[position], clip)
            self._directions[id(self._spans[position])] = direction
        for piece, old, gradient in self._before:
            if applied:
                any_held |= self._compare_piece(piece, old, gradient, clip)
            else:
                for name, values in piece.read().items():
                    self._compare_array(piece, name, values, old[name], 0.0)
            if self._extras.zero_grads:
                left = piece.merge(np.abs(piece.stored_gradient()))
                self._compare_array(piece, "the zeroed gradient", left, np.zeros_like(left), 0.0)
            steps = self._clocks[id(piece.span)][0] + applied
            self._require(piece.span, "the step count", _read_clock(piece.span)[0], steps)
        if any_held:
            self._require(self._spans[0], "the report of a bad gradient", culprit is not None, True)

    def _compare_norm(self, norm: float | None) -> None:
        given, scale = self._extras.squared_norm, self._extras.grad_scale or 1
        if given is None and not self._full:
            return
        before = self._before * self._copies
        expected = step.norm_of(x.value for *_, x in before) if given is None else math.sqrt(given)
        radius = step.norm_of(x.radius * _norm_coarseness(piece.span) for piece, _, x in before)
        expected /= scale
        budget = NORM_TOLERANCE * expected + radius / scale + np.finfo(FLOAT64).tiny
        if norm is None or not _agree(norm, expected, budget):
            self._fail(self._spans[0], "the gradient norm", norm, expected)

    def _moment(self, span: Span, clip: float) -> step.Moment:
        """With the kernel's own totals, which are judged apart."""
        steps, carried = self._clocks[id(span)]
        now = step.Moment(Bounded(steps + 1.0, 0.0, FLOAT64), carried, clip, self._extras)
        if span.sums is None:
            return now
        return now._replace(totals=memory_of(span.sums).take(span.sums, slice(0, sums.ROWS)))

    def _advance(
        self, piece: Piece, old: Values, gradient: Bounded, now: step.Moment
    ) -> tuple[Values, Any]:
        stored = partial(Bounded.stored, dtype=gradient.dtype)
        factors = self._factors.get(id(piece.span))
        start = {name: stored(values) for name, values in old.items()}
        return step.advance(
            piece.span, start, gradient, now, factors and factors.estimate(piece, stored)
        )

    def _compare_statistics(self, before: list[tuple[Piece, Values, Bounded]], clip: float) -> None:
        span, is_spoilt = before[0][0].span, False
        now = self._moment(span, clip)
        if old_factors := self._old_factors.get(id(span)):
            expected, is_spoilt = expected_factors(old_factors, before, now)
            for name, found, wanted in zip(
                FACTORS, self._factors[id(span)].values, expected, strict=True
            ):
                if (
                    wrong := np.isnan(found) | (np.abs(found - wanted.value) > wanted.radius)
                ).any():
                    at = int(np.argmax(wrong))
                    self._fail(span, f"{name} at index {at}", found[at], wanted.value[at])
        norms = expected_norms([self._advance(*own, now)[1].measured for own in before])
        self._require(span, "the tensor's size", now.totals[sums.SIZE], span.weights.size)
        found_norms = np.sqrt(now.totals[sums.SQUARES :])
        if is_spoilt or not all(math.isfinite(x.value) for x in norms):
            self._require(
                span, "the tensor's sums being finite", np.isfinite(found_norms).all(), False
            )
        elif all(math.isfinite(x.radius) for x in norms):
            for norm, wanted in zip(found_norms, norms, strict=False):
                if not _agree(norm, wanted.value, wanted.radius + NORM_TOLERANCE * wanted.value):
                    self._fail(span, "a norm over the tensor", norm, wanted.value)

    def _judge_direction(
        self, before: list[tuple[Piece, Values, Bounded]], found: np.ndarray, clip: float
    ) -> np.ndarray | None:
        """Returns Muon's sX, by which the weights are then judged as tightly as any rule's. None
        means that the iteration has overflowed, which leaves nothing to judge them by."""
        span, x = before[0][0].span, found.astype(FLOAT64)
        now, rule = self._moment(span, clip)._replace(totals=np.zeros(())), span.rule
        assert isinstance(rule, Muon)
        conditioned = [step.conditioned(span, 0, grad.value, now)[0] for *_, grad in before]
        # How near the gradient is to the size from which its matrix stays put.
        excess = step.norm_of(conditioned) / (
            2.0**511 if span.weights.dtype == FLOAT64 else 2.0**63
        )
        if not excess < 1.01:
            self._require(span, "the matrix staying put", bool(np.isnan(x).all()), True)
            return x
        if not span.whole:
            pieces = [self._advance(*own, now)[1].measured[0] for own in before]
            wanted, budget = expected_direction(span, pieces, found.dtype)
            distance = float(np.linalg.norm(as_matrix(span, x) - wanted))
            if not distance <= budget and budget < math.inf and excess < 0.99:
                self._fail(span, "the distance of X", distance, f"at most {budget}")
        return muon.scaled(rule, x, (span.whole or span).shape) if np.isfinite(x).all() else None

    def _compare_piece(self, piece: Piece, old: Values, gradient: Bounded, clip: float) -> bool:
        """Returns whether the guard must have held an element back."""
        span, found, now = piece.span, piece.read(), self._moment(piece.span, clip)
        if span.rule.orthogonalises:
            if (direction := self._directions[id(span)]) is None:
                return False
            now = now._replace(totals=direction[piece.elements])
        gradient = now.admit(gradient)
        new, left = self._advance(piece, old, gradient, now)
        if span.rule.orthogonalises:  # whose ηλ reaches the kernels as (ηs)(λ / s), in float64
            decay = np.abs(span.group.lr * span.rule.weight_decay * old["weights"])
            new["weights"].radius = new["weights"].radius + 2 * np.finfo(FLOAT64).eps * decay
        start = {name: Bounded.stored(values, gradient.dtype) for name, values in old.items()}
        for (name, expected), kept in zip(left.carried.items(), _read_clock(span)[1], strict=False):
            if not math.isclose(kept, np.asarray(expected), rel_tol=1e-12, abs_tol=1e-300):
                self._fail(span, name, kept, np.asarray(expected))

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
            self._fail(piece.span, f"{name} at index {index}", found.flat[at], wanted.flat[at])

    def _require(self, span: Span, what: str, found: Any, wanted: Any) -> None:
        if found != wanted:
            self._fail(span, what, found, wanted)

    def _fail(self, span: Span, what: str, found: Any, wanted: Any) -> None:
        raise VerificationError(
            f"{span.rule.name} on the {self._backend} backend is wrong for {span.label}: "
            f"{what} is {found}, but the reference gives {wanted}"
        )
