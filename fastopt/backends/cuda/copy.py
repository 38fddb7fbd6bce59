"""The kernel that copies between device arrays of any layout, for staging and for checks."""

from collections.abc import Callable

import numpy as np

from fastopt.backends.numba.formats import HALVES
from fastopt.backends.numba.primitives import scalar

from .access import access, word
from .threads import block, thread


def copy_kernel(target: np.dtype, source: np.dtype, threads: int) -> Callable[..., None]:
    load, store = access(source).load_one, access(target).store_one
    convert = scalar(lambda x: x) if target == source else HALVES[source].widen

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
