"""The kernel that sums the squares of gradients, in a fixed order.

Squares may overflow or underflow, so every sum is kept three times: of values scaled up, as they
are, and scaled down. Memory is the bound, so the extra arithmetic is hidden.
"""

import math
import operator
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from fastopt.backends.numba.primitives import (
    Real,
    bits_of,
    f32,
    like,
    minimum,
    record,
    scalar,
    sqrt,
)
from fastopt.backends.spans import Span
from fastopt.formats.dtypes import FLOAT64, wide_dtype

from . import records
from .access import ALIGNMENT, access, atomic_add, atomic_max, atomic_swap, word
from .gradients import gradient, place_in_row, sparse_row, team_of_thread
from .packs import Pack, each, fold
from .records import BLOCK_BYTES, GRAD, INDEX, LAST_RANK, NUMBER, RANK_BITS, SHARE, SIZE
from .threads import barrier, block, fence, never_inlined, shared_array, thread

Sums = tuple[Real, Real, Real]  # tiny, ordinary, huge
_SCALE = 2.0**600  # of float64 values in the outer sums

_load, _store = access(FLOAT64)[2:]


class Measured(NamedTuple):
    """What decides a measuring kernel's code."""

    grad: np.dtype
    walks_rows: bool  # those of a sparse gradient
    is_outer: bool = False

    @staticmethod
    def of(span: Span) -> "Measured":
        array = span.weights if span.grad is None else span.grad
        return Measured(array.dtype, span.is_sparse, span.is_outer)

    @property
    def width(self) -> int:
        return max(ALIGNMENT // self.grad.itemsize, 4)

    @property
    def name(self) -> str:
        return f"measure_{self.grad.name}{'_rows' * self.walks_rows}{'_outer' * self.is_outer}"


@scalar
def norm_of(tiny: float, ordinary: float, huge: float) -> float:
    if ordinary < 1 / _SCALE:
        return sqrt(tiny) / _SCALE
    return sqrt(ordinary) if ordinary < math.inf else sqrt(huge) * _SCALE


@scalar
def _square(x: Real, scale: Real) -> Real:
    return (x * scale) * (x * scale)


@scalar
def _add_squares(sums: Sums, g: Pack, scale: float) -> Sums:
    tiny, ordinary, huge = sums
    return (
        tiny + fold(operator.add, each(_square, (g, like(tiny, scale)))),
        ordinary + fold(operator.add, each(operator.mul, (g, g))),
        huge + fold(operator.add, each(_square, (g, like(tiny, 1 / scale)))),
    )


@scalar
def _in_float64(sums: Sums, scale: float) -> Sums:
    """float64 has the range for any float32 sum."""
    tiny, total, huge = np.float64(sums[0]), np.float64(sums[1]), np.float64(sums[2])
    if scale == _SCALE:
        return tiny, total, huge
    if total < 1 / scale:
        total = tiny / scale / scale
    elif total == math.inf:
        total = huge * scale * scale
    return total * _SCALE * _SCALE, total, total / _SCALE / _SCALE


@cache
def _finisher(threads: int) -> Callable[..., None]:
    shared = shared_array(3 * threads + 1, FLOAT64)

    @scalar
    def store_total(scratch: Any, sums: Sums, address: int) -> None:
        """Of the block's threads."""
        me = thread()
        scratch[3 * me], scratch[3 * me + 1], scratch[3 * me + 2] = sums
        barrier()
        if me < 3:
            total = np.float64(0)
            for i in range(me, 3 * threads, 3):
                total += scratch[i]
            _store(address, me, total)
            fence()
        barrier()

    @scalar
    def finish(header: int, index: int, slot: int, sums: Sums, scale: float) -> None:
        """Store this block's sums. The last block of all adds up those of the others."""
        never_inlined()
        h, scratch = record(header, records.HEADER), shared()
        status, own = h["status"], h["partials"] + 24 * slot
        store_total(scratch, _in_float64(sums, scale), own)
        if thread() == 0:
            # Should the step be refused, the span with the largest block is blamed.
            size = bits_of(f32(_load(own, 1))) if _load(own, 2) < math.inf else records.NOT_FINITE
            atomic_max(status + records.RIVAL, size << RANK_BITS | LAST_RANK - index)
            fence()
            scratch[3 * threads] = atomic_add(status + records.MEASURED, 1) + 1
        barrier()
        if scratch[3 * threads] == h["measuring_blocks"]:
            fence()
            tiny = ordinary = huge = np.float64(0)
            for i in range(3 * thread(), 3 * h["measuring_blocks"], 3 * threads):
                tiny += _load(h["partials"], i)
                ordinary += _load(h["partials"], i + 1)
                huge += _load(h["partials"], i + 2)
            store_total(scratch, (tiny, ordinary, huge), status + records.SUMS)
            if thread() == 0:
                atomic_swap(status + records.MEASURED, 0)
                atomic_swap(status + records.SUSPECT, atomic_swap(status + records.RIVAL, 0))

    return finish


def measure_kernel(kind: Measured, threads: int) -> Callable[..., None]:
    real, width, finish = wide_dtype(kind.grad), kind.width, _finisher(threads)
    read = gradient(kind.grad, kind.walks_rows, kind.is_outer, real, width).read
    scale, zero, tile = _SCALE if real == FLOAT64 else 2.0**80, real.type(0), threads * width

    def dense_sums(span: int, entry: int, aligned: bool) -> Sums:
        at, sums = word(entry, NUMBER) * word(entry, SHARE), (zero, zero, zero)
        end = minimum(at + word(entry, SHARE), word(span, SIZE))
        while aligned & (at + 2 * tile <= end):  # one load at a time would leave memory idle
            a = read(span, (at + thread() * width, 1, width, True), 0, (0, 0))
            b = read(span, (at + tile + thread() * width, 1, width, True), 0, (0, 0))
            sums = _add_squares(_add_squares(sums, a, scale), b, scale)
            at += 2 * tile
        for first in range(at + thread(), end, tile):
            place = first, threads, (end - first + threads - 1) // threads, False
            sums = _add_squares(sums, read(span, place, 0, (0, 0)), scale)
        return sums

    def sparse_sums(span: int, entry: int, aligned: bool) -> Sums:
        row_width, sums = word(span, records.ROW_WIDTH), (zero, zero, zero)
        aligned &= row_width % width == 0
        lane, first, step = team_of_thread(entry, threads)
        for distinct in range(first, word(span, records.ROW_COUNT), step):
            row, sources = sparse_row(span, distinct)
            for column in range(lane * width, row_width, word(entry, SHARE) * width):
                place = place_in_row(row, column, row_width, width, aligned)
                sums = _add_squares(sums, read(span, place, row, sources), scale)
        return sums

    sums_of = scalar(sparse_sums if kind.walks_rows else dense_sums)

    def measure(header: int, blocks: int, first_slot: int) -> None:
        entry = blocks + BLOCK_BYTES * block()
        span = word(header, records.SPANS) + records.SPAN_BYTES * word(entry, INDEX)
        sums = zero, zero, zero
        if word(span, GRAD):
            sums = sums_of(span, entry, word(span, GRAD) & ALIGNMENT - 1 == 0)
        finish(header, word(entry, INDEX), first_slot + block(), sums, scale)

    return measure
