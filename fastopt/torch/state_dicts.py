"""State dicts: what goes into one, and how one from us or from torch is taken in."""

from collections.abc import Iterator, Mapping
from dataclasses import fields
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.optim.optimizer import StateDict

from fastopt.optim.groups import GroupOptions, parse_group, plain, rule_of
from fastopt.optim.settings import Settings
from fastopt.rules import BUILTIN, AdamW, Rule
from fastopt.state.averages import TRAIN_WEIGHTS
from fastopt.state.layout import FACTORS, FROM_WEIGHTS

from . import modes, sharding, tensors
from .engine import TorchGroups, check_group, labels_of
from .state import TensorHolder, codes_key, new_state


def _members(
    saved_groups: TorchGroups, groups: TorchGroups, rule: Rule, settings: Settings
) -> Iterator[tuple[Any, Tensor, str, GroupOptions, dict[str, Any]]]:
    """Each key of a state dict, its parameter, a label, and its saved group, checked and raw."""
    labels = labels_of(groups)
    for saved, own in zip(saved_groups, groups, strict=True):
        options = parse_group(saved, rule, settings)
        for key, param in zip(saved["params"], own["params"], strict=True):
            yield key, param, next(labels), options, saved


def _converted(holder: TensorHolder, given: Mapping[str, Any]) -> dict[str, Any]:
    """A new dict, which has the caller's own keys too."""
    holder.check(holder.read(given), loading=True)
    holder.convert()
    return {**holder.foreign_items(given), **holder.state}


def export(
    saved: StateDict, groups: TorchGroups, rule: Rule, settings: Settings, portable: bool
) -> None:
    """Edit what torch's `state_dict` made, whose dicts of state are still the live ones."""
    for group in saved["param_groups"]:
        for name in rule_of(group, rule).hyperparameters.keys() & group.keys():
            values = group[name] if isinstance(group[name], tuple | list) else [group[name]]
            if any(isinstance(value, np.ndarray | np.generic) for value in values):
                group[name] = plain(group[name])  # which `weights_only=True` can load
        modes.require_resumable(group, rule_of(group, rule), group.get("ema_decay") is not None)
        if portable:
            group.pop("state_dtype", None)
    for key, param, label, options, _ in _members(saved["param_groups"], groups, rule, settings):
        if not (own := saved["state"].get(key)):
            continue
        # A resized parameter's average and low bits are outdated until its next step.
        shapes = {name: tensors.plain(own[name]).shape for name in FROM_WEIGHTS if name in own}
        outdated = [name for name, shape in shapes.items() if shape != tensors.plain(param).shape]
        own = {name: value for name, value in own.items() if name not in outdated}
        # FSDP1 gathers only arrays of the parameter's shape, and all of one dtype.
        is_flat_shard = sharding.is_under_fsdp1(param)
        if portable or (is_flat_shard and options.storage.state_dtype):
            wide = options._replace(storage=options.storage._replace(state_dtype=None))
            own = _converted(TensorHolder(param, own, label, wide), own)
        if "low_bits" in own and own["low_bits"].dtype == torch.int16:  # which gloo cannot send
            bits = tensors.plain(own["low_bits"])
            bits = bits.float() if is_flat_shard else bits.unsqueeze(-1).view(torch.uint8)
            if isinstance(param, DTensor):
                bits = sharding.distribute_state(bits, param, planes=0, per_row=False)
            own["low_bits"] = bits
        saved["state"][key] = own
    for group in saved["param_groups"]:
        if isinstance(group.get("rule"), Rule):  # a custom rule is code, and not data
            group["rule"] = group["rule"].name


def _keys_of(rule: Rule) -> set[str]:
    names = [state.name for state in rule.declared_states]
    factors = FACTORS if rule.for_shape((1, 1)).is_factored else ()
    return {*names, *map(codes_key, names), *rule.carried, *factors}


@cache
def _keys_of_all_rules() -> frozenset[str]:
    return frozenset(key for rule in BUILTIN for key in _keys_of(rule()))


def _refuse_other_rule(group: Mapping[str, Any], state: Mapping[Any, Any], rule: Rule) -> None:
    """A group or a state may hold anything of the caller's own, so only a clear case is refused."""
    refusal = f"this state dict is not {rule.name}'s"
    if (name := getattr(group.get("rule"), "name", group.get("rule"))) not in (None, rule.name):
        raise ValueError(f"{refusal}: its group's rule is {name}")
    needed = {x.name for x in fields(rule) if not x.kw_only}
    options = {name for other in BUILTIN for name in other.option_names()} - {*rule.hyperparameters}
    if (lacking := needed - group.keys()) and (foreign := options & group.keys()):
        raise ValueError(f"{refusal}: a group has {sorted(foreign)}, and lacks {sorted(lacking)}")
    betas, own_betas = plain(group.get("betas")), rule.hyperparameters.get("betas")
    if type(betas) is type(own_betas) is tuple and len(betas) != len(own_betas):
        raise ValueError(f"{refusal}: a group has {len(betas)} betas, and not {len(own_betas)}")
    arrays = _keys_of_all_rules() - _keys_of(rule)
    for own in map(state.get, group["params"]):
        if isinstance(own, Mapping) and (found := arrays.intersection(own)):
            raise ValueError(f"{refusal}: it has {sorted(found)}")


def _train_weights(saved: Any, param: Tensor, label: str) -> Tensor:
    if not isinstance(saved, Tensor) or saved.shape != param.shape:
        raise ValueError(
            f"{TRAIN_WEIGHTS} of {label} must be a tensor of shape {tuple(param.shape)}"
        )
    return torch.empty_like(param).copy_(saved.detach())


def fixed_options(rule: Rule) -> list[str]:
    """Those that torch keeps in a group, but lets neither a caller nor a load set."""
    return ["decoupled_weight_decay"] if type(rule) is AdamW else []


def take_in(
    saved: StateDict,
    groups: TorchGroups,
    live: Mapping[Tensor, Any],
    rule: Rule,
    settings: Settings,
    fixed: list[str],
) -> tuple[TorchGroups, dict[Any, Any]]:
    """The groups and the state to use. Options that are `fixed`, or not saved, stay as they are."""
    sizes = [[len(x["params"]) for x in each] for each in (saved["param_groups"], groups)]
    if sizes[0] != sizes[1]:
        raise ValueError(f"the saved groups have {sizes[0]} parameters, but these {sizes[1]}")
    loaded = TorchGroups()
    for group, own in zip(saved["param_groups"], groups, strict=True):
        own_rule = rule_of(own, rule)
        _refuse_other_rule(group, saved["state"], own_rule)
        kept = {*fixed, *fixed_options(own_rule), "rule"}
        loaded.append(own | {key: value for key, value in group.items() if key not in kept})
    for each, group in zip(loaded, saved["param_groups"], strict=True):
        check_group(each, settings)
        if group.get(modes.TRAIN_MODE, True):
            modes.mark_training(each, rule_of(each, rule))
    state, counted_in = dict(saved["state"]), TorchGroups()
    for key, param, label, options, group in _members(loaded, groups, rule, settings):
        if own := state.pop(key, None):
            if "step" in group and "step" not in own:  # as Apex's optimizers count
                own, counted_in = {**own, "step": group["step"]}, [*counted_in, group]
            holder = TensorHolder(param, live.get(param, {}), label, options)
            state[param] = new_state(group)
            state[param].update(_converted(holder, own))
            if TRAIN_WEIGHTS in own:
                state[param][TRAIN_WEIGHTS] = _train_weights(own[TRAIN_WEIGHTS], param, label)
                group[modes.TRAIN_MODE] = False
            if "ema" not in own:  # it starts from the weights that the next step finds
                state[param].pop("ema", None)
    for group in counted_in:
        group.pop("step", None)
    return loaded, state
