"""A plan's span table on the device, with the host's copy from which it is refreshed."""

from collections.abc import Sequence

import numpy as np

from fastopt.backends.spans import RULE, Span
from fastopt.backends.table import PARAM, build_table

from .device import DeviceArray, DeviceMemory
from .records import HEADER


def _row_lists(rows: np.ndarray) -> tuple[int, np.ndarray]:
    """How many distinct rows there are, and the three lists that records.py describes."""
    bits = rows.size.bit_length()
    if int(rows.max(initial=0)).bit_length() + bits < 64:  # several times faster than a stable sort
        keys = rows << bits | np.arange(rows.size)
        keys.sort()
        ordered, positions = keys >> bits, keys & (1 << bits) - 1
    else:
        positions = np.argsort(rows, kind="stable")
        ordered = rows[positions]
    is_edge = np.ones(rows.size + 1, bool)
    np.not_equal(ordered[1:], ordered[:-1], out=is_edge[1:-1])
    (edges,) = is_edge.nonzero()
    return edges.size - 1, np.concatenate([ordered[edges[:-1]], edges, positions])


class Table:
    """The header, the groups' rules and the spans in one buffer, uploaded when it has changed."""

    def __init__(self, spans: Sequence[Span], memory: DeviceMemory) -> None:
        self._memory = memory
        groups = {id(span.group): span.group for span in spans}
        self._records = [group.record.data for group in groups.values()]
        self._rules = slice(HEADER.itemsize, HEADER.itemsize + len(groups) * RULE.itemsize)
        self._bytes = bytearray(self._rules.stop + len(spans) * PARAM.itemsize)
        self._host = np.frombuffer(self._bytes, np.uint8)
        self.on_device = memory.empty(self._host.shape, self._host.dtype)
        self._source, self.address = self._host.ctypes.data, self.on_device.address
        self._uploaded = bytearray(len(self._bytes))  # no span is all zeros
        self._new_rows = {i: x.rows for i, x in enumerate(spans) if x.rows is not None}
        self._row_lists: dict[int, DeviceArray] = {}

        self.header = self._host[: HEADER.itemsize].view(HEADER)[0]
        self.header["spans"] = self.address + self._rules.stop
        self.spans = self._host[self._rules.stop :].view(PARAM)
        self.spans[:] = build_table(spans)
        rule_at = {key: self._rules.start + n * RULE.itemsize for n, key in enumerate(groups)}
        self.rule_offsets = rule_at  # by the id of their group
        self.spans["rule"] = [self.address + rule_at[id(span.group)] for span in spans]

    def set_rows(self, index: int, rows: np.ndarray) -> None:
        self._new_rows[index] = rows

    def upload(self) -> None:
        """Call this inside `queue.on`."""
        while self._new_rows:
            index, rows = self._new_rows.popitem()
            self.spans["row_count"][index], lists = _row_lists(rows)
            if index not in self._row_lists or self._row_lists[index].size < lists.size:
                self._row_lists[index] = self._memory.empty((2 * lists.size,), lists.dtype)
            self.spans["rows"][index] = address = self._row_lists[index].address
            self._memory.queue.upload(address, lists.ctypes.data, lists.nbytes)
        self._bytes[self._rules] = b"".join(self._records)
        if self._bytes != self._uploaded:
            # Often only a rate or an option has changed, and those come first.
            head = self._rules.stop
            has_same_spans = self._bytes.endswith(memoryview(self._uploaded)[head:])
            stale = head if has_same_spans else len(self._bytes)
            self._memory.queue.upload(self.address, self._source, stale)
            self._uploaded[:] = self._bytes
