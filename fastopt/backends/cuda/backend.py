"""What `backends.load("cuda")` gives. Importing it fails where there is no usable GPU."""

from functools import partial

import numpy as np

from fastopt.errors import BackendUnavailableError

try:
    from .device.memory import DRIVER
except ModuleNotFoundError as error:
    raise ImportError("it needs numba-cuda: install fastopt's cuda extra") from error

try:
    DRIVER.start()
except RuntimeError as error:
    raise ImportError(f"no GPU is usable ({str(error).splitlines()[0]})") from error

from .copy import copy_kernel
from .device import adopt, current_memory
from .device.foreign import torch_stream
from .device.memory import memory_on
from .fingerprint import fingerprints
from .plan import Plan
from .replay import Replayed

__all__ = [
    "Plan",
    "Replayed",
    "adopt",
    "current_memory",
    "describe",
    "fingerprints",
    "memory_on",
    "torch_stream",
    "try_out",
]


def describe() -> str:
    return DRIVER.name_of(DRIVER.current_ordinal())


def try_out() -> str | None:
    """Allocate memory on the current GPU and compile a kernel for it. Returns what went wrong."""
    name, word = describe(), np.dtype(np.int64)
    try:
        memory = current_memory()
        memory.take(memory.zeros((1,), word))
    except (MemoryError, RuntimeError) as error:
        return f"no memory can be allocated on {name} ({error})"
    try:
        build = partial(copy_kernel, word, word, DRIVER.threads)
        memory.queue.kernel(object(), "trial", build, lasting=False)
    except BackendUnavailableError as error:
        return str(error)
    except Exception as error:  # each of the compiler's libraries fails in its own way
        cause = f"{type(error).__name__}: {error}".splitlines()[0]
        return f"no kernel compiles for {name} ({cause}): install fastopt's cuda extra"
    return None
