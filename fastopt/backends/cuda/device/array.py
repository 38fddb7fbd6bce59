"""A view of device memory. NumPy does the arithmetic of shapes and strides, and reads nothing."""

import sys
from dataclasses import dataclass
from typing import Any

import numpy as np

from fastopt.arrays import dlpack
from fastopt.arrays.memory import array_at
from fastopt.formats.dtypes import BFLOAT16

from .driver import DEFAULT_STREAM


class Footprint(np.ndarray):
    """An array at a device's addresses, which a debugger or a traceback must not print."""

    def __repr__(self) -> str:
        return f"<{self.dtype} of shape {self.shape} in device memory>"

    __str__ = __repr__


def footprint_at(
    address: int, shape: Any, strides: Any, dtype: np.dtype, readonly: bool = False
) -> Footprint:
    return array_at(address, shape, strides, dtype, readonly).view(Footprint)


class Allocation:
    """Device memory of fastopt's own, which is freed with its last view."""

    def __init__(self, memory: Any, address: int) -> None:
        self._release, self._address = memory.queue.release, address
        self._is_exiting = sys.is_finalizing  # by then, modules have lost their globals
        self.shared = False

    def __del__(self) -> None:
        if not self._is_exiting():
            self._release(self._address, self.shared)


@dataclass(slots=True, eq=False)
class DeviceArray:
    """Other libraries take it without a copy: `torch.as_tensor(x)`, `cupy.asarray(x)`.

    `memory` is its DeviceMemory. `stream` is the one on which its owner queues work for it, or None
    for memory of fastopt's own. It is `borrowed` if the owner might reuse the memory without
    waiting for that stream, so that fastopt must keep the owner alive until its own work is done.
    """

    footprint: np.ndarray
    memory: Any
    owner: Any
    stream: int | None = None
    borrowed: bool = False

    shape = property(lambda self: self.footprint.shape)
    strides = property(lambda self: self.footprint.strides)
    dtype = property(lambda self: self.footprint.dtype)
    ndim = property(lambda self: self.footprint.ndim)
    size = property(lambda self: self.footprint.size)
    nbytes = property(lambda self: self.footprint.nbytes)

    @property
    def address(self) -> int:
        return self.footprint.ctypes.data

    def viewed_as(self, footprint: np.ndarray) -> "DeviceArray":
        return DeviceArray(footprint, self.memory, self.owner, self.stream, self.borrowed)

    def transpose(self, axes: tuple[int, ...]) -> "DeviceArray":
        return self.viewed_as(self.footprint.transpose(axes))

    def reshape(self, shape: Any) -> "DeviceArray":
        return self.viewed_as(self.footprint.reshape(shape, copy=False))

    def view(self, dtype: np.dtype) -> "DeviceArray":
        return self.viewed_as(self.footprint.view(dtype))

    def __len__(self) -> int:
        return len(self.footprint)

    def __getitem__(self, index: Any) -> "DeviceArray":
        parts = index if isinstance(index, tuple) else (index,)
        for part in parts:
            is_basic = part is ... or isinstance(part, int | np.integer | slice)
            if isinstance(part, bool) or not is_basic:
                raise TypeError(f"a device array takes only integers and slices, not {part!r}")
        # With an ellipsis, NumPy gives a view even of one element.
        return self.viewed_as(self.footprint[parts if ... in parts else (*parts, ...)])

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        if copy is False:
            raise ValueError(f"an array on {self.memory} reaches the host only as a copy")
        return np.asarray(self.memory.take(self), dtype)

    def __reduce__(self) -> tuple[Any, ...]:
        return self.memory.pickled(self)

    def __float__(self) -> float:
        return float(self.memory.take(self).item())

    def _share(self, stream: int | None) -> None:
        """Another library is to use this memory on `stream`, which must follow the last step."""
        if isinstance(self.owner, Allocation):
            self.owner.shared = True
        if stream is not None:
            with self.memory.queue.on((stream,)):
                pass

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        if self.dtype == BFLOAT16:  # without the attribute, libraries go on to DLPack
            raise AttributeError("__cuda_array_interface__ has no bfloat16: use DLPack")
        self._share(stream := self.stream or DEFAULT_STREAM)
        return {
            "version": 3,
            "data": (self.address if self.size else 0, not self.footprint.flags.writeable),
            "shape": self.shape,
            "strides": None if self.footprint.flags.c_contiguous else self.strides,
            "typestr": self.dtype.str,
            "stream": stream,
        }

    def __dlpack_device__(self) -> tuple[int, int]:
        return dlpack.CUDA, self.memory.ordinal

    def __dlpack__(
        self,
        *,
        stream: Any = None,
        max_version: Any = None,
        dl_device: Any = None,
        copy: Any = None,
    ) -> Any:
        if copy or (dl_device is not None and tuple(dl_device) != self.__dlpack_device__()):
            raise BufferError(f"an array on {self.memory} is exported only as it is, with no copy")
        self._share(None if stream == -1 else stream or DEFAULT_STREAM)
        return dlpack.capsule_of(self.footprint, self.memory.ordinal, self, max_version)

    def __repr__(self) -> str:
        return f"<{self.dtype} array of shape {self.shape} on {self.memory}>"
