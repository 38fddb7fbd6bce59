"""The kernel that fills a span's `sums` before its update. Each launch runs one stage."""

import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from fastopt.backends import spans, sums
from fastopt.backends.numba import factors
from fastopt.backends.numba.element import needs_conditioning
from fastopt.backends.numba.factors import rows_of_band, scratch_of
from fastopt.backends.numba.primitives import head, minimum, record, scalar
from fastopt.backends.sums import BAND_ROWS, CHUNK
from fastopt.backends.table import PARAM
from fastopt.formats.dtypes import FLOAT64, MAX_STATES

from . import prepare, records, storage
from .access import Place, access, word
from .estimates import estimates
from .gradients import gradient
from .packs import each, fold
from .records import INDEX, NUMBER, SIBLINGS
from .threads import WARP, barrier, block, shared_array, team_sum, thread
from .update import Kind, conditioned_pack

# A block for each band; some for the columns; one; one for each chunk; and one.
BANDS, COLUMNS, FACTORS, CHUNKS, TOTALS = range(5)

_load, _store = access(FLOAT64)[2:]


@scalar
def _square(x: Any) -> Any:
    return np.float64(x) * np.float64(x)


@scalar
def _block_total(x: float, scratch: Any, threads: int) -> float:
    """Every thread gets it."""
    total = team_sum(x, WARP)
    barrier()
    if thread() % WARP == 0:
        scratch[thread() // WARP] = total
    barrier()
    total = np.float64(0)
    for warp in range(threads // WARP):
        total += scratch[warp]
    return total


def _reader(kind: Kind) -> Callable[..., Any]:
    read_weights = storage.weights(kind, kind.width).read
    read_gradient = gradient(kind.grad, False, kind.is_outer, kind.real, kind.width).read

    @scalar
    def read_conditioned(span: int, place: Place, k: Any) -> Any:
        g = read_gradient(span, place, 0, (0, 0))
        return conditioned_pack(k, g, read_weights(span, place)) if needs_conditioning(k) else g

    return read_conditioned


def _factor_stages(kind: Kind, threads: int) -> Callable[..., None]:
    real, width, read, limit = kind.real, kind.width, _reader(kind), kind.limits[0]
    sum_columns, in_range, advance_columns, advance_rows = factors.lines(real)
    _, store, _, store_one = access(real, width)
    zeros, factoring, warps = storage.lanes(real, width).zeros, kind.code.factoring, threads // WARP

    @scalar
    def sum_band(span: int, band: int, k: Any, aligned: bool, scratch: Any) -> None:
        """Each thread goes down its own columns, and each warp keeps its share of every row."""
        p, lane, warp = record(span, PARAM), thread() % WARP, thread() // WARP
        (first, count), (_, rows_at, bands_at) = rows_of_band(p, band), scratch_of(p)
        columns = p["matrix_columns"]
        for i in range(count if lane == 0 else 0):
            scratch[warp * BAND_ROWS + i] = 0
        for start in range(warp * WARP * width, columns, threads * width):
            column, totals = start + lane * width, zeros
            present = minimum(columns - column, width)
            is_wide = aligned & (columns % width == 0) & (present > 0)
            for i in range(count):
                g = read(span, ((first + i) * columns + column, 1, present, is_wide), k)
                squares = each(operator.mul, (g, g))
                totals = each(operator.add, (totals, squares))
                share = team_sum(fold(operator.add, squares), WARP)
                if lane == 0:
                    scratch[warp * BAND_ROWS + i] += share
            store(bands_at, (band * columns + column, 1, present, False), totals)
        barrier()
        for i in range(thread(), count, threads):
            total = np.float64(0)
            for other in range(warps):
                total += scratch[other * BAND_ROWS + i]
            store_one(rows_at, first + i, total)

    @scalar
    def advance_factors(span: int, scratch: Any) -> None:
        p = record(span, PARAM)
        if p["matrix_columns"] == 0 or _load(p["sums"], sums.ROWS) == 0:
            return
        if _block_total(0.0 if in_range(p, limit, thread(), threads) else 1.0, scratch, threads):
            _store(p["sums"], sums.ROWS, math.nan)
            return
        t = np.float64(record(p["clock"], spans.CLOCK)["step"] + 1)
        beta, least_mean = factoring(record(p["rule"], spans.RULE), t, 2 / limit)
        advance_columns(p, beta, thread(), threads)
        barrier()
        advance_rows(p, beta, least_mean, thread(), threads)

    @scalar
    def run(stage: int, span: int, entry: int, k: Any, aligned: bool, scratch: Any) -> None:
        if stage == COLUMNS:
            first = word(entry, NUMBER) * threads + thread()
            sum_columns(record(span, PARAM), first, word(entry, SIBLINGS) * threads)
        elif stage == FACTORS:
            advance_factors(span, scratch)
        elif word(span, records.SIZE):
            sum_band(span, word(entry, NUMBER), k, aligned, scratch)

    return run


def sums_kernel(kind: Kind, threads: int) -> Callable[..., None]:
    real, width, is_factored, read = kind.real, kind.width, kind.is_factored, _reader(kind)
    prepare_block = prepare.preparer(kind.code, kind.limits, updates=False)
    run_factor_stage = _factor_stages(kind, threads)
    count, measure = kind.code.constant_count, kind.code.measure
    read_weights, read_estimates = storage.weights(kind, width).read, estimates(real, width)
    read0, read1, read2, read3 = (storage.state(kind, i, width).read for i in range(MAX_STATES))
    only_present = storage.lanes(real, width).only_present
    shared_constants = shared_array(count + 2, real)
    shared_facts = shared_array(prepare.FACTS, np.dtype(np.int32))
    shared_scratch = shared_array((threads // WARP + 1) * BAND_ROWS, FLOAT64)

    @scalar
    def sum_chunk(span: int, chunk: int, k: Any, aligned: bool) -> tuple[float, float]:
        first, second = np.float64(0), np.float64(0)
        end = minimum((chunk + 1) * CHUNK, word(span, records.SIZE))
        for at in range(chunk * CHUNK + thread() * width, end, threads * width):
            place = at, 1, minimum(end - at, width), aligned & (at + width <= end)
            w, g = read_weights(span, place), read(span, place, k)
            state = read0(span, place), read1(span, place), read2(span, place), read3(span, place)
            g2 = read_estimates(span, place) if is_factored else each(operator.mul, (g, g))
            a, b = each(measure, (k, w, g, g2, state))
            first += fold(operator.add, each(_square, (only_present(a, place),)))
            second += fold(operator.add, each(_square, (only_present(b, place),)))
        return first, second

    @scalar
    def add_up_chunks(p: Any) -> tuple[float, float]:
        chunks_at, first = scratch_of(p)[0], _load(p["sums"], sums.ROWS) * 0  # a NaN passes on
        second = np.float64(0)
        for chunk in range(thread(), (p["size"] + CHUNK - 1) // CHUNK, threads):
            first += _load(chunks_at, 2 * chunk)
            second += _load(chunks_at, 2 * chunk + 1)
        return first, second

    def sum_tensors(header: int, blocks: int, stage: int) -> None:
        entry = blocks + records.BLOCK_BYTES * block()
        span = word(header, records.SPANS) + records.SPAN_BYTES * word(entry, INDEX)
        constants, facts, scratch = shared_constants(), shared_facts(), shared_scratch()
        if thread() == 0:
            prepare_block(header, entry, span, 0, False, constants, facts)
        barrier()
        if facts[prepare.ACTION] != prepare.UPDATE:
            return
        p, k, aligned = record(span, PARAM), head(constants, count), facts[prepare.ALIGNED] != 0
        if is_factored:  # noqa: SIM102 (Numba prunes only a bare constant)
            if stage < CHUNKS:
                run_factor_stage(stage, span, entry, k, aligned, scratch)
                return
        if stage == CHUNKS:
            first, second = sum_chunk(span, word(entry, NUMBER), k, aligned)
            out = scratch_of(p)[0] + 16 * word(entry, NUMBER)
        else:
            (first, second), out = add_up_chunks(p), p["sums"] + 8 * sums.SQUARES
        first, second = (
            _block_total(first, scratch, threads),
            _block_total(second, scratch, threads),
        )
        if thread() == 0 and (p["size"] or stage == TOTALS):
            _store(out, 0, first)
            _store(out, 1, second)
            _store(p["sums"], sums.SIZE, p["size"])

    return sum_tensors
