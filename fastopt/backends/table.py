"""The span table that compiled backends read: an array of csrc/fastopt.h's fastopt_param."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np

from fastopt.arrays.gradients import Rows, row_indices
from fastopt.arrays.memory import Array, address
from fastopt.arrays.overlap import Operand
from fastopt.errors import RowIndexError
from fastopt.formats.dtypes import DTYPE_CODES, MAX_STATES
from fastopt.formats.int8 import scale_name
from fastopt.state.layout import FACTORS
from fastopt.system.extension import glue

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
WRITTEN, OPTIONAL, ANY_LENGTH = 1, 2, 4  # as in csrc/python/glue.c


def _pointer(array: Array | None) -> int:
    return 0 if array is None else address(array)


def _record(span: Span) -> tuple[Any, ...]:
    state, weights = span.state, span.weights
    names = [declared.name for declared in span.rule.states]
    unused = [0] * (MAX_STATES - len(names))
    # An absent array is taken to be like the weights, should a later step bring it.
    dtypes = [(weights if x is None else x).dtype for x in (weights, span.grad, span.copy)]
    return (
        address(span.group.record),
        weights.size,
        *map(_pointer, (weights, span.grad, span.copy, span.rows)),
        *(0 if span.rows is None else span.rows.size, span.row_width),
        *matrices_of(span.rule, span.shape),
        *(span.id, span.offset),
        address(span.clock),
        [address(state[name]) for name in names] + unused,
        [_pointer(state.get(scale_name(name))) for name in names] + unused,
        *(_pointer(state.get(name)) for name in _SIDE_ARRAYS),
        _pointer(span.sums),
        [DTYPE_CODES[state[name].dtype] for name in names] + unused,
        *(DTYPE_CODES[dtype] for dtype in dtypes),
        span.rows is not None,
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
        flags |= ANY_LENGTH * (role == "grad" and spans[index].rows is not None)
        slot = start + index * table.itemsize + _field_offset(spans[index], role)
        yield operands[index].array if array is None else array, slot, flags, array is not None


class _RowBinder:
    """Points the table at a later step's row indices, and leaves their values to `rebind`."""

    def __init__(self, table: np.ndarray, row_counts: dict[int, int], rebind: Rebind) -> None:
        self._pointers, self._counts = table["rows"], table["row_count"]
        self._row_counts, self._rebind = row_counts, rebind
        self._held: dict[int, np.ndarray] = {}  # converted indices, for the step that follows

    def __call__(self, weights: list[Any], grads: list[Any], *others: list[Any]) -> bool:
        grads = list(grads)
        for index, row_count in self._row_counts.items():
            rows = grads[index]
            if rows is None:
                continue
            if not isinstance(rows, Rows) or not isinstance(rows.values, np.ndarray):
                return False
            try:
                indices = self._held[index] = row_indices(rows.indices, row_count, "indices")
            except (RowIndexError, TypeError, ValueError):
                return False
            if rows.values.shape[: indices.ndim] != indices.shape or indices.ndim != 1:
                return False
            self._pointers[index], self._counts[index] = address(indices), indices.size
            grads[index] = rows.values
        return self._rebind(weights, grads, *others)


class TablePlan(Plan):
    """A plan whose kernels read host arrays through `table`."""

    def __init__(self, spans: Sequence[Span], counter: Array, dtype: np.dtype = PARAM) -> None:
        self.table = build_table(spans, dtype)
        self.counter, self._steps_taken = counter, memoryview(counter)
        self._referents = [(span.group, span.clock) for span in spans]
        self.sums = [span.sums for span in spans]

    def remember(self, spans: Sequence[Span], operands: Sequence[Operand]) -> Rebind | None:
        if glue is None:
            return None
        entries, row_counts = list(glue_entries(self.table, spans, operands)), {}
        for operand, (values, _, flags, _) in zip(operands, entries, strict=True):
            if flags & ANY_LENGTH:
                weights: Array = operands[operand.span].array
                if values.shape[1:] != weights.shape[1:] or values.ndim != weights.ndim:
                    return None
                row_counts[operand.span] = weights.shape[0]
        rebind = partial(glue.rebind, glue.remember(entries))
        return _RowBinder(self.table, row_counts, rebind) if row_counts else rebind
