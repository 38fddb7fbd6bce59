"""A matrix's running mean of g², estimated from those of its rows and its columns."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from fastopt.arrays.memory import on_host
from fastopt.backends.spans import Span
from fastopt.backends.sums import matrices_of
from fastopt.state.layout import FACTORS

from .pieces import Piece
from .rules import factoring
from .step import value_limit

Lines = list[np.ndarray]  # a value for each row, and one for each column


class Factors:
    """A copy of a span's row_var and col_var, for step t."""

    def __init__(self, span: Span, t: float) -> None:
        self.values = [on_host(span.state[name]).astype(np.float64) for name in FACTORS]
        _, self.height, self.width = matrices_of(span.rule, span.shape)
        self._limit = value_limit(span)
        self.beta, self._least_mean = factoring(span.rule, t, 2 / self._limit)

    def _lines_of(self, piece: Piece) -> Lines:
        rows, columns = np.divmod(piece.indices, self.width)
        return [rows, rows // self.height * self.width + columns]

    def line_sums(self, squares: Iterable[tuple[Piece, np.ndarray]]) -> Lines:
        sums = list(map(np.zeros_like, self.values))
        for piece, values in squares:
            for total, lines in zip(sums, self._lines_of(piece), strict=True):
                np.add.at(total, lines, values)
        return sums

    def in_range(self, sums: Lines) -> bool:
        return all((x < self._limit).all() for x in sums)

    def advanced(self, sums: Lines, height: float) -> Lines:
        """`height` is that of the whole matrix, if this is a shard."""
        triples = zip(self.values, sums, (self.width, height), strict=True)
        return [self.beta * old + (1 - self.beta) * total / n for old, total, n in triples]

    def estimate(self, piece: Piece, number: Callable[[np.ndarray], Any] = np.asarray) -> Any:
        """The mean of col_var equals that of row_var, and a shard of the rows has all of it."""
        (rows, columns), (row_var, col_var) = self._lines_of(piece), self.values
        matrices = rows // self.height
        own = col_var.reshape(-1, self.width)[matrices[0] : matrices[-1] + 1]
        mean = np.maximum(own.mean(1), self._least_mean)[matrices - matrices[0]]
        return number(row_var[rows]) / mean * number(col_var[columns])
