"""The span table that compiled backends read: an array of csrc/fastopt.h's fastopt_param."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import numpy as np

from fastopt.arrays.memory import Array, address
from fastopt.arrays.overlap import Operand
from fastopt.formats.dtypes import DTYPE_CODES, MAX_STATES
from fastopt.formats.int8 import scale_name
from fastopt.state.layout import FACTORS
from fastopt.system.extension import glue

from . import blas
from .binding import SourceBinder, counts_of
from .matcher import ANY_LENGTH, OPTIONAL, WRITTEN, Matcher
from .plan import Plan, Rebind
from .spans import Span
from .sums import matrices_of

_POINTER = np.int64  # signed, since Numba adds a uint64 to an int64 as floats
_SIDE_ARRAYS = "history", "low_bits", "ema", *FACTORS
PARAM = np.dtype(
    [
        ("rule", _POINTER),
        ("size", np.int64),
        *((name, _POINTER) for name in ("weights", "grad", "copy", "rows")),
        *((name, np.int64) for name in ("row_count", "row_width")),
        ("offsets", _POINTER),
        ("bag_count", np.int64),
        *((name, _POINTER) for name in ("row_weights", "mask", "left")),
        *((name, np.int64) for name in ("matrices", "matrix_rows", "matrix_columns")),
        *((name, np.int64) for name in ("id", "offset")),
        ("clock", _POINTER),
        *((name, _POINTER, MAX_STATES) for name in ("state", "scales")),
        *((name, _POINTER) for name in (*_SIDE_ARRAYS, "sums")),
        ("state_dtype", np.uint8, MAX_STATES),
        *((name, np.uint8) for name in ("weight_dtype", "grad_dtype", "copy_dtype")),
        ("sparse", np.bool_),
        ("reserved", np.uint64, 4),
    ],
    align=True,
)
_OFFSETS = {name: field[1] for name, field in (PARAM.fields or {}).items()}


def _pointer(array: Array | None) -> int:
    return 0 if array is None else address(array)


def _record(span: Span) -> tuple[Any, ...]:
    state, weights = span.state, span.weights
    names = [declared.name for declared in span.rule.states]
    unused = [0] * (MAX_STATES - len(names))
    # An absent array is taken to be like the weights, should a later step bring it.
    dtypes = [(weights if x is None else x).dtype for x in (weights, span.grad, span.copy)]
    sides, (row_count, bag_count) = (
        span.source.sides() if span.source else {},
        counts_of(span.source),
    )
    return (
        address(span.group.record),
        weights.size,
        *map(_pointer, (weights, span.grad, span.copy, sides.get("rows"))),
        *(row_count, span.row_width, _pointer(sides.get("offsets")), bag_count),
        *(_pointer(sides.get(name)) for name in ("row_weights", "mask", "left")),
        *matrices_of(span.rule, span.shape),
        *(span.id, span.offset),
        address(span.clock),
        [address(state[name]) for name in names] + unused,
        [_pointer(state.get(scale_name(name))) for name in names] + unused,
        *(_pointer(state.get(name)) for name in _SIDE_ARRAYS),
        _pointer(span.sums),
        [DTYPE_CODES[state[name].dtype] for name in names] + unused,
        *(DTYPE_CODES[dtype] for dtype in dtypes),
        span.is_sparse,
        0,
    )


def build_table(spans: Sequence[Span], dtype: np.dtype = PARAM) -> np.ndarray:
    """A backend's `dtype` may go on past PARAM's fields with its own, which start as 0."""
    own = (0,) * (len(dtype.names or ()) - len(_OFFSETS))
    return np.array([_record(span) + own for span in spans], dtype)


def _field_offset(span: Span, role: str) -> int:
    """Where in a span's record the pointer to one of its arrays lies."""
    for slot, declared in enumerate(span.rule.states):
        if role in (declared.name, scale_name(declared.name)):
            return _OFFSETS["state" if role == declared.name else "scales"] + 8 * slot
    return _OFFSETS[role]


def glue_entries(
    table: np.ndarray, spans: Sequence[Span], operands: Sequence[Operand]
) -> Iterator[tuple[Array, int, int, bool]]:
    """For each operand: an array like it, the address of its pointer, flags, and if it is there."""
    start = address(table)
    for index, role, _, array, written in operands:
        flags = WRITTEN * written | OPTIONAL * (role in ("grad", "copy"))
        flags |= ANY_LENGTH * (role == "grad" and spans[index].source is not None)
        slot = start + index * table.itemsize + _field_offset(spans[index], role)
        yield operands[index].array if array is None else array, slot, flags, array is not None


def side_entries(
    table: np.ndarray, spans: Sequence[Span], only: str | None = None
) -> Iterator[tuple[Array, int, int, bool]]:
    """Like `glue_entries`, for the sides of all the spans' sources."""
    for index, span in enumerate(spans):
        for name, array in span.source.sides().items() if span.source else ():
            slot = address(table) + index * table.itemsize + _OFFSETS[name]
            if only in (None, name):
                yield array, slot, OPTIONAL | ANY_LENGTH, True


class TablePlan(Plan):
    """A plan whose kernels read host arrays through `table`."""

    def __init__(self, spans: Sequence[Span], counter: Array, dtype: np.dtype = PARAM) -> None:
        self.table = build_table(spans, dtype)
        self.counter, self._steps_taken = counter, memoryview(counter)
        self._referents = [(span.group, span.clock) for span in spans]
        self.sums = [span.sums for span in spans]
        self.uses_blas = bool(blas.MULTIPLY) and any(blas.takes(span.source) for span in spans)

    def around_kernels(self) -> AbstractContextManager[None]:
        return blas.one_thread() if self.uses_blas else nullcontext()

    def remember(self, spans: Sequence[Span], operands: Sequence[Operand]) -> Rebind | None:
        sides = list(side_entries(self.table, spans))
        entries = [*sides, *glue_entries(self.table, spans, operands)]
        rebind = partial(glue.rebind, glue.remember(entries)) if glue else Matcher(entries)
        return SourceBinder(self.table, spans, rebind) if sides else rebind
