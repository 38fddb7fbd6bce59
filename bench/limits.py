"""Shows whether memory or instructions bound the cases that miss: python -m bench.limits

Each step runs on one thread: on the benchmark's data, and on so little that it stays in the core's
own cache. If the two take as long for each weight, faster memory would not help. A step on next to
no data gives the fixed cost, which is subtracted from both.
"""

import ctypes
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from fastopt import rules
from fastopt.backends import c

from . import forms, sparse
from .floors import compiled
from .sweep import FORMATS, medians
from .work import Work, ours

Step = Callable[[], Any]
# A title, a function from a size to a step, and three sizes: in memory, in the cache, and tiny.
Entry = tuple[str, Callable[[int], Step], tuple[int, int, int]]
WEIGHTS, ROWS, WIDTH = (2**24, 2**15, 2**9), (8192, 512, 1), 512


class _Shuffled(sparse.Lookups):
    def batches(self) -> np.ndarray:
        rng = np.random.default_rng(2)
        return np.array([rng.permutation(self.touched) for _ in range(sparse.BATCHES)])


def _dense(storage: str, backend: str, size: int) -> Step:
    return ours(Work(rules.AdamW(), [size], *FORMATS[storage]), backend=backend, threads=1).step


def _outer(batch: int, size: int) -> Step:
    return forms.outer(forms.Product(batch, (size // WIDTH, WIDTH)), threads=1).step


def _rows(rule: rules.Rule, width: int, count: int) -> Step:
    work = sparse.Lookups(rule, width=width) if count == ROWS[0] else _Shuffled(rule, count, width)
    return sparse.ours(replace(work, touched=count), threads=1).step


def entries() -> Iterator[Entry]:
    for backend in ("c", "numba"):
        for storage in ("float32", "bfloat16", "compact"):
            yield f"a weight, {storage}, {backend}", partial(_dense, storage, backend), WEIGHTS
    for batch in (1, 32):
        yield f"a weight, Outer of {batch}", partial(_outer, batch), WEIGHTS
    rowwise = rules.Adagrad(rowwise=True)
    for rule, width in ((rowwise, 8), (rowwise, 64), (rules.Adam(), 64)):
        yield f"a row of {width}, {rule.name}", partial(_rows, rule, width), ROWS


def _least_disturbed(steps: list[Step]) -> np.ndarray:
    return np.min([medians(steps) for _ in range(20)], axis=0)


def main() -> None:
    print(f"{c.describe()}\n{'Nanoseconds for':36}{'memory':>8}{'cache':>8}")
    (roots,) = _least_disturbed([partial(compiled("floor.c").floor_roots, ctypes.c_int64(2**20))])
    print(f"{'a root and a division alone':36}{roots / 2**20 * 1e9:16.2f}")
    for title, make, sizes in entries():
        *seconds, fixed = _least_disturbed(list(map(make, sizes)))
        each = (np.array(seconds) - fixed) / (np.array(sizes[:2]) - sizes[2]) * 1e9
        print(f"{title:36}{each[0]:8.2f}{each[1]:8.2f}", flush=True)


if __name__ == "__main__":
    main()
