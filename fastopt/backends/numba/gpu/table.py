"""A plan's span table on the device, with the host's copy from which it is refreshed."""

from collections.abc import Sequence

import numpy as np

from ....device import DeviceArray, DeviceMemory
from ....spans import RULE, Span
from ...table import build_table
from ..records import PARAM
from .records import HEADER


def _row_lists(rows: np.ndarray) -> tuple[int, np.ndarray]:
    """How many distinct rows there are, and the three lists that records.py describes."""
    bits = rows.size.bit_length()
    if int(rows.max(initial=0)).bit_length() + bits < 64:  # several times faster than a stable sort
        positions = np.sort(rows << bits | np.arange(rows.size)) & (1 << bits) - 1
    else:
        positions = np.argsort(rows, kind="stable")
    ordered = rows[positions]
    starts = np.flatnonzero(np.diff(ordered, prepend=-1))
    return starts.size, np.concatenate([ordered[starts], starts, [rows.size], positions])


class Table:
    """The header, the groups' rules and the spans, in one buffer. A step uploads what has changed."""

    def __init__(self, spans: Sequence[Span], memory: DeviceMemory) -> None:
        self._memory = memory
        groups = {id(span.group): span.group for span in spans}
        self._records = [group.record.data for group in groups.values()]
        self._rules = slice(HEADER.itemsize, HEADER.itemsize + len(groups) * RULE.itemsize)
        self._host = np.zeros(self._rules.stop + len(spans) * PARAM.itemsize, np.uint8)
        self._device = memory.empty(self._host.shape, self._host.dtype)
        self._source, self.address = self._host.ctypes.data, self._device.address
        self._uploaded_rules = b""
        self._stale = self._host.size  # leading bytes that the device lacks
        self._new_rows = {i: x.rows for i, x in enumerate(spans) if x.rows is not None}
        self._row_lists: dict[int, DeviceArray] = {}

        self.header = self._host[: HEADER.itemsize].view(HEADER)[0]
        self.header["spans"] = self.address + self._rules.stop
        self.spans = self._host[self._rules.stop :].view(PARAM)
        self.spans.view(np.uint8)[:] = build_table(spans).view(np.uint8)
        rule_at = {key: self._rules.start + n * RULE.itemsize for n, key in enumerate(groups)}
        self.spans["rule"] = [self.address + rule_at[id(span.group)] for span in spans]

    def touch_header(self) -> None:
        self._stale = max(self._stale, HEADER.itemsize)

    def touch_spans(self) -> None:
        self._stale = self._host.size

    def set_rows(self, index: int, rows: np.ndarray) -> None:
        self._new_rows[index] = rows

    def upload(self) -> None:
        """Within a turn of the device's queue."""
        while self._new_rows:
            index, rows = self._new_rows.popitem()
            self.spans["row_count"][index], lists = _row_lists(rows)
            if index not in self._row_lists or self._row_lists[index].size < lists.size:
                self._row_lists[index] = self._memory.empty((2 * lists.size,), lists.dtype)
            self.spans["rows"][index] = address = self._row_lists[index].address
            self._memory.queue.upload(address, lists.ctypes.data, lists.nbytes)
            self.touch_spans()
        rules = b"".join(self._records)
        if rules != self._uploaded_rules:
            self._host.data[self._rules] = self._uploaded_rules = rules
            self._stale = max(self._stale, self._rules.stop)
        if self._stale:
            self._memory.queue.upload(self.address, self._source, self._stale)
            self._stale = 0
