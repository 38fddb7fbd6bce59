"""Puts a parameter's average in the place of its weights, and takes it out again."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from fastopt.arrays.layout import cuts, memory_order, zeros_in
from fastopt.arrays.memory import Array, assign, memory_of
from fastopt.formats import low_bits
from fastopt.formats.dtypes import FLOAT64
from fastopt.formats.rounding import inwards, saturate

from .declaration import Stateful

# In saved state: the weights that training goes on from, while an average stands in their place.
TRAIN_WEIGHTS = "train_weights"
_PIECE_BYTES = 2**17

Average = tuple[Array, float]  # an array s and a share c, which stand for θ + c(s − θ)


def average_in(state: Mapping[str, Array], rule: Stateful, step: int) -> Average | None:
    """The moving average, or else the rule's own. `step` is the parameter's own count."""
    if "ema" in state:
        return state["ema"], 1.0
    if rule.averaging and step:
        name, share = rule.averaging
        return state[name], share
    return None


def set_aside(weights: Array, state: Mapping[str, Array]) -> dict[str, Array]:
    """Copies of what `put_average` overwrites, under the keys that they have in saved state."""
    kept = {}
    for key, array in _overwritten(weights, state).items():
        kept[key] = zeros_in(memory_order(array), array.shape, array.dtype, array)
        assign(kept[key], array)
    return kept


def put_back(weights: Array, state: Mapping[str, Array], kept: Mapping[str, Array]) -> None:
    for key, array in _overwritten(weights, state).items():
        assign(array, kept[key])


def _overwritten(weights: Array, state: Mapping[str, Array]) -> dict[str, Array]:
    return {TRAIN_WEIGHTS: weights} | {key: state[key] for key in ("low_bits",) if key in state}


@np.errstate(all="ignore")
def put_average(weights: Array, state: Mapping[str, Array], average: Average, bounds: Any) -> None:
    """Overwrite the weights and their low bits, in pieces, so that no temporary is large."""
    (source, share), memory, dtype = average, memory_of(weights), weights.dtype
    if share == 1 and not bounds and source.dtype == dtype:
        return assign(weights, source)
    low, high = inwards(bounds or (None, None), dtype)
    order, bits = memory_order(weights), state.get("low_bits")
    weights, source = weights.transpose(order), source.transpose(order)
    bits = None if bits is None else bits.transpose(order)
    for cut in cuts(weights, _PIECE_BYTES):
        values = memory.take(source, cut).astype(FLOAT64)
        if share != 1:
            own = memory.take(weights, cut)
            own = (
                own.astype(FLOAT64) if bits is None else low_bits.join(own, memory.take(bits, cut))
            )
            values = np.where(np.isfinite(own), own + share * (values - own), own)  # a mask stays
        values = np.asarray(saturate(dtype, np.clip(values, low, high)))
        if bits is not None:
            values, remainder = low_bits.split(dtype, values)
            memory.put(bits, cut, remainder)
        memory.put(weights, cut, values)
