"""Views of the caller's arrays, whichever library made them."""

import sys
from typing import Any

import numpy as np

from fastopt.formats.dtypes import BFLOAT16, FLOAT64, FLOATS

from .memory import Array, Memory, memory_of

_DLPACK_CUDA = (2, 13)  # device memory, managed memory


def _on_device(source: Any, label: str) -> Array:
    from fastopt import backends

    backends.load("cuda")  # which says what is missing
    from fastopt.backends.cuda.device import adopt

    try:
        return adopt(source)
    except ValueError as error:
        raise ValueError(f"{label} cannot be used: {error}") from None


def _from_torch(tensor: Any, torch: Any, label: str) -> Array:
    if tensor.layout is not torch.strided:
        raise TypeError(f"{label} is a sparse tensor: pass fastopt.Rows(indices, values)")
    if tensor.is_cuda:
        return _on_device(tensor, label)
    if tensor.requires_grad:
        tensor = tensor.detach()
    if tensor.dtype is torch.bfloat16:  # which neither NumPy nor its DLPack reader knows
        return tensor.view(torch.int16).numpy().view(BFLOAT16)
    return tensor.numpy()


def view_of(source: Any, label: str) -> Array | None:
    """An array that shares the memory of `source`, or None if `source` exposes none."""
    if type(source) is np.ndarray:
        return source
    if isinstance(source, np.ndarray):
        if isinstance(source, getattr(sys.modules.get("numpy.ma"), "MaskedArray", ())):
            raise TypeError(f"{label} is a masked array: fill it first")
        return np.asarray(source)
    torch = sys.modules.get("torch")
    if torch and isinstance(source, torch.Tensor):
        return _from_torch(source, torch, label)
    if hasattr(source, "footprint") or hasattr(source, "__cuda_array_interface__"):
        return _on_device(source, label)
    if hasattr(source, "__dlpack_device__") and source.__dlpack_device__()[0] in _DLPACK_CUDA:
        return _on_device(source, label)
    if isinstance(source, list | tuple | np.generic):
        return None
    try:
        # An `__array__` may ignore copy=False. Then no two of its results share memory.
        view, again = np.asarray(source, copy=False), np.asarray(source, copy=False)
        if view.size == 0 or np.may_share_memory(view, again):
            return view
    except (ValueError, TypeError):
        pass
    return np.from_dlpack(source) if hasattr(source, "__dlpack__") else None


def writable(source: Any, label: str) -> Array:
    """A view of an array that a step writes."""
    array = view_of(source, label)
    if array is None:
        raise TypeError(
            f"{label} must be an array that can be updated in place, not {type(source).__name__}"
        )
    if not memory_of(array).footprint(array).flags.writeable:
        raise ValueError(f"{label} is read-only")
    return array


def writable_floats(source: Any, label: str) -> Array:
    array = writable(source, label)
    if array.dtype not in FLOATS:
        found = array.dtype if array.dtype.isnative else f"byte-swapped {array.dtype.name}"
        raise TypeError(f"{label} must be float64, float32, float16 or bfloat16, not {found}")
    return array


def readable(source: Any, label: str) -> Array:
    """A view where there can be one, else an array made from `source`."""
    array = view_of(source, label)
    try:
        return np.asarray(source) if array is None else array
    except ValueError as error:
        raise ValueError(f"{label} is not an array: {error}") from None


def readable_floats(source: Any, label: str) -> Array:
    """Integers and byte-swapped floats are converted."""
    array = readable(source, label)
    if array.dtype in FLOATS:
        return array
    if array.dtype.kind not in "fiu" or not isinstance(array, np.ndarray):
        raise TypeError(f"{label} must hold real numbers, not {array.dtype}")
    native = array.dtype.newbyteorder("=")
    return array.astype(native if native in FLOATS else FLOAT64)


def require_shape(array: Array, shape: tuple[int, ...], label: str) -> None:
    if array.shape != shape:
        raise ValueError(f"{label} has shape {array.shape}, but needs {shape}")


def require_memory(array: Array, memory: Memory, label: str) -> None:
    if memory_of(array) != memory:
        raise ValueError(f"{label} is on {memory_of(array)}, but this step runs on {memory}")
