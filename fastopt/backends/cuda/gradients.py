"""Reading and zeroing gradients, in any form, and walking a span's rows."""

import operator
from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import numpy as np

from fastopt.backends.numba.primitives import Real, minimum, scalar
from fastopt.formats.dtypes import wide_dtype

from .access import Place, word
from .packs import Pack, each
from .records import (
    GRAD,
    LEFT,
    NUMBER,
    ROW_COUNT,
    ROW_WEIGHTS,
    ROW_WIDTH,
    ROWS,
    SHARE,
    SIBLINGS,
    SIZE,
)
from .storage import floats, lanes
from .threads import thread

# Which rows of the gradient add up to one of the parameter's: a range among the span's positions.
# For a dense gradient it is unused.
Sources = tuple[int, int]


class Gradient(NamedTuple):
    """`place` is in the parameter, and `row` is the row there."""

    read: Callable[[int, Place, int, Sources], Pack]
    zero: Callable[[int, Place, int, Sources], None]


@scalar
def sparse_row(span: int, distinct: int) -> tuple[int, Sources]:
    rows, count = word(span, ROWS), word(span, ROW_COUNT)
    return word(rows, distinct), (word(rows, count + distinct), word(rows, count + distinct + 1))


@scalar
def team_of_thread(entry: int, threads: int) -> tuple[int, int, int]:
    """This thread's lane in its team, the team's first row, and the step to its next one."""
    team = word(entry, SHARE)
    teams = threads // team
    first = word(entry, NUMBER) * teams + thread() // team
    return thread() & team - 1, first, word(entry, SIBLINGS) * teams


@scalar
def place_in_row(row: int, column: int, row_width: int, width: int, aligned: bool) -> Place:
    return row * row_width + column, 1, minimum(row_width - column, width), aligned


@scalar
def _in_source(span: int, place: Place, row: int, source: int) -> Place:
    position = word(word(span, ROWS), 2 * word(span, ROW_COUNT) + 1 + source)
    return place[0] + (position - row) * word(span, ROW_WIDTH), place[1], place[2], place[3]


@scalar
def _add_product(total: Real, factor: Real, x: Real) -> Real:
    return total + factor * x


def _outer(dtype: np.dtype, real: np.dtype, width: int) -> Gradient:
    read, (zeros, only_present, elements) = floats(dtype, real, width).read, lanes(real, width)
    zero = real.type(0)

    @scalar
    def one(factor: int, index: int) -> Real:
        return read(factor, (index, 1, 1, False))[0]

    @scalar
    def element(span: int, index: int) -> Real:
        columns, total = word(span, ROW_WIDTH), zero
        rows, (row, column) = word(span, SIZE) // columns, divmod(index, columns)
        for b in range(word(span, ROW_COUNT) if row < rows else 0):
            left = one(word(span, LEFT), b * rows + row)
            total = _add_product(total, left, one(word(span, GRAD), b * columns + column))
        return total

    @scalar
    def read_product(span: int, place: Place, row: int, sources: Sources) -> Pack:
        columns = word(span, ROW_WIDTH)
        if not (place[3] & (columns % width == 0)):  # the pack may reach across rows
            return only_present(each(element, (span, elements(place))), place)
        rows, (own, column), total = word(span, SIZE) // columns, divmod(place[0], columns), zeros
        for b in range(word(span, ROW_COUNT)):
            right = read(word(span, GRAD), (b * columns + column, 1, width, True))
            total = each(_add_product, (total, one(word(span, LEFT), b * rows + own), right))
        return total

    @scalar
    def keep_factors(span: int, place: Place, row: int, sources: Sources) -> None:
        pass

    return Gradient(read_product, keep_factors)


@cache
def gradient(
    dtype: np.dtype, is_sparse: bool, is_outer: bool, real: np.dtype, width: int
) -> Gradient:
    if is_outer:
        return _outer(dtype, real, width)
    read, write = floats(dtype, real, width)
    zeros, only_present, _ = lanes(real, width)
    read_weight = floats(wide_dtype(dtype), real, width).read

    @scalar
    def read_term(span: int, place: Place, row: int, source: int) -> Pack:
        term = read(word(span, GRAD), _in_source(span, place, row, source))
        if not word(span, ROW_WEIGHTS):
            return term
        weight = read_weight(word(span, ROW_WEIGHTS), (source, 1, 1, False))[0]
        return only_present(each(operator.mul, (term, weight)), place)

    @scalar
    def read_gradient(span: int, place: Place, row: int, sources: Sources) -> Pack:
        if not is_sparse:
            return read(word(span, GRAD), place)
        total = read_term(span, place, row, sources[0])
        for source in range(sources[0] + 1, sources[1]):
            total = each(operator.add, (total, read_term(span, place, row, source)))
        return total

    @scalar
    def zero_gradient(span: int, place: Place, row: int, sources: Sources) -> None:
        if is_sparse:
            for source in range(sources[0], sources[1]):
                write(word(span, GRAD), _in_source(span, place, row, source), zeros)
        else:
            write(word(span, GRAD), place, zeros)

    return Gradient(read_gradient, zero_gradient)
