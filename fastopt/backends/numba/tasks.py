"""A pass visits every gradient once, cut into tasks that threads share.

It calls `visit(frame, job, task, span, begin, end)` on each task's slice of each span. The
norm's tasks depend on the parameters' sizes alone, so sums taken per task are the same for any
number of threads.
"""

from typing import Any

from fastopt.backends.sums import BAND_ROWS, CHUNK

from .factors import bands_of_matrix
from .native import atomic_add, atomic_load, call, inlined, set_float_mode, stack
from .primitives import i32, record
from .records import FRAME, JOB, MAX_TASKS, SPAN, STAGES, TASK
from .runs import NORM_CHUNK, WORKSPACE_BYTES

_TASK_COST = 8192  # the least work worth a task, in dense elements
_THREAD_TASKS = 2  # the fewest tasks worth waking a thread for
_UPDATE_TASKS = 16  # per thread: enough to even out their speeds
_SPARSE_ROW_COST = 128  # a cache miss, beyond the row's own elements


@inlined
def _plain_extent(job: Any, p: Any) -> tuple[int, int, int]:
    """A span's length in elements, rows or bands, the multiples to cut it at, and their cost."""
    if not p.grad or p.size == 0:
        return 0, 1, 1
    if job.visit == job.sum_bands:
        cost = min(p.matrix_rows, BAND_ROWS) * p.matrix_columns
        return p.matrices * bands_of_matrix(p), 1, cost
    if job.visit == job.sum_chunks:
        return p.size if p.sums else 0, CHUNK, 1
    if p.sparse:
        return p.distinct, 1, p.row_width + _SPARSE_ROW_COST
    if job.visit == job.update and record(p.stages, STAGES).by_row:
        return p.size // p.row_width, 1, p.row_width
    return p.size, NORM_CHUNK, 1


@inlined
def _extent(job: Any, index: int) -> tuple[int, int, int]:
    """An outer product is cut between panels."""
    p = record(job.spans, SPAN, index)
    length, unit, cost = _plain_extent(job, p)
    while p.left and length and unit * cost < p.panel:
        unit *= 2
    return length, unit, cost


@inlined
def _start_task(job: Any, index: int, span: int, at: int) -> None:
    task = record(job.tasks, TASK, index)
    task.span, task.at, task.culprit = span, at, -1
    task.tiny = task.ordinary = task.huge = 0.0


@inlined
def _cut_into_tasks(job: Any, begin: int, end: int) -> tuple[int, int]:
    """Tasks of about equal cost. Returns their number, and the cost of all."""
    total = 0
    for i in range(begin, end):
        length, _, cost = _extent(job, i)
        total += length * cost
    most = min(_UPDATE_TASKS * job.threads, MAX_TASKS) if job.visit != job.measure else MAX_TASKS
    wanted = max(min(total // _TASK_COST, most), 1)
    task_cost, tasks, done = total // wanted, 1, 0
    _start_task(job, 0, begin, 0)
    for i in range(begin, end if wanted > 1 else begin):
        length, unit, cost = _extent(job, i)
        while tasks < wanted and tasks * task_cost < done + length * cost:
            _start_task(job, tasks, i, (tasks * task_cost - done) // cost & -unit)
            tasks += 1
        done += length * cost
    _start_task(job, tasks, end, 0)
    return tasks, total


@inlined
def _run_task(frame: int, job: Any, index: int) -> None:
    task, following = record(job.tasks, TASK, index), record(job.tasks, TASK, index + 1)
    for i in range(task.span, following.span + (following.at > 0)):
        begin = task.at if i == task.span else 0
        end = following.at if i == following.span else _extent(job, i)[0]
        p, visit, stride = record(job.spans, SPAN, i), job.visit, max(end, 1)
        if p.left:
            _, stride, record(frame, FRAME).unit_size = _extent(job, i)
            visit = job.visit_panel
        for at in range(begin, end, stride):
            if call(visit, frame, job, task, p, at, min(at + stride, end)) and task.culprit < 0:
                task.culprit = i


def work(job_at: int, thread: int) -> int:
    """A thread takes its own share of the tasks first, so that it finds the same data in its cache
    at every step, and then helps the others."""
    job, frame = record(job_at, JOB), stack(WORKSPACE_BYTES)
    record(frame, FRAME).rule = 0
    record(frame, FRAME).panel = job.panels + i32(thread) * job.panel_bytes
    host = set_float_mode()
    for i in range(job.team):
        share = record(job.tasks, TASK, MAX_TASKS + 1 + (i32(thread) + i) % job.team)
        while atomic_load(share) < share.end:
            index = atomic_add(share, 1)
            if index < share.end:
                _run_task(frame, job, index)
    set_float_mode(host)
    return 0


def run_pass(job_at: int, begin: int, end: int, visit: int) -> int:
    """Visit some spans. The job gets their sum of squares, or their first culprit."""
    job = record(job_at, JOB)
    job.visit = visit
    tasks, cost = _cut_into_tasks(job, begin, end)
    job.team = max(min(job.threads, tasks // _THREAD_TASKS, cost // job.thread_cost), 1)
    for i in range(job.team):
        share = record(job.tasks, TASK, MAX_TASKS + 1 + i)
        share.next, share.end = tasks * i // job.team, tasks * (i + 1) // job.team
    if job.team == 1:
        call(job.work, job_at, 0)
    else:
        # Threads that the host starts in here inherit the float mode, so it must be the host's.
        own = set_float_mode(job.host_mode)
        call(job.parallel_for, job.parallel_context, job.work, job_at, job.team)
        set_float_mode(own)

    job.tiny = job.ordinary = job.huge = 0.0
    for i in range(tasks):
        task = record(job.tasks, TASK, i)
        job.tiny += task.tiny
        job.ordinary += task.ordinary
        job.huge += task.huge
        if job.culprit < 0:
            job.culprit = task.culprit
    return 0
