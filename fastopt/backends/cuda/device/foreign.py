"""Other libraries' device arrays: where they lie, and which stream their owner is working on."""

import sys
from collections.abc import Callable, Hashable
from functools import cache
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np

from fastopt.arrays import dlpack
from fastopt.formats.dtypes import BFLOAT16

from .array import DeviceArray, footprint_at
from .driver import DEFAULT_STREAM
from .memory import DRIVER, memory_on


def torch_stream(ordinal: int) -> int:
    # The public current_stream builds an object, which takes a fifth of a small step.
    return sys.modules["torch"]._C._cuda_getCurrentRawStream(ordinal) or DEFAULT_STREAM


def _cupy_stream(ordinal: int) -> int:
    return sys.modules["cupy"].cuda.get_current_stream(ordinal).ptr or DEFAULT_STREAM


def _is_a(source: Any, library: str, name: str) -> bool:
    return isinstance(source, getattr(sys.modules.get(library), name, ()))


def _view(
    source: Any, footprint: np.ndarray, ordinal: int, stream: int, borrowed: bool = False
) -> DeviceArray:
    memory, itemsize = memory_on(ordinal), footprint.itemsize
    memory.queue.refuse_capture(stream)
    if any(x % itemsize for x in (footprint.ctypes.data, *footprint.strides)):
        raise ValueError("it is not aligned to its elements, which a GPU cannot address")
    return DeviceArray(footprint, memory, source, stream, borrowed)


def _from_tensor(tensor: Any) -> DeviceArray:
    name, address = str(tensor.dtype).removeprefix("torch."), tensor.data_ptr()
    if tensor.is_neg() or tensor.is_conj():
        raise ValueError("it is a lazily negated or conjugated view: resolve that first")
    if not address and tensor.numel():
        raise ValueError("it has no storage of its own: of a DTensor, pass to_local()")
    dtype = BFLOAT16 if name == "bfloat16" else np.dtype(name)
    strides = [stride * dtype.itemsize for stride in tensor.stride()]
    footprint, ordinal = footprint_at(address, tensor.shape, strides, dtype), tensor.get_device()
    return _view(tensor, footprint, ordinal, torch_stream(ordinal))


def _from_cupy(array: Any) -> DeviceArray:
    footprint = footprint_at(array.data.ptr, array.shape, array.strides, array.dtype)
    return _view(array, footprint, array.device.id, _cupy_stream(array.device.id))


def _from_interface(source: Any, interface: dict[str, Any]) -> DeviceArray:
    (address, readonly), shape = interface["data"], interface["shape"]
    dtype = BFLOAT16 if interface["typestr"][1:] == "V2" else np.dtype(interface["typestr"])
    if interface.get("mask") is not None:
        raise ValueError("it is a masked array")
    ordinal = DRIVER.ordinal_of(address) if all(shape) else DRIVER.current_ordinal()
    if ordinal is None:
        raise ValueError("its address is not in any CUDA device's memory")
    footprint = footprint_at(address, shape, interface.get("strides"), dtype, readonly)
    stream = interface.get("stream")
    return _view(source, footprint, ordinal, stream or DEFAULT_STREAM, borrowed=not stream)


def _from_dlpack(source: Any) -> DeviceArray:
    capsule = dlpack.capsule_from(source, DEFAULT_STREAM)
    form, ordinal = dlpack.read(capsule)
    return _view(capsule, footprint_at(*form), ordinal, DEFAULT_STREAM, borrowed=True)


def adopt(source: Any) -> DeviceArray:
    """A view of a device array of any library."""
    if isinstance(source, DeviceArray):
        return source
    if _is_a(source, "torch", "Tensor"):
        return _from_tensor(source)
    if _is_a(source, "cupy", "ndarray"):
        return _from_cupy(source)
    interface = getattr(source, "__cuda_array_interface__", None)
    return _from_interface(source, interface) if interface else _from_dlpack(source)


class Library(NamedTuple):
    """A library whose arrays can be recognised far faster than `adopt` can view them."""

    identify: Callable[[Any], Hashable]  # equal for arrays with the same footprint and device
    stream: Callable[[int], int]


def _identify_tensor(x: Any) -> Hashable:
    return x.data_ptr(), x.dtype, x.shape, x.stride(), x.get_device(), x.is_neg()


TORCH = Library(_identify_tensor, torch_stream)
_CUPY = Library(attrgetter("data.ptr", "dtype", "shape", "strides", "data.device_id"), _cupy_stream)


@cache
def library_of(kind: type) -> Library | None:
    torch, cupy = sys.modules.get("torch"), sys.modules.get("cupy")
    if torch and kind in (torch.Tensor, torch.nn.Parameter):
        return TORCH
    return _CUPY if cupy and kind is cupy.ndarray else None
