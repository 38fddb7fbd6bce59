"""The driver under NUMBA_ENABLE_CUDASIM=1: memory is the host's, and all work is done at once."""

import ctypes
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any

import numpy as np

from .driver import Driver


class SimulatedDriver(Driver):
    threads = 32  # each is one of Python's

    @staticmethod
    def start() -> None:
        pass

    @staticmethod
    def current_ordinal() -> int:
        return 0

    @staticmethod
    def ordinal_of(address: int) -> int | None:
        return 0

    @staticmethod
    def name_of(ordinal: int) -> str:
        return "Numba's simulator"

    def __init__(self, ordinal: int) -> None:
        self.multiprocessors = 1
        self.allocations: dict[int, np.ndarray] = {}

    def allocate(self, nbytes: int, stream: int = 0) -> int:
        buffer = np.full(nbytes, 0xFF, np.uint8)  # NaN, for whatever reads it before writing
        self.allocations[buffer.ctypes.data] = buffer
        return buffer.ctypes.data

    allocate_pinned = allocate

    def free(self, address: int, stream: int) -> None:
        self.allocations.pop(address).fill(0xFF)

    def zero(self, address: int, nbytes: int, stream: int) -> None:
        ctypes.memset(address, 0, nbytes)

    def copy(self, target: int, source: int, nbytes: int, stream: int) -> None:
        ctypes.memmove(target, source, nbytes)

    def has_passed(self, event: Any) -> bool:
        return True

    def is_capturing(self, stream: int) -> bool:
        return False

    def beside_captures(self) -> Any:
        return nullcontext()

    def load(self, name: str, build: Callable[[], Callable[..., None]], lasting: bool) -> Any:
        return build()

    def launch(self, kernel: Any, blocks: int, arguments: Sequence[int], stream: int) -> None:
        from fastopt.backends.cuda.threads import simulate

        simulate(kernel, blocks, self.threads, arguments)

    def _nothing(self, *arguments: Any) -> None:
        pass

    enter = leave = new_event = record = follow = wait = wait_for_all = _nothing  # type: ignore[assignment]
