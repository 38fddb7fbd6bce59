"""Walks part of one span: decode a tile, apply the rule, encode, do the extras.

This code is compiled once, and calls the span's stages by address. So formats add to rules.
"""

from typing import Any

import numpy as np

from fastopt.backends.spans import CLOCK
from fastopt.formats.dtypes import BLOCK

from . import records
from .formats import average_noise, even_noise, noise_key, state_phase, weight_phase
from .native import call, inlined, libc, pointer, prefetch, stack
from .primitives import head, record
from .records import COPY, FRAME, GRAD, JOB, SPAN, STAGES, STATE, STREAM, TASK, WEIGHTS

TILE = 2 * BLOCK  # elements decoded at a time: more, and loads stop overlapping with arithmetic
TILE_BYTES = 8 * TILE + 5 * 64  # the extra lines keep tiles out of each other's cache sets
FRAME_BYTES = -(-FRAME.itemsize // 64) * 64

# After the frame come the streams' tiles, and these.
_SUMS, _CONDITIONED, _SCRATCH = range(records.STREAMS, records.STREAMS + 3)
WORKSPACE_BYTES = FRAME_BYTES + (_SCRATCH + 1) * TILE_BYTES

NORM_CHUNK = 2048  # squares are summed in chunks, counted from each parameter's start
RESCALE = 2.0**600  # brings the squares of tiny and huge float64 gradients into range
_ROWS_AHEAD = 8  # scattered rows miss the cache, so they are asked for early
_ALIGN_FROM = 8 * TILE  # a shorter run gains less from alignment than a second call costs

memset = libc("memset", 3)


@inlined
def _tile(frame: int, index: int) -> int:
    return frame + FRAME_BYTES + index * TILE_BYTES


@inlined
def stream(frame: int, index: int) -> Any:
    return record(frame, STREAM, index)


@inlined
def _open(frame: int, stages: Any, index: int, data: int, side: int) -> Any:
    s = stream(frame, index)
    s.data, s.side, s.tile, s.item_size = data, side, _tile(frame, index), stages.item_size[index]
    s.decode, s.encode = stages.decode[index], stages.encode[index]
    return s


@inlined
def read(s: Any, at: int, n: int) -> int:
    if s.decode:
        call(s.decode, s, at, n)
    s.values = s.tile if s.decode else s.data + at * s.item_size
    return s.values


@inlined
def _write(s: Any, at: int, n: int) -> None:
    if s.encode:
        call(s.encode, s, at, n)


@inlined
def _next_duplicate(p: Any, position: int) -> int:
    """The next position of the same row, or 0."""
    return pointer(p.next, np.int32)[position] if p.next else 0


@inlined
def _has_terms(p: Any, position: int) -> bool:
    """Whether this row must be weighted or summed in a tile, and cannot be read in place."""
    return p.row_weights != 0 or _next_duplicate(p, position) != 0


@inlined
def _row_at(p: Any, position: int) -> int:
    return position if p.mask else pointer(p.rows, np.int64)[position]


@inlined
def _weight_of_term(p: Any, position: int, item_size: int) -> float:
    if not p.row_weights:
        return 1.0
    if item_size == 8:
        return pointer(p.row_weights, np.float64)[position]
    return pointer(p.row_weights, np.float32)[position]


@inlined
def _read_gradient(frame: int, p: Any, add: int, position: int, column: int, n: int) -> int:
    """Part of the gradient's row at `position`, with its duplicates added in order."""
    s, sums, is_first = stream(frame, GRAD), _tile(frame, _SUMS), True
    weight = stack(8)
    while True:
        row = pointer(p.bag, np.int32)[position] if p.offsets else position
        values = read(s, row * p.row_width + column, n)
        if is_first and not _has_terms(p, position):
            return values
        pointer(weight, np.float64)[0] = _weight_of_term(p, position, s.item_size)
        call(add, sums, values, n, is_first, weight)
        position = _next_duplicate(p, position)
        if not position:
            return sums
        is_first = False


@inlined
def _zero_gradient(frame: int, p: Any, position: int, column: int, n: int) -> None:
    s = stream(frame, GRAD)
    while True:
        memset(s.data + (position * p.row_width + column) * s.item_size, 0, n * s.item_size)
        position = _next_duplicate(p, position)
        if not position:
            return


@inlined
def conditioned(frame: int, stages: Any, grads: int, weights: int, n: int) -> int:
    if not record(frame, FRAME).conditioned:
        return grads
    call(stages.condition, frame, _tile(frame, _CONDITIONED), grads, weights, n)
    return _tile(frame, _CONDITIONED)


@inlined
def _sum_of_squares(squares: int, values: int, n: int, factor: float) -> float:
    cell = stack(8)
    pointer(cell, np.float64)[0] = factor
    call(squares, cell, values, n)
    return pointer(cell, np.float64)[0]


@inlined
def prepare(frame: int, job: Any, p: Any, stages: Any, totals_at: int) -> None:
    """Give the frame a span's constants and streams. `totals_at` is 0 while none are known."""
    x, clock = record(frame, FRAME), record(p.clock, CLOCK)
    same_code = x.rule == p.rule and x.stages == p.stages
    same_clock = x.step == clock.step and head(x.carried, 2) == head(clock.carried, 2)
    if totals_at or not (same_code and same_clock):
        x.rule, x.stages, x.step = p.rule, p.stages, clock.step
        x.carried[0], x.carried[1] = head(clock.carried, 2)
        call(stages.prepare, frame, p, job, totals_at)
    x.scratch, x.planes = _tile(frame, _SCRATCH), stages.planes
    x.plane_size = p.size * stages.real_size

    key = noise_key(job.seed, p.id)
    x.ema_noise = average_noise(key, clock.step + 1) if p.ema else 0.0
    weights = _open(frame, stages, WEIGHTS, p.weights, p.low_bits)
    weights.phase = even_noise(weight_phase(key, clock.step + 1), p.offset)
    _open(frame, stages, GRAD, p.grad, 0)
    _open(frame, stages, COPY, p.copy, 0)
    for slot in range(stages.state_count):
        state = _open(frame, stages, STATE + slot, p.state[slot], p.scales[slot])
        if state.encode:
            state.phase = even_noise(state_phase(key, clock.step + 1, slot), p.offset)


@inlined
def _prefetch_run(start: int, nbytes: int) -> None:
    nbytes = min(nbytes, 1024)
    for offset in range(0, nbytes, 64):
        prefetch(start + offset)
    prefetch(start + nbytes - 1)


@inlined
def _prefetch_row(frame: int, p: Any, stages: Any, row: int) -> None:
    nbytes = p.row_width * stages.item_size[WEIGHTS]
    _prefetch_run(p.weights + row * nbytes, nbytes)
    if p.low_bits:
        _prefetch_run(p.low_bits + row * nbytes, nbytes)
    if p.mask:
        nbytes = p.row_width * stages.item_size[GRAD]
        _prefetch_run(p.grad + row * nbytes, nbytes)
    for slot in range(stages.state_count):
        s = stream(frame, STATE + slot)
        nbytes = s.item_size * (1 if stages.row_slots >> slot & 1 else p.row_width)
        _prefetch_run(s.data + row * nbytes, nbytes)


@inlined
def _reduce_row(frame: int, p: Any, position: int, row: int, stride: int) -> None:
    """Give the frame the row's mean g², and the row's state as it is before the step."""
    x, stages, width = record(frame, FRAME), record(p.stages, STAGES), p.row_width
    total, column = 0.0, 0
    while column < width:
        n = min(stride, width - column)
        g = _read_gradient(frame, p, stages.add, position, column, n)
        w = read(stream(frame, WEIGHTS), row * width + column, n) if x.conditioned else 0
        total += _sum_of_squares(stages.squares, conditioned(frame, stages, g, w, n), n, 1.0)
        column += n
    x.row_mean = total / width
    for slot in range(stages.state_count):
        if stages.row_slots >> slot & 1:
            old, copy = read(stream(frame, STATE + slot), row, 1), frame + records.ROW_STATE_AT
            if stages.real_size == 8:
                pointer(copy, np.float64)[slot] = pointer(old, np.float64)[0]
            else:
                pointer(copy, np.float32)[slot] = pointer(old, np.float32)[0]


@inlined
def decode_tile(frame: int, p: Any, stages: Any, at: int, n: int) -> int:
    """The weights, the state and any estimates. Returns where the weights are."""
    for slot in range(stages.state_count):
        if not stages.row_slots >> slot & 1:
            read(stream(frame, STATE + slot), at, n)
    if stages.estimate:
        call(stages.estimate, record(frame, FRAME).scratch, p, at, n)
    return read(stream(frame, WEIGHTS), at, n)


@inlined
def _update_tile(frame: int, p: Any, stages: Any, g: int, at: int, n: int) -> int:
    """`n` may exceed a tile only if nothing passes through one."""
    weights, copy = stream(frame, WEIGHTS), stream(frame, COPY)
    w = decode_tile(frame, p, stages, at, n)
    record(frame, FRAME).history = p.history + at * stages.real_size

    held = call(stages.loop, frame, w, conditioned(frame, stages, g, w, n), n)

    _write(weights, at, n)
    for slot in range(stages.state_count):
        _write(stream(frame, STATE + slot), at, n)
    if p.ema:
        call(stages.average, frame, p.ema + at * stages.real_size, w, n)
    if p.copy:
        copy.values = w
        _write(copy, at, n)
    return held


def update(frame: int, job_at: int, task_at: int, span: int, begin: int, end: int) -> int:
    """Returns whether the guard held any element back. The range is of elements, or of rows where
    the gradient is sparse or the rule walks rows."""
    job, p = record(job_at, JOB), record(span, SPAN)
    stages = record(p.stages, STAGES)
    prepare(frame, job, p, stages, p.sums)
    # Many rows read each bag, so bags are zeroed after the pass. Factors are never zeroed.
    zeroes = job.zero_grads and not (p.offsets or p.left)
    has_extras = p.ema or p.copy or zeroes or record(frame, FRAME).conditioned
    in_place = stages.is_wide and not (has_extras or stages.planes or stages.estimate)

    # A dense range is some columns of a single row.
    in_rows, width = p.sparse or stages.by_row != 0, p.row_width
    first_row, end_row = (begin, end) if in_rows else (0, 1)
    first_column, end_column = (0, width) if in_rows else (begin, end)
    first, held = pointer(p.first, np.int32), 0
    for i in range(first_row, end_row):
        position = first[i] if p.sparse else i
        row = _row_at(p, position) if p.sparse else i
        if p.sparse and i + _ROWS_AHEAD < p.distinct:
            _prefetch_row(frame, p, stages, _row_at(p, first[i + _ROWS_AHEAD]))
        stride = end_column if in_place and not _has_terms(p, position) else TILE
        if stages.by_row:
            _reduce_row(frame, p, position, row, stride)
        column = first_column
        while column < end_column:
            at, n = row * width + column, min(stride, end_column - column)
            if n > _ALIGN_FROM:  # stop at a cache line first, so that no vector straddles two
                n = (-(p.weights + at * stages.real_size) & 63) // stages.real_size or n
            g = _read_gradient(frame, p, stages.add, position, column, n)
            held |= _update_tile(frame, p, stages, g, at, n)
            if zeroes:
                _zero_gradient(frame, p, position, column, n)
            column += n
    return held


def measure(frame: int, job_at: int, task_at: int, span: int, begin: int, end: int) -> int:
    """Adds to the task's sum of squares. The range is of elements, or of sparse rows."""
    task, p = record(task_at, TASK), record(span, SPAN)
    stages = record(p.stages, STAGES)
    s = _open(frame, stages, GRAD, p.grad, 0)
    s.decode, width = stages.measure_decode, p.row_width
    first_row, end_row = (begin, end) if p.sparse else (0, 1)
    first_column, end_column = (0, width) if p.sparse else (begin, end)
    for i in range(first_row, end_row):
        position = pointer(p.first, np.int32)[i] if p.sparse else 0
        stride = TILE if s.decode or _has_terms(p, position) else NORM_CHUNK
        column = first_column
        while column < end_column:
            n = min(stride, end_column - column)
            g = _read_gradient(frame, p, stages.measure_add, position, column, n)
            total = _sum_of_squares(stages.measure_squares, g, n, 1.0)
            if s.item_size == 8 and total < 1 / RESCALE:
                task.tiny += _sum_of_squares(stages.measure_squares, g, n, RESCALE)
            elif s.item_size == 8 and total > RESCALE:
                task.huge += _sum_of_squares(stages.measure_squares, g, n, 1 / RESCALE)
            else:
                task.ordinary += total
            column += n
    return 0
