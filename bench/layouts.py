"""Times inputs that kernels cannot use as they are, and installs with no compiler.

    python -m bench.layouts

The tensors are so small that a step's time is Python's, and it is given for each tensor.
"""

import subprocess
import sys
import timeit
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

if "--no-compiler" in sys.argv:
    sys.modules["fastopt._fastopt_c"] = sys.modules["fastopt._glue"] = None  # type: ignore

import numpy as np
import torch

import fastopt

from .work import random_array

TENSORS, SHAPE = 50, (5, 7)


def _arrays(shape: tuple[int, int] = SHAPE) -> list[np.ndarray]:
    return [random_array(shape, 0) for _ in range(TENSORS)]


def _through_torch(weights: list[np.ndarray]) -> Callable[[], Any]:
    params = list(map(torch.from_numpy, weights))
    for param, grad in zip(params, _arrays(), strict=True):
        param.grad = torch.from_numpy(grad)
    return fastopt.torch.AdamW(params).step


def _through_update(weights: list[np.ndarray]) -> Callable[[], Any]:
    rule = fastopt.rules.AdamW()
    return partial(fastopt.update, rule, weights, _arrays(), list(map(rule.init, weights)), step=9)


def entries() -> Iterator[tuple[str, Callable[[], Any]]]:
    def sliced() -> list[np.ndarray]:
        return [x[:, ::2] for x in _arrays((5, 14))]

    for name, weights in {"dense": _arrays, "sliced": sliced}.items():
        yield f"{name} weights", partial(fastopt.AdamW(weights()).step, _arrays())
        yield f"{name} weights, update", _through_update(weights())
        yield f"{name} weights, fastopt.torch", _through_torch(weights())
    columns = list(random_array((35, TENSORS), 0).T)
    yield "columns of one matrix", partial(fastopt.AdamW(columns).step, [x + 1 for x in columns])
    yield "sliced gradients", partial(fastopt.AdamW(_arrays()).step, sliced())
    yield (
        "gradients as lists",
        partial(fastopt.AdamW(_arrays()).step, [x.tolist() for x in sliced()]),
    )


def microseconds(step: Callable[[], Any], repeat: int) -> float:
    step()
    return float(np.median(timeit.repeat(step, number=1, repeat=repeat))) * 1e6


def main() -> None:
    for title, step in entries():
        print(f"{microseconds(step, 200) / TENSORS:8.1f} µs  {title}", flush=True)
    if "--no-compiler" in sys.argv:
        return
    rng, table = np.random.default_rng(0), random_array((1_000_000, 32), 0)
    tables = {"in C order": table, "in Fortran order": np.asfortranarray(table)}
    for title, weights in {**tables, "as half of the columns": table[:, :16]}.items():
        rows = fastopt.Rows(rng.integers(len(table), size=256), weights[:256].copy())
        step = partial(fastopt.Adam(weights).step, rows)
        print(f"{microseconds(step, 9):8.0f} µs  256 rows of a table of 1M, {title}")
    print("\nWith no compiler:", flush=True)
    subprocess.run([sys.executable, "-m", "bench.layouts", "--no-compiler"], check=True)


if __name__ == "__main__":
    main()
