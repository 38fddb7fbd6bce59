"""Muon's matrices that share their products, and so must be in one bucket.

A library picks its kernel by the size of a stack, so other stacks would give other bits.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterator

import torch

from fastopt.backends.muon.plan import DEVICE_STACK, HOST_STACK, cut_into_stacks
from fastopt.optim.groups import rule_of
from fastopt.rules import Rule

from .engine import TorchGroups


def stacks_of(groups: TorchGroups, rule: Rule, threads: int) -> Iterator[set[int]]:
    """The ids of each stack's matrices, in a step that has a gradient for all that require one."""
    for group in (x for x in groups if rule_of(x, rule).orthogonalises):
        alike: dict[Hashable, list[int]] = defaultdict(list)
        params = group["params"]
        for position, param in enumerate(params):
            if param.requires_grad and not torch.nn.parameter.is_lazy(param):
                is_wide = param.dtype == torch.float64
                alike[param.shape, param.stride(), param.device, is_wide].append(position)
        for positions in alike.values():
            first = params[positions[0]]
            most = HOST_STACK * threads if first.is_cpu else DEVICE_STACK
            for stack in cut_into_stacks(positions, first.numel(), most):
                yield {id(params[position]) for position in stack}
