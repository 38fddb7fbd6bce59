"""Copies between device arrays of any layout: for staging, first averages and checks."""

import math
from collections.abc import Callable
from functools import partial

import numpy as np

from fastopt.arrays.layout import memory_order
from fastopt.backends.numba.primitives import scalar
from fastopt.backends.numba.storage import _HALVES
from fastopt.formats.dtypes import FLOAT32

from .access import access, word
from .device import DeviceArray
from .threads import block, thread

_BLOCKS_PER_MULTIPROCESSOR = 16


def can_copy(target: np.dtype, source: np.dtype) -> bool:
    if target == source:
        return target.itemsize in (1, 2, 4, 8)
    return target == FLOAT32 and source in _HALVES


def copy_kernel(target: np.dtype, source: np.dtype, threads: int) -> Callable[..., None]:
    load, store = access(source).load_one, access(target).store_one
    convert = scalar(lambda x: x) if target == source else _HALVES[source].widen

    def copy(
        to: int,
        origin: int,
        to_rows: int,
        from_rows: int,
        axes: int,
        ndim: int,
        size: int,
        grid: int,
    ) -> None:
        """Each of `axes` is a length and two strides. The first may go through row numbers."""
        for element in range(block() * threads + thread(), size, grid * threads):
            rest, to_address, from_address = element, to, origin
            for axis in range(ndim - 1, 0, -1):
                rest, i = divmod(rest, word(axes, 3 * axis))
                to_address += i * word(axes, 3 * axis + 1)
                from_address += i * word(axes, 3 * axis + 2)
            to_address += (word(to_rows, rest) if to_rows else rest) * word(axes, 1)
            from_address += (word(from_rows, rest) if from_rows else rest) * word(axes, 2)
            store(to_address, 0, convert(load(from_address, 0)))

    return copy


def copy(
    target: DeviceArray,
    source: DeviceArray,
    target_rows: np.ndarray | None,
    source_rows: np.ndarray | None,
) -> None:
    """`target[target_rows] = source[source_rows]`, where at most one has rows."""
    memory, queue = target.memory, target.memory.queue
    shape = target.shape if target_rows is None else source.shape
    size, rows = math.prod(shape), (target_rows, source_rows)
    if not size:
        return
    axes = list(zip(shape, target.strides, source.strides, strict=True)) or [(1, 0, 0)]
    if shape and target_rows is None and source_rows is None:
        axes = [axes[axis] for axis in memory_order(target)]
    dtypes = (target.dtype, source.dtype)
    if target.dtype == source.dtype:
        dtypes = (np.dtype(f"i{target.dtype.itemsize}"),) * 2
    driver = queue.driver
    name = f"copy_{dtypes[1].name}_to_{dtypes[0].name}"
    kernel = queue.kernel(name, name, partial(copy_kernel, *dtypes, driver.threads), lasting=True)
    grid = min(
        math.ceil(size / driver.threads), _BLOCKS_PER_MULTIPROCESSOR * driver.multiprocessors
    )
    with queue.on() as stream:
        tables = [
            None if x is None else memory.upload(x) for x in (*rows, np.array(axes, np.int64))
        ]
        addresses = (x.address if x is not None else 0 for x in (target, source, *tables))
        driver.launch(kernel, grid, (*addresses, len(axes), size, grid), stream)
