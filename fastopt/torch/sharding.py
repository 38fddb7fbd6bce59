"""Parameters that are spread over ranks: FSDP2's DTensors, and ZeroRedundancyOptimizer's parts."""

import math
import sys
from collections.abc import Callable, Iterable, Sequence
from traceback import walk_stack
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed._composable_state import _module_state_mapping
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.distributed.tensor._dtensor_spec import DTensorSpec, TensorMeta

from fastopt.formats.dtypes import BLOCK
from fastopt.rules import Rule

Groups = tuple[dist.ProcessGroup, ...]

ZERO = "torch.distributed.optim.zero_redundancy_optimizer"
_DEEPSPEED = [
    f"deepspeed.runtime.{x}" for x in ("zero.stage_1_and_2", "zero.stage3", "bf16_optimizer")
]


def caller_in(*modules: str) -> Any:
    """The object whose method in one of these modules is calling us, if any.

    Sharding engines tell their optimizer nothing of themselves, and unaided it would take its
    shard for the whole.
    """
    frame: Any = sys._getframe(1)  # not its own, which it would hold in a cycle with its callers'
    while frame:
        if frame.f_globals.get("__name__") in modules and "self" in frame.f_code.co_varnames:
            return frame.f_locals["self"]
        frame = frame.f_back
    return None


def is_for_distributed_checkpoint() -> bool:
    """Whether that library's `get_state_dict` is calling us."""
    modules = (frame.f_globals.get("__name__") for frame, _ in walk_stack(sys._getframe(1)))
    return "torch.distributed.checkpoint.state_dict" in modules


def report_overflow() -> None:
    """Have the GradScaler that is calling us back off with the other ranks', since gradients under
    different scales would be summed from the next step on."""
    if scaler := caller_in("torch.amp.grad_scaler"):
        for state in scaler._per_optimizer_states.values():
            for found in state["found_inf_per_device"].values():
                found.fill_(1.0)


def deepspeed_caller() -> Any:
    return caller_in(*_DEEPSPEED) if dist.is_available() and dist.is_initialized() else None


def refuse_flat_shards(rule: Rule, params: Iterable[Tensor], is_under_deepspeed: bool) -> None:
    if (rule.walks_rows or rule.needs_whole_tensor) and (
        is_under_deepspeed or any(is_under_fsdp1(x) and x.ndim == 1 for x in params)
    ):
        need = "rowwise needs whole rows" if rule.walks_rows else f"{rule.name} needs whole tensors"
        raise ValueError(f"{need}, and FSDP1 and DeepSpeed flatten them: use FSDP2")


def partition_for(params: list[Tensor], given: Any, needs_norm: bool, deepspeed: Any) -> Any:
    """The process group to sum the norm over. Under FSDP1 and DeepSpeed parameters are flat shards,
    so what needs more than a shard is refused unless it can be had."""
    if not (dist.is_available() and dist.is_initialized()):
        return given
    is_alone = dist.get_world_size() == 1
    if deepspeed:
        # Stages 1 and 2 call `step` once for each group, and stage 3 once for each subgroup.
        calls = len(getattr(deepspeed, "bit16_groups", getattr(deepspeed, "fp16_groups", [0])))
        if needs_norm and (calls > 1 or not (given or is_alone)):
            raise ValueError(
                "under DeepSpeed's ZeRO a step sees only a part of the gradient. In the place of "
                "max_grad_norm and on_nonfinite='skip', set gradient_clipping in DeepSpeed's "
                "configuration; or, with one group of parameters, pass norm_group"
            )
        return given or deepspeed.dp_process_group
    if needs_norm and not (given or is_alone) and any(map(is_under_fsdp1, params)):
        raise ValueError(
            "under FSDP1 each rank has only a shard of the gradient, so max_grad_norm and "
            "on_nonfinite='skip' need norm_group: the group that it is sharded over, such as "
            "model.process_group"
        )
    return given


def is_under_fsdp1(param: Tensor) -> bool:
    return getattr(param, "_fsdp_flattened", False) or getattr(param, "_is_flat_param", False)


def drop_gathered_weights() -> None:
    """After a forward pass with no backward, FSDP2 keeps a root's weights gathered, and would not
    see that their shards have changed. A DTensor does not know its module, so all are told."""
    for module in list(_module_state_mapping):
        if reshard := getattr(module, "reshard", None):
            reshard()


def _splits(param: DTensor) -> dict[int, Any]:
    """The placements that cut `param`, by axis of its mesh."""
    return {axis: cut for axis, cut in enumerate(param.placements) if not cut.is_replicate()}


def groups_of(param: Tensor) -> Groups:
    """The process groups that it is sharded over."""
    if not isinstance(param, DTensor):
        return ()
    return tuple(map(param.device_mesh.get_group, _splits(param)))


def cut_axes(param: Tensor) -> set[int]:
    return {cut.dim for cut in _splits(param).values()} if isinstance(param, DTensor) else set()


def require_usable_cuts(param: Tensor, rule: Rule, label: str) -> None:
    """`rule` is the one for this parameter's shape."""
    if not isinstance(param, DTensor):
        return
    axes = cut_axes(param)
    if rule.walks_rows and axes - {0}:
        raise ValueError(
            f"rowwise needs whole rows, but {label} is placed as {param.placements}: "
            "shard it on its first axis"
        )
    if rule.is_factored and max(axes, default=0) >= max(param.ndim - 2, 1):
        raise ValueError(
            f"{rule.name} cannot sum the rows and the columns of {label}, which is placed as "
            f"{param.placements}: shard it on its first axis"
        )


def summed(values: Tensor, groups: Groups, gpu: Any) -> Tensor:
    """It may overwrite `values`. NCCL sums on `gpu`, which need not be the current one."""
    for group in groups:
        backends = dist.get_backend_config(group)
        if f"{values.device.type}:" not in backends:
            values = values.to("cpu" if "cpu:" in backends else gpu)
        dist.all_reduce(values, group=group)
    return values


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
        self._groups_of = {id(x): groups_of(x) for x in params if isinstance(x, DTensor)}
        # Every rank takes part in each of these sums, even with no gradient to add to it.
        self._sums = dict.fromkeys([(), *self._groups_of.values()])
        self._gpu = next((param.device for param in params if param.is_cuda), "cuda")
        self.spans_ranks = bool(self._partition) or any(self._sums)

    def total(
        self,
        params: Sequence[Tensor],
        grads: Sequence[Any],
        measure: Callable[[list[Any]], float],
        vetoed: bool,
    ) -> float | None:
        """`measure` gives the squared norm of some of this rank's gradients. The result is None on
        every rank if a GradScaler has `vetoed` the step on any."""
        parts: dict[Groups, list[Any]] = {groups: [] for groups in self._sums}
        for param, grad in zip(params, grads, strict=True):
            parts[self._groups_of.get(id(param), ())].append(grad)
        sums = [self._summed([measure(part), vetoed], groups) for groups, part in parts.items()]
        total, vetoes = self._summed(list(map(sum, zip(*sums, strict=True))), self._partition)
        return None if vetoes else total

    def _summed(self, values: list[float], groups: Groups) -> list[float]:
        if not groups:
            return values
        return summed(
            torch.tensor(values, dtype=torch.float64, device="cpu"), groups, self._gpu
        ).tolist()


def distribute(local: Tensor, like: DTensor, shape: Sequence[int], placements: Any) -> DTensor:
    """DTensor.from_local would move state that FSDP2 offloads back to the mesh's device."""
    whole = torch.empty(tuple(shape), device="meta")
    form = TensorMeta(whole.shape, whole.stride(), local.dtype)
    spec = DTensorSpec(like.device_mesh, tuple(placements), tensor_meta=form)
    return DTensor(local, spec, requires_grad=False)


def distribute_state(local: Tensor, param: DTensor, planes: int, per_row: bool) -> DTensor:
    """State that is cut like `param`, behind `planes` leading axes, or that has only its rows."""
    splits = _splits(param).values()
    if planes and not all(type(cut) is Shard for cut in splits):
        raise ValueError(f"a window above 1 cannot be kept under {param.placements}")
    placements = [
        Shard(cut.dim + planes) if type(cut) is Shard else cut for cut in param.placements
    ]
    axes = 1 if per_row else param.ndim
    shape = (*local.shape[:planes], *param.shape[:axes], *local.shape[planes + axes :])
    return distribute(local, param, shape, placements)


def distribute_factor(local: Tensor, param: DTensor, name: str) -> DTensor:
    """A factor is a mean over one axis. Shards that cut that axis all have the same."""
    axis = param.ndim - (1 if name == "row_var" else 2)
    shape = (*param.shape[:axis], 1, *param.shape[axis + 1 :])
    placements = [Replicate() if getattr(x, "dim", None) == axis else x for x in param.placements]
    return distribute(local, param, shape, placements)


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
    return distribute(row, param, shape, [Shard(i) if i in splits else Replicate() for i in axes])


def require_same_shards(scales: DTensor, param: Tensor, label: str) -> None:
    if isinstance(param, DTensor):
        own = distribute_scales(torch.zeros(0, device=param.device), param)
        if (scales.shape, scales.placements) != (own.shape, own.placements):
            raise ValueError(f"{label} belongs to int8 state that was saved under other shards")
