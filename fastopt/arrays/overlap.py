"""Refuses arguments that share memory with something that a step writes."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from numpy.lib.array_utils import byte_bounds

from .memory import Array, memory_of


class Operand(NamedTuple):
    """One array of a call, in the shape that the caller gave it."""

    span: int
    role: str  # "weights", "grad", "copy", or a name in the state
    label: str
    array: Array | None
    written: bool


def _repeats_elements(array: np.ndarray) -> bool:
    if array.flags.forc:
        return False
    axes = sorted(
        (abs(stride), n) for stride, n in zip(array.strides, array.shape, strict=True) if n > 1
    )
    reach = array.itemsize
    for stride, length in axes:
        if stride < reach:  # interleaved axes: only the offsets themselves can tell
            grids = np.ix_(*(stride * np.arange(n) for stride, n in axes))
            offsets = np.sort(sum(grids), axis=None)
            return bool(np.diff(offsets).min() < array.itemsize)
        reach += stride * (length - 1)
    return False


def refuse_overlap(operands: Iterable[Operand]) -> None:
    ranges = []
    for operand in operands:
        if operand.array is None or operand.array.size == 0:
            continue
        footprint = memory_of(operand.array).footprint(operand.array)
        if operand.written and _repeats_elements(footprint):
            raise ValueError(f"{operand.label} shares memory among its own elements")
        ranges.append((*byte_bounds(footprint), footprint, operand))
    ranges.sort(key=lambda found: found[0])

    # Those still open are kept apart by kind, so that one gradient given 1,000 times stays cheap.
    written: list[tuple[int, np.ndarray, Operand]] = []
    read: list[tuple[int, np.ndarray, Operand]] = []
    for start, end, footprint, operand in ranges:
        for earlier in (written, read) if operand.written else (written,):
            earlier[:] = [entry for entry in earlier if entry[0] > start]
            for _, other_footprint, other in earlier:
                if np.shares_memory(footprint, other_footprint):
                    raise ValueError(
                        f"{other.label} and {operand.label} share memory, and a step writes to it. "
                        "Pass tied weights once, with their gradients summed."
                    )
        (written if operand.written else read).append((end, footprint, operand))
