"""A plan's span table on the device, with the host's copy from which it is refreshed."""

from collections.abc import Sequence

import numpy as np

from fastopt.arrays.gradients import Masked, Outer, Rows, Source
from fastopt.arrays.sources import terms_of
from fastopt.backends.binding import counts_of
from fastopt.backends.spans import RULE, Span
from fastopt.backends.table import PARAM, build_table

from .device import DeviceArray, DeviceMemory
from .records import HEADER


def _row_lists(source: Rows | Masked) -> tuple[int, np.ndarray, np.ndarray | None]:
    """How many distinct rows there are, and the three lists and weights of records.py."""
    rows, values = terms_of(source)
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
    lists = np.concatenate([ordered[edges[:-1]], edges, values[positions]])
    weights = source.sides().get("row_weights")
    return edges.size - 1, lists, None if weights is None else weights[positions]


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
        self._new_rows: dict[int, tuple[int, np.ndarray, np.ndarray | None]] = {}
        self._row_lists: dict[int, DeviceArray] = {}

        self.header = self._host[: HEADER.itemsize].view(HEADER)[0]
        self.header["spans"] = self.address + self._rules.stop
        self.spans = self._host[self._rules.stop :].view(PARAM)
        self.spans[:] = build_table(spans)
        rule_at = {key: self._rules.start + n * RULE.itemsize for n, key in enumerate(groups)}
        self.rule_offsets = rule_at  # by the id of their group
        self.spans["rule"] = [self.address + rule_at[id(span.group)] for span in spans]
        for index, span in enumerate(spans):
            if span.source:
                self.set_source(index, span.source)

    def set_source(self, index: int, source: Source) -> None:
        """Take its counts, and the sides that are on the host."""
        self.spans["row_count"][index], self.spans["bag_count"][index] = counts_of(source)
        if not isinstance(source, Outer):
            self._new_rows[index] = _row_lists(source)

    def upload(self) -> None:
        """Call this inside `queue.on`."""
        while self._new_rows:
            index, (count, lists, weights) = self._new_rows.popitem()
            self.spans["row_count"][index] = count
            if index not in self._row_lists or self._row_lists[index].size < 2 * lists.size:
                self._row_lists[index] = self._memory.empty((4 * lists.size,), lists.dtype)
            self.spans["rows"][index] = address = self._row_lists[index].address
            self._memory.queue.upload(address, lists.ctypes.data, lists.nbytes)
            if weights is not None and weights.size:
                self.spans["row_weights"][index] = address = address + lists.nbytes
                self._memory.queue.upload(address, weights.ctypes.data, weights.nbytes)
        self._bytes[self._rules] = b"".join(self._records)
        if self._bytes != self._uploaded:
            # Often only a rate or an option has changed, and those come first.
            head = self._rules.stop
            has_same_spans = self._bytes.endswith(memoryview(self._uploaded)[head:])
            stale = head if has_same_spans else len(self._bytes)
            self._memory.queue.upload(self.address, self._source, stale)
            self._uploaded[:] = self._bytes
