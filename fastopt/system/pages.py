"""Large arrays, whose pages the system backs with memory or disk only as they are touched."""

import errno
import mmap
import shutil
from pathlib import Path
from typing import Any

import numpy as np

from . import portable
from .portable import Advice, bytes_on_disk

LARGE = 2**22  # bytes, from which NumPy asks for huge pages


def zero_bytes(count: int) -> np.ndarray:
    """On Linux they may be more than the machine has, as long as few are ever touched."""
    try:
        return np.zeros(count, np.uint8)
    except MemoryError as error:
        try:
            return np.frombuffer(portable.unreserved_memory(count), np.uint8)
        except OSError:
            raise error from None


def require_room(path: Path, needed: int) -> None:
    if needed > (free := shutil.disk_usage(path.parent).free):
        cause = f"the disk is full: {needed} more bytes are needed, and {free} are free"
        raise OSError(errno.ENOSPC, cause, str(path))


class MappedFile:
    """The first bytes of a file as shared memory, for `np.asarray`."""

    def __init__(self, path: Path, size: int) -> None:
        self._path, self._size, self._is_reserved = path, size, False
        start = portable.map_file(path, size, owner=self)
        interface = {"version": 3, "data": (start, False), "shape": (size,), "typestr": "|u1"}
        self.__array_interface__ = interface

    def require_room(self, most: int) -> None:
        """Raise OSError unless the disk can fill `most` bytes of the file's holes. On a full disk,
        a write to a hole ends the process."""
        if not self._is_reserved and self._path.exists():
            require_room(self._path, min(most, self._size - bytes_on_disk(self._path)))

    def reserve(self) -> None:
        """Take the disk space for all of it now."""
        self.require_room(self._size)
        if not self._is_reserved and self._path.exists():
            portable.fill_holes(self._path, self._size)
        self._is_reserved = True


def _file_of(array: Any) -> MappedFile | None:
    while isinstance(array, np.ndarray):
        array = array.base
    return array if isinstance(array, MappedFile) else None


def advise(array: np.ndarray, advice: Advice) -> bool:
    """For an array that is contiguous in some order. Returns whether the system took it."""
    return portable.advise(array.ctypes.data, array.nbytes, advice)


def _is_large(array: Any) -> bool:
    return isinstance(array, np.ndarray) and array.nbytes >= LARGE


def expect_few_writes(array: Any) -> None:
    """Have a write bring in its own page, and neither a huge one nor the file around it."""
    if _is_large(array):
        if file := _file_of(array):
            file.require_room(LARGE)
        advise(array, Advice.NOHUGEPAGE)
        advise(array, Advice.RANDOM)


def expect_all_written(array: Any) -> None:
    """Raises OSError if the array is a file's, for which the disk has no room."""
    if _is_large(array):
        advise(array, Advice.NORMAL)
        if file := _file_of(array):
            file.reserve()
        else:
            advise(array, Advice.HUGEPAGE)


def commit(array: np.ndarray) -> None:
    """Make the system back all of a flat array now."""
    expect_all_written(array)
    if array.size and not advise(array, Advice.POPULATE_WRITE):
        array.view(np.uint8)[:: mmap.PAGESIZE] |= 0
