"""Writes a checkpoint on another thread, from a copy of its arrays."""

import threading
import warnings
from collections.abc import Callable, Mapping
from concurrent import futures
from itertools import accumulate
from pathlib import Path
from typing import Any

import numpy as np

from fastopt.arrays.layout import cuts, inverse_of, memory_order
from fastopt.arrays.memory import Array, memory_of
from fastopt.system.atomic import FilePath
from fastopt.system.portable import after_fork

MOST_IN_FLIGHT = 2  # each holds a copy of all weights and state
_PIECE_BYTES = 2**23
_LINE = 64

_in_flight: dict["Saving", Path] = {}  # oldest first
after_fork(_in_flight.clear)


class Saving(futures.Future[None]):
    """An error that no one asks this for becomes a warning."""

    _unread: str | None = None

    def fail(self, path: Path, error: BaseException) -> None:
        self._unread = f"{path} was not saved, and nothing read the error: {error!r}"
        self.set_exception(error.with_traceback(None))  # whose frames would keep the copy alive

    def exception(self, timeout: float | None = None) -> BaseException | None:
        error, self._unread = super().exception(timeout), None
        return error

    def result(self, timeout: float | None = None) -> None:
        self.exception(timeout)
        return super().result()

    def __del__(self, warn: Callable[..., None] = warnings.warn) -> None:
        if self._unread:
            warn(self._unread, RuntimeWarning, stacklevel=2)


def _saves_to(target: Path) -> list[Saving]:
    return [saving for saving, path in _in_flight.copy().items() if path == target]


def wait_for(path: FilePath) -> None:
    """Until the saves to `path` that have been started are done."""
    if _in_flight:
        futures.wait(_saves_to(Path(path).resolve()))


def wait_for_room() -> None:
    while len(pending := [x for x in _in_flight.copy() if not x.done()]) >= MOST_IN_FLIGHT:
        futures.wait(pending, return_when=futures.FIRST_COMPLETED)


def copied(arrays: Mapping[str, Array], threads: int) -> dict[str, np.ndarray]:
    """On the host. Steps wait for this, so the copies keep their layouts and share huge pages."""
    starts = [0, *accumulate(x.nbytes + -x.nbytes % _LINE for x in arrays.values())]
    block, copies = np.empty(starts[-1], np.uint8), {}
    count = max(min(threads, block.size // _PIECE_BYTES), 1)
    shares: list[list[tuple[np.ndarray, Array, Any]]] = [[] for _ in range(count)]
    for (name, array), start in zip(arrays.items(), starts, strict=False):
        order = memory_order(array)
        source = array.transpose(order)
        target = np.ndarray(source.shape, source.dtype, block, start)
        copies[name] = target.transpose(inverse_of(order))
        for cut in cuts(source, _PIECE_BYTES):
            # A device's copies are ordered after the work of the calling thread.
            thread = start * count // (block.size + 1) if isinstance(array, np.ndarray) else 0
            shares[thread].append((target, source, cut))
            start += target[cut].nbytes

    def copy(share: list[tuple[np.ndarray, Array, Any]]) -> None:
        for target, source, cut in share:
            target[cut] = memory_of(source).take(source, cut)

    with futures.ThreadPoolExecutor(count) as pool:
        others = pool.map(copy, filter(None, shares[1:]))
        copy(shares[0])
        list(others)  # which raises their errors
    return copies


def can_start() -> bool:
    """Not in an `atexit` function: by then the interpreter has stopped waiting for threads."""
    return threading.main_thread().is_alive()


def start(target: Path, write: Callable[[], None]) -> Saving:
    """Call `write` once the earlier saves to `target` are done. The interpreter waits for it."""
    saving, earlier = Saving(), _saves_to(target)
    saving.set_running_or_notify_cancel()

    def run() -> None:
        try:
            futures.wait(earlier)
            write()
        except BaseException as error:
            saving.fail(target, error)
        else:
            saving.set_result(None)
        finally:
            del _in_flight[saving]

    _in_flight[saving] = target
    try:
        threading.Thread(target=run, name="fastopt-save", daemon=False).start()
    except RuntimeError:  # the system has no thread to spare
        run()
    return saving
