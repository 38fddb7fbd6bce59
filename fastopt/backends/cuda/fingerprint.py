"""A 64-bit hash of each of some stretches of device memory, to learn whether they were written."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from fastopt.backends.numba.primitives import minimum, scalar

from .access import ALIGNMENT, access, atomic_add, word
from .device import DeviceMemory
from .threads import WARP, block, team_sum, thread

_UNIT, _WORD = np.dtype(np.int16), np.dtype(np.int64)
_WIDTH = ALIGNMENT // _UNIT.itemsize
_SHARE = 1 << 16  # units for each block
_ODD = np.int64(0x2545F4914F6CDD1D)

# Each block has four words: its stretch's address and length, its first unit, and where to add.
_ADDRESS, _LENGTH, _FIRST, _SUM = range(4)


@scalar
def _mixed(x: np.int64, low: int, high: int) -> np.int64:
    """One to one in each argument, and far from linear, so that changes do not cancel in a sum."""
    x = (x ^ np.int64(low) ^ np.int64(high) << 16) * _ODD
    return x ^ x >> 32 & 0xFFFFFFFF


def fingerprint_kernel(threads: int) -> Callable[..., None]:
    load = access(_UNIT, _WIDTH).load

    def fingerprint(blocks: int) -> None:
        entry, total = blocks + 32 * block(), np.int64(0)
        address, first = word(entry, _ADDRESS), word(entry, _FIRST)
        end = minimum(first + _SHARE, word(entry, _LENGTH))
        for at in range(first + thread() * _WIDTH, end, threads * _WIDTH):
            is_wide = (address & ALIGNMENT - 1 == 0) & (at + _WIDTH <= end)
            x = load(address, (at, 1, end - at, is_wide))
            mixed = _mixed(_mixed(np.int64(at + 1) * _ODD, x[0], x[1]), x[2], x[3])
            total += _mixed(_mixed(mixed, x[4], x[5]), x[6], x[7]) * _ODD
        total = team_sum(total, WARP)
        if thread() & WARP - 1 == 0:
            atomic_add(word(entry, _SUM), total)

    return fingerprint


def fingerprints(
    memory: DeviceMemory, stretches: Sequence[tuple[int, int]], stream: int
) -> list[int]:
    """Each stretch is an address and an even number of bytes. This waits for `stream`."""
    queue, (addresses, sizes) = memory.queue, np.array(stretches, _WORD).T
    build = partial(fingerprint_kernel, queue.driver.threads)
    kernel = queue.kernel("fingerprint", "fingerprint", build, lasting=True)
    lengths = sizes // _UNIT.itemsize
    counts = np.maximum(-(-lengths // _SHARE), 1)
    with queue.on((stream,)):
        sums = memory.zeros(counts.shape, _WORD)
        targets = sums.address + _WORD.itemsize * np.arange(len(counts))
        rows = np.stack([addresses, lengths, counts - np.cumsum(counts), targets], 1)
        entries = np.repeat(rows, counts, 0)
        entries[:, _FIRST] = (entries[:, _FIRST] + np.arange(len(entries))) * _SHARE
        blocks = memory.upload(entries)
        queue.driver.launch(kernel, len(entries), (blocks.address,), stream)
        transfer = queue.fetch(sums.address, sums.nbytes)
    return np.frombuffer(transfer.result(), _WORD).tolist()
