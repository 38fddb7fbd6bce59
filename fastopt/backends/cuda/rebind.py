"""Points a plan's table at a later call's device arrays, if they are like those it was made for.

The host's glue does the judging. It reads torch's tensors itself, and other arrays as footprints.
"""

from collections.abc import Hashable, Sequence
from functools import partial
from math import inf
from typing import Any

from fastopt.arrays.gradients import Outer, Rows
from fastopt.arrays.overlap import Operand
from fastopt.arrays.sources import in_order, tidy
from fastopt.arrays.views import view_of
from fastopt.backends.binding import counts_of, expected_of
from fastopt.backends.spans import Span
from fastopt.backends.table import glue_entries, side_entries
from fastopt.system.extension import glue

from .device import DeviceArray, DeviceMemory
from .device.array import Footprint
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
        self._expected = expected_of(spans)
        self._most_rows = {
            index: _ROWS_GROWTH * max(span.source.indices.size, FEWEST_ROWS)
            for index, span in enumerate(spans)
            if isinstance(span.source, Rows)
        }
        self._uncopied = [x.span for x in operands if x.role == "copy" and x.array is None]
        factors = side_entries(table.spans, spans, only="left")
        found: Any = (*factors, *glue_entries(table.spans, spans, operands))
        entries = [(array.footprint, *rest) for array, *rest in found]
        self._rebind = partial(glue.rebind, glue.remember(entries, memory.ordinal, Footprint))
        self._expects_tensors = not self._expected
        self._footprints: dict[Hashable, Any] = {}  # allocators reuse their addresses
        self._most_footprints = _FOOTPRINTS_PER_OPERAND * len(operands)
        self._origins: dict[Library | int | None, None] = {}  # of a call's arrays, or their streams
        self.streams: Sequence[int] | None = None
        self.borrowed: list[DeviceArray] = []

    def __call__(self, *lists: list[Any]) -> bool:
        if self._uncopied and any(lists[2][index] is not None for index in self._uncopied):
            return False  # their kernels write no copy
        self.borrowed = []
        if self._expects_tensors and self._rebind([], *lists):
            self.streams = (TORCH.stream(self._memory.ordinal),)
            return True
        if len(self._footprints) > self._most_footprints:
            self._footprints.clear()
        self._origins.clear()
        try:
            # Gradients go first, since a step runs on the stream of the first array.
            factors, grads = self._gradients(lists[1]) if lists[1:] else ([], [])
            footprints = (
                grads if number == 1 else list(map(self._footprint, items))
                for number, items in enumerate(lists)
            )
            accepted = self._rebind(factors, *footprints)
        except (TypeError, ValueError, RuntimeError):  # validation will say what is wrong
            accepted = False
        if not accepted:
            self.borrowed = []
            return False
        ordinal = self._memory.ordinal
        self._expects_tensors = not self._expected and list(self._origins) == [TORCH]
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

    def _gradients(self, grads: list[Any]) -> tuple[list[Any], list[Any]]:
        """The footprints of the outer products' left factors, and those of all the values."""
        factors, values = [], list(grads)
        for index, (kind, names, shape, order, _) in self._expected.items():
            if (grad := grads[index]) is None:
                factors += [None] * (kind is Outer)
                continue
            if type(grad) is not kind:
                raise TypeError("it has another form")
            source = in_order(tidy(grad, shape, "a parameter"), order)
            if (*source.sides(),) != names or counts_of(source)[0] > self._most_rows.get(
                index, inf
            ):
                raise ValueError("it has other sides, or too many rows")
            self._table.set_source(index, source)
            values[index] = source.values
            if isinstance(source, Outer):
                factors.append(source.left)
        return list(map(self._footprint, factors)), list(map(self._footprint, values))
