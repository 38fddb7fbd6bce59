"""Points a plan's table at a later call's device arrays, if they are like those it was made for.

The host's glue does the judging. It reads torch's tensors itself, and other arrays as footprints.
"""

from collections.abc import Hashable, Sequence
from functools import partial
from typing import Any

from fastopt.arrays.gradients import Rows, row_indices
from fastopt.arrays.overlap import Operand
from fastopt.arrays.views import view_of
from fastopt.backends.spans import Span
from fastopt.backends.table import glue_entries
from fastopt.system.extension import glue

from .device import DeviceArray, DeviceMemory
from .device.array import Footprint, footprint_at
from .device.foreign import TORCH, Library, library_of
from .launches import FEWEST_ROWS
from .table import Table

_ROWS_GROWTH = 4  # a sparse span's blocks suit up to this many times the rows that they were for
_FOOTPRINTS_PER_OPERAND = 8


class Rebinder:
    """Keeps no array alive. After a call, `streams` and `borrowed` describe that call's arrays."""

    def __init__(
        self, table: Table, memory: DeviceMemory, spans: Sequence[Span], operands: Sequence[Operand]
    ) -> None:
        self._table, self._memory = table, memory
        self._sparse: dict[int, tuple[int, int]] = {}  # the table's rows, and the most in a step
        self._uncopied = [x.span for x in operands if x.role == "copy" and x.array is None]
        found: Any = glue_entries(table.spans, spans, operands)
        entries = [(array.footprint, *rest) for array, *rest in found]
        for i, (index, role, *_) in enumerate(operands):
            if role == "grad" and (rows := spans[index].rows) is not None:
                (values, *rest), weights = entries[i], entries[index][0]
                shape = rows.size, *weights.shape[1:]
                entries[i] = footprint_at(values.ctypes.data, shape, None, values.dtype), *rest
                self._sparse[index] = len(weights), _ROWS_GROWTH * max(rows.size, FEWEST_ROWS)
        self._rebind = partial(glue.rebind, glue.remember(entries, memory.ordinal, Footprint))
        self._expects_tensors = not self._sparse
        self._footprints: dict[Hashable, Any] = {}  # allocators reuse their addresses
        self._most_footprints = _FOOTPRINTS_PER_OPERAND * len(operands)
        self._origins: dict[Library | int | None, None] = {}  # of a call's arrays, or their streams
        self.streams: Sequence[int] | None = None
        self.borrowed: list[DeviceArray] = []

    def __call__(self, *lists: list[Any]) -> bool:
        if self._uncopied and any(lists[2][index] is not None for index in self._uncopied):
            return False  # their kernels write no copy
        self.borrowed = []
        if self._expects_tensors and self._rebind(*lists):
            self.streams = (TORCH.stream(self._memory.ordinal),)
            return True
        if len(self._footprints) > self._most_footprints:
            self._footprints.clear()
        self._origins.clear()
        try:
            # Gradients go first, since a step runs on the stream of the first array.
            grads = [self._gradient(*pair) for pair in enumerate(lists[1])] if lists[1:] else []
            footprints = (
                grads if number == 1 else list(map(self._footprint, items))
                for number, items in enumerate(lists)
            )
            accepted = self._rebind(*footprints)
        except (TypeError, ValueError, RuntimeError):  # validation will say what is wrong
            accepted = False
        if not accepted:
            self.borrowed = []
            return False
        ordinal = self._memory.ordinal
        self._expects_tensors = not self._sparse and list(self._origins) == [TORCH]
        streams = (x.stream(ordinal) if isinstance(x, Library) else x for x in self._origins)
        self.streams = list(dict.fromkeys(filter(None, streams)))
        return True

    def _footprint(self, item: Any) -> Any:
        if item is None:
            return None
        kind: Any = type(item)
        library = library_of(kind)
        if library is None:
            view = self._view(item)
            self._origins[view.stream] = None
            if view.borrowed:
                self.borrowed.append(view)
            return view.footprint
        self._origins[library], key = None, library.identify(item)
        footprint = self._footprints.get(key)
        if footprint is None:
            footprint = self._footprints[key] = self._view(item).footprint
        return footprint

    def _view(self, item: Any) -> DeviceArray:
        view = view_of(item, "an array")
        if not isinstance(view, DeviceArray) or view.memory is not self._memory:
            raise ValueError("it is not on this device")
        return view

    def _gradient(self, index: int, grad: Any) -> Any:
        if grad is None or index not in self._sparse:
            return self._footprint(grad)
        if not isinstance(grad, Rows):
            raise TypeError("it was Rows")
        table_rows, most_rows = self._sparse[index]
        rows = row_indices(grad.indices, table_rows, "indices")
        values = self._footprint(grad.values)
        if values is None or values.shape[: rows.ndim] != rows.shape or rows.size > most_rows:
            raise ValueError("its values do not match its rows, or they are too many")
        self._table.set_rows(index, rows.reshape(-1))
        return values.reshape((rows.size, *values.shape[rows.ndim :]), copy=False)
