"""Torch's kinds of tensor, as the plain real ones that the core takes."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from fastopt.arrays import views
from fastopt.arrays.gradients import Rows
from fastopt.arrays.layout import Order, order_for, zeros_in
from fastopt.arrays.memory import Array
from fastopt.state.layout import ArraySpec

CPU = torch.device("cpu")


def is_wrapped(tensor: Tensor) -> bool:
    return isinstance(tensor, DTensor) or tensor.is_complex()


def plain(tensor: Tensor) -> Tensor:
    """This rank's shard, with each complex number as a pair of reals. It shares their memory."""
    if isinstance(tensor, DTensor):
        tensor = tensor._local_tensor  # to_local() would put a node in autograd's graph
    return torch.view_as_real(tensor.detach()) if tensor.is_complex() else tensor


def weights_of(param: Tensor, label: str) -> Array:
    if not (param.is_cpu or param.is_cuda):
        raise TypeError(f"{label} is on {param.device}, but fastopt updates CPU and CUDA tensors")
    if param.layout is not torch.strided:
        raise TypeError(f"{label} is sparse, but only its gradient may be")
    return views.writable_floats(plain(param), label)


def gradient_of(param: Tensor, grad: Any, lazy_rows: bool) -> Any:
    """A plain tensor, `Rows` or None. One that is such already comes back as it is."""
    if not isinstance(grad, Tensor):
        return grad
    if grad.requires_grad:
        grad = grad.detach()
    if isinstance(grad, DTensor) and isinstance(param, DTensor):
        if grad.placements != param.placements:  # a partial sum, under tensor parallelism
            grad = grad.redistribute(placements=param.placements)
    elif grad.is_sparse:
        if lazy_rows and grad.sparse_dim() == 1:
            # Not coalesced: the kernels sum duplicates faster.
            return Rows(grad._indices()[0], plain(grad._values().resolve_conj()))
        grad = grad.to_dense()
    grad = plain(grad.resolve_conj() if grad.is_conj() else grad)
    return grad.resolve_neg() if grad.is_neg() else grad


def low_bits_from(saved: Tensor, shape: tuple[int, ...], label: str) -> Tensor:
    """As int16. A state dict has them as pairs of bytes, or under FSDP1 as float32."""
    if saved.shape == (*shape, 2) and saved.dtype != torch.int16:
        bits = torch.empty(saved.numel() // 2, dtype=torch.int16, device=saved.device)
        bits.view(torch.uint8).copy_(saved.reshape(-1))
        return bits.view(shape)
    if saved.dtype != torch.int16 and saved.element_size() < 4 and saved.shape == shape:
        raise TypeError(f"{label} was cast to {saved.dtype}, which cannot hold them")
    return saved.to(torch.int16)


def packed_order(order: Order) -> int:
    """One digit for each axis: torch's checkpoints take only tensors and numbers as state."""
    return sum(axis * len(order) ** place for place, axis in enumerate(order))


def unpacked_order(saved: Any, axes: int) -> Order:
    if isinstance(saved, tuple | list):
        return tuple(saved)
    return tuple(int(saved) // axes**place % axes for place in range(axes))


def torch_dtype(dtype: np.dtype) -> torch.dtype:
    return getattr(torch, dtype.name)


def zeros(spec: ArraySpec, order: Order, weights: Array, param: Tensor) -> Tensor:
    order, dtype = order_for(len(spec.shape), order), torch_dtype(spec.dtype)
    if param.is_cpu and param.grad is not None and param.grad.is_sparse and weights.size:
        # NumPy's zeros take memory only where rows are touched, but torch cannot resize them.
        array = zeros_in(order, spec.shape, np.dtype(f"i{spec.dtype.itemsize}"), weights)
        return torch.from_numpy(array).view(dtype)
    return torch.empty_permuted(spec.shape, order, dtype=dtype, device=param.device).zero_()
