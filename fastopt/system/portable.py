"""Every call that differs between Linux, macOS and Windows. No other module asks which this is."""

import _signal  # the module under `signal`, whose wrappers are ten times as slow
import ctypes
import errno
import mmap
import os
import sys
import time
import weakref
from collections.abc import Callable
from contextlib import suppress
from enum import IntEnum
from pathlib import Path
from typing import Any, BinaryIO

SHARING_PATIENCE = 30.0  # seconds to wait on Windows for others to close a file


class Advice(IntEnum):
    """How memory will be used, in Linux's numbers."""

    NORMAL, RANDOM, DONTNEED, HUGEPAGE, NOHUGEPAGE, POPULATE_WRITE = 0, 1, 4, 14, 15, 23


if sys.platform == "win32":
    import _winapi
    import msvcrt

    LINKER_FLAGS: list[str] = []

    def after_fork(function: Callable[[], object]) -> None:
        """Windows has no fork."""

    def set_python_handler(number: int, handler: Any) -> None:
        _signal.signal(number, handler)  # Windows has neither flags nor chained handlers to keep

    def lock(file: BinaryIO) -> None:
        while True:  # the blocking mode gives up after ten seconds
            with suppress(PermissionError):
                return msvcrt.locking(file.fileno(), msvcrt.LK_NBLCK, 1)
            time.sleep(0.01)

    def unlock(file: BinaryIO) -> None:
        msvcrt.locking(file.fileno(), msvcrt.LK_UNLCK, 1)

    def when_unshared[T](action: Callable[[], T]) -> T:
        """Windows refuses to replace a file that is open, and to open one being replaced."""
        deadline = time.monotonic() + SHARING_PATIENCE
        while time.monotonic() < deadline:
            with suppress(PermissionError):
                return action()
            time.sleep(0.001)
        return action()

    def sync_folder(path: Path) -> None:
        """Windows cannot open a folder."""

    def zero_from(path: Path, start: int, end: int) -> None:
        """By writing, because Windows refuses to shorten a file that is mapped."""
        with path.open("r+b") as file:
            file.seek(start)
            for at in range(start, end, 2**20):
                file.write(bytes(min(2**20, end - at)))

    def bytes_on_disk(path: Path) -> int:
        return path.stat().st_size

    def map_file(path: Path, size: int, owner: Any) -> int:
        """Python's own `open` would not let anyone remove the file meanwhile."""
        access, share_all = _winapi.GENERIC_READ | _winapi.GENERIC_WRITE, 7
        handle = _winapi.CreateFile(str(path), access, share_all, 0, _winapi.OPEN_EXISTING, 0, 0)
        with open(msvcrt.open_osfhandle(handle, os.O_NOINHERIT), "r+b") as file:
            owner.mapping = mmap.mmap(file.fileno(), size)
        return ctypes.addressof(ctypes.c_char.from_buffer(owner.mapping))

    def remove_mapped(path: Path) -> None:
        """Windows deletes it only after the last mapping, so it first gives up its name."""
        doomed = path.rename(path.with_name(f".{os.urandom(8).hex()}.removed"))
        os.close(os.open(doomed, os.O_RDONLY | os.O_TEMPORARY))

else:
    import fcntl

    LINKER_FLAGS = ["-lm", "-pthread"]  # what a program that links libfastopt.a needs too

    _libc = ctypes.CDLL(None, use_errno=True)
    _libc.mmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_int64)
    _libc.mmap.restype = ctypes.c_ssize_t
    _libc.munmap.argtypes = ctypes.c_void_p, ctypes.c_size_t
    _libc.madvise.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
    _sigaction = ctypes.PyDLL(None).sigaction
    _Action = ctypes.c_char * 256  # room for any system's struct sigaction

    def after_fork(function: Callable[[], object]) -> None:
        """Have every forked child call `function`."""
        os.register_at_fork(after_in_child=function)

    def set_python_handler(number: int, handler: Any) -> None:
        """Leaves the signal's flags as they are, and any C handler such as faulthandler's."""
        _sigaction(number, None, action := _Action())
        _signal.signal(number, handler)
        _sigaction(number, action, None)

    def lock(file: BinaryIO) -> None:
        fcntl.flock(file, fcntl.LOCK_EX)

    def unlock(file: BinaryIO) -> None:
        fcntl.flock(file, fcntl.LOCK_UN)

    def when_unshared[T](action: Callable[[], T]) -> T:
        """Open or replace a file that others may be using."""
        return action()

    def sync_folder(path: Path) -> None:
        folder = os.open(path, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)

    def zero_from(path: Path, start: int, end: int) -> None:
        """Make a file's bytes from `start` to `end` zero. What lay beyond them may be lost."""
        if path.stat().st_size > start:
            os.truncate(path, start)
        os.truncate(path, end)

    def bytes_on_disk(path: Path) -> int:
        """Less than its size if the file has holes."""
        found = path.stat()
        return min(found.st_size, 512 * found.st_blocks)

    def map_file(path: Path, size: int, owner: Any) -> int:
        """The address of a shared mapping that lasts as long as `owner`. Python's own would keep a
        descriptor open, and a process may get only 256."""
        with path.open("r+b") as file:
            access = mmap.PROT_READ | mmap.PROT_WRITE
            start = _libc.mmap(None, size, access, mmap.MAP_SHARED, file.fileno(), 0)
        if start == -1:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()), str(path))
        weakref.finalize(owner, _libc.munmap, start, size).atexit = False
        return start

    def remove_mapped(path: Path) -> None:
        """Remove a file that may still be mapped."""
        path.unlink()


if sys.platform == "linux":

    def cores() -> int:
        """Those that this process may run on."""
        return len(os.sched_getaffinity(0))

    def advise(start: int, size: int, advice: Advice) -> bool:
        """Returns whether the system took the advice."""
        skip = start % mmap.PAGESIZE
        return _libc.madvise(start - skip, size + skip, advice) == 0

    def unreserved_memory(size: int) -> mmap.mmap:
        """Zeros, which may be more than the machine has as long as few are ever touched."""
        return mmap.mmap(-1, size, mmap.MAP_PRIVATE | getattr(mmap, "MAP_NORESERVE", 0x4000))

    def fill_holes(path: Path, size: int) -> None:
        """Take the disk space for a file's first bytes now, if its file system can."""
        with path.open("r+b") as file:
            try:
                os.posix_fallocate(file.fileno(), 0, size)
            except OSError as error:
                if error.errno not in (errno.EINVAL, errno.EOPNOTSUPP):
                    raise OSError(error.errno, error.strerror, str(path)) from None

else:

    def cores() -> int:
        return os.cpu_count() or 1

    def advise(start: int, size: int, advice: Advice) -> bool:
        return False

    def unreserved_memory(size: int) -> mmap.mmap:
        raise OSError(errno.ENOMEM, "only Linux maps memory without reserving it")

    def fill_holes(path: Path, size: int) -> None:
        """Files on Windows have none, and macOS lacks the call."""
