"""Reading and zeroing gradients, dense or sparse, and walking a span's rows."""

import operator
from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import numpy as np

from fastopt.backends.numba.primitives import minimum, scalar

from .access import Place, word
from .packs import Pack, each
from .records import GRAD, NUMBER, ROW_COUNT, ROW_WIDTH, ROWS, SHARE, SIBLINGS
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


@cache
def gradient(dtype: np.dtype, is_sparse: bool, real: np.dtype, width: int) -> Gradient:
    read, write = floats(dtype, real, width)
    zeros = lanes(real, width).zeros

    @scalar
    def read_gradient(span: int, place: Place, row: int, sources: Sources) -> Pack:
        if not is_sparse:
            return read(word(span, GRAD), place)
        total = read(word(span, GRAD), _in_source(span, place, row, sources[0]))
        for source in range(sources[0] + 1, sources[1]):
            more = read(word(span, GRAD), _in_source(span, place, row, source))
            total = each(operator.add, (total, more))
        return total

    @scalar
    def zero_gradient(span: int, place: Place, row: int, sources: Sources) -> None:
        if is_sparse:
            for source in range(sources[0], sources[1]):
                write(word(span, GRAD), _in_source(span, place, row, source), zeros)
        else:
            write(word(span, GRAD), place, zeros)

    return Gradient(read_gradient, zero_gradient)
