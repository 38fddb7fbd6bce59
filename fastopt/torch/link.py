"""Moves tensors between a GPU and the host, in both directions at once."""

import mmap
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fastopt import backends


class HostBuffer:
    """A tensor on the host with the layout of another. It takes no memory until it is used.

    torch's own pinned tensors are rounded up to a power of two, which could double their size.
    """

    def __init__(self, like: Tensor, dtype: torch.dtype) -> None:
        pages = like.numel() * dtype.itemsize // mmap.PAGESIZE + 1
        padded = np.empty((pages + 1) * mmap.PAGESIZE, np.uint8)
        self.pages = padded[-padded.ctypes.data % mmap.PAGESIZE :][: pages * mmap.PAGESIZE]
        strides = torch.empty_like(like, device="meta").stride()
        with torch.inference_mode(False):
            self.tensor = torch.from_numpy(self.pages).view(dtype).as_strided(like.shape, strides)
        self.is_pinned = False


def _is_dense(tensor: Tensor) -> bool:
    if tensor.is_contiguous():
        return True
    return tensor.stride() == torch.empty_like(tensor, device="meta").stride()


class Link:
    """Copies go inside `with link.open()`, after the work on the caller's stream."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._backend = device, backends.load("cuda")
        self._down, self._up = torch.cuda.Stream(device), torch.cuda.Stream(device)

    def pin(self, buffer: HostBuffer) -> None:
        """Only pinned memory is copied while the host goes on."""
        if not buffer.is_pinned:
            queue, pages = self._backend.memory_on(self._device.index).queue, buffer.pages
            queue.pin(pages.ctypes.data, pages.nbytes)
            weakref.finalize(pages, queue.unpin, pages.ctypes.data).atexit = False
            buffer.is_pinned = True

    def fingerprints(self, tensors: list[Tensor]) -> list[int]:
        """A hash of each one's values. Its version would miss edits through `.data`."""
        dense = [x if _is_dense(x) else x.detach().contiguous() for x in tensors]
        stretches = [(x.data_ptr(), x.nbytes) for x in dense]
        memory = self._backend.memory_on(self._device.index)
        return self._backend.fingerprints(
            memory, stretches, self._backend.torch_stream(self._device.index)
        )

    @contextmanager
    def open(self) -> Iterator[None]:
        """All copies are done when the block ends."""
        streams = self._down, self._up
        for stream in streams:
            stream.wait_stream(torch.cuda.current_stream(self._device))
        try:
            with torch.no_grad():
                yield
        finally:
            for stream in streams:
                stream.synchronize()

    def download(self, targets: list[Tensor], sources: list[Tensor]) -> Callable[[], Any]:
        """Returns a function that waits for these copies."""
        self._copy(self._down, targets, sources)
        return self._down.record_event().synchronize

    def upload(self, targets: list[Tensor], sources: list[Tensor]) -> None:
        self._copy(self._up, targets, sources)

    @staticmethod
    def _copy(stream: Any, targets: list[Tensor], sources: list[Tensor]) -> None:
        if targets:
            with torch.cuda.stream(stream):
                torch._foreach_copy_(targets, sources, non_blocking=True)
