"""A lock that Ctrl-C cannot leave locked."""

import sys
from _thread import RLock

if sys.version_info >= (3, 15):
    Lock = RLock
else:

    class Lock(RLock):  # type: ignore[misc]
        """Python 3.14 runs signal handlers after a call to C code, even between `__enter__` and
        the block of a `with`. If one raises there, `__exit__` is skipped: CPython's gh-148874.
        No handler runs after reading a property, or after returning from Python code."""

        __slots__ = ()
        _acquired = property(RLock.acquire)

        def __enter__(self) -> bool:  # type: ignore[override]
            return self._acquired
