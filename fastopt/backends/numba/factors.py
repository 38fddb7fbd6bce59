"""A factored rule's work on rows and columns, for the CPU and CUDA. As in csrc/loop/factors.h.

`p` is a span's record. A function takes the lines from `first` on, `stride` apart.
"""

from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from fastopt.backends import sums
from fastopt.backends.sums import BAND_ROWS, COLUMNS, ROWS

from .primitives import maximum, record, scalar, sqrt

TOTAL = np.dtype([("value", np.float64)])
scratch_layout = scalar(sums.scratch_of)


@scalar
def scratch_of(p: Any) -> tuple[int, int, int]:
    """The addresses of the chunks' sums, the rows' and the bands'."""
    at = scratch_layout(p["size"], p["matrices"], p["matrix_rows"], p["matrix_columns"])
    return p["sums"] + 8 * at[0], p["sums"] + 8 * at[1], p["sums"] + 8 * at[2]


@scalar
def bands_of_matrix(p: Any) -> int:
    return (p["matrix_rows"] + BAND_ROWS - 1) // BAND_ROWS


@scalar
def rows_of_band(p: Any, band: int) -> tuple[int, int]:
    """Its first row among those of all the matrices, and how many it has."""
    height, bands = p["matrix_rows"], bands_of_matrix(p)
    first = band % bands * BAND_ROWS
    return band // bands * height + first, min(BAND_ROWS, height - first)


class Lines(NamedTuple):
    sum_columns: Callable[[Any, int, int], None]
    in_range: Callable[[Any, float, int, int], bool]
    advance_columns: Callable[[Any, float, int, int], None]
    advance_rows: Callable[[Any, float, float, int, int], None]  # once all columns have advanced


@cache
def lines(real: np.dtype) -> Lines:
    cell = np.dtype([("value", real)])

    def sum_columns(p: Any, first: int, stride: int) -> None:
        width, bands, bands_at = p["matrix_columns"], bands_of_matrix(p), scratch_of(p)[2]
        if first == 0:
            record(p["sums"], TOTAL, ROWS)["value"] = p["matrix_rows"]
        for column in range(first, p["matrices"] * width, stride):
            total, top = np.float64(0), column + column // width * (bands - 1) * width
            for band in range(bands):
                total += record(bands_at, cell, top + band * width)["value"]
            record(p["sums"], TOTAL, COLUMNS + column)["value"] = total

    def in_range(p: Any, limit: float, first: int, stride: int) -> bool:
        rows_at, fine = scratch_of(p)[1], True
        for row in range(first, p["matrices"] * p["matrix_rows"], stride):
            fine &= record(rows_at, cell, row)["value"] < limit
        for column in range(first, p["matrices"] * p["matrix_columns"], stride):
            fine &= record(p["sums"], TOTAL, COLUMNS + column)["value"] < limit
        return fine

    def advance_columns(p: Any, beta: float, first: int, stride: int) -> None:
        """The bands' sums make way for each column's factor: the inverse root of its col_var."""
        share, bands_at = (1 - beta) / record(p["sums"], TOTAL, ROWS)["value"], scratch_of(p)[2]
        for column in range(first, p["matrices"] * p["matrix_columns"], stride):
            own = record(p["col_var"], cell, column)
            total = record(p["sums"], TOTAL, COLUMNS + column)
            own["value"] = beta * np.float64(own["value"]) + share * total["value"]
            if p["matrix_rows"]:
                record(bands_at, cell, column)["value"] = 1 / sqrt(np.float64(own["value"]))

    def advance_rows(p: Any, beta: float, least_mean: float, first: int, stride: int) -> None:
        """Each row's sum makes way for its factor: the root of col_var's mean over its row_var."""
        height, width, rows_at = p["matrix_rows"], p["matrix_columns"], scratch_of(p)[1]
        share, end, mean = (1 - beta) / width, 0, np.float64(0)
        for row in range(first, p["matrices"] * height, stride):
            if row >= end:  # of the last row's matrix
                matrix, total = row // height, np.float64(0)
                for column in range(matrix * width, (matrix + 1) * width):
                    total += record(p["col_var"], cell, column)["value"]
                end, mean = (matrix + 1) * height, maximum(total / width, least_mean)
            own, factor = record(p["row_var"], cell, row), record(rows_at, cell, row)
            own["value"] = beta * np.float64(own["value"]) + share * np.float64(factor["value"])
            factor["value"] = sqrt(mean / own["value"])

    functions: Any = sum_columns, in_range, advance_columns, advance_rows
    for function in functions:
        function.__qualname__ = f"{function.__name__}_{real.name}"  # for compiled code's names
    return Lines(*map(scalar, functions))
