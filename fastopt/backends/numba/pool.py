"""A small fork-aware thread pool, which never takes the GIL. It works as csrc/pool.c does.

The caller works too, and never waits for a worker to wake: it takes back what has not been started.
"""

import ctypes
import signal
import time
from functools import cache
from typing import Any

import numpy as np

from fastopt.system.threads import MAX_THREADS

from .compiler import kernel
from .native import (
    atomic_load,
    atomic_move,
    atomic_swap,
    call,
    inlined,
    libc,
    pause,
    pointer,
    record,
    stack,
)
from .primitives import i32
from .records import offset_of, words

# Long enough to bridge back-to-back passes, short enough not to hold a core against the host.
_SPIN_NANOSECONDS = 200_000
_MONOTONIC, _SET_MASK = time.CLOCK_MONOTONIC, int(signal.SIG_SETMASK)
_OPAQUE = 128  # bytes: room for any system's mutex, condition or signal set

# The caller moves IDLE to OFFERED, and OFFERED back to IDLE. The worker moves OFFERED to TAKEN, and
# TAKEN to IDLE. A worker's address is that of its state, and a pool's that of its user.
_IDLE, _OFFERED, _TAKEN = range(3)
_WORKER = words("state asleep index work job thread")
_ASLEEP, _THREAD = offset_of(_WORKER, "asleep"), offset_of(_WORKER, "thread")
_LOCK, _WAKE, _WORKER_BYTES = _OPAQUE, 2 * _OPAQUE, 3 * _OPAQUE

# `user` is the process with a call in flight, or 0: a parent's call is void in a child. `owner` is
# the process whose threads these are. Worker i, from 1, lies i workers' bytes further on.
_POOL = words("user owner started serve")

# A host's GOMP_parallel, omp_get_thread_num and omp_get_num_threads, and a call for it to run.
_OPENMP = words("parallel thread_num num_threads run_share")
_REGION = words("runtime work job count")

_clock_gettime, _getpid = libc("clock_gettime", 2), libc("getpid", 0)
_lock, _unlock = libc("pthread_mutex_lock", 1), libc("pthread_mutex_unlock", 1)
_wait, _signal = libc("pthread_cond_wait", 2), libc("pthread_cond_signal", 1)
_init_lock, _init_wake = libc("pthread_mutex_init", 2), libc("pthread_cond_init", 2)
_fill_set, _set_mask = libc("sigfillset", 1), libc("pthread_sigmask", 3)
_create_thread, _yield = libc("pthread_create", 4), libc("sched_yield", 0)


@inlined
def _nanoseconds() -> int:
    now = stack(16)
    _clock_gettime(_MONOTONIC, now)
    return pointer(now, np.int64)[0] * 1_000_000_000 + pointer(now, np.int64)[1]


@inlined
def _spin_while(worker: int, state: int) -> bool:
    """Returns whether the state changed before the spin ran out."""
    deadline = spins = 0
    while atomic_load(worker) == state:
        pause()
        spins += 1
        if spins % 64 == 0:
            now = _nanoseconds()
            deadline = deadline or now + _SPIN_NANOSECONDS
            if now > deadline:
                return False
    return True


def serve(worker: int) -> int:
    w = record(worker, _WORKER)
    while w.index:  # for the life of the process
        if atomic_move(worker, _OFFERED, _TAKEN):
            call(w.work, w.job, w.index)
            atomic_swap(worker, _IDLE)
        if not _spin_while(worker, _IDLE):
            _lock(worker + _LOCK)
            atomic_swap(worker + _ASLEEP, 1)
            if atomic_load(worker) == _IDLE:
                _wait(worker + _WAKE, worker + _LOCK)
            atomic_swap(worker + _ASLEEP, 0)
            _unlock(worker + _LOCK)
    return 0


@inlined
def _offer(worker: int, work: int, job: int) -> None:
    w = record(worker, _WORKER)
    w.work, w.job = work, job
    atomic_swap(worker, _OFFERED)
    if atomic_load(worker + _ASLEEP):
        _lock(worker + _LOCK)
        _unlock(worker + _LOCK)  # now it is inside the wait, or past it
        _signal(worker + _WAKE)


@inlined
def _start_workers(pool_at: int, wanted: int) -> None:
    """As many as the system allows. Workers leave all signals to the host's threads."""
    pool, every_signal, host = record(pool_at, _POOL), stack(_OPAQUE), stack(_OPAQUE)
    _fill_set(every_signal)
    _set_mask(_SET_MASK, every_signal, host)
    while pool.started < wanted:
        worker = pool_at + (pool.started + 1) * _WORKER_BYTES
        w = record(worker, _WORKER)
        w.state, w.asleep, w.index = _IDLE, 0, pool.started + 1
        _init_lock(worker + _LOCK, 0)
        _init_wake(worker + _WAKE, 0)
        if _create_thread(worker + _THREAD, 0, pool.serve, worker):
            break
        pool.started += 1
    _set_mask(_SET_MASK, host, 0)


def pool_run(pool_at: int, work: int, job: int, count: int) -> int:
    """`for i in range(count): work(job, i)`. A call that finds the pool busy does it alone."""
    pool, process, helpers = record(pool_at, _POOL), _getpid(), 0
    acquired = atomic_swap(pool_at, process) != process
    if acquired:
        if pool.owner != process:
            pool.owner, pool.started = process, 0
        if pool.started < count - 1:
            _start_workers(pool_at, count - 1)
        helpers = min(count - 1, pool.started)
    for i in range(1, helpers + 1):
        _offer(pool_at + i * _WORKER_BYTES, work, job)
    for i in range(count):
        if i == 0 or i > helpers or atomic_move(pool_at + i * _WORKER_BYTES, _OFFERED, _IDLE):
            call(work, job, i)
    for i in range(1, helpers + 1):
        while not _spin_while(pool_at + i * _WORKER_BYTES, _TAKEN):
            _yield()
    if acquired:
        atomic_swap(pool_at, 0)
    return 0


def openmp_share(region_at: int) -> int:
    region = record(region_at, _REGION)
    runtime = record(region.runtime, _OPENMP)
    for i in range(i32(call(runtime.thread_num)), region.count, i32(call(runtime.num_threads))):
        call(region.work, region.job, i)
    return 0


def openmp_run(runtime_at: int, work: int, job: int, count: int) -> int:
    runtime, region_at = record(runtime_at, _OPENMP), stack(_OPAQUE)
    region = record(region_at, _REGION)
    region.runtime, region.work, region.job, region.count = runtime_at, work, job, count
    # The whole team: asking for fewer makes libgomp end the others, and start them again later.
    call(runtime.parallel, runtime.run_share, region_at, 0, 0)
    return 0


def _lasting(nbytes: int, *first_words: int) -> int:
    """Memory that is never freed, since workers outlive the interpreter."""
    calloc: Any = ctypes.CDLL(None).calloc
    calloc.restype = ctypes.POINTER(ctypes.c_int64)
    memory = calloc(ctypes.c_size_t(1), ctypes.c_size_t(nbytes))
    for i, word in enumerate(first_words):
        memory[i] = word
    return ctypes.addressof(memory.contents)


@cache
def parallel_for(openmp: tuple[int, int, int] | None) -> tuple[int, int]:
    """The addresses of a fastopt_parallel_for and its context: our pool, or a host's OpenMP."""
    if openmp:
        runtime = _lasting(_OPENMP.itemsize, *openmp, kernel(openmp_share).address)
        return kernel(openmp_run).address, runtime
    pool = _lasting(MAX_THREADS * _WORKER_BYTES, 0, 0, 0, kernel(serve).address)
    return kernel(pool_run).address, pool
