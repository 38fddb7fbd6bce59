"""Marks for the tests that cannot run on every system, each named for what the test needs."""

import sys

import pytest


def _except_on(*platforms: str, reason: str) -> pytest.MarkDecorator:
    return pytest.mark.skipif(sys.platform in platforms, reason=reason)


needs_fork = _except_on("win32", reason="Windows has no fork")
needs_posix = _except_on("win32", reason="uses POSIX's signals, limits or kinds of file")
needs_holes = _except_on("win32", reason="on Windows a mapped file takes all of its room at once")
needs_linux = _except_on("win32", "darwin", reason="relies on how Linux counts memory, or libgomp")
needs_elf = _except_on("win32", "darwin", reason="uses GNU's linker or its tools")
needs_numba_cuda = pytest.mark.skipif(
    sys.platform == "darwin" or sys.version_info >= (3, 15), reason="numba-cuda has no build here"
)
