"""DLPack's capsules, read and made. The structs restate its ABI."""

import ctypes
from ctypes import POINTER, c_int32, c_int64, c_uint8, c_uint16, c_uint32, c_uint64, c_void_p
from typing import Any

import numpy as np

from fastopt.formats.dtypes import BFLOAT16

from .memory import array_at

# Types of device.
CUDA = 2
ON_GPU = CUDA, 13  # and managed memory
_HOST = 1, 3, 11  # ordinary memory, and CUDA's and ROCm's pinned memory

_KINDS, _BFLOAT = "iuf", 4  # NumPy's kinds by DLPack's code, and the code that NumPy lacks
_READ_ONLY = 1


class _Tensor(ctypes.Structure):
    _fields_ = (
        ("data", c_uint64),
        ("device_type", c_int32),
        ("device_id", c_int32),
        ("ndim", c_int32),
        ("code", c_uint8),
        ("bits", c_uint8),
        ("lanes", c_uint16),
        ("shape", POINTER(c_int64)),
        ("strides", POINTER(c_int64)),
        ("byte_offset", c_uint64),
    )


class _Versioned(ctypes.Structure):
    _fields_ = (
        ("version", c_uint32 * 2),
        ("manager", c_void_p * 2),
        ("flags", c_uint64),
        ("tensor", _Tensor),
    )


_name_of = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)
_pointer_of = ctypes.PYFUNCTYPE(c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def _contents(capsule: Any) -> tuple[_Tensor, bool]:
    """The struct in a capsule, and whether its memory is read-only."""
    name = _name_of(capsule)
    if name == b"dltensor":
        return _Tensor.from_address(_pointer_of(capsule, name)), False
    managed = _Versioned.from_address(_pointer_of(capsule, b"dltensor_versioned"))
    return managed.tensor, bool(managed.flags & _READ_ONLY)


def capsule_from(source: Any, stream: int | None) -> Any:
    """It holds the memory for as long as it lives, and `stream` follows the owner's work."""
    try:
        return source.__dlpack__(stream=stream, max_version=(1, 0))
    except TypeError:  # a library from before DLPack 1.0
        return source.__dlpack__(stream=stream)


def read(capsule: Any) -> tuple[tuple[Any, ...], int]:
    """The arguments of `array_at` for a capsule's array, and the number of its device."""
    x, readonly = _contents(capsule)
    if x.lanes != 1 or x.bits < 8 or not (x.code < len(_KINDS) or x.code == _BFLOAT):
        raise ValueError(f"its elements are not real numbers, but of DLPack's type {x.code}")
    dtype = BFLOAT16 if x.code == _BFLOAT else np.dtype(f"{_KINDS[x.code]}{x.bits // 8}")
    strides = [x.strides[i] * dtype.itemsize for i in range(x.ndim)] if x.strides else None
    shape = [x.shape[i] for i in range(x.ndim)]
    return (x.data + x.byte_offset, shape, strides, dtype, readonly), x.device_id


def host_view(source: Any) -> np.ndarray:
    """NumPy's own reader lacks bfloat16, and takes every capsule from before 1.0 as read-only."""
    capsule = capsule_from(source, None)
    if (device := _contents(capsule)[0].device_type) not in _HOST:
        raise ValueError(f"it is not in the host's memory, but on DLPack's device type {device}")
    (start, shape, strides, dtype, readonly), _ = read(capsule)
    return array_at(start, shape, strides, dtype, readonly, owner=capsule)


def capsule_of(footprint: np.ndarray, ordinal: int, owner: Any, max_version: Any) -> Any:
    """NumPy makes it, and later frees it. Only the device and bfloat16 are filled in here."""
    dtype = np.dtype(np.uint16) if footprint.dtype == BFLOAT16 else footprint.dtype
    address, readonly = footprint.ctypes.data, not footprint.flags.writeable
    array = array_at(address, footprint.shape, footprint.strides, dtype, readonly, owner)
    capsule = array.__dlpack__(max_version=max_version)
    tensor, _ = _contents(capsule)
    tensor.device_type, tensor.device_id = CUDA, ordinal
    if not footprint.size:
        tensor.data = 0
    if footprint.dtype == BFLOAT16:
        tensor.code = _BFLOAT
    return capsule
