"""Reads and sets an optimizer's weights and state between steps, whatever their storage."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from fastopt.arrays import views
from fastopt.arrays.memory import Array, on_host
from fastopt.arrays.sources import row_indices
from fastopt.formats import int8, low_bits
from fastopt.formats.dtypes import FLOAT32, INT8_CODES, wide_dtype
from fastopt.state import averages
from fastopt.state.rows import start_rows

from .owned import OwningEngine


@np.errstate(all="ignore")
def read_master(engine: OwningEngine) -> list[np.ndarray]:
    return [
        np.asarray(low_bits.join(on_host(weights), on_host(state["low_bits"])), FLOAT32)
        if "low_bits" in state
        else on_host(weights).astype(wide_dtype(weights.dtype))
        for weights, state in zip(engine.weights(), engine.states, strict=True)
    ]


@np.errstate(all="ignore")
def write_master(engine: OwningEngine, masters: Sequence[Array]) -> None:
    views.mark_written(engine.sources)
    for weights, state, master in zip(engine.weights(), engine.states, masters, strict=True):
        values = on_host(master)
        if "low_bits" in state:
            values, remainder = low_bits.split(weights.dtype, values)
            engine.memory.put(state["low_bits"], ..., remainder)
        engine.memory.put(weights, ..., values)


def put_averages(engine: OwningEngine) -> None:
    """Overwrite the weights, until `put_back_weights`."""
    engine.settle()
    weights = engine.refresh()
    if not any(x.storage.ema or x.rule.averaging for x in engine.groups.options):
        raise ValueError("there is no average: give ema_decay, or use a rule that keeps one")
    views.mark_written(engine.sources)
    for index, state in enumerate(engine.contents()):
        rule = engine.parameters[index].group.rule
        if average := averages.average_in(state, rule, state["step"]):
            engine.set_aside[index] = averages.set_aside(weights[index], state)
            averages.put_average(weights[index], state, average, rule.bounds)


def put_back_weights(engine: OwningEngine) -> None:
    views.mark_written(engine.sources)
    while engine.set_aside:
        index, kept = engine.set_aside.popitem()
        weights = views.writable(engine.sources[index], engine.structure.labels[index])
        averages.put_back(weights, engine.states[index], kept)


def read_state(engine: OwningEngine, index: int, name: str) -> np.ndarray:
    """One of the rule's arrays as values on the host, shaped like the parameter."""
    parameter, state = engine.parameters[index], engine.states[index]
    stored = on_host(state[name])
    if stored.dtype != INT8_CODES:
        return stored
    signed = next(x.signed for x in parameter.group.rule.states if x.name == name)
    scales = on_host(state[int8.scale_name(name)])
    return int8.decode_shaped(stored, scales, signed, parameter.order)


def reset_rows(engine: OwningEngine, index: int, indices: Any) -> None:
    parameter, state = engine.parameters[index], engine.states[index]
    weights = views.writable_floats(engine.sources[index], parameter.label)
    if not weights.shape or any(array.dtype == INT8_CODES for array in state.values()):
        raise ValueError(f"{parameter.label} has no rows, or int8 blocks that reach across them")
    rows = row_indices(indices, weights.shape[0], "indices").ravel()
    start_rows(state, parameter.group.rule, weights, rows)
