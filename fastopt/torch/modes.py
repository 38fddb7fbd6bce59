"""Eval mode, in which the parameters hold averages in the place of the weights that train.

The mode is part of the optimizer's state, so that copies and state dicts have it: a group has
`train_mode` False, and its parameters have their old values under `train_weights`.
"""

from collections.abc import Mapping
from itertools import repeat
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from fastopt.arrays import views
from fastopt.arrays.memory import Array
from fastopt.optim.groups import rule_of
from fastopt.rules import Rule, ScheduleFreeAdamW
from fastopt.state import averages
from fastopt.state.averages import TRAIN_WEIGHTS

from . import sharding, tensors
from .engine import TorchEngine, TorchGroups, TorchState

TRAIN_MODE = "train_mode"


def is_training(groups: TorchGroups) -> bool:
    return False not in map(dict.get, groups, repeat(TRAIN_MODE))


def require_training(groups: TorchGroups, action: str) -> None:
    if not is_training(groups):
        raise RuntimeError(
            f"{action} is refused while the parameters hold their averages, after eval() or "
            "a load of what was saved then: call opt.train() before the forward pass"
        )


def is_schedule_free(rule: Rule) -> bool:
    """Its groups always have a mode, and `eval()` acts on no others."""
    return isinstance(rule, ScheduleFreeAdamW)


def mark_training(group: dict[str, Any], rule: Rule) -> None:
    if is_schedule_free(rule):
        group[TRAIN_MODE] = True
    else:
        group.pop(TRAIN_MODE, None)


def require_resumable(group: Mapping[str, Any], rule: Rule, has_ema: bool) -> None:
    """Before a group is saved. See `_put_back` for what a distributed checkpoint would lose."""
    if group.get(TRAIN_MODE, True) or (is_schedule_free(rule) and not has_ema):
        return
    if sharding.is_for_distributed_checkpoint():
        raise RuntimeError(
            "torch.distributed.checkpoint would not load the training weights that these averages "
            "have displaced: save the optimizer in train mode, and outside averaged()"
        )


def _arrays(param: Tensor, own: Mapping[str, Any], names: list[str]) -> dict[str, Array]:
    """Less any that a resized parameter has outgrown. The low bits are a copy, so that the state's
    stay those of the training weights."""
    found = {x: tensors.plain(own[x]).detach() for x in names if own.get(x) is not None}
    shape = tensors.plain(param).shape
    return {
        name: views.writable(x.clone() if name == "low_bits" else x, name)
        for name, x in found.items()
        if x.shape == shape
    }


def _move_to(
    param: Tensor, near: Tensor, arrays: dict[str, Array], average: averages.Average, rule: Rule
) -> None:
    """`near` is the parameter, or a copy of it beside its state."""
    averages.put_average(tensors.weights_of(near, "a parameter"), arrays, average, rule.bounds)
    if near is not param:
        param.copy_(near)
    views.mark_written([param, tensors.plain(param)])


def _put_averages(
    engine: TorchEngine, group: dict[str, Any], state: TorchState, with_ema: bool
) -> None:
    rule, _, storage = engine.options_of(group)
    names = ["low_bits", *(rule.averaging or ())[:1], *["ema"] * (with_ema and storage.ema)]
    for param in filter(state.get, group["params"]):
        own = state[param]
        arrays = _arrays(param, own, names)
        is_started = rule.averaging and rule.averaging[0] in arrays
        if average := averages.average_in(arrays, rule, int(own["step"]) if is_started else 0):
            near = engine.beside_state(param)
            own[TRAIN_WEIGHTS] = near.detach().clone()
            _move_to(param, near, arrays, average, rule)


def _put_back(engine: TorchEngine, group: dict[str, Any], rule: Rule, state: TorchState) -> None:
    """torch.distributed.checkpoint loads only the keys that it expects. Without their old values,
    a schedule-free rule's weights are worked out from the average."""
    can_compute = is_schedule_free(rule) and not group.get(TRAIN_MODE, True)
    for param in filter(state.get, group["params"]):
        own = state[param]
        if TRAIN_WEIGHTS in own:
            param.copy_(own[TRAIN_WEIGHTS])
            del own[TRAIN_WEIGHTS]
        elif can_compute and rule.averaging and own["step"]:
            name, share = rule.averaging
            arrays = _arrays(param, own, ["low_bits", name])
            inverse = arrays[name], share / (share - 1)
            _move_to(param, engine.beside_state(param), arrays, inverse, rule)


@torch.no_grad()
def switch(
    engine: TorchEngine, groups: TorchGroups, state: TorchState, averaged: list[int], with_ema: bool
) -> None:
    """Put the groups with these numbers in eval mode, and the others in train mode."""
    params = [param for group in groups for param in group["params"]]
    if averaged and (engine.is_under_deepspeed or any(map(sharding.is_under_fsdp1, params))):
        raise ValueError(
            "under DeepSpeed and FSDP1 the model runs on copies of the optimizer's parameters, "
            "which averages would not reach: use FSDP2"
        )
    if any(isinstance(param, DTensor) for param in params):
        sharding.drop_gathered_weights()
    for group in groups:
        rule = rule_of(group, engine.groups.rule)
        _put_back(engine, group, rule, state)
        mark_training(group, rule)
    if not averaged:
        return
    engine.settle()
    engine.follow_weights(state)
    try:
        for number in averaged:
            _put_averages(engine, groups[number], state, with_ema)
    except BaseException:  # such as a lack of memory for the copies
        switch(engine, groups, state, [], with_ema)
        raise
    for number in averaged:
        groups[number][TRAIN_MODE] = False
