"""Whoever looks at an optimizer sees a whole number of steps: other threads, handlers and forks."""

import copy
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from fastopt.system.interrupts import uninterrupted
from fastopt.system.locks import Lock
from fastopt.system.portable import after_fork


class Guard:
    """A plain step takes `lock` and sets `in_step`. Deferring signals would slow it too much, but
    it writes in one native call, so a handler may still read the state. Every other access goes
    inside `exclusive`, `open_step` or `averaging`."""

    def __init__(self) -> None:
        self.lock: Any = Lock()
        self._released = threading.Condition(self.lock)
        self.in_step = False
        self.opener = 0  # the thread that has a step in buckets open, if any
        self.averager = 0  # the thread that has the averages in the weights' place, if any
        self.is_held = False  # whether there is an opener or an averager
        _guards.add(self)

    def wait_for_step(self, changes: bool = True) -> None:
        """With `lock` held: wait for another thread's open step, and refuse inside one's own."""
        if self.opener == threading.get_ident() or (self.in_step and changes):
            raise RuntimeError("a step is under way on this thread: call this once it has ended")
        if changes and self.averager == threading.get_ident():
            raise RuntimeError(
                "inside averaged() the weights hold their averages: step, load or change the "
                "optimizer once that block has ended"
            )
        while self.opener or (changes and self.averager):
            self._released.wait()

    @contextmanager
    def exclusive(self, changes: bool = True) -> Iterator[None]:
        with uninterrupted(breakable=True), self.lock:
            self.wait_for_step(changes)
            yield

    def deepcopy(self, front: Any, memo: dict[int, Any]) -> Any:
        """As `copy.deepcopy` would do it, but with no step between one array and the next."""
        with self.exclusive(changes=False):
            twin = memo[id(front)] = object.__new__(type(front))
            twin.__setstate__(copy.deepcopy(front.__getstate__(), memo))
        return twin

    @contextmanager
    def open_step(self, prepare: Callable[[], None]) -> Iterator[None]:
        """The lock is free meanwhile, so that any thread may bring a bucket."""
        with uninterrupted(breakable=True):
            with self.lock:
                self.wait_for_step()
                prepare()
                self.opener, self.is_held = threading.get_ident(), True
            try:
                yield
            finally:
                with self.lock:
                    self.opener, self.is_held = 0, False
                    self._released.notify_all()

    @contextmanager
    def averaging(self, enter: Callable[[], None], leave: Callable[[], None]) -> Iterator[None]:
        """Between `enter` and `leave` anyone may look and save, and no one may change anything.
        `leave` also follows an `enter` that failed. An inner block does nothing."""
        has_begun = False
        try:
            if self.averager != threading.get_ident():
                with self.exclusive(), uninterrupted():
                    self.averager, self.is_held, has_begun = threading.get_ident(), True, True
                    enter()
            yield
        finally:
            if has_begun:
                with uninterrupted(), self.lock:
                    self.averager, self.is_held = 0, False
                    self._released.notify_all()
                    leave()


class _Abandoned:
    """In a forked child, the lock of an optimizer that another thread was using."""

    def __enter__(self) -> None:
        raise RuntimeError(
            "this process was forked while another thread was using this optimizer, so its copy "
            "may hold half a step: fork between steps, or load a checkpoint into a new optimizer"
        )

    def __exit__(self, *exception: object) -> None: ...


def _abandon_those_in_use() -> None:
    for guard in _guards:
        if isinstance(guard.lock, _Abandoned):
            continue
        is_ours = {guard.opener, guard.averager} <= {0, threading.get_ident()}
        if is_ours and guard.lock.acquire(blocking=False):
            guard.lock.release()
        else:
            guard.lock = _Abandoned()


_guards: weakref.WeakSet[Guard] = weakref.WeakSet()
after_fork(_abandon_those_in_use)
