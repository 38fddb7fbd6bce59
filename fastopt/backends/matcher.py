"""Stands in for the glue's `remember` and `rebind`, after an install with no compiler."""

import ctypes
import weakref
from collections.abc import Sequence
from itertools import chain
from typing import Any

import numpy as np

from fastopt.arrays import views
from fastopt.arrays.borrowing import borrowed

WRITTEN, OPTIONAL, ANY_LENGTH = 1, 2, 4  # as in csrc/python/arrays.h


def _form(array: np.ndarray, flags: int) -> tuple[Any, ...]:
    geometry = array.shape, array.strides
    if flags & ANY_LENGTH:
        geometry = (array.ndim, *array.shape[1:]), (array.flags.c_contiguous,)
    return geometry, array.dtype, array.flags.aligned, array.flags.writeable or not flags & WRITTEN


def _extent(array: np.ndarray) -> tuple[int, int]:
    start = array.__array_interface__["data"][0]
    return start, start + array.nbytes


class Matcher:
    """Points a table at later arrays that are like its own, and that overlap nothing written."""

    def __init__(self, entries: Sequence[tuple[np.ndarray, int, int, bool]]) -> None:
        self._entries = [
            (_form(array, flags), ctypes.c_int64.from_address(slot), flags)
            for array, slot, flags, _ in entries
        ]
        self._extents = [_extent(array) if present else (0, 0) for array, *_, present in entries]
        self._is_written = [bool(flags & WRITTEN) for *_, flags in self._entries]
        self._checked = list(self._extents)
        # The views of tensors that were accepted last, by position.
        self._views: list[weakref.ref[np.ndarray] | None] = [None] * len(entries)

    def __call__(self, *lists: list[Any]) -> bool:
        for at, (item, (form, slot, flags)) in enumerate(
            zip(chain(*lists), self._entries, strict=False)
        ):
            view = None
            if type(item) is not np.ndarray and not flags & ANY_LENGTH and views.is_tensor(item):
                item = view = borrowed(item)
                if (last := self._views[at]) and last() is view:
                    continue
            if item is None and flags & OPTIONAL:
                extent = 0, 0
            elif type(item) is np.ndarray and _form(item, flags) == form:
                extent = _extent(item)
            else:
                return False
            self._extents[at], slot.value = extent, extent[0]
            self._views[at] = None if view is None else weakref.ref(view)
        if self._extents != self._checked:
            if self._overlaps():
                return False
            self._checked = list(self._extents)
        return True

    def _overlaps(self) -> bool:
        end_of_any = end_of_written = 0
        for (start, end), is_written in sorted(zip(self._extents, self._is_written, strict=True)):
            if start < min(end, end_of_any if is_written else end_of_written):
                return True
            end_of_any = max(end_of_any, end)
            end_of_written = max(end_of_written, end * is_written)
        return False
