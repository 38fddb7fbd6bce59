"""Reads and writes a span in pieces that are small enough to work on as float64."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from fastopt.arrays.memory import Array, memory_of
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


@dataclass
class Piece:
    """Whole blocks of a dense span, or whole rows where it is sparse or its rule walks rows.

    Decoded arrays are flat, or two-dimensional where the rule walks rows.
    """

    span: Span
    elements: slice | np.ndarray
    rows: slice | np.ndarray  # for state that has one value for each
    gradient_rows: np.ndarray | None = None  # sparse: positions in the gradient, row by row
    repeats: np.ndarray | None = None  # sparse: how many of those positions each row has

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

    def stored_gradient(self) -> np.ndarray:
        rows = self.gradient_rows
        elements = self.elements if rows is None else _elements_of(rows, self.span.row_width)
        return _take(self.span.grad, elements).astype(np.float64)

    def merge(self, stored: np.ndarray) -> np.ndarray:
        """Sum duplicate rows."""
        if self.repeats is not None:
            starts = np.cumsum(self.repeats) - self.repeats
            stored = np.add.reduceat(stored.reshape(-1, self.span.row_width), starts).ravel()
        return self._shaped(stored)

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
        by_rows = span.rows is not None or span.rule.walks_rows
        self._span, self._width = span, max(span.row_width, 1) if by_rows else 1
        self._length, self._stride = span.weights.size // self._width, math.ceil(size / self._width)
        if span.grad is None or span.weights.size == 0:
            self._length = 0
        elif span.rows is not None:
            self._positions = np.argsort(span.rows, kind="stable")
            self._rows, self._repeats = np.unique(span.rows, return_counts=True)
            self._starts = np.concatenate([[0], np.cumsum(self._repeats)])
            self._length = self._rows.size

    def __len__(self) -> int:
        return math.ceil(self._length / self._stride)

    def __iter__(self) -> Iterator[Piece]:
        return map(self.__getitem__, range(len(self)))

    def __getitem__(self, number: int) -> Piece:
        span, width = self._span, self._width
        start, stop = number * self._stride, min((number + 1) * self._stride, self._length)
        if span.rows is not None:
            rows, repeats = self._rows[start:stop], self._repeats[start:stop]
            positions = self._positions[self._starts[start] : self._starts[stop]]
            return Piece(span, _elements_of(rows, width), rows, positions, repeats)
        return Piece(span, slice(start * width, stop * width), slice(start, stop))
