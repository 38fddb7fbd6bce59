"""The state of a parameter that takes another's place, with other rows."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor
from torch.distributed.tensor import DTensor

from fastopt.optim.groups import GroupOptions
from fastopt.state.rows import Move

from . import sharding, tensors
from .engine import TorchEngine, TorchGroups, TorchState, labels_of
from .state import TensorHolder, codes_key, new_state, starting_at


def _require_replaceable(old: Tensor, new: Any, label: str) -> None:
    if not isinstance(new, Tensor):
        raise TypeError(f"the replacement for {label} must be a tensor, not {type(new).__name__}")
    if any(isinstance(x, DTensor) or sharding.is_under_fsdp1(x) for x in (old, new)):
        raise ValueError(f"{label} is sharded, and replace cannot move rows between ranks")
    if not (new.is_leaf or new.retains_grad):
        raise ValueError(
            f"the replacement for {label} is not a leaf tensor: wrap it in torch.nn.Parameter"
        )
    if new.dtype != old.dtype:
        raise TypeError(f"the replacement for {label} is {new.dtype}, and not {old.dtype}")


def _as_before(param: Tensor, state: Mapping[str, Any], options: GroupOptions) -> Tensor:
    """A stand-in with the shape that a parameter had before its `data` was rebound."""
    names = [x.name for x in options.rule.declared_states]
    for key in (*names, *map(codes_key, names), "row_var", "low_bits", "ema"):
        if isinstance(array := state.get(key), Tensor) and array.ndim and param.ndim:
            return param.new_empty((len(array), *param.shape[1:]))
    return param


def _moved_state(
    old: Tensor,
    new: Tensor,
    rows: Any,
    state: Mapping[str, Any],
    label: str,
    options: GroupOptions,
) -> dict[str, Any]:
    """`state` is the old parameter's, and stays as it is."""
    before, after = (TensorHolder(x, {}, label, options) for x in (old, new))
    if isinstance(rows, Tensor):
        rows = rows.detach().to(tensors.CPU)
    move = Move.checked(before.weights.shape, before.weights.dtype, after.weights, rows, label)
    if not state:
        return {}
    found = before.read(state)
    before.check(found)
    after.take_over(before.found, move)
    after.convert()
    return {**after.foreign_items(state), **after.state}


def replace(
    engine: TorchEngine, groups: TorchGroups, state: TorchState, old: Tensor, new: Tensor, rows: Any
) -> None:
    """If it raises, nothing has changed."""
    members = [(group, i, param) for group in groups for i, param in enumerate(group["params"])]
    places = {
        id(x[2]): (*x[:2], label) for x, label in zip(members, labels_of(groups), strict=True)
    }
    if id(old) not in places:
        raise ValueError("that tensor is not one of this optimizer's parameters")
    group, index, label = places[id(old)]
    if new is not old and id(new) in places:
        raise ValueError(f"the replacement for {label} is already {places[id(new)][2]}")
    _require_replaceable(old, new, label)
    engine.settle()
    own, options, near = state.get(old, {}), engine.options_of(group), engine.beside_state(new)
    if new is old and not own.keys() - {"step"}:  # no array has rows, or shows the old shape
        return engine.unfit()
    before = _as_before(near, own, options) if new is old else old
    rate = float(group["lr"]) * (group.get("lr_scale", 1.0) if engine.applies_lr_scale else 1.0)
    moved = new_state(group)
    moved.update(_moved_state(before, near, rows, own, label, starting_at(options, rate)))

    group["params"][index] = new
    state.pop(old, None)
    if moved:
        state[new] = moved
    engine.unfit()
