"""NumPy's BLAS, which multiplies outer products of many samples faster than the kernels do."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import Any

import numpy as np
import threadpoolctl

from fastopt.arrays.gradients import Outer
from fastopt.system.extension import glue
from fastopt.system.locks import Lock

LARGE_BATCH = 128  # FASTOPT_LARGE_BATCH
MULTIPLY: int = glue.multiplier(np.matmul) if glue else 0  # a fastopt_multiply

_lock, _limits, _users = Lock(), ExitStack(), set[object]()


def takes(source: Any) -> bool:
    """Whether this tidy source, if it is on the host, is multiplied by BLAS."""
    return isinstance(source, Outer) and source.left.shape[0] >= LARGE_BATCH


@cache
def _libraries() -> Any:
    return threadpoolctl.ThreadpoolController().select(user_api="blas")


@contextmanager
def one_thread() -> Iterator[None]:
    """A step's own threads each call BLAS. The last of several steps at once lifts the limit."""
    user = object()
    try:
        with _lock:
            if not _users:
                _limits.enter_context(_libraries().limit(limits=1))
            _users.add(user)
        yield
    finally:
        with _lock:
            _users.discard(user)
            if not _users:
                _limits.close()
