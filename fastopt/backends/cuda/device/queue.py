"""Orders all of fastopt's work on one device, whichever streams it runs on."""

import ctypes
import os
import sys
from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from fastopt.system.locks import Lock

from .driver import DEFAULT_STREAM, Driver

# A host that is this far ahead of the device waits, rather than pin memory without end.
_MOST_PINNED = 64 << 20
_SMALLEST_BUFFER, _SLAB = 256, 1 << 20
MOST_STAGED = 4 << 20  # bytes in one upload that does not wait


class Transfer:
    """A pinned buffer and its event, in use until the device has passed that event."""

    __slots__ = ("_queue", "address", "data", "event", "kept", "length", "size")

    def __init__(self, queue: "Queue", size: int, address: int, event: Any) -> None:
        self._queue, self.size, self.address, self.event = queue, size, address, event
        self.length = 0  # of what the device writes to the buffer
        self.kept: Any = None
        self.data: bytes | None = None

    def is_ready(self) -> bool:
        return self.data is not None or self._queue.collect(self, wait=False)

    def result(self) -> bytes:
        if self.data is None:
            self._queue.collect(self, wait=True)
        return self.data or b""


class Queue:
    """Work goes inside `with queue.on(streams) as stream`. It runs on the first of those streams,
    after what is on any of them and after all earlier work of this queue, and before what comes
    later on any of them."""

    def __init__(self, driver: Driver) -> None:
        self.driver = driver
        self._lock, self._process = Lock(), os.getpid()
        self._stream, self._is_inside = DEFAULT_STREAM, False
        self._kernels: dict[Hashable, Any] = {}
        self._released: list[tuple[int, bool]] = []
        self._in_flight: deque[Transfer] = deque()
        self._spare: dict[int, list[tuple[int, Any]]] = defaultdict(list)
        self._pinned, self._is_beside_capture = 0, False
        # Events: one after all of this queue's work so far, and a spare for joining two streams.
        self._tail, self._joint = self._call(driver.new_event), self._call(driver.new_event)

    def _call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        self.driver.enter()
        try:
            return function(*arguments)
        finally:
            self.driver.leave()

    def refuse_capture(self, stream: int) -> None:
        if stream != DEFAULT_STREAM and self._call(self.driver.is_capturing, stream):
            raise RuntimeError(
                "a CUDA graph can capture only the step of a fastopt.torch optimizer that was "
                "made with capturable=True: call this outside the capture"
            )

    @contextmanager
    def beside_capture(self) -> Iterator[None]:
        """For work on other streams, by a thread that is capturing a graph."""
        self._is_beside_capture = True
        try:
            with self.driver.beside_captures():
                yield
        finally:
            self._is_beside_capture = False

    def _is_capturing(self) -> bool:
        cuda = sys.modules.get("torch.cuda")
        in_torch = cuda and cuda.is_initialized() and cuda.is_current_stream_capturing()
        return bool(self._is_beside_capture or in_torch)

    def apart(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Make calls of the driver that are not ordered with this queue's work."""
        with self._lock:
            return self._call(function, *arguments)

    def pin(self, address: int, nbytes: int) -> None:
        """Lock whole pages of the host's memory in place."""
        self._call(self.driver.pin, address, nbytes)

    def unpin(self, address: int) -> None:
        if os.getpid() == self._process:
            self._call(self.driver.unpin, address)

    @contextmanager
    def on(self, streams: Sequence[int] = ()) -> Iterator[int]:
        """A nested block keeps the outer block's stream. If Ctrl-C makes Python skip the block's
        exit, this generator is still closed, and so frees the lock."""
        first, *others = streams or (DEFAULT_STREAM,)
        for stream in streams:
            self.refuse_capture(stream)
        with self._lock:
            if self._is_inside:
                yield self._stream
                return
            self.driver.enter()
            try:
                self._is_inside = True
                self._begin(first, others)
                yield first
            finally:
                try:
                    self._end(others)
                finally:
                    self._is_inside = False
                    self.driver.leave()

    def _begin(self, stream: int, others: list[int]) -> None:
        driver = self.driver
        # Only the default stream's handle is sure to mean the same stream as before.
        if not stream == self._stream == DEFAULT_STREAM:
            driver.follow(stream, self._tail)
        self._stream = stream
        for other in others:
            driver.record(self._joint, other)
            driver.follow(stream, self._joint)

    def _end(self, others: list[int]) -> None:
        driver = self.driver
        # A wait for the whole device would break a capture.
        while self._released and not self._is_capturing():
            address, shared = self._released.pop()
            if shared:
                driver.wait_for_all()
            driver.free(address, self._stream)
        driver.record(self._tail, self._stream)
        for other in others:
            driver.follow(other, self._tail)

    def release(self, address: int, shared: bool) -> None:
        """Free an allocation after all work so far, on any stream at all if it is `shared`."""
        if os.getpid() == self._process:  # a forked child must not touch the parent's context
            self._released.append((address, shared))
            # The garbage collector calls this from any thread, so it must never wait for the lock.
            if self._lock.acquire(blocking=False):
                try:
                    with self.on():
                        pass  # leaving the block frees what was released
                finally:
                    self._lock.release()

    def wait(self) -> None:
        self._call(self.driver.wait, self._tail)

    def kernel(self, key: Hashable, name: str, build: Callable[[], Any], lasting: bool) -> Any:
        if key not in self._kernels:
            self._kernels[key] = self._call(self.driver.load, name, build, lasting)
        return self._kernels[key]

    def upload(self, target: int, source: int, nbytes: int) -> None:
        """Inside `on`: copy from the host, whose memory may change as soon as this returns."""
        if nbytes > MOST_STAGED:
            self.driver.copy(target, source, nbytes, self._stream)
            self.driver.record(self._joint, self._stream)
            self.driver.wait(self._joint)
            return
        transfer = self._take_buffer(nbytes)
        ctypes.memmove(transfer.address, source, nbytes)
        self.driver.copy(target, transfer.address, nbytes, self._stream)
        self._send(transfer)

    def fetch(self, source: int, nbytes: int) -> Transfer:
        """Inside `on`: copy a few bytes to the host, without waiting for them."""
        transfer = self._take_buffer(nbytes)
        transfer.length = nbytes
        self.driver.copy(transfer.address, source, nbytes, self._stream)
        self._send(transfer)
        return transfer

    def keep(self, owners: Any) -> None:
        """Inside `on`: keep objects alive until the work so far is done."""
        transfer = self._take_buffer(0)
        transfer.kept = owners
        self._send(transfer)

    def _take_buffer(self, nbytes: int) -> Transfer:
        in_flight, size = self._in_flight, max(1 << (nbytes - 1).bit_length(), _SMALLEST_BUFFER)
        spare = self._spare[size]
        while in_flight and (
            in_flight[0].data is not None
            or self.collect(in_flight[0], wait=not spare and self._pinned > _MOST_PINNED)
        ):
            in_flight.popleft()
        if not spare:
            slab = max(size, min(_SLAB, 256 * size))
            start = self.driver.allocate_pinned(slab)
            self._pinned += slab
            spare += [(at, self.driver.new_event()) for at in range(start, start + slab, size)]
        return Transfer(self, size, *spare.pop())

    def _send(self, transfer: Transfer) -> None:
        self.driver.record(transfer.event, self._stream)
        self._in_flight.append(transfer)

    def collect(self, transfer: Transfer, wait: bool) -> bool:
        """Take a transfer's result and its buffer back, if the device is done with them."""
        if wait:
            self._call(self.driver.wait, transfer.event)
        with self._lock:
            if transfer.data is None:
                if not wait and not self.driver.has_passed(transfer.event):
                    return False
                data = ctypes.string_at(transfer.address, transfer.length)
            if transfer.data is None:  # unless the garbage collector has just collected it
                transfer.data, transfer.kept = data, None
                self._spare[transfer.size].append((transfer.address, transfer.event))
        return True
