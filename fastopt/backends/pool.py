"""The threads that the C and Numba backends share: the C library's pool, or a host's OpenMP."""

from functools import cache
from typing import Any

try:
    from fastopt._fastopt_c import ffi, lib
except ImportError:
    POOL = None  # installed with no compiler
else:
    POOL = lib.fastopt_pool_create()

OpenMP = tuple[int, int, int]  # a host's runtime, as in csrc/python/openmp.h


@cache
def parallel_for(openmp: OpenMP | None) -> tuple[Any, Any]:
    """A fastopt_parallel_for and its context. Both last as long as the process."""
    if openmp is None:
        return ffi.addressof(lib, "fastopt_pool_run"), POOL
    return ffi.addressof(lib, "openmp_parallel_for"), ffi.new("uintptr_t[]", openmp)


@cache
def addresses(openmp: OpenMP | None) -> tuple[int, ...]:
    """The same two, for code that has no cffi."""
    return tuple(int(ffi.cast("uintptr_t", x)) for x in parallel_for(openmp))
