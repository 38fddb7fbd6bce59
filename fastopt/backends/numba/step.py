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
from .primitives import record, sqrt
from .records import GRAD, JOB, NONFINITE_GRADIENT, OK, OUT_OF_MEMORY, SPAN, STAGES
from .runs import RESCALE, memset

_free = libc("free", 1, types.none)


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
def _zero_gradients(job: Any, only_bags: bool) -> None:
    for i in range(job.count):
        p = record(job.spans, SPAN, i)
        if not p.grad or p.size == 0 or p.left or (only_bags and not p.offsets):
            continue
        size = record(p.stages, STAGES).item_size[GRAD]
        row_bytes, rows = size * p.row_width, p.bag_count if p.offsets else p.row_count
        if not p.mask:
            memset(p.grad, 0, rows * row_bytes if p.sparse else p.size * size)
        for distinct in range(p.distinct if p.mask else 0):
            memset(p.grad + pointer(p.first, np.int32)[distinct] * row_bytes, 0, row_bytes)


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
        _zero_gradients(job, False)
    return False


def step(job_at: int, only_measure: int) -> int:
    """Does what fastopt_step does, or what fastopt_squared_norm does."""
    job = record(job_at, JOB)
    job.applied, job.culprit, job.status = False, -1, OK
    sources = call(job.open_sources, job_at) if job.open_sources else 0
    if job.open_sources and not sources:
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
            if job.zero_grads and sources:
                _zero_gradients(job, True)
            _advance_clocks(job)
            job.applied = True
    set_float_mode(job.host_mode)
    _free(sources)
    return job.status
