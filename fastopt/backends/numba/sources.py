"""What a step works out about gradients that are not dense, before it writes anything."""

from typing import Any

import numpy as np
from numba import types

from .native import inlined, libc, pointer
from .panels import panel_bytes
from .primitives import record, u64
from .records import JOB, SPAN
from .runs import memset

_malloc = libc("malloc", 1, types.int64)


@inlined
def _has_rows(p: Any) -> bool:
    return p.sparse and p.grad != 0 and p.size > 0


@inlined
def _table_bits(rows: int) -> int:
    """A hash table this empty rarely probes twice, which keeps its branches predictable."""
    bits = 3
    while 1 << bits <= 4 * rows:
        bits += 1
    return bits


@inlined
def _chain_duplicates(p: Any, table_at: int) -> None:
    """List each distinct row's first position, and link each position to the row's next one."""
    bits, distinct = _table_bits(p.row_count), 0
    memset(table_at, -1, 4 << bits)
    memset(p.next, 0, 4 * p.row_count)
    rows, table = pointer(p.rows, np.int64), pointer(table_at, np.int32)
    first, following = pointer(p.first, np.int32), pointer(p.next, np.int32)
    for position in range(p.row_count):
        row = rows[position]
        slot = np.int64(u64(row) * u64(0x9E3779B97F4A7C15) >> u64(64 - bits))
        while table[slot] >= 0 and rows[table[slot]] != row:
            slot = (slot + 1) & ((1 << bits) - 1)
        if table[slot] < 0:
            first[distinct] = position
            distinct += 1
        else:
            following[table[slot]] = position
        table[slot] = position  # the end of this row's chain
    p.distinct = distinct


@inlined
def _number_bags(p: Any) -> None:
    bag, offsets = pointer(p.bag, np.int32), pointer(p.offsets, np.int64)
    for b in range(p.bag_count):
        for position in range(offsets[b], offsets[b + 1]):
            bag[position] = b


@inlined
def _list_mask(p: Any) -> None:
    """List the rows where the mask is true, with no branch, since a mask is hard to predict."""
    first, mask, count = pointer(p.first, np.int32), pointer(p.mask, np.uint8), 0
    for row in range(p.size // p.row_width):
        first[count] = row
        count += mask[row] != 0
    p.distinct, p.next = count, 0


@inlined
def _list_bytes(p: Any) -> int:
    """For the int32 arrays `first`, `next` and `bag`. A mask needs only `first`."""
    return 4 * (p.size // p.row_width) if p.mask else 12 * p.row_count


def open_sources(job_at: int) -> int:
    """List sparse rows, and make room for panels. Returns memory to free, or 0 if it got none."""
    job, total, most = record(job_at, JOB), 0, 0
    job.panel_bytes = 0
    for i in range(job.count):
        p = record(job.spans, SPAN, i)
        if _has_rows(p):
            total, most = total + _list_bytes(p), max(most, p.row_count)
        elif p.left:
            job.panel_bytes = max(job.panel_bytes, panel_bytes(p))
    # The hash table and the panels share memory, since all rows are listed before any pass.
    shared = max(4 << _table_bits(most), job.threads * job.panel_bytes + 64)
    memory = _malloc(shared + total) if most < 2**31 else 0
    job.panels, positions = memory + 63 & -64, memory + shared
    for i in range(job.count if memory else 0):
        p = record(job.spans, SPAN, i)
        if not _has_rows(p):
            continue
        p.first, p.next, p.bag = positions, positions + 4 * p.row_count, positions + 8 * p.row_count
        positions += _list_bytes(p)
        if p.mask:
            _list_mask(p)
        else:
            _chain_duplicates(p, memory)
        if p.offsets:
            _number_bags(p)
    return memory
