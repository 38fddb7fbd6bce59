"""The CPU's passes for rules that sum over a tensor. As in csrc/step.c, they run in waves.

They take a tile at a time in any storage, so that the order of a sum does not depend on that.
"""

import math
from typing import Any

import numpy as np

from fastopt.backends.spans import CLOCK, RULE
from fastopt.backends.sums import CHUNK, ROWS, SIZE, SQUARES, SUM_COLUMNS, SUM_TENSORS, UPDATE

from . import factors
from .compiler import kernel
from .element import Element, has_phase
from .factors import rows_of_band, scratch_of
from .native import add_in_any_order, call, inlined, pointer
from .primitives import record
from .records import FRAME, GRAD, JOB, SPAN, STAGES, WEIGHTS
from .runs import TILE, conditioned, decode_tile, memset, prepare, read, stream

_WAVE = 1 << 15  # elements for each thread


def factor_stages(element: Element, real: np.dtype) -> dict[str, int]:
    """The STAGES that only a factored rule has."""
    add_up, in_range, advance_columns, advance_rows = factors.lines(real)
    factoring, zero, size = element.factoring, real.type(0), real.itemsize

    def sum_lines(row_at: int, columns_at: int, grads_at: int, n: int) -> int:
        columns, grads, total = pointer(columns_at, real), pointer(grads_at, real), zero
        for i in range(n):
            square = grads[i] * grads[i]
            columns[i] += square
            total = add_in_any_order(total, square)
        pointer(row_at, real)[0] += total
        return 0

    def sum_columns(span: int) -> int:
        add_up(record(span, SPAN), 0, 1)
        return 0

    def advance_factors(span: int) -> int:
        p = record(span, SPAN)
        totals, limit = pointer(p.sums, np.float64), record(p.stages, STAGES).limits[0]
        if p.matrix_columns == 0 or totals[ROWS] == 0:
            return 0
        if not in_range(p, limit, 0, 1):
            totals[ROWS] = math.nan
            return 0
        t = record(p.clock, CLOCK).step + 1.0
        beta, least_mean = factoring(record(p.rule, RULE), t, 2 / limit)
        advance_columns(p, beta, 0, 1)
        advance_rows(p, beta, least_mean, 0, 1)
        return 0

    def estimate(out_at: int, span: int, at: int, n: int) -> int:
        p = record(span, SPAN)
        width, (_, rows_at, columns_at) = p.matrix_columns, scratch_of(p)
        row, column = divmod(at, width)
        while n > 0:
            run, first = min(n, width - column), row // p.matrix_rows * width + column
            out, columns = pointer(out_at, real), pointer(columns_at + size * first, real)
            factor = pointer(rows_at, real)[row]
            for i in range(run):
                out[i] = factor * columns[i]
            out_at, n, row, column = out_at + size * run, n - run, row + 1, 0
        return 0

    shared: Any = sum_lines, sum_columns, estimate
    own = {"advance_factors": kernel(advance_factors, element.name).address}
    return own | {function.__name__: kernel(function, real).address for function in shared}


def sum_bands(frame: int, job_at: int, task_at: int, span: int, begin: int, end: int) -> int:
    p = record(span, SPAN)
    stages, width = record(p.stages, STAGES), p.matrix_columns
    _, rows_at, bands_at = scratch_of(p)
    size = stages.real_size
    prepare(frame, record(job_at, JOB), p, stages, 0)
    is_conditioned = record(frame, FRAME).conditioned
    for band in range(begin, end):
        (first, count), columns_at = rows_of_band(p, band), bands_at + size * band * width
        memset(columns_at, 0, size * width)
        memset(rows_at + size * first, 0, size * count)
        for row in range(first, first + count):
            for column in range(0, width, TILE):
                at, n = row * width + column, min(TILE, width - column)
                w = read(stream(frame, WEIGHTS), at, n) if is_conditioned else 0
                g = conditioned(frame, stages, read(stream(frame, GRAD), at, n), w, n)
                call(stages.sum_lines, rows_at + size * row, columns_at + size * column, g, n)
    return 0


def sum_chunks(frame: int, job_at: int, task_at: int, span: int, begin: int, end: int) -> int:
    x, p = record(frame, FRAME), record(span, SPAN)
    stages, out = record(p.stages, STAGES), pointer(scratch_of(p)[0], np.float64)
    prepare(frame, record(job_at, JOB), p, stages, 0)
    for start in range(begin, end, CHUNK):
        x.squares[0] = x.squares[1] = 0.0
        for at in range(start, min(start + CHUNK, end), TILE):
            n = min(TILE, end - at)
            w = decode_tile(frame, p, stages, at, n)
            g = conditioned(frame, stages, read(stream(frame, GRAD), at, n), w, n)
            call(stages.sum_elements, frame, w, g, n)
        out[start // CHUNK * 2], out[start // CHUNK * 2 + 1] = x.squares[0], x.squares[1]
    return 0


@inlined
def _add_up_chunks(p: Any) -> None:
    totals, chunks = pointer(p.sums, np.float64), pointer(scratch_of(p)[0], np.float64)
    totals[SIZE] = p.size
    totals[SQUARES] = totals[SQUARES + 1] = totals[ROWS] * 0  # which passes a NaN on
    for i in range(2 * ((p.size + CHUNK - 1) // CHUNK)):
        totals[SQUARES + (i & 1)] += chunks[i]


@inlined
def _run_passes(job: Any, begin: int, end: int) -> None:
    if job.sum_bands and has_phase(job, SUM_COLUMNS):
        call(job.run_pass, job, begin, end, job.sum_bands)
        for i in range(begin, end):
            p = record(job.spans, SPAN, i)
            if p.grad and record(p.stages, STAGES).estimate:
                call(record(p.stages, STAGES).sum_columns, p)
    if has_phase(job, SUM_TENSORS):
        for i in range(begin, end):
            p = record(job.spans, SPAN, i)
            if p.grad and record(p.stages, STAGES).estimate:
                call(record(p.stages, STAGES).advance_factors, p)
        call(job.run_pass, job, begin, end, job.sum_chunks)
        for i in range(begin, end):
            p = record(job.spans, SPAN, i)
            if p.grad and p.sums:
                _add_up_chunks(p)
    if has_phase(job, UPDATE):
        call(job.run_pass, job, begin, end, job.update)


def sum_and_update(job_at: int) -> int:
    job, begin, size = record(job_at, JOB), 0, 0
    for i in range(job.count):
        p = record(job.spans, SPAN, i)
        size += p.size if p.grad else 0
        if size >= _WAVE * job.threads or i + 1 == job.count:
            _run_passes(job, begin, i + 1)
            begin, size = i + 1, 0
    return 0
