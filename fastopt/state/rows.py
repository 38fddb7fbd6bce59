"""A parameter's state row by row, along its leading axis."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from fastopt.arrays.memory import Array, memory_of, on_host

from .declaration import Stateful


def index_of(name: str, rows: Any) -> Any:
    """What picks some of a parameter's rows from one of its arrays."""
    return (slice(None), rows) if name == "history" else rows


def has_rows(name: str, weights: Array) -> bool:
    """All rows of a matrix share the factor of its columns."""
    return name != "col_var" or weights.ndim > 2


def fresh_values(name: str, array: Array, rule: Stateful, weights: Array, rows: np.ndarray) -> Any:
    """What some rows of one array start from, when they join a run that is under way."""
    initial = next((x.initial for x in rule.declared_states if x.name == name), 0)
    if initial == "weights" or name == "ema" or (rule.averaging and name == rule.averaging[0]):
        return memory_of(weights).take(weights, rows)
    if name in ("row_var", "col_var") and array.size:
        # These have no bias correction: from zero, a late row's steps would be t^0.4 too large.
        return on_host(array).mean(axis=0, dtype=np.float64).astype(array.dtype)
    return initial


def start_rows(state: Mapping[str, Array], rule: Stateful, weights: Array, rows: Any) -> None:
    for name, array in state.items():
        if has_rows(name, weights):
            values = fresh_values(name, array, rule, weights, rows)
            memory_of(array).put(array, index_of(name, rows), values)
