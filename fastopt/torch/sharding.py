"""Parameters that are spread over ranks: FSDP2's DTensors, and ZeroRedundancyOptimizer's parts."""

import math
import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.distributed.tensor._dtensor_spec import DTensorSpec, TensorMeta

from fastopt.formats.dtypes import BLOCK

Groups = tuple[dist.ProcessGroup, ...]


def enclosing_zero() -> Any:
    """The ZeroRedundancyOptimizer that is building this optimizer, if one is.

    It tells its local optimizers nothing of itself, and unaided each would clip by its own norm.
    """
    module = sys.modules.get("torch.distributed.optim.zero_redundancy_optimizer")
    frame: Any = sys._getframe(1)  # not its own, which it would hold in a cycle with its callers'
    while module and frame:
        if frame.f_globals is vars(module):
            caller = frame.f_locals.get("self")
            if isinstance(caller, module.ZeroRedundancyOptimizer):
                return caller
        frame = frame.f_back
    return None


def is_under_fsdp1(param: Tensor) -> bool:
    return getattr(param, "_fsdp_flattened", False) or getattr(param, "_is_flat_param", False)


def _splits(param: DTensor) -> dict[int, Any]:
    """The placements that cut `param`, by axis of its mesh."""
    return {axis: cut for axis, cut in enumerate(param.placements) if not cut.is_replicate()}


def offset_of(param: Tensor) -> int:
    """The index in the whole of this shard's first real number."""
    if not isinstance(param, DTensor):
        return 0
    (chunk,) = param.__create_chunk_list__()
    index = sum(at * math.prod(param.shape[axis + 1 :]) for axis, at in enumerate(chunk.offsets))
    return index * (2 if param.is_complex() else 1)


class SharedNorm:
    """Sums squared gradients over ranks, counting replicated elements once."""

    def __init__(self, params: Sequence[Tensor], partition: dist.ProcessGroup | None) -> None:
        """`partition` is a group in which every rank has other parameters."""
        self._partition = () if partition is None else (partition,)
        self._groups_of = {
            id(param): tuple(map(param.device_mesh.get_group, _splits(param)))
            for param in params
            if isinstance(param, DTensor)
        }
        # Every rank takes part in each of these sums, even with no gradient to add to it.
        self._sums = dict.fromkeys([(), *self._groups_of.values()])
        self.spans_ranks = bool(self._partition) or any(self._sums)

    def total(
        self, params: Sequence[Tensor], grads: Sequence[Any], measure: Callable[[list[Any]], float]
    ) -> float:
        """`measure` gives the squared norm of some of this rank's gradients."""
        parts: dict[Groups, list[Any]] = {groups: [] for groups in self._sums}
        for param, grad in zip(params, grads, strict=True):
            parts[self._groups_of.get(id(param), ())].append(grad)
        own = sum(_summed(measure(part), groups) for groups, part in parts.items())
        return _summed(own, self._partition)


def _summed(value: float, groups: Groups) -> float:
    for group in groups:
        device = "cpu" if "cpu:" in dist.get_backend_config(group) else "cuda"
        total = torch.tensor(value, dtype=torch.float64, device=device)
        dist.all_reduce(total, group=group)
        value = total.item()
    return value


def _distribute(local: Tensor, like: DTensor, shape: Sequence[int], placements: Any) -> DTensor:
    """DTensor.from_local would move state that FSDP2 offloads back to the mesh's device."""
    whole = torch.empty(tuple(shape), device="meta")
    form = TensorMeta(whole.shape, whole.stride(), local.dtype)
    spec = DTensorSpec(like.device_mesh, tuple(placements), tensor_meta=form)
    return DTensor(local, spec, requires_grad=False)


def distribute_state(local: Tensor, param: DTensor, planes: int, per_row: bool) -> DTensor:
    """State that is cut like `param`, behind `planes` leading axes, or that has only its rows."""
    splits = _splits(param).values()
    if per_row and not all(cut.is_shard(0) for cut in splits):
        raise ValueError(
            "state that is kept per row needs whole rows: shard such parameters on their first axis"
        )
    if planes and not all(type(cut) is Shard for cut in splits):
        raise ValueError(f"a window above 1 cannot be kept under {param.placements}")
    placements = [
        Shard(cut.dim + planes) if type(cut) is Shard else cut for cut in param.placements
    ]
    axes = 1 if per_row else param.ndim
    shape = (*local.shape[:planes], *param.shape[:axes], *local.shape[planes + axes :])
    return _distribute(local, param, shape, placements)


def distribute_scales(scales: Tensor, param: DTensor) -> DTensor:
    """Each shard has blocks of its own, so its scales are one padded row of the whole's.

    Checkpoints would take a plain tensor for a replica, and keep only one rank's.
    """
    mesh, splits, largest = param.device_mesh, _splits(param), list(param.shape)
    for axis, cut in splits.items():
        largest[cut.dim] = -(-largest[cut.dim] // mesh.size(axis))
    width = -(-math.prod(largest) * (2 if param.is_complex() else 1) // BLOCK)
    row = scales.new_zeros((1,) * mesh.ndim + (width,))
    row.view(-1)[: len(scales)] = scales
    axes = range(mesh.ndim)
    shape = (*(mesh.size(axis) if axis in splits else 1 for axis in axes), width)
    return _distribute(row, param, shape, [Shard(i) if i in splits else Replicate() for i in axes])


def require_same_shards(scales: DTensor, param: Tensor, label: str) -> None:
    if isinstance(param, DTensor):
        own = distribute_scales(torch.zeros(0, device=param.device), param)
        if (scales.shape, scales.placements) != (own.shape, own.placements):
            raise ValueError(f"{label} belongs to int8 state that was saved under other shards")
