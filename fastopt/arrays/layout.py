"""Kernels see flat arrays. This finds the order of axes in which an array is flat already."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from fastopt.system import pages

from .memory import Array, memory_of

Order = tuple[int, ...]  # axes, from the slowest in memory to the fastest


def is_flat_in(array: Array, order: Order) -> bool:
    stride = array.dtype.itemsize
    for axis in reversed(order):
        if array.shape[axis] > 1 and array.strides[axis] != stride:
            return array.size == 0
        stride *= array.shape[axis]
    return True


def c_order(array: Array) -> Order:
    return tuple(range(array.ndim))


def memory_order(array: Array) -> Order:
    axes = c_order(array)
    if is_flat_in(array, axes):
        return axes
    return tuple(sorted(axes, key=lambda axis: -abs(array.strides[axis])))


def inverse_of(order: Order) -> Order:
    return tuple(map(order.index, range(len(order))))


def order_for(ndim: int, order: Order) -> Order:
    """A parameter's order, for an array of its state that may have a leading axis of planes."""
    if ndim == len(order):
        return order
    return (0, *(axis + 1 for axis in order)) if ndim == len(order) + 1 else tuple(range(ndim))


def zeros_in(order: Order, shape: tuple[int, ...], dtype: np.dtype, beside: Array) -> Array:
    """Zeros in the memory of `beside`, flat in `order`."""
    array = memory_of(beside).zeros(tuple(shape[axis] for axis in order), dtype, beside)
    return array.transpose(inverse_of(order))


def cuts(array: Array, most_bytes: int) -> Iterator[Any]:
    """Indices of consecutive pieces, in C order."""
    if array.nbytes <= most_bytes:
        yield ...
        return
    shape = array.shape
    slabs = [math.prod(shape[axis + 1 :]) * array.dtype.itemsize for axis in range(len(shape))]
    axis = next(axis for axis, nbytes in enumerate(slabs) if nbytes <= most_bytes)
    count = most_bytes // slabs[axis]
    for leading in np.ndindex(shape[:axis]):
        for start in range(0, shape[axis], count):
            yield (*leading, slice(start, start + count))


def flat_or_copied(array: Array, order: Order) -> Array:
    """The array itself if it is flat in `order` and aligned, or else a copy that is."""
    memory = memory_of(array)
    if is_flat_in(array, order) and memory.footprint(array).flags.aligned:
        return array
    copy = memory.zeros(tuple([array.shape[axis] for axis in order]), array.dtype)
    copy = copy.transpose(inverse_of(order))
    memory.put(copy, ..., array)
    return copy


class Staging:
    """Flat views of arrays, or flat copies of those that have none, to write back afterwards."""

    def __init__(self) -> None:
        self.copied = False
        self._written: list[tuple[Array, Any, Array, Any]] = []

    def flat(self, array: Array, order: Order, written: bool) -> Array:
        return self.stand_in(array, order, written).transpose(order).reshape(-1)

    def stand_in(self, array: Array, order: Order, written: bool) -> Array:
        copy = flat_or_copied(array, order)
        return array if copy is array else self._note(array, ..., copy, ..., written)

    def gather(self, table: np.ndarray, used: Any, written: bool) -> np.ndarray:
        """A copy of just the rows that an index has `used`."""
        return self._note(table, used, np.ascontiguousarray(table[used]), ..., written)

    def shadow(self, table: np.ndarray, used: Any, written: bool) -> np.ndarray:
        """Those rows at their own places, in zeros that take no memory. Each costs a page fault."""
        if table.flags.c_contiguous and table.flags.aligned:
            return table
        copy = pages.zero_bytes(table.nbytes).view(table.dtype).reshape(table.shape)
        pages.expect_few_writes(copy)
        copy[used] = table[used]
        return self._note(table, used, copy, used, written)

    def _note(self, original: Array, used: Any, copy: Array, part: Any, written: bool) -> Array:
        self.copied = True
        if written:
            self._written.append((original, used, copy, part))
        return copy

    def write_back(self) -> None:
        for original, used, copy, part in self._written:
            memory_of(original).put(original, used, copy if part is ... else copy[part])
