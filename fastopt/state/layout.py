"""Which arrays a parameter's state has, and how they start. Backends and checkpoints share this.

Besides the rule's own arrays there may be `<name>_scale` (one per block of int8 state, in memory
order), `history` (a window's earlier g², newest first), `row_var` and `col_var` (the factors of
a matrix's mean g²), `low_bits` and `ema`.
"""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from fastopt import validation
from fastopt.arrays import views
from fastopt.arrays.layout import Order, c_order, memory_order, order_for, zeros_in
from fastopt.arrays.memory import Array, memory_of
from fastopt.formats import int8
from fastopt.formats.dtypes import (
    BFLOAT16,
    FLOAT32,
    INT8_CODES,
    LOW_BITS,
    NARROW_STATE,
    state_dtype_name,
    wide_dtype,
)

from .declaration import State, Stateful

FROM_WEIGHTS = ("low_bits", "ema")  # the arrays that belong to the weights, and not to the rule
FACTORS = ("row_var", "col_var")


class Storage(NamedTuple):
    """The options, other than the rule's, that decide which state there is."""

    state_dtype: str | None = None
    master_weights: bool = True
    ema: bool = False


class ArraySpec(NamedTuple):
    shape: tuple[int, ...]
    dtype: np.dtype
    initial: Any = 0  # a number, or "weights"


Layout = dict[str, ArraySpec]


def walking_order(rule: Stateful, weights: Array) -> Order:
    """The order in which kernels visit a parameter's elements."""
    return c_order(weights) if rule.walks_rows or rule.is_factored else memory_order(weights)


def bare_order(rule: Stateful, weights: Array, storage: Storage) -> Order:
    """For state that is a bare dict of arrays, which cannot record the order of its int8 blocks."""
    return c_order(weights) if storage.state_dtype == "int8" else walking_order(rule, weights)


def layout_of(states: Iterable[State], weights: Array, storage: Storage) -> Layout:
    """Some of a rule's arrays, with the side arrays that their format needs."""
    wide = wide_dtype(weights.dtype)
    narrow = NARROW_STATE[storage.state_dtype] if storage.state_dtype else wide
    layout = {}
    for state in states:
        shape = weights.shape[:1] if state.per == "row" else weights.shape
        dtype = next(x for x in (narrow, BFLOAT16, wide) if x.itemsize >= state.min_bytes)
        layout[state.name] = ArraySpec(shape, dtype, 0 if dtype == INT8_CODES else state.initial)
        if dtype == INT8_CODES:
            blocks, initial = (int8.block_count(weights.size),), int8.scale_of(state.initial)
            layout[int8.scale_name(state.name)] = ArraySpec(blocks, FLOAT32, initial)
    return layout


def state_layout(rule: Stateful, weights: Array, storage: Storage) -> Layout:
    """Every array that a step uses."""
    shape, wide = weights.shape, wide_dtype(weights.dtype)
    layout = layout_of(rule.states, weights, storage)
    if rule.history_length:
        layout["history"] = ArraySpec((rule.history_length, *shape), wide)
    if rule.is_factored:
        layout["row_var"] = ArraySpec((*shape[:-1], 1), wide)
        layout["col_var"] = ArraySpec((*shape[:-2], 1, shape[-1]), wide)
    if storage.master_weights and weights.dtype.itemsize == 2:
        layout["low_bits"] = ArraySpec(shape, LOW_BITS)
    if storage.ema:
        layout["ema"] = ArraySpec(shape, wide, "weights")
    return layout


def storage_of(rule: Stateful, state: Mapping[str, Array]) -> Storage:
    """The storage that a dict of arrays is evidently in."""
    dtypes = [state[declared.name].dtype for declared in rule.states if declared.name in state]
    narrow = next((x for x in ("int8", "bfloat16") if NARROW_STATE[x] in dtypes), None)
    return Storage(narrow, "low_bits" in state, "ema" in state)


def allocate(layout: Layout, weights: Array, order: Order) -> dict[str, Array]:
    """Zeros beside the weights."""
    return {
        name: zeros_in(order_for(len(shape), order), shape, dtype, weights)
        for name, (shape, dtype, _) in layout.items()
    }


def start(zeros: Array, spec: ArraySpec, weights: Array) -> None:
    """Give a new array its first values. Pages that stay zero are not touched."""
    if spec.initial:
        memory_of(zeros).put(zeros, ..., weights if spec.initial == "weights" else spec.initial)


def init_state(
    rule: Stateful, param: Any, state_dtype: Any, master_weights: bool, ema: bool
) -> dict[str, Array]:
    weights = views.writable_floats(param, "param")
    rule = rule.for_shape(weights.shape)
    storage = Storage(
        state_dtype_name("state_dtype", state_dtype),
        validation.flag("master_weights", master_weights),
        validation.flag("ema", ema),
    )
    layout = state_layout(rule, weights, storage)
    state = allocate(layout, weights, bare_order(rule, weights, storage))
    for name, array in state.items():
        start(array, layout[name], weights)
    return state | {name: np.array(first) for name, first in rule.carried.items()}
