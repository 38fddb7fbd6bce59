"""A parameter's state row by row, along its leading axis: fresh rows, and rows that move."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple, Self

import numpy as np

from fastopt.arrays import views
from fastopt.arrays.layout import Order
from fastopt.arrays.memory import Array, assign, memory_of, on_host
from fastopt.errors import RowIndexError
from fastopt.formats import int8
from fastopt.formats.dtypes import INT8_CODES
from fastopt.system import pages

from .declaration import Stateful
from .layout import FACTORS, Layout

FRESH = -1  # in the place of an old row's number
_PIECE_ELEMENTS = 2**18


def _rows_first(name: str, array: Array) -> Array:
    return array.transpose((1, 0, *range(2, array.ndim))) if name == "history" else array


def has_rows(name: str, weights: Array) -> bool:
    """All rows of a matrix share the factor of its columns."""
    return weights.ndim > (2 if name == "col_var" else 0)


def _fresh_value(name: str, present: Array, rule: Stateful) -> Any:
    """What a row starts from when it joins a run that is under way. None means its weights."""
    declared = next((state for state in rule.declared_states if state.name == name), None)
    initial = declared.initial if declared else 0
    if initial == "weights" or name == "ema" or (rule.averaging and name == rule.averaging[0]):
        return None
    if present.size and (name in FACTORS or (declared and declared.joins_at_mean)):
        return on_host(present).mean(axis=0, dtype=np.float64).astype(present.dtype)
    return initial


def start_rows(state: Mapping[str, Array], rule: Stateful, weights: Array, rows: Any) -> None:
    """Give some rows fresh state, in place."""
    memory = memory_of(weights)
    for name, array in state.items():
        if has_rows(name, weights):
            value = _fresh_value(name, array, rule)
            value = memory.take(weights, rows) if value is None else value
            memory.put(_rows_first(name, array), rows, value)


def _put_unless_zero(target: Array, first: int, values: np.ndarray) -> None:
    """Into an array of zeros, whose pages stay untouched where most of its rows stay zero."""
    memory, words = memory_of(target), values.view(f"u{values.itemsize}")
    if 2 * np.count_nonzero(words) > values.size:
        return memory.put(target, slice(first, first + len(values)), values)
    rows = np.flatnonzero(words.any(axis=tuple(range(1, words.ndim))))
    if 0 < 2 * rows.size < len(values):
        pages.expect_few_writes(target)
    if rows.size:
        memory.put(target, first + rows, values[rows])


class Move(NamedTuple):
    """How the rows of an old parameter become those of the new `weights`."""

    weights: Array
    old_rows: int
    sources: np.ndarray | None  # for each new row, an old one or FRESH; None keeps the leading ones

    @classmethod
    def checked(
        cls, shape: tuple[int, ...], dtype: np.dtype, weights: Array, rows: Any, label: str
    ) -> Self:
        """`shape` and `dtype` are the old parameter's, and `rows` is the caller's argument."""
        views.require_dtype(weights, dtype, f"the replacement for {label}")
        if (weights.ndim, weights.shape[1:]) != (len(shape), shape[1:]):
            raise ValueError(
                f"the replacement for {label} has shape {weights.shape}, which differs from "
                f"{shape} in more than its number of rows"
            )
        if rows is None:
            return cls(weights, shape[0] if shape else 0, None)
        if not shape:
            raise ValueError(f"{label} has no rows")
        sources = on_host(views.readable(rows, "rows"))
        if sources.size and sources.dtype.kind not in "iu":
            hint = ": for a mask, pass np.flatnonzero(mask)" if sources.dtype == bool else ""
            raise TypeError(f"rows must be integers, not {sources.dtype}{hint}")
        views.require_shape(sources, weights.shape[:1], "rows")
        for row in (int(sources.min()), int(sources.max())) if sources.size else ():
            if not FRESH <= row < shape[0]:
                raise RowIndexError(f"rows holds {row}, but {label} has {shape[0]} rows")
        sources = sources.astype(np.int64)
        move = cls(weights, shape[0], None)
        is_leading = np.array_equal(sources, move._sources_of(np.arange(sources.size)))
        return move if is_leading else cls(weights, shape[0], sources)

    def old_shape(self, name: str, shape: tuple[int, ...]) -> tuple[int, ...]:
        """The shape that an array must have had, if it is to have `shape` now."""
        if not has_rows(name, self.weights):
            return shape
        axis = int(name == "history")
        return (*shape[:axis], self.old_rows, *shape[axis + 1 :])

    def appends_to(self, name: str, layout: Layout) -> bool:
        """Whether an array with rows, in C order, at most gets more bytes at its end."""
        is_coded = int8.scale_name(name) in layout or name.endswith(int8.scale_name(""))
        if self.sources is not None or is_coded or name == "history":
            return False
        return self.weights.shape[0] >= self.old_rows

    def _sources_of(self, rows: np.ndarray) -> np.ndarray:
        if self.sources is None:
            return np.where(rows < self.old_rows, rows, FRESH)
        return self.sources[rows]

    @np.errstate(all="ignore")
    def fill(self, target: Array, name: str, old: Array, rule: Stateful, first: int = 0) -> None:
        """Write the rows from `first` on, which are zero so far, of one array that is not int8."""
        if not has_rows(name, self.weights):
            return assign(target, old)
        fresh, memory = _fresh_value(name, old, rule), memory_of(self.weights)
        target, old = _rows_first(name, target), _rows_first(name, old)
        count = max(_PIECE_ELEMENTS // max(math.prod(target.shape[1:]), 1), 1)
        for start in range(first, target.shape[0], count):
            rows = np.arange(start, min(start + count, target.shape[0]))
            sources = self._sources_of(rows)
            is_fresh = sources == FRESH
            if is_fresh.all():
                values = np.zeros((rows.size, *target.shape[1:]), old.dtype)
            else:
                values = memory_of(old).take(old, np.maximum(sources, 0))
            if is_fresh.any():
                new = rows[is_fresh]
                values[is_fresh] = memory.take(self.weights, new) if fresh is None else fresh
            _put_unless_zero(target, start, values)

    def fill_codes(
        self,
        new: Mapping[str, Array],
        name: str,
        old: Mapping[str, Any],
        rule: Stateful,
        order: Order,
    ) -> None:
        """Write an array that is or was int8. Blocks reach across rows, so it is coded anew."""
        signed = next(state.signed for state in rule.declared_states if state.name == name)
        values, scale = on_host(old[name]), int8.scale_name(name)
        if values.dtype == INT8_CODES:
            old_order = tuple(old.get("block_order", order))
            values = int8.decode_shaped(values, on_host(old[scale]), signed, old_order)
        moved = np.zeros(new[name].shape)
        self.fill(moved, name, values, rule)
        if new[name].dtype == INT8_CODES:
            moved, scales = int8.encode_shaped(moved, signed, order)
            assign(new[scale], scales)
        assign(new[name], moved)
