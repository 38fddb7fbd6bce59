"""Memory that Muon's stacks use in turn, and that holds nothing from one step to the next."""

import math
from collections.abc import Iterable

import numpy as np

from fastopt.arrays.memory import Array, Memory, address

_ALIGNMENT = 256  # bytes; matrix libraries keep their fastest code for aligned operands

Spec = tuple[tuple[int, ...], np.dtype]  # an array's shape and type


def bytes_for(specs: Iterable[Spec]) -> int:
    sizes = (math.prod(shape) * dtype.itemsize for shape, dtype in specs)
    return sum(size + -size % _ALIGNMENT for size in sizes)


def carve(buffer: Array, specs: Iterable[Spec]) -> list[Array]:
    """Arrays that lie one after another, from the start of a buffer of bytes."""
    arrays, start = [], 0
    for shape, dtype in specs:
        own = buffer[start : start + math.prod(shape) * dtype.itemsize]
        arrays.append(own.view(dtype).reshape(shape))
        start += bytes_for([(shape, dtype)])
    return arrays


class Scratch:
    """One buffer for all the plans of a dispatcher, which never run at the same time."""

    def __init__(self, memory: Memory) -> None:
        self._memory, self._buffer = memory, None

    def at_least(self, nbytes: int) -> Array:
        """A plan that got a smaller buffer earlier keeps that one."""
        if self._buffer is None or self._buffer.size < nbytes:
            padded = self._memory.zeros((nbytes + _ALIGNMENT,), np.dtype(np.uint8))
            self._buffer = padded[-address(padded) % _ALIGNMENT :]
        return self._buffer
