"""Where arrays live. Code above the backends reaches array contents only through a `Memory`."""

import itertools
import math
from types import SimpleNamespace
from typing import Any, Protocol

import numpy as np

from fastopt.system import pages

# A NumPy array, or a device array. That has a `memory`, and NumPy's shape, strides, dtype, ndim,
# size, nbytes, transpose, and, where contiguous, reshape and slices of the leading axis.
Array = Any

NOWHERE = 256  # the address of an empty array, since 0 stands for one that is absent


class Memory(Protocol):
    """The host, or one device. Its str() names it in messages."""

    def zeros(self, shape: tuple[int, ...], dtype: np.dtype, beside: Array = None) -> Array:
        """A new array in C order, which kernels will walk in step with `beside`."""

    def take(self, array: Array, index: Any = ...) -> np.ndarray:
        """`array[index]` on the host, which may be a view."""

    def put(self, array: Array, index: Any, values: Any) -> None:
        """`array[index] = values`, from the host or from this memory."""

    def footprint(self, array: Array) -> np.ndarray:
        """A NumPy array with the same addresses. Its elements may not be read."""

    def commit(self, array: Array) -> None:
        """Make the system back all of a contiguous array with memory now."""


class HostMemory:
    _LINE = 64
    _PLACED_FROM = 16384  # bytes; below this, padding would waste more than placement gains
    _turn = itertools.count(1)

    def __str__(self) -> str:
        return "the host"

    def zeros(self, shape: tuple[int, ...], dtype: np.dtype, beside: Array = None) -> np.ndarray:
        nbytes = math.prod(shape) * dtype.itemsize
        if beside is None or nbytes < self._PLACED_FROM:
            return np.zeros(shape, dtype)
        # Cross cache lines at the same elements as `beside`, but far from it within a page, so
        # that the arrays of one loop do not compete for the same cache sets.
        start = address(beside)
        within_line = start % self._LINE if beside.itemsize == dtype.itemsize else 0
        lines = start // self._LINE + 13 * (next(self._turn) % 4 + 1)
        wanted = lines * self._LINE + within_line - within_line % dtype.itemsize
        padded = pages.zero_bytes(nbytes + 4096)
        skip = (wanted - address(padded)) % 4096
        return padded[skip : skip + nbytes].view(dtype).reshape(shape)

    def take(self, array: Array, index: Any = ...) -> np.ndarray:
        if type(index) is np.ndarray and index.dtype == np.int64 and array.flags.c_contiguous:
            return array.take(index, axis=0)  # several times faster on narrow rows
        return array[index]

    def put(self, array: Array, index: Any, values: Any) -> None:
        array[index] = values

    def footprint(self, array: Array) -> np.ndarray:
        return array

    def commit(self, array: Array) -> None:
        pages.commit(array)


HOST = HostMemory()


def memory_of(array: Array) -> Memory:
    return HOST if isinstance(array, np.ndarray) else array.memory


def address(array: Array) -> int:
    return memory_of(array).footprint(array).ctypes.data


def on_host(array: Array) -> np.ndarray:
    """A view of a host array, or a copy of a device's."""
    return memory_of(array).take(array)


def assign(target: Array, source: Array) -> None:
    """`target[...] = source`, between any two memories."""
    memory = memory_of(target)
    memory.put(target, ..., source if memory_of(source) == memory else on_host(source))


def array_at(
    start: int, shape: Any, strides: Any, dtype: np.dtype, readonly: bool = False, owner: Any = None
) -> np.ndarray:
    """An array over memory that NumPy did not allocate. It keeps `owner` alive."""
    interface = {
        "version": 3,
        "data": (start if all(shape) else NOWHERE, readonly),
        "shape": tuple(shape),
        "strides": None if strides is None else tuple(strides),
        "typestr": f"|V{dtype.itemsize}",
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface, owner=owner)).view(dtype)
