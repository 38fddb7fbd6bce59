"""Views of the caller's arrays, whichever library made them."""

import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, lru_cache, partial
from typing import Any

import numpy as np

from fastopt.formats.dtypes import BFLOAT16, FLOAT64, FLOATS

from . import dlpack
from .memory import Array, Memory, array_at, memory_of

# Makes a view of another library's device array. The backends, which know devices, set this.
adopt_device_array: Callable[[Any], Array]


def _on_device(source: Any, label: str) -> Array:
    try:
        return adopt_device_array(source)  # noqa: F821
    except ValueError as error:
        raise ValueError(f"{label} cannot be used: {error}") from None


@cache
def _numpy_dtype(dtype: Any) -> np.dtype | None:
    name = str(dtype).removeprefix("torch.")
    return BFLOAT16 if name == "bfloat16" else np.dtype(name) if hasattr(np, name) else None


@lru_cache(4096)
def _in_bytes(shape: Any, strides: Any, itemsize: int) -> tuple[tuple[int, ...], int]:
    """The strides, and the bytes from the first element to the end of the last."""
    reach = 1 + sum((n - 1) * stride for n, stride in zip(shape, strides, strict=True))
    return tuple(x * itemsize for x in strides), reach * itemsize


def _from_torch(tensor: Any, torch: Any, label: str) -> Array:
    """Not through `tensor.numpy()`, after which torch refuses to resize the tensor's storage."""
    if tensor.is_nested:
        raise TypeError(f"{label} is a nested tensor: pass its parts")
    if tensor.layout is not torch.strided:
        raise TypeError(f"{label} is a sparse tensor: pass fastopt.Rows(indices, values)")
    is_lazy = torch.nn.parameter.is_lazy(tensor)
    if is_lazy or type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        raise TypeError(f"{label} is a {type(tensor).__name__}, which has no memory of its own")
    if tensor.is_cuda:
        return _on_device(tensor, label)
    dtype = _numpy_dtype(tensor.dtype)
    if not tensor.is_cpu or dtype is None:
        raise TypeError(f"{label} is {tensor.dtype} on {tensor.device}, which fastopt cannot read")
    if tensor.is_neg() or tensor.is_conj():
        raise TypeError(f"{label} is a lazily negated or conjugated view: resolve that first")
    storage, shape = tensor.untyped_storage(), tensor.shape
    strides, reach = _in_bytes(shape, tensor.stride(), dtype.itemsize)
    if all(shape) and storage.nbytes() < tensor.storage_offset() * dtype.itemsize + reach:
        raise ValueError(f"the storage of {label} has been freed or shrunk")
    return array_at(tensor.data_ptr(), shape, strides, dtype, owner=storage)


def as_view(item: Any) -> Any:
    """A view of another library's array. Anything else comes back as it is, for validation."""
    try:
        view = view_of(item, "an array")
    except (TypeError, ValueError):
        return item
    return item if view is None else view


def is_tensor(item: Any) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(item, torch.Tensor)


def mark_written(sources: Iterable[Any]) -> None:
    """Tell autograd, so that a graph that saved the old values refuses to run backward."""
    if torch := sys.modules.get("torch"):
        only_tensors = partial(type.__instancecheck__, torch.Tensor)  # faster than `is_tensor`
        torch.autograd.graph.increment_version(filter(only_tensors, sources))


@contextmanager
def _named(source: Any, label: str) -> Iterator[None]:
    """Another library's error does not say which parameter it is about."""
    try:
        yield
    except Exception as error:
        kind = ValueError if isinstance(source, list | tuple) else TypeError
        raise kind(f"{label} is not an array that NumPy can read: {error}") from error


def view_of(source: Any, label: str) -> Array | None:
    """An array that shares the memory of `source`, or None if `source` exposes none."""
    if type(source) is np.ndarray:
        return source
    if isinstance(source, np.ndarray):
        if isinstance(source, getattr(sys.modules.get("numpy.ma"), "MaskedArray", ())):
            raise TypeError(f"{label} is a masked array: fill it first")
        return np.asarray(source)
    if is_tensor(source):
        return _from_torch(source, sys.modules["torch"], label)
    if hasattr(source, "footprint") or hasattr(source, "__cuda_array_interface__"):
        return _on_device(source, label)
    if hasattr(source, "__dlpack_device__") and source.__dlpack_device__()[0] in dlpack.ON_GPU:
        return _on_device(source, label)
    if isinstance(source, list | tuple | np.generic):
        return None
    try:
        # An `__array__` may ignore copy=False. Then no two of its results share memory.
        view, again = np.asarray(source, copy=False), np.asarray(source, copy=False)
        if view.size == 0 or np.may_share_memory(view, again):
            return view
    except Exception:  # each library refuses in its own way, and may yet have DLPack
        pass
    with _named(source, label):
        return dlpack.host_view(source) if hasattr(source, "__dlpack__") else None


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
    if array is not None:
        return array
    with _named(source, label):
        return np.asarray(source)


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


def require_dtype(array: Array, dtype: np.dtype, label: str) -> None:
    if array.dtype != dtype:
        raise TypeError(f"{label} is {array.dtype}, but needs {dtype}")


def weights_in_one_memory(sources: Sequence[Any], labels: Sequence[str]) -> list[Array]:
    weights = list(map(writable_floats, sources, labels))
    for array, label in zip(weights, labels, strict=True):
        require_memory(array, memory_of(weights[0]), label)
    return weights


def weights_as_before(
    sources: Sequence[Any], labels: Sequence[str], forms: Sequence[Any], memory: Memory
) -> list[Array]:
    """The weights as they are now. They may have moved, but must keep their shape and dtype."""
    weights = list(map(writable_floats, sources, labels))
    for array, (shape, dtype), label in zip(weights, forms, labels, strict=True):
        require_memory(array, memory, label)
        if (array.shape, array.dtype) != (shape, dtype):
            now = f"{array.dtype} of shape {array.shape}"
            raise ValueError(f"{label} was {dtype} of shape {shape}, but is now {now}")
    return weights
