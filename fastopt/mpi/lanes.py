"""Which elements each rank updates, and how they travel.

The parameters of one dtype stand end to end, each in C order, and are cut into one share per rank.
Those that may not be cut are dealt out first.
Shares travel in rounds, through a buffer whose size does not grow with the model.
"""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from mpi4py import MPI

from fastopt.formats.dtypes import wide_dtype

ROUND_ELEMENTS = 2**18  # of each rank's share
WHOLE = 0  # the unit of a parameter that may not be cut


class Run(NamedTuple):
    """Consecutive elements of one parameter, and their place in a round's buffer."""

    param: int
    elements: slice
    place: slice


class Round(NamedTuple):
    counts: list[int]  # by rank
    runs: list[list[Run]]


def _owners(sizes: Mapping[int, int], ranks: int) -> tuple[dict[int, int], list[int]]:
    """Give each parameter, the largest first, to the rank that has least. Returns the loads too."""
    owners, loads = {}, [0] * ranks
    for param in sorted(sizes, key=lambda param: -sizes[param]):
        owners[param] = loads.index(min(loads))
        loads[owners[param]] += sizes[param]
    return owners, loads


def _ends(total: int, loads: list[int]) -> list[int]:
    """Where to cut `total` further elements, so that they level the ranks' loads."""
    least = itertools.accumulate(sorted(loads))
    level = min((total + load) / count for count, load in enumerate(least, 1))
    ends = itertools.accumulate((max(level - load, 0) for load in loads[:-1]), initial=0)
    return [*(min(round(end), total) for end in ends), total]


def cut(sizes: Sequence[int], units: Sequence[int], ranks: int) -> list[list[range]]:
    """For each rank, its elements of each parameter. Every cut is at a multiple of the unit."""
    owners, loads = _owners({i: x for i, x in enumerate(sizes) if units[i] == WHOLE}, ranks)
    divisible = [0 if param in owners else size for param, size in enumerate(sizes)]
    starts = list(itertools.accumulate(divisible, initial=0))

    def nearest(param: int, rank: int, end: int) -> int:
        at, size, unit = end - starts[param], sizes[param], units[param]
        if param in owners:
            return size * (rank > owners[param])
        return size if at >= size else min(max((at + unit // 2) // unit * unit, 0), size)

    cuts = [
        [nearest(param, rank, end) for param in range(len(sizes))]
        for rank, end in enumerate(_ends(starts[-1], loads))
    ]
    return [list(map(range, first, last)) for first, last in itertools.pairwise(cuts)]


def _rounds(params: Sequence[int], shares: list[list[range]]) -> Iterator[Round]:
    def slices(share: list[range]) -> Iterator[list[tuple[int, range]]]:
        taken: list[tuple[int, range]] = []
        room = ROUND_ELEMENTS
        for param, rest in zip(params, share, strict=True):
            while rest:
                head, rest = rest[:room], rest[room:]
                taken.append((param, head))
                room -= len(head)
                if not room:
                    yield taken
                    taken, room = [], ROUND_ELEMENTS
        if taken:
            yield taken

    for by_rank in itertools.zip_longest(*map(slices, shares), fillvalue=()):
        runs: list[list[Run]] = [[] for _ in by_rank]
        at = 0
        for own, taken in zip(runs, by_rank, strict=True):
            for param, part in taken:
                own.append(Run(param, slice(part.start, part.stop), slice(at, at + len(part))))
                at += len(part)
        yield Round([sum(len(part) for _, part in taken) for taken in by_rank], runs)


class Lane:
    """The parameters of one dtype. `params` are their positions in the lists that methods take."""

    def __init__(
        self,
        comm: MPI.Intracomm,
        params: list[int],
        dtype: np.dtype,
        sizes: list[int],
        units: list[int],
    ) -> None:
        self._comm, self._wide = comm, wide_dtype(dtype)
        shares = cut(sizes, units, comm.size)
        self.own = dict(zip(params, shares[comm.rank], strict=True))
        self._rounds = list(_rounds(params, shares))
        self._buffer = np.empty(max((sum(x.counts) for x in self._rounds), default=0), self._wide)
        lengths = [len(part) for part in self.own.values()]
        self._mean = np.empty(sum(lengths), self._wide)
        # This rank's part of each parameter's mean gradient, which `scatter_mean` fills.
        self.means = dict(zip(params, np.split(self._mean, np.cumsum(lengths)[:-1]), strict=True))

    @np.errstate(all="ignore")
    def scatter_mean(self, grads: Sequence[np.ndarray | None]) -> None:
        """Average flat gradients over the ranks, in float32 or wider. None counts as zero."""
        comm, buffer, received = self._comm, self._buffer, 0
        share = self._wide.type(1 / comm.size)
        for counts, runs in self._rounds:
            for param, elements, place in itertools.chain.from_iterable(runs):
                if (grad := grads[param]) is None:
                    buffer[place] = 0
                else:
                    np.multiply(grad[elements], share, out=buffer[place])
            mine = self._mean[received : received + counts[comm.rank]]
            comm.Reduce_scatter(buffer[: sum(counts)], mine, counts)
            received += mine.size

    def gather(self, arrays: Sequence[np.ndarray], dtype: np.dtype) -> None:
        """Complete flat arrays of which every rank has filled its own share."""
        comm, buffer = self._comm, self._buffer.view(dtype)
        for counts, runs in self._rounds:
            for param, elements, place in runs[comm.rank]:
                buffer[place] = arrays[param][elements]
            nbytes = [count * dtype.itemsize for count in counts]
            comm.Allgatherv(MPI.IN_PLACE, [buffer.view(np.uint8), nbytes])
            for rank, others in enumerate(runs):
                for param, elements, place in others if rank != comm.rank else ():
                    arrays[param][elements] = buffer[place]

    def broadcast(self, arrays: Sequence[np.ndarray], dtype: np.dtype) -> None:
        """Give every rank the first rank's values."""
        buffer = self._buffer.view(dtype)
        for counts, runs in self._rounds:
            everything = list(itertools.chain.from_iterable(runs))
            for param, elements, place in everything:
                buffer[place] = arrays[param][elements]
            self._comm.Bcast(buffer[: sum(counts)].view(np.uint8))
            for param, elements, place in everything:
                arrays[param][elements] = buffer[place]
