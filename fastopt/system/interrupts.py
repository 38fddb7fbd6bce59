"""Keeps signal handlers, Ctrl-C's among them, from running between the writes of one step."""

import _signal  # the module under `signal`, whose wrappers would take ten times as long here
import os
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

PATIENCE = 2.0  # seconds that a Ctrl-C must have waited before a second one may get through

_SIGNALS = list(_signal.valid_signals())
_blocks: list[bool] = []  # those that the main thread is in: whether each may be broken off
_waiting: dict[int, tuple[float, Any]] = {}  # by signal: when it came, and the call of its handler


def _defer(handler: Any, number: int, frame: Any) -> None:
    since, _ = _waiting.get(number, (time.monotonic(), None))
    insists = number == _signal.SIGINT and time.monotonic() - since > PATIENCE
    if not _blocks or (insists and all(_blocks)):
        _waiting.pop(number, None)
        handler(number, frame)
    else:
        _waiting[number] = since, partial(handler, number, frame)


@contextmanager
def uninterrupted(breakable: bool = False) -> Iterator[None]:
    """Run the handlers of signals that arrive inside the block at its end. A block that waits, or
    that runs the caller's code, is `breakable`, so that a user can still end it with Ctrl-C."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    depth, replaced = len(_blocks), []
    try:
        _blocks.append(breakable)
        for number, handler in zip(
            _SIGNALS, () if depth else map(_signal.getsignal, _SIGNALS), strict=False
        ):
            if callable(handler):
                replaced.append((number, partial(_defer, handler), handler))
                _signal.signal(*replaced[-1][:2])
        yield
    finally:
        del _blocks[depth:]  # from here on `_defer` only forwards, should one be left in place
        for number, deferring, handler in replaced:
            if _signal.getsignal(number) is deferring:  # the block may have set another
                _signal.signal(number, handler)
        if _waiting and not depth:
            with ExitStack() as handlers:  # which runs them all, even if one raises
                while _waiting:
                    handlers.callback(_waiting.popitem()[1][1])


os.register_at_fork(after_in_child=_blocks.clear)
os.register_at_fork(after_in_child=_waiting.clear)
