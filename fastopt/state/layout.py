"""Which arrays a parameter's state has. Every backend and every checkpoint shares this layout.

Besides the rule's own arrays there may be `<name>_scale` (one per block of int8 state, in memory
order), `history` (a window's earlier g², newest first), `low_bits` and `ema`.
"""

import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from fastopt import validation
from fastopt.arrays import views
from fastopt.arrays.layout import Order, c_order, memory_order, order_for, zeros_in
from fastopt.arrays.memory import Array, memory_of
from fastopt.formats.dtypes import (
    BFLOAT16,
    BLOCK,
    FLOAT32,
    INT8_CODES,
    LOW_BITS,
    NARROW_STATE,
    state_dtype_name,
    wide_dtype,
)
from fastopt.formats.int8 import scale_name

if TYPE_CHECKING:
    from fastopt.rules import Rule


class Storage(NamedTuple):
    state_dtype: str | None = None
    master_weights: bool = True
    ema: bool = False


class ArraySpec(NamedTuple):
    shape: tuple[int, ...]
    dtype: np.dtype


def walking_order(rule: "Rule", weights: Array) -> Order:
    """The order in which kernels visit a parameter's elements."""
    return c_order(weights) if rule.walks_rows else memory_order(weights)


def bare_order(rule: "Rule", weights: Array, storage: Storage) -> Order:
    """For state that is a bare dict of arrays, which cannot record the order of its int8 blocks."""
    return c_order(weights) if storage.state_dtype == "int8" else walking_order(rule, weights)


def state_layout(rule: "Rule", weights: Array, storage: Storage) -> dict[str, ArraySpec]:
    shape, wide = weights.shape, wide_dtype(weights.dtype)
    narrow = NARROW_STATE[storage.state_dtype] if storage.state_dtype else wide
    layout = {}
    for state in rule.states:
        dtype = next(x for x in (narrow, BFLOAT16, wide) if x.itemsize >= state.min_bytes)
        layout[state.name] = ArraySpec(shape[:1] if state.per == "row" else shape, dtype)
        if dtype == INT8_CODES:
            layout[scale_name(state.name)] = ArraySpec((-(-math.prod(shape) // BLOCK),), FLOAT32)
    if rule.history_length:
        layout["history"] = ArraySpec((rule.history_length, *shape), wide)
    if storage.master_weights and weights.dtype.itemsize == 2:
        layout["low_bits"] = ArraySpec(shape, LOW_BITS)
    if storage.ema:
        layout["ema"] = ArraySpec(shape, wide)
    return layout


def storage_of(rule: "Rule", state: Mapping[str, Array]) -> Storage:
    """The storage that a dict of arrays is evidently in."""
    dtypes = [state[declared.name].dtype for declared in rule.states if declared.name in state]
    narrow = next((name for name, dtype in NARROW_STATE.items() if dtype in dtypes), None)
    return Storage(narrow, "low_bits" in state, "ema" in state)


def require_layout(state: Mapping[str, Array], layout: dict[str, ArraySpec], owner: str) -> None:
    validation.same_names(f"the state of {owner}", state, layout)
    for name, spec in layout.items():
        views.require_shape(state[name], spec.shape, f"{name} of {owner}")
        if state[name].dtype != spec.dtype:
            raise TypeError(f"{name} of {owner} is {state[name].dtype}, but needs {spec.dtype}")


def allocate(layout: Mapping[str, ArraySpec], weights: Array, order: Order) -> dict[str, Array]:
    return {
        name: zeros_in(order_for(len(spec.shape), order), *spec, weights)
        for name, spec in layout.items()
    }


def fresh_state(
    rule: "Rule", layout: Mapping[str, ArraySpec], weights: Array, order: Order
) -> dict[str, Array]:
    memory, state = memory_of(weights), allocate(layout, weights, order)
    for name, _, _, initial, *_ in rule.states:
        if initial and scale_name(name) in state:
            # Code 0 stands for the scale itself, which has three mantissa bits.
            bits = (np.float32(initial).view(np.uint32) + 0x80000) & 0xFFF00000
            memory.put(state[scale_name(name)], ..., bits.view(np.float32))
        elif initial and name in state:
            memory.put(state[name], ..., weights if initial == "weights" else initial)
    if "ema" in state:
        memory.put(state["ema"], ..., weights)
    return state


def init_state(
    rule: "Rule", param: Any, state_dtype: Any, master_weights: bool, ema: bool
) -> dict[str, Array]:
    weights = views.writable_floats(param, "param")
    storage = Storage(
        state_dtype_name("state_dtype", state_dtype),
        validation.flag("master_weights", master_weights),
        validation.flag("ema", ema),
    )
    layout = state_layout(rule, weights, storage)
    state = fresh_state(rule, layout, weights, bare_order(rule, weights, storage))
    return {**state, "mu_product": np.ones(())} if rule.keeps_product else state
