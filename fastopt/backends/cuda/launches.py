"""Sorts spans by the kernel that they need, and shares each one's work out among blocks."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from fastopt.arrays.gradients import Rows
from fastopt.backends.spans import Span
from fastopt.backends.sums import BAND_ROWS, CHUNK, SUM_COLUMNS, SUM_TENSORS, matrices_of
from fastopt.formats.dtypes import INT8_CODES

from . import sums
from .device import DeviceArray, DeviceMemory
from .measure import Measured, measure_kernel
from .records import NUMBER
from .threads import WARP
from .update import Kind, update_kernel


class Sharing(NamedTuple):
    """Enough blocks to fill the device evenly, but large enough to repay what each does once."""

    blocks_per_multiprocessor: int
    most_packs: int  # for each thread


# Small shares use memory best. With int8 state, arithmetic is the bound instead.
UPDATING, UPDATING_HALVES, UPDATING_INT8 = Sharing(16, 4), Sharing(16, 8), Sharing(16, 64)
MEASURING = Sharing(4, 256)
FEWEST_ROWS = 256  # that a sparse span's blocks are meant for, since later steps may bring more


class Launch(NamedTuple):
    kernel: Any
    count: int  # type: ignore[assignment]
    address: int
    blocks: DeviceArray


class _Extent(NamedTuple):
    """What `_blocks` needs to know of a span, without keeping the span's arrays alive."""

    index: int  # type: ignore[assignment]
    size: int
    row_width: int
    rows: int
    is_built_in: bool

    @staticmethod
    def of(index: int, span: Span) -> "_Extent":
        size, row_width = span.weights.size, max(span.row_width, 1)
        rows = size // row_width
        if isinstance(span.source, Rows):
            rows = min(rows, max(span.source.indices.size, FEWEST_ROWS))
        return _Extent(index, size, row_width, rows, span.group.rule.kind is not None)


def _sharing(kind: Kind | Measured) -> Sharing:
    if isinstance(kind, Measured):
        return MEASURING
    if any(dtype == INT8_CODES for dtype, _ in kind.states):
        return UPDATING_INT8
    return UPDATING_HALVES if kind.weights.itemsize == 2 else UPDATING


def _blocks(kind: Any, extents: list[_Extent], driver: Any) -> np.ndarray:
    """The four words of each block. Even an empty span has a block, which counts its step."""
    sharing = _sharing(kind)
    enough = sharing.blocks_per_multiprocessor * driver.multiprocessors
    indices, sizes, row_widths, rows, _ = np.array(extents, np.int64).T
    if kind.walks_rows:
        row_packs = (-(-row_widths // kind.width)).tolist()
        shares = np.array([min(1 << (n - 1).bit_length(), WARP) for n in row_packs])
        counts = np.clip(-(-shares * rows // driver.threads), 1, enough)
    else:
        tile = driver.threads * kind.width
        packs = int(np.clip(-(-sizes.sum() // (enough * tile)), 1, sharing.most_packs))
        share = tile << (packs - 1).bit_length()
        shares, counts = np.full(len(extents), share), np.maximum(-(-sizes // share), 1)
    return _entries(indices, counts, shares)


def _entries(indices: np.ndarray, counts: np.ndarray, shares: np.ndarray) -> np.ndarray:
    firsts = np.cumsum(counts) - counts
    blocks = np.repeat(np.stack([indices, -firsts, counts, shares], 1), counts, 0)
    blocks[:, NUMBER] += np.arange(len(blocks))
    return blocks


def planner(kinds: Any, spans: Sequence[Span], memory: DeviceMemory) -> Callable[[], list[Launch]]:
    """A function that compiles and returns the launches, for `Kind` or for `Measured`."""
    build: Any = measure_kernel if kinds is Measured else update_kernel
    by_kind: dict[Any, list[_Extent]] = defaultdict(list)
    for index, span in enumerate(spans):
        by_kind[kinds.of(span)].append(_Extent.of(index, span))

    def launch(kind: Any, extents: list[_Extent]) -> Launch:
        queue, driver = memory.queue, memory.queue.driver
        # A user's rule is not among the sources that the disk cache answers for.
        lasting = extents[0].is_built_in
        kernel = queue.kernel(kind, kind.name, partial(build, kind, driver.threads), lasting)
        blocks = memory.upload(_blocks(kind, extents, driver))
        return Launch(kernel, len(blocks), blocks.address, blocks)

    return lambda: [launch(*item) for item in by_kind.items()]


def summing(spans: Sequence[Span], memory: DeviceMemory) -> list[tuple[int, int, Launch]]:
    """The launches that come before the update, in order, each with its phase and its stage."""
    queue, threads = memory.queue, memory.queue.driver.threads
    by_kind: dict[Kind, list[tuple[int, ...]]] = defaultdict(list)
    for index, span in enumerate(spans):
        if span.sums is not None:
            by_kind[Kind.of(span)].append(
                (index, span.weights.size, *matrices_of(span.rule, span.shape))
            )
    launches = []
    for kind, extents in by_kind.items():
        build = partial(sums.sums_kernel, kind, threads)
        kernel = queue.kernel(("sums", kind), f"sums_{kind.name}", build, True)
        indices, sizes, matrices, rows, columns = np.array(extents, np.int64).T
        one = np.ones_like(sizes)
        stages = [
            (SUM_COLUMNS, sums.BANDS, matrices * -(-rows // BAND_ROWS)),
            (SUM_COLUMNS, sums.COLUMNS, -(-matrices * columns // threads)),
            (SUM_TENSORS, sums.FACTORS, one),
        ] * kind.is_factored
        stages += [(SUM_TENSORS, sums.CHUNKS, -(-sizes // CHUNK)), (SUM_TENSORS, sums.TOTALS, one)]
        for phase, stage, counts in stages:
            blocks = memory.upload(_entries(indices, np.maximum(counts, 1), one))
            launches.append((phase, stage, Launch(kernel, len(blocks), blocks.address, blocks)))
    return launches
