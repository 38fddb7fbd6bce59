"""Sparse gradients."""

from typing import Any

import numpy as np

from fastopt.errors import RowIndexError

from . import views
from .memory import Array, memory_of

MAX_ROWS = 2**31 - 1


class Rows:
    """The gradient of some rows of a parameter: `values[i]` belongs to `param[indices[i]]`.

    Indices are integers in any order and of any shape. Duplicates are summed. Only these rows,
    and their state, are updated.
    """

    __slots__ = ("indices", "values")

    def __init__(self, indices: Any, values: Any) -> None:
        self.indices = indices
        self.values = values

    def __repr__(self) -> str:
        return f"Rows({self.indices!r}, {self.values!r})"


def row_indices(indices: Any, row_count: int, label: str) -> np.ndarray:
    """Indices on the host as contiguous int64, every one a row of the table."""
    found = views.readable(indices, label)
    if found.size > MAX_ROWS:
        raise ValueError(f"{label} has {found.size} entries; the limit is {MAX_ROWS}")
    found = memory_of(found).take(found)
    if found.size and found.dtype.kind not in "iu":
        raise TypeError(f"{label} must be integers, not {found.dtype}")
    rows = np.require(found, np.int64, ["C", "A"])
    if rows.size and rows.view(np.uint64).max() >= row_count:
        bad = found[rows.view(np.uint64) >= row_count].flat[0]
        raise RowIndexError(f"{label} holds {bad}, but the table has {row_count} rows")
    return rows


def require_values(values: Array, rows: np.ndarray, shape: tuple[int, ...], label: str) -> None:
    if rows.size or values.size:  # no rows at all may come as a bare empty list
        views.require_shape(values, (*rows.shape, *shape[1:]), label)
