"""The inverse root of each element's mean g²: the product of its row's and its column's factor."""

import operator
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

from fastopt.backends.numba.factors import scratch_layout
from fastopt.backends.numba.primitives import minimum, scalar

from .access import Place, access, word
from .packs import Pack, each
from .records import MATRICES, MATRIX_COLUMNS, MATRIX_ROWS, SIZE, SPAN_SUMS
from .storage import lanes


@scalar
def _lines_of(span: int, element: int) -> tuple[int, int, int]:
    """An element's row and column among those of all the matrices, and what is left of its row."""
    width = word(span, MATRIX_COLUMNS)
    row = element // width
    matrix = row // word(span, MATRIX_ROWS) if word(span, MATRICES) > 1 else 0
    column = element - row * width
    return row, matrix * width + column, width - column


@cache
def estimates(real: np.dtype, width: int) -> Callable[[int, Place], Pack]:
    load, _, load_one, _ = access(real, width)
    elements = lanes(real, width).elements

    @scalar
    def estimate(span: int, rows_at: int, columns_at: int, element: int) -> Any:
        row, column, _ = _lines_of(span, minimum(element, word(span, SIZE) - 1))
        return load_one(rows_at, row) * load_one(columns_at, column)

    @scalar
    def read_estimates(span: int, place: Place) -> Pack:
        height, columns = word(span, MATRIX_ROWS), word(span, MATRIX_COLUMNS)
        layout = scratch_layout(word(span, SIZE), word(span, MATRICES), height, columns)
        rows_at, columns_at = (
            word(span, SPAN_SUMS) + 8 * layout[1],
            word(span, SPAN_SUMS) + 8 * layout[2],
        )
        row, column, rest = _lines_of(span, place[0])
        if place[3] & (rest >= width):  # the pack lies within one row, so one division does
            factors = load(columns_at, (column, 1, width, False))
            return each(operator.mul, (factors, load_one(rows_at, row)))
        return each(estimate, (span, rows_at, columns_at, elements(place)))

    return read_estimates
