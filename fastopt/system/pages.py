"""Large arrays, whose pages the system backs with memory or disk only as they are touched."""

import ctypes
import errno
import mmap
import os
import shutil
import sys
import weakref
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

LARGE = 2**22  # bytes, from which NumPy asks for huge pages
_IS_LINUX = sys.platform == "linux"
_NORMAL, _RANDOM, _HUGEPAGE, _NOHUGEPAGE, _POPULATE_WRITE = 0, 1, 14, 15, 23  # Linux's advice
_NORESERVE = getattr(mmap, "MAP_NORESERVE", 0x4000)


@cache
def _libc() -> Any:
    libc, pointer, size = ctypes.CDLL(None, use_errno=True), ctypes.c_void_p, ctypes.c_size_t
    libc.mmap.argtypes = (pointer, size, *[ctypes.c_int] * 3, ctypes.c_int64)
    libc.mmap.restype = ctypes.c_ssize_t
    libc.munmap.argtypes = pointer, size
    libc.madvise.argtypes = pointer, size, ctypes.c_int
    return libc


def zero_bytes(count: int) -> np.ndarray:
    """On Linux they may be more than the machine has, as long as few are ever touched."""
    try:
        return np.zeros(count, np.uint8)
    except MemoryError as error:
        if not _IS_LINUX:
            raise
        try:
            return np.frombuffer(mmap.mmap(-1, count, mmap.MAP_PRIVATE | _NORESERVE), np.uint8)
        except OSError:
            raise error from None


def bytes_on_disk(path: Path) -> int:
    """Less than its size if the file has holes."""
    found = path.stat()
    return min(found.st_size, 512 * getattr(found, "st_blocks", found.st_size))


def require_room(path: Path, needed: int) -> None:
    if needed > (free := shutil.disk_usage(path.parent).free):
        cause = f"the disk is full: {needed} more bytes are needed, and {free} are free"
        raise OSError(errno.ENOSPC, cause, str(path))


class MappedFile:
    """The first bytes of a file as shared memory, for `np.asarray`."""

    def __init__(self, path: Path, size: int) -> None:
        self._path, self._size, self._is_reserved = path, size, False
        with path.open("r+b") as file:
            if sys.platform == "win32":
                self._view = np.frombuffer(mmap.mmap(file.fileno(), size), np.uint8)
                start = self._view.ctypes.data
            else:  # Python's own would keep a descriptor open, and a process may get only 256
                access = mmap.PROT_READ | mmap.PROT_WRITE
                start = _libc().mmap(None, size, access, mmap.MAP_SHARED, file.fileno(), 0)
                if start == -1:
                    raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()), str(path))
                weakref.finalize(self, _libc().munmap, start, size).atexit = False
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
        if not self._is_reserved and hasattr(os, "posix_fallocate") and self._path.exists():
            with self._path.open("r+b") as file:
                try:
                    os.posix_fallocate(file.fileno(), 0, self._size)
                except OSError as error:
                    if error.errno not in (errno.EINVAL, errno.EOPNOTSUPP):  # not on this system
                        raise OSError(error.errno, error.strerror, str(self._path)) from None
        self._is_reserved = True


def _file_of(array: Any) -> MappedFile | None:
    while isinstance(array, np.ndarray):
        array = array.base
    return array if isinstance(array, MappedFile) else None


def _advise(array: np.ndarray, advice: int) -> bool:
    """For an array that is contiguous in some order. Returns whether the system took it."""
    start = array.ctypes.data
    skip = start % mmap.PAGESIZE
    return _IS_LINUX and _libc().madvise(start - skip, array.nbytes + skip, advice) == 0


def _is_large(array: Any) -> bool:
    return isinstance(array, np.ndarray) and array.nbytes >= LARGE


def expect_few_writes(array: Any) -> None:
    """Have a write bring in its own page, and neither a huge one nor the file around it."""
    if _is_large(array):
        if file := _file_of(array):
            file.require_room(LARGE)
        _advise(array, _NOHUGEPAGE)
        _advise(array, _RANDOM)


def expect_all_written(array: Any) -> None:
    """Raises OSError if the array is a file's, for which the disk has no room."""
    if _is_large(array):
        _advise(array, _NORMAL)
        if file := _file_of(array):
            file.reserve()
        else:
            _advise(array, _HUGEPAGE)


def commit(array: np.ndarray) -> None:
    """Make the system back all of a flat array now."""
    expect_all_written(array)
    if array.size and not _advise(array, _POPULATE_WRITE):
        array.view(np.uint8)[:: mmap.PAGESIZE] |= 0
