"""The few operations that Muon needs from NumPy, torch or CuPy."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from importlib import import_module
from typing import Any

import numpy as np

from fastopt.arrays.memory import HOST, Array, address, array_at
from fastopt.errors import BackendUnavailableError
from fastopt.formats.dtypes import BFLOAT16, FLOAT32

Matrices = Any  # a library's own array: one matrix, or a stack of them


class Library:
    """NumPy. The other libraries override what they spell differently."""

    xp: Any = np

    def __init__(self, memory: Any) -> None:
        self.memory = memory

    def precision(self, wide: np.dtype) -> np.dtype:
        """The type of the products, for weights whose own arithmetic is `wide`."""
        return wide

    def turn(self) -> AbstractContextManager[Any]:
        """All of the library's work goes inside, which orders it with that of the kernels."""
        return np.errstate(all="ignore")

    def view(self, array: Array) -> Matrices:
        return array_at(address(array), array.shape, array.strides, array.dtype, owner=array)

    def indices(self, values: list[int]) -> Any:
        array = self.memory.zeros((len(values),), np.dtype(np.int64))
        self.memory.put(array, ..., np.array(values, np.int64))
        return self.view(array)

    def permuted(self, x: Matrices, axes: Sequence[int]) -> Matrices:
        return x.transpose(axes)

    def norms(self, x: Matrices) -> Matrices:
        """Each matrix's, summed row by row to keep long sums accurate."""
        return self.xp.sqrt(self._squares_by_row(x).sum(-1))[..., None, None]

    def _squares_by_row(self, x: Matrices) -> Matrices:
        return np.vecdot(x, x)

    def scale(self, out: Matrices, x: Matrices, factors: Matrices) -> None:
        """out = x * factors. It may overwrite x."""
        if self.memory is HOST and out.dtype != x.dtype:  # where torch would allocate a temporary
            x *= factors
            out[...] = x
        else:
            self.xp.multiply(x, factors, out=out)

    def add_identity(self, x: Matrices, factor: float) -> None:
        diagonals = x.reshape(-1, x.shape[-1] ** 2)[:, :: x.shape[-1] + 1]
        diagonals += factor

    def product(
        self, out: Matrices, x: Matrices, y: Matrices, alpha: float, beta: float, z: Matrices
    ) -> None:
        """out = αxy + βz"""
        self.xp.matmul(x, y, out=out)
        if alpha != 1:
            out *= alpha
        if beta:
            out += beta * z


class CuPy(Library):
    def __init__(self, memory: Any) -> None:
        self.memory, self.xp = memory, import_module("cupy")

    @contextmanager
    def turn(self) -> Iterator[None]:
        with self.xp.cuda.Device(self.memory.ordinal), _queued(self.memory, self.xp.ndarray):
            yield

    def view(self, array: Array) -> Matrices:
        with self.turn():
            return self.xp.from_dlpack(array)

    def _squares_by_row(self, x: Matrices) -> Matrices:
        return (x * x).sum(-1)


class Torch(Library):
    def __init__(self, memory: Any) -> None:
        self.memory, self.xp = memory, import_module("torch")

    def has_bfloat16(self) -> bool:
        """Whether the processor multiplies in it. Emulation is many times slower than float32."""
        torch = self.xp
        if self.memory is not HOST:
            return torch.cuda.get_device_capability(self.memory.ordinal) >= (8, 0)
        mkldnn = torch.backends.mkldnn
        if not (mkldnn.is_available() and mkldnn.enabled):
            return False
        is_emulated = torch.cpu._is_avx512_supported() and not torch.cpu._is_avx512_bf16_supported()
        return torch.ops.mkldnn._is_mkldnn_bf16_supported() and not is_emulated

    def precision(self, wide: np.dtype) -> np.dtype:
        return BFLOAT16 if wide == FLOAT32 and self.has_bfloat16() else wide

    @contextmanager
    def turn(self) -> Iterator[None]:
        with ExitStack() as stack:
            stack.enter_context(self.xp.inference_mode())
            if self.memory is not HOST:
                stack.enter_context(_queued(self.memory, self.xp.Tensor))
            yield

    def view(self, array: Array) -> Matrices:
        dtype = getattr(self.xp, array.dtype.name)
        bits = array.view(np.dtype(f"i{array.dtype.itemsize}"))  # torch takes no NumPy bfloat16
        with self.turn():
            if not array.size:
                device = "cpu" if self.memory is HOST else self.memory.ordinal
                return self.xp.empty(array.shape, dtype=dtype, device=device)
            adopt = self.xp.from_numpy if self.memory is HOST else self.xp.from_dlpack
            return adopt(bits).view(dtype)

    def permuted(self, x: Matrices, axes: Sequence[int]) -> Matrices:
        return x.permute(axes)

    def norms(self, x: Matrices) -> Matrices:
        norm = self.xp.linalg.vector_norm
        return norm(norm(x, dim=-1, keepdim=True), dim=-2, keepdim=True)

    def product(
        self, out: Matrices, x: Matrices, y: Matrices, alpha: float, beta: float, z: Matrices
    ) -> None:
        fused = self.xp.addmm if out.ndim == 2 else self.xp.baddbmm
        fused(z if beta else out, x, y, alpha=alpha, beta=beta, out=out)


def _queued(memory: Any, array_type: type) -> AbstractContextManager[Any]:
    """A block in the device's queue, on the current stream of the library that has this type."""
    from fastopt.backends.cuda.device.foreign import library_of

    owner: Any = library_of(array_type)
    return memory.queue.on((owner.stream(memory.ordinal),))


def library_for(arrays: Sequence[Any], memory: Any) -> Library:
    """That of the caller's arrays. On a GPU, other libraries' arrays borrow CuPy or torch."""
    tensor = getattr(sys.modules.get("torch"), "Tensor", ())
    if any(isinstance(array, tensor) for array in arrays):
        return Torch(memory)
    if memory is HOST or sys.modules["numba"].config.ENABLE_CUDASIM:  # whose memory is the host's
        return Library(memory)
    with suppress(ImportError):
        return CuPy(memory)
    with suppress(ImportError):
        if import_module("torch").cuda.is_available():
            return Torch(memory)
    raise BackendUnavailableError(
        "Muon on a GPU takes its matrix products from CuPy or torch: install one of them"
    )
