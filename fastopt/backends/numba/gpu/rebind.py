"""Points a plan's table at a later call's device arrays, if they are like those it was made for."""

from collections.abc import Hashable, Sequence
from itertools import compress, count, repeat
from operator import is_not, ne
from typing import Any, NamedTuple

import numpy as np

from .... import arrays
from ....device import DeviceArray, DeviceMemory
from ....device.array import NOWHERE
from ....device.foreign import Survey, surveyor
from ....rows import Rows, row_indices
from ....spans import Operand, Span
from ...table import field_offset
from .launches import FEWEST_ROWS
from .records import SPAN_BYTES
from .table import Table

_ROWS_GROWTH = 4  # a sparse span's blocks suit up to this many times the rows that they were for
_UNFIT = (TypeError, ValueError, RuntimeError)  # validation will say what is wrong, and where


class _Sparse(NamedTuple):
    table_shape: tuple[int, ...]
    dtype: np.dtype
    most_rows: int


def _geometry(array: DeviceArray) -> Hashable:
    strides = (stride for stride, n in zip(array.strides, array.shape, strict=True) if n > 1)
    return array.dtype, array.shape, *strides


class Rebinder:
    """Keeps no array alive. After a call, `streams` and `borrowed` describe that call's arrays."""

    def __init__(
        self, table: Table, memory: DeviceMemory, spans: Sequence[Span], operands: Sequence[Operand]
    ) -> None:
        self._table, self._memory = table, memory
        likes = [operands[x.span].array if x.array is None else x.array for x in operands]
        self._geometries = list(map(_geometry, likes))  # type: ignore[arg-type]
        self._nbytes = np.array([x.nbytes for x in likes])  # type: ignore[union-attr]
        self._misalignment = np.array([x.dtype.itemsize - 1 for x in likes])  # type: ignore[union-attr]
        self._written = np.array([x.written for x in operands])
        self._optional = np.array([x.role in ("grad", "copy") for x in operands])
        self._sparse: dict[int, _Sparse] = {}
        for number, (index, role, _, array, _) in enumerate(operands):
            rows = spans[index].rows
            if role == "copy" and array is None:  # then its kernel writes none
                self._geometries[number] = None
            elif role == "grad" and rows is not None:
                most = _ROWS_GROWTH * max(rows.size, FEWEST_ROWS)
                self._sparse[index] = _Sparse(operands[index].array.shape, array.dtype, most)  # type: ignore[union-attr]
        self._words = table.spans.view(np.int64)
        offsets = [x.span * SPAN_BYTES + field_offset(spans[x.span], x.role) for x in operands]
        self._slots = np.array(offsets) // 8
        self._addresses = self._words[self._slots]
        self._forms: list[Hashable] = [None] * len(operands)  # last found to fit each operand
        self._seen: dict[int, tuple[Any, ...]] = {}  # by a list's first operand
        self._checked = False
        self.streams: tuple[int, ...] = ()
        self.borrowed: list[DeviceArray] = []

    def __call__(self, *lists: list[Any]) -> bool:
        try:
            if self._bind(lists):
                return True
        except _UNFIT:
            pass
        self._seen.clear()
        self._checked, self.borrowed = False, []
        return False

    def _bind(self, lists: Sequence[list[Any]]) -> bool:
        start, streams, self.borrowed = 0, (), []  # type: int, tuple[int, ...], list[DeviceArray]
        for number, items in enumerate(lists):
            if start + len(items) > len(self._slots):
                return False
            if items:
                with_rows = number == 1 and self._sparse
                found = (self._bind_gradients if with_rows else self._bind_list)(start, items)
                if found is None:
                    return False
                streams = (*found.streams, *streams) if number == 1 else (*streams, *found.streams)
                self.borrowed += found.borrowed
                start += len(items)
        self.streams = tuple(dict.fromkeys(streams))
        if not self._checked:
            if not self._are_apart():
                return False
            self._words[self._slots] = self._addresses
            self._table.touch_spans()
            self._checked = True
        return True

    def _bind_list(self, start: int, items: list[Any]) -> Survey | None:
        kinds, stop = frozenset(map(type, items)), start + len(items)
        numbers: Any = range(start, stop)
        if type(None) in kinds:
            present = list(map(is_not, items, repeat(None)))
            if not (self._optional[start:stop] | present).all():
                return None
            numbers, items = list(compress(numbers, present)), list(compress(items, present))
            kinds -= {type(None)}
        found = surveyor(kinds)(items, self._memory)
        seen_numbers, seen_forms, seen_addresses = self._seen.get(start, (None,) * 3)
        same_operands = numbers == seen_numbers
        if not (same_operands and found.forms == seen_forms):
            known = map(self._forms.__getitem__, numbers)
            for i in list(compress(count(), map(ne, found.forms, known))):
                if not self._fits(numbers[i], items[i]):
                    return None
                self._forms[numbers[i]] = found.forms[i]
        if not (same_operands and found.addresses == seen_addresses):
            where = numbers if isinstance(numbers, list) else slice(start, stop)
            addresses = np.where(self._nbytes[where], np.array(found.addresses, np.int64), NOWHERE)
            if not addresses.all() or (addresses & self._misalignment[where]).any():
                return None
            self._addresses[start:stop] = 0
            self._addresses[where] = addresses
            self._checked = False
        self._seen[start] = numbers, found.forms, found.addresses
        return found

    def _view(self, number: int, source: Any) -> DeviceArray | None:
        view = (arrays.writable if self._written[number] else arrays.view_of)(source, "an array")
        return view if isinstance(view, DeviceArray) and view.memory is self._memory else None

    def _fits(self, number: int, source: Any) -> bool:
        view = self._view(number, source)
        return view is not None and _geometry(view) == self._geometries[number]

    def _bind_gradients(self, start: int, grads: list[Any]) -> Survey | None:
        found = self._bind_list(
            start, [None if i in self._sparse else x for i, x in enumerate(grads)]
        )
        if found is None:
            return None
        self._checked, views = False, []
        for index, (table_shape, dtype, most_rows) in self._sparse.items():
            number, grad = start + index, grads[index]
            self._addresses[number] = 0
            if grad is None:
                continue
            values = self._view(number, grad.values) if isinstance(grad, Rows) else None
            if values is None or values.dtype != dtype or not values.footprint.flags.c_contiguous:
                return None
            rows = row_indices(grad.indices, table_shape[0], "indices")
            if values.shape != (*rows.shape, *table_shape[1:]) or rows.size > most_rows:
                return None
            self._addresses[number], self._nbytes[number] = values.address, values.nbytes
            self._table.set_rows(index, rows.reshape(-1))
            views.append(values)
        streams = (*(x.stream for x in views if x.stream is not None), *found.streams)
        borrowed = [*found.borrowed, *(x for x in views if x.borrowed)]
        return found._replace(streams=streams, borrowed=borrowed)

    def _are_apart(self) -> bool:
        """Whether nothing that is written shares a byte with another array."""
        used = (self._addresses != 0) & (self._nbytes != 0)
        starts, ends = self._addresses, self._addresses + self._nbytes
        written, read = used & self._written, used & ~self._written
        # Ranges are disjoint exactly when their sorted starts and ends alternate.
        lows, highs = np.sort(starts[written]), np.sort(ends[written])
        if (lows[1:] < highs[:-1]).any():
            return False
        return bool(
            (lows.searchsorted(ends[read]) == highs.searchsorted(starts[read], "right")).all()
        )
