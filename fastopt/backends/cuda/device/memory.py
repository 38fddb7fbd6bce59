"""One device as a `Memory`."""

import math
from collections.abc import Iterable
from functools import partial
from typing import Any

import numba
import numpy as np

from fastopt.arrays.layout import is_flat_in, memory_order
from fastopt.arrays.memory import Array
from fastopt.formats.dtypes import BFLOAT16, FLOAT16, FLOAT32
from fastopt.system.locks import Lock

from .array import Allocation, DeviceArray, footprint_at
from .driver import Driver
from .queue import Queue
from .simulated import SimulatedDriver

DRIVER = SimulatedDriver if numba.config.ENABLE_CUDASIM else Driver  # type: ignore[attr-defined]
_COPYING_BLOCKS = 16  # for each multiprocessor


def streams_of(arrays: Iterable[DeviceArray]) -> tuple[int, ...]:
    return tuple(dict.fromkeys(x.stream for x in arrays if x.stream is not None))


def _by_rows(array: DeviceArray, index: Any) -> tuple[DeviceArray, np.ndarray | None]:
    """A view; and if `index` holds an array, the rows that it picks, along the first axis."""
    parts = index if isinstance(index, tuple) else (index,)
    if not (parts and isinstance(parts[-1], np.ndarray)):
        return array[index], None
    view, axis = array[parts[:-1]], len(parts) - 1
    rows = np.ascontiguousarray(parts[-1], np.int64).reshape(-1)
    if rows.size and rows.view(np.uint64).max() >= view.shape[axis]:
        raise IndexError(f"an index is outside an axis of length {view.shape[axis]}")
    return view.transpose((axis, *range(axis), *range(axis + 1, view.ndim))), rows


class DeviceMemory:
    """An index is made of integers and slices; or is one array, perhaps behind whole axes. In that
    last case `take` puts the array's axes first, and `put` takes one value for all."""

    def __init__(self, ordinal: int) -> None:
        self.ordinal = ordinal
        self.queue = Queue(DRIVER(ordinal))

    def __str__(self) -> str:
        return f"CUDA device {self.ordinal}"

    def empty(self, shape: tuple[int, ...], dtype: np.dtype) -> DeviceArray:
        with self.queue.on() as stream:
            address = self.queue.driver.allocate(max(math.prod(shape) * dtype.itemsize, 1), stream)
        owner = Allocation(self, address)
        return DeviceArray(footprint_at(address, shape, None, dtype), self, owner)

    def zeros(self, shape: tuple[int, ...], dtype: np.dtype, beside: Array = None) -> DeviceArray:
        with self.queue.on(streams_of([] if beside is None else [beside])) as stream:
            array = self.empty(shape, dtype)
            if array.size:
                self.queue.driver.zero(array.address, array.nbytes, stream)
        return array

    def upload(self, values: np.ndarray) -> DeviceArray:
        """A new array in C order."""
        values = np.asarray(values, order="C")
        with self.queue.on():
            array = self.empty(values.shape, values.dtype)
            if values.size:
                self.queue.upload(array.address, values.ctypes.data, values.nbytes)
        return array

    def take(self, array: Array, index: Any = ...) -> np.ndarray:
        view, rows = _by_rows(array, index)
        with self.queue.on(streams_of([view])) as stream:
            order = memory_order(view)
            if rows is not None or not is_flat_in(view, order):
                shape = view.shape if rows is None else (rows.size, *view.shape[1:])
                scattered, view = view, self.empty(shape, view.dtype)
                self._copy(view, scattered, source_rows=rows)
                order = memory_order(view)
            values = np.empty([view.shape[axis] for axis in order], view.dtype)
            if values.size:
                self.queue.driver.copy(values.ctypes.data, view.address, values.nbytes, stream)
        self.queue.wait()
        values = values.transpose(np.argsort(order))
        if isinstance(index, np.ndarray):
            return values.reshape(*index.shape, *values.shape[1:])
        return values

    def put(self, array: Array, index: Any, values: Any) -> None:
        view, rows = _by_rows(array, index)
        shape = view.shape if rows is None else (rows.size, *view.shape[1:])
        if isinstance(values, DeviceArray) and not self._can_copy(view, values):
            values = values.memory.take(values)
        arrays = [x for x in (view, values) if isinstance(x, DeviceArray)]
        if not isinstance(values, DeviceArray):
            values = np.asarray(values, view.dtype)
        with self.queue.on(streams_of(arrays)):
            order = memory_order(view)
            if isinstance(values, DeviceArray):
                self._copy(view, _broadcast(values, shape), target_rows=rows)
            elif rows is not None or values.shape != shape or not is_flat_in(view, order):
                self._copy(view, _broadcast(self.upload(values), shape), target_rows=rows)
            elif values.size:
                walked = np.asarray(values.transpose(order), order="C")
                self.queue.upload(view.address, walked.ctypes.data, walked.nbytes)
            if any(array.borrowed for array in arrays):
                self.queue.keep(arrays)

    def _can_copy(self, target: DeviceArray, source: DeviceArray) -> bool:
        is_same = target.dtype == source.dtype and target.dtype.itemsize in (1, 2, 4, 8)
        widens = target.dtype == FLOAT32 and source.dtype in (FLOAT16, BFLOAT16)
        return source.memory is self and (is_same or widens)

    def _copy(
        self,
        target: DeviceArray,
        source: DeviceArray,
        target_rows: np.ndarray | None = None,
        source_rows: np.ndarray | None = None,
    ) -> None:
        """`target[target_rows] = source[source_rows]`, where at most one has rows."""
        from fastopt.backends.cuda.copy import copy_kernel

        shape = target.shape if target_rows is None else source.shape
        size, rows, driver = math.prod(shape), (target_rows, source_rows), self.queue.driver
        if not size:
            return
        axes = list(zip(shape, target.strides, source.strides, strict=True)) or [(1, 0, 0)]
        if shape and target_rows is None and source_rows is None:
            axes = [axes[axis] for axis in memory_order(target)]
        dtypes = (target.dtype, source.dtype)
        if target.dtype == source.dtype:
            dtypes = (np.dtype(f"i{target.dtype.itemsize}"),) * 2
        name = f"copy_{dtypes[1].name}_to_{dtypes[0].name}"
        kernel = self.queue.kernel(name, name, partial(copy_kernel, *dtypes, driver.threads), True)
        grid = min(math.ceil(size / driver.threads), _COPYING_BLOCKS * driver.multiprocessors)
        with self.queue.on() as stream:
            tables = [x if x is None else self.upload(x) for x in (*rows, np.array(axes, np.int64))]
            addresses = (x.address if x is not None else 0 for x in (target, source, *tables))
            driver.launch(kernel, grid, (*addresses, len(axes), size, grid), stream)

    def pickled(self, array: DeviceArray) -> tuple[Any, ...]:
        return uploaded, (self.ordinal, self.take(array))

    def footprint(self, array: Array) -> np.ndarray:
        return array.footprint

    def commit(self, array: Array) -> None:
        """Device memory is backed as soon as it is allocated."""


def _broadcast(array: DeviceArray, shape: tuple[int, ...]) -> DeviceArray:
    return array.viewed_as(np.broadcast_to(array.footprint, shape, subok=True))


_memories: dict[int, DeviceMemory] = {}
_creating = Lock()


def memory_on(ordinal: int) -> DeviceMemory:
    if ordinal not in _memories:
        with _creating:
            if ordinal not in _memories:
                _memories[ordinal] = DeviceMemory(ordinal)
    return _memories[ordinal]


def uploaded(ordinal: int, values: np.ndarray) -> DeviceArray:
    """For unpickling, which may come before any other use of CUDA."""
    DRIVER.start()
    return memory_on(ordinal).upload(values)


def current_memory() -> DeviceMemory:
    """That of the calling thread's device."""
    return memory_on(DRIVER.current_ordinal())
