"""A step is a list of passes over the spans: reductions, and then the update.

A reduction has a pass of its own when the update must wait for other tasks' share of it, as for the
global norm or a tensor's. A row's mean and a window's sum lie within one task, so the update takes
them as it goes, while their data is in the cache: see `runs` and `loops`.
"""

import math
from typing import Any

import numpy as np
from numba import types

from fastopt.backends.spans import CLOCK
from fastopt.backends.sums import UPDATE

from .element import has_phase, verdict
from .native import call, inlined, libc, pointer, set_float_mode
from .primitives import record, sqrt, u64
from .records import GRAD, JOB, NONFINITE_GRADIENT, OK, OUT_OF_MEMORY, SPAN, STAGES
from .runs import RESCALE, memset

_malloc, _free = libc("malloc", 1, types.int64), libc("free", 1, types.none)


@inlined
def _has_rows(p: Any) -> bool:
    return p.sparse and p.grad != 0 and p.size > 0


@inlined
def _table_bits(rows: int) -> int:
    """A hash table this empty rarely probes twice, which keeps its branches predictable."""
    bits = 3
    while 1 << bits <= 4 * rows:
        bits += 1
    return bits


@inlined
def _chain_duplicates(p: Any, table_at: int) -> None:
    bits, distinct = _table_bits(p.row_count), 0
    memset(table_at, -1, 4 << bits)
    memset(p.next, 0, 4 * p.row_count)
    rows, table = pointer(p.rows, np.int64), pointer(table_at, np.int32)
    first, following = pointer(p.first, np.int32), pointer(p.next, np.int32)
    for position in range(p.row_count):
        row = rows[position]
        slot = np.int64(u64(row) * u64(0x9E3779B97F4A7C15) >> u64(64 - bits))
        while table[slot] >= 0 and rows[table[slot]] != row:
            slot = (slot + 1) & ((1 << bits) - 1)
        if table[slot] < 0:
            first[distinct] = position
            distinct += 1
        else:
            following[table[slot]] = position
        table[slot] = position  # the end of this row's chain
    p.distinct = distinct


def find_rows(job_at: int) -> int:
    """Find the duplicates among sparse rows. Returns memory to free, or 0 if it got none."""
    job, total, most = record(job_at, JOB), 0, 0
    for i in range(job.count):
        p = record(job.spans, SPAN, i)
        if _has_rows(p):
            total, most = total + p.row_count, max(most, p.row_count)
    table_bytes = 4 << _table_bits(most)
    memory = _malloc(table_bytes + 8 * total) if most < 2**31 else 0
    positions = memory + table_bytes
    for i in range(job.count if memory else 0):
        p = record(job.spans, SPAN, i)
        if _has_rows(p):
            p.first, p.next = positions, positions + 4 * p.row_count
            positions += 8 * p.row_count
            _chain_duplicates(p, memory)
    return memory


@inlined
def _norm(job: Any, begin: int, end: int) -> float:
    call(job.run_pass, job, begin, end, job.measure)
    if job.huge != 0:
        return sqrt(job.huge + job.ordinary / RESCALE / RESCALE) * RESCALE
    if job.ordinary != 0:
        return sqrt(job.ordinary + job.tiny / RESCALE / RESCALE)
    return sqrt(job.tiny) / RESCALE


@inlined
def _find_culprit(job: Any) -> int:
    """The parameter whose own gradient has a NaN, or else the largest norm."""
    culprit, largest = -1, 0.0
    for i in range(job.count):
        norm = _norm(job, i, i + 1)
        if not norm < math.inf:
            return i
        if norm > largest:
            culprit, largest = i, norm
    return -1 if job.has_squared_norm else culprit


@inlined
def _zero_gradients(job: Any) -> None:
    for i in range(job.count):
        p = record(job.spans, SPAN, i)
        if p.grad and p.size > 0:
            length = p.row_count * p.row_width if p.sparse else p.size
            memset(p.grad, 0, length * record(p.stages, STAGES).item_size[GRAD])


@inlined
def _advance_clocks(job: Any) -> None:
    for i in range(job.count):
        p = record(job.spans, SPAN, i)
        if p.grad:
            stages = record(p.stages, STAGES)
            if stages.advance:
                call(stages.advance, p)
            else:
                record(p.clock, CLOCK).step += 1
    if job.counted:
        pointer(job.counter, np.int64)[0] += 1


@inlined
def _norm_pass(job: Any) -> bool:
    """Unscales and clips by the global norm, or ends a step whose norm shows a bad gradient."""
    job.factor = 1 / job.grad_scale
    if not job.needs_norm:
        return True
    norm = sqrt(job.squared_norm) if job.has_squared_norm else _norm(job, 0, job.count)
    job.grad_norm = norm / job.grad_scale
    accepted, job.factor = verdict(job.grad_norm, job.grad_scale, job)
    if accepted or not has_phase(job, UPDATE):
        return accepted
    if not job.skip_nonfinite:
        job.culprit, job.status = _find_culprit(job), NONFINITE_GRADIENT
    if job.zero_grads:
        _zero_gradients(job)
    return False


def step(job_at: int, only_measure: int) -> int:
    """Does what fastopt_step does, or what fastopt_squared_norm does."""
    job = record(job_at, JOB)
    job.applied, job.culprit, job.status = False, -1, OK
    rows = call(job.find_rows, job_at) if job.find_rows else 0
    if job.find_rows and not rows:
        return OUT_OF_MEMORY
    job.host_mode = set_float_mode()
    if only_measure:
        call(job.run_pass, job_at, 0, job.count, job.measure)
        job.measured = job.ordinary + job.tiny / RESCALE / RESCALE + job.huge * RESCALE * RESCALE
    elif _norm_pass(job):
        if job.sum_and_update:
            call(job.sum_and_update, job)
        elif has_phase(job, UPDATE):
            call(job.run_pass, job, 0, job.count, job.update)
        if has_phase(job, UPDATE):
            job.status = OK if job.culprit < 0 else NONFINITE_GRADIENT
            _advance_clocks(job)
            job.applied = True
    set_float_mode(job.host_mode)
    _free(rows)
    return job.status
