"""Gives a DTensor's shards what their rule needs of the whole tensor: its sums, or its values."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Replicate

from fastopt.arrays.memory import Array
from fastopt.backends.sums import COLUMNS, ROWS, SUM_COLUMNS, SUM_TENSORS
from fastopt.dispatch.dispatcher import Dispatcher

from . import sharding


def join_shards(dispatcher: Dispatcher, params: Mapping[int, Tensor]) -> None:
    """`params` are by id."""
    sums, wholes = SharedSums(), {}
    for position, parameter in enumerate(dispatcher.parameters):
        param, rule = params[parameter.id], parameter.group.rule
        if not (rule.needs_whole_tensor and isinstance(param, DTensor)):
            continue
        if rule.orthogonalises and sharding.cut_axes(param):
            wholes[parameter.id] = WholeTensor(param)
        elif sharding.cut_axes(param):
            sums.add(SUM_TENSORS, position, param, slice(ROWS))
            # With more axes a shard has whole matrices, and so their whole columns.
            if param.ndim == 2 and rule.for_shape(param.shape).is_factored:
                sums.add(SUM_COLUMNS, position, param, slice(ROWS, COLUMNS + param.shape[1]))
    dispatcher.wholes = wholes
    dispatcher.combine = sums.combine if sums.places else None


class SharedSums:
    """Adds up the shards' partial sums, in one all-reduce for each phase and process group."""

    def __init__(self) -> None:
        # By phase and groups: each parameter, its position, and its part of its `sums`.
        self.places: dict[tuple[int, sharding.Groups], list[tuple[Tensor, int, slice]]] = {}
        self._sums: Sequence[Array | None] = ()  # the latest plan's
        self._views: dict[tuple[int, int], Tensor] = {}  # into those, by phase and position

    def add(self, phase: int, position: int, param: Tensor, part: slice) -> None:
        key = phase, sharding.groups_of(param)
        self.places.setdefault(key, []).append((param, position, part))

    def combine(self, phase: int, sums: list[Array | None]) -> None:
        if sums is not self._sums:
            self._sums, self._views = sums, {}
        for (own_phase, groups), places in self.places.items():
            parts = [
                self._view(phase, position, part)
                for param, position, part in (places if own_phase == phase else ())
                if param.grad is not None
            ]
            if parts:
                total = sharding.summed(torch.cat(parts), groups, gpu="cuda").to(parts[0].device)
                torch.split_with_sizes_copy(total, list(map(len, parts)), out=parts)

    def _view(self, phase: int, position: int, part: slice) -> Tensor:
        if (phase, position) not in self._views:
            with torch.inference_mode(False):
                self._views[phase, position] = torch.from_dlpack(self._sums[position])[part]
        return self._views[phase, position]


class WholeTensor:
    """Every rank gathers the matrix, and keeps its own part of the result."""

    def __init__(self, param: DTensor) -> None:
        self._param, self.shape = param, tuple(param.shape)

    def gather(self, part: Any) -> Tensor:
        param = self._param
        mesh_device = param.device_mesh.device_type  # a GPU, even if the shards are offloaded
        local = part.contiguous() if part.device.type == mesh_device else part.to(mesh_device)
        whole = sharding.distribute(local, param, self.shape, param.placements).full_tensor()
        return whole.to(part.device)

    def part_of(self, whole: Any) -> Tensor:
        param = self._param
        replicas = [Replicate()] * len(param.placements)
        replicated = sharding.distribute(whole, param, self.shape, replicas)
        return replicated.redistribute(placements=param.placements).to_local()
