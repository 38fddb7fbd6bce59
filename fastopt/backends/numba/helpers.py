"""Where the C library and its pool are not built, each pass starts its own helper threads.

They come from the interpreter's portable thread functions, on which `threading` is built. Calling
those directly needs no GIL and runs no Python, so no signal handler can interrupt a step. No helper
outlives its pass, so there is nothing to repair after a fork.
"""

from numba import types

from fastopt.system.threads import MAX_THREADS

from .native import call, libc, stack
from .primitives import record
from .records import words

THREAD_COST = 1 << 16  # the least work worth starting a thread for, in dense elements

_HELPER = words("work job index busy")  # the lock `busy` is held until its work is done
_HELPER_BYTES, _ALL_BYTES = _HELPER.itemsize, MAX_THREADS * _HELPER.itemsize

_start_thread = libc("PyThread_start_new_thread", 2)  # returns -1 if it fails
_new_lock = libc("PyThread_allocate_lock", 0, types.int64)
_acquire = libc("PyThread_acquire_lock", 2)
_release, _free_lock = (libc(f"PyThread_{x}_lock", 1, types.none) for x in ("release", "free"))


def help_once(helper_at: int) -> int:
    helper = record(helper_at, _HELPER)
    call(helper.work, helper.job, helper.index)
    if helper.busy:
        _release(helper.busy)
    return 0


def parallel_for(help_once_at: int, work: int, job: int, count: int) -> int:
    """`for i in range(count): work(job, i)`. The caller does whatever it gets no thread for."""
    helpers = stack(_ALL_BYTES)
    for i in range(count - 1, -1, -1):
        helper_at = helpers + i * _HELPER_BYTES
        helper, busy = record(helper_at, _HELPER), _new_lock() if i else 0
        helper.work, helper.job, helper.index, helper.busy = work, job, i, busy
        if not (busy and _acquire(busy, True) and _start_thread(help_once_at, helper_at) != -1):
            call(help_once_at, helper_at)
    for i in range(count):
        busy = record(helpers, _HELPER, i).busy
        if busy:
            _acquire(busy, True)
            _release(busy)
            _free_lock(busy)
    return 0
