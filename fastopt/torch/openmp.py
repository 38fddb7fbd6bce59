"""Lends torch's threads to a step. They spin after each operation, and would fight ours."""

import ctypes
from typing import Any

import torch

from fastopt.system.portable import after_fork

_ENTRY_POINTS = ("GOMP_parallel", "omp_get_thread_num", "omp_get_num_threads")


def _find_runtime() -> Any:
    """A lookup in torch's extension also searches the libraries that it loaded."""
    library = ctypes.CDLL(torch._C.__file__)
    if not all(hasattr(library, name) for name in _ENTRY_POINTS):
        return None
    return tuple(ctypes.cast(library[name], ctypes.c_void_p).value for name in _ENTRY_POINTS)


runtime: tuple[int, int, int] | None = _find_runtime()  # None leaves steps on fastopt's own pool


def _forget_runtime() -> None:
    """After a fork, libgomp would wait for threads that only the parent has."""
    global runtime
    runtime = None


after_fork(_forget_runtime)
