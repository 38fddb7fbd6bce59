"""Keeps ranks in step: what fails on one fails on all, so that none waits for it."""

import pickle
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from mpi4py import MPI


def _portable(error: Exception) -> Exception:
    try:
        return pickle.loads(pickle.dumps(error))
    except Exception:  # such as a schedule's, of a class defined inside a function
        return RuntimeError(f"{type(error).__name__}: {error}")


def on_all_ranks[T](comm: MPI.Intracomm, work: Callable[[], T]) -> list[T]:
    """Every rank's result of `work`. If it raises on any, all raise the first such rank's error."""
    result, error = None, None
    try:
        result = work()
    except Exception as caught:
        error = caught
    outcomes = comm.allgather((result, None if error is None else _portable(error)))
    for rank, (_, failure) in enumerate(outcomes):
        if failure is not None:
            failure = error if error is not None and rank == comm.rank else failure
            failure.add_note(f"(raised on rank {rank})")
            raise failure
    return [result for result, _ in outcomes]


def require_equal(by_rank: Sequence[Mapping[str, Any]]) -> None:
    first = by_rank[0]
    for rank, own in enumerate(by_rank):
        for what in first if own != first else ():
            if own.get(what) != first[what]:
                raise ValueError(
                    f"ranks 0 and {rank} differ in {what}: {first[what]!r} and {own.get(what)!r}"
                )
