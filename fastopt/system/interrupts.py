"""Keeps signal handlers, Ctrl-C's among them, from running between the writes of one step."""

import _signal  # the module under `signal`, whose wrappers would take ten times as long here
import threading
import time
from _thread import interrupt_main
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import compress
from typing import Any, NamedTuple

from .portable import after_fork, set_python_handler

PATIENCE = 2.0  # seconds that a Ctrl-C must have waited before a second one may get through

_SIGNALS = list(_signal.valid_signals())
_blocks: list[bool] = []  # those that the main thread is in: whether each may be broken off
_waiting: dict[Any, tuple[float, Any]] = {}  # by signal: when it came, and the call of its handler


class _Deferring(NamedTuple):
    """Stands in for a handler. Outside a block it only forwards."""

    handler: Any

    def __call__(self, number: int, frame: Any) -> None:
        since, _ = _waiting.get(number, (time.monotonic(), None))
        insists = number == _signal.SIGINT and time.monotonic() - since > PATIENCE
        if not _blocks or (insists and all(_blocks)):
            _waiting.pop(number, None)
            self.handler(number, frame)
        else:
            _waiting[number] = since, partial(self.handler, number, frame)


def _on_main_thread() -> bool:
    return threading.get_ident() == threading.main_thread().ident


@contextmanager
def uninterrupted(breakable: bool = False) -> Iterator[None]:
    """Run the handlers of signals that arrive inside the block at its end. A block that waits, or
    that runs the caller's code, is `breakable`, so that a user can still end it with Ctrl-C."""
    if not _on_main_thread():
        yield
        return
    depth, replaced = len(_blocks), {}
    try:
        _blocks.append(breakable)
        handlers = () if depth else map(_signal.getsignal, _SIGNALS)
        for number in compress(_SIGNALS, map(callable, handlers)):
            handler = _signal.getsignal(number)
            replaced[number] = handler if type(handler) is _Deferring else _Deferring(handler)
            set_python_handler(number, replaced[number])
        yield
    finally:
        try:  # another thread may end a step in buckets, and then the next block restores them
            for number, deferring in replaced.items() if _on_main_thread() else ():
                if _signal.getsignal(number) is deferring:  # the block may have set another
                    set_python_handler(number, deferring.handler)
        finally:
            del _blocks[depth:]
        if _waiting and not depth:
            with ExitStack() as calls:  # which makes them all, even if one raises
                while _waiting:
                    number, (_, call) = _waiting.popitem()
                    calls.callback(call if _on_main_thread() else partial(interrupt_main, number))


after_fork(_blocks.clear)
after_fork(_waiting.clear)
