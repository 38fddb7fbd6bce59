"""Reads and writes a span in pieces that are small enough to work on as float64."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from fastopt.arrays.gradients import Masked, Outer, Rows
from fastopt.arrays.memory import Array, memory_of
from fastopt.arrays.sources import terms_of
from fastopt.backends.spans import Span
from fastopt.formats import int8, low_bits, rounding
from fastopt.formats.dtypes import BFLOAT16, BLOCK, INT8_CODES
from fastopt.formats.int8 import scale_name

PIECE = 16384  # elements: large enough for NumPy's overhead, small enough for the cache

# Decoded arrays by name: "weights", the rule's state, and "history" and "ema" if kept.
Values = dict[str, Any]


def _take(array: Array, index: Any) -> np.ndarray:
    return memory_of(array).take(array, index)


def _elements_of(rows: np.ndarray, width: int) -> np.ndarray:
    return (rows[:, None] * width + np.arange(width)).ravel()


class Terms(NamedTuple):
    """What adds up to some rows of a sparse gradient, row after row."""

    values: np.ndarray  # each term's row in the span's `grad`
    weights: np.ndarray | None
    starts: np.ndarray  # each row's first term


@dataclass
class Piece:
    """Whole blocks of a dense span, or whole rows where it is sparse or its rule walks rows.

    Decoded arrays are flat, or two-dimensional where the rule walks rows.
    """

    span: Span
    elements: slice | np.ndarray
    rows: slice | np.ndarray  # for state that has one value for each
    terms: Terms | None = None  # if sparse

    @cached_property
    def indices(self) -> np.ndarray:
        if isinstance(self.elements, slice):
            return np.arange(self.elements.start, self.elements.stop)
        return self.elements

    @property
    def _blocks(self) -> slice:
        assert isinstance(self.elements, slice)
        return slice(self.elements.start // BLOCK, math.ceil(self.elements.stop / BLOCK))

    @property
    def _history(self) -> np.ndarray:
        planes = np.arange(self.span.rule.history_length)
        return planes[:, None] * self.span.weights.size + self.indices

    def _shaped(self, flat: np.ndarray) -> np.ndarray:
        return flat.reshape(-1, self.span.row_width) if self.span.rule.walks_rows else flat

    def read_array(self, array: Array) -> np.ndarray:
        return self._shaped(_take(array, self.elements).astype(np.float64))

    def gradient(self, each: Callable[[np.ndarray], np.ndarray] = np.asarray) -> np.ndarray:
        """The sums of the gradient's terms, with `each` applied to every stored number first."""

        def read(array: Array, index: Any) -> np.ndarray:
            return each(_take(array, index).astype(np.float64))

        span, source, width = self.span, self.span.source, self.span.row_width
        if isinstance(source, Outer):
            return self._shaped(self._product(source.left, read))
        if self.terms is None:
            return self._shaped(read(span.grad, self.elements))
        terms = read(span.grad, _elements_of(self.terms.values, width)).reshape(-1, width)
        if self.terms.weights is not None:
            terms = terms * read(self.terms.weights, ...)[:, None]
        return self._shaped(np.add.reduceat(terms, self.terms.starts).ravel())

    def _product(self, left: Array, read: Callable[[Array, Any], np.ndarray]) -> np.ndarray:
        assert isinstance(self.elements, slice)
        (batch, height), width = left.shape, self.span.row_width
        at, end, parts = self.elements.start, self.elements.stop, []

        def lines(factor: Array, length: int, first: int, count: int) -> np.ndarray:
            places = np.arange(batch)[:, None] * length + np.arange(first, first + count)
            return read(factor.reshape(-1), places.ravel()).reshape(batch, count)

        while at < end:  # part of a row, then whole rows, then part of a row
            row, column = divmod(at, width)
            columns = min(width - column, end - at)
            rows = (end - at) // width if columns == width else 1
            right = lines(self.span.grad, width, column, columns)
            parts.append((lines(left, height, row, rows).T @ right).ravel())
            at += rows * columns
        return np.concatenate(parts)

    def read(self) -> Values:
        state, rule = self.span.state, self.span.rule
        values = {"weights": self.read_array(self.span.weights)}
        if "low_bits" in state:
            halves = (_take(x, self.elements) for x in (self.span.weights, state["low_bits"]))
            values["weights"] = self._shaped(low_bits.join(*halves))
        for name, signed, _, _, per, *_ in rule.states:
            if per == "row":
                values[name] = _take(state[name], self.rows).astype(np.float64)[:, None]
            elif state[name].dtype == INT8_CODES:
                scales = _take(state[scale_name(name)], self._blocks)
                values[name] = int8.decode(_take(state[name], self.elements), scales, signed)
            else:
                values[name] = self.read_array(state[name])
        if "history" in state:
            values["history"] = _take(state["history"], self._history).astype(np.float64)
        if "ema" in state:
            values["ema"] = self.read_array(state["ema"])
        return values

    def write(self, values: Values, seed: int, step: int) -> None:
        """Round and store, on the host."""
        span, state, rule = self.span, self.span.state, self.span.rule

        def noise(slot: int | None, shared: bool = False) -> np.ndarray:
            # In a block of int8 state, elements 16 apart share their noise.
            elements = self.indices - self.indices % BLOCK // 16 * 16 if shared else self.indices
            return rounding.noise(seed, span.id, step, span.offset + elements, slot)

        weights, dtype = values["weights"].ravel(), span.weights.dtype
        if span.copy is not None:
            span.copy[self.elements] = weights
        if "low_bits" in state:
            weights, state["low_bits"][self.elements] = low_bits.split(dtype, weights)
        elif dtype.itemsize == 2:
            weights = rounding.round_to(dtype, rounding.saturate(dtype, weights), noise(None))
        span.weights[self.elements] = weights

        for slot, (name, signed, _, _, per, *_) in enumerate(rule.states):
            array, new = state[name], values[name].ravel()
            if array.dtype == INT8_CODES:
                new, scales = int8.encode(new, signed, noise(slot, shared=True))
                state[scale_name(name)][self._blocks] = scales
            elif array.dtype == BFLOAT16:
                new = rounding.round_to(BFLOAT16, new, noise(slot))
            array[self.rows if per == "row" else self.elements] = new
        if "history" in state:
            state["history"][self._history] = values["history"]
        if "ema" in state:
            state["ema"][self.elements] = values["ema"].ravel()


class Pieces:
    """The pieces of a span that its gradient touches."""

    def __init__(self, span: Span, size: int = PIECE) -> None:
        by_rows = span.is_sparse or span.rule.walks_rows
        self._span, self._width = span, max(span.row_width, 1) if by_rows else 1
        self._length, self._stride = span.weights.size // self._width, math.ceil(size / self._width)
        if span.grad is None or span.weights.size == 0:
            self._length = 0
        elif isinstance(span.source, Rows | Masked):
            rows, self._values = terms_of(span.source)
            self._positions = np.argsort(rows, kind="stable")
            self._rows, repeats = np.unique(rows, return_counts=True)
            self._starts = np.concatenate([[0], np.cumsum(repeats)])
            self._length = self._rows.size

    def __len__(self) -> int:
        return math.ceil(self._length / self._stride)

    def __iter__(self) -> Iterator[Piece]:
        return map(self.__getitem__, range(len(self)))

    def __getitem__(self, number: int) -> Piece:
        span, width = self._span, self._width
        start, stop = number * self._stride, min((number + 1) * self._stride, self._length)
        if span.source and span.is_sparse:
            rows, starts = self._rows[start:stop], self._starts[start:stop]
            positions = self._positions[starts[0] : self._starts[stop]]
            weights = span.source.sides().get("row_weights")
            own = None if weights is None else weights[positions]
            terms = Terms(self._values[positions], own, starts - starts[0])
            return Piece(span, _elements_of(rows, width), rows, terms)
        return Piece(span, slice(start * width, stop * width), slice(start, stop))
