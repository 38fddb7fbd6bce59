"""Cases 24 and 26, and the cost of growing a mapped table: `python -m bench.owned_state`."""

import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

import fastopt
from fastopt import backends
from fastopt.system import threads

from .work import random_array

TURNS = 7


def timed(work: Callable[[], Any]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def medians(*contenders: Callable[[], float]) -> list[float]:
    """Of the seconds that each returns, taking turns. The first turn warms up."""
    turns = [[contender() for contender in contenders] for _ in range(TURNS + 1)]
    return np.median(turns[1:], axis=0).tolist()


def buckets(count: int = 500, size: int = 4096) -> str:
    grads = {f"w{i}": random_array(size, 1) for i in range(count)}
    whole, split = (fastopt.AdamW({x: random_array(size, 0) for x in grads}) for _ in range(2))
    parts = [{name: grad} for name, grad in grads.items()]

    def in_buckets() -> None:
        with split.begin_step() as step:
            for part in parts:
                step.update(part)

    def best_of_three(work: Callable[[], Any]) -> Callable[[], float]:
        return lambda: min(timed(work) for _ in range(3))

    one, many = medians(best_of_three(lambda: whole.step(grads)), best_of_three(in_buckets))
    np.testing.assert_equal(split.params, whole.params)
    return (
        f"24. {count} buckets of one tensor of {size}: {many / count * 1e6:.2g} µs each, in all "
        f"{many / one:.2g} whole steps of {one * 1e3:.2g} ms (target: at most 8)"
    )


def background_save(folder: Path, rows: int = 1_000_000) -> str:
    table, path = random_array((rows, 32), 0), folder / "run.safetensors"
    opt = fastopt.Adagrad(table)
    grad = fastopt.Rows(np.arange(256) * (rows // 256), random_array((256, 32), 1))
    opt.prepare(grad)
    longest = []

    def stall() -> float:
        start, future = time.perf_counter(), opt.save(path, wait=False)
        seconds, steps = time.perf_counter() - start, [0.0]
        while not future.done():
            steps.append(timed(lambda: opt.step(grad)))
        future.result()
        longest.append(max(steps))
        return seconds

    blocking, stalled = medians(lambda: timed(lambda: opt.save(path)), stall)
    return (
        f"26. Saving {path.stat().st_size / 2**20:.0f} MB stops steps for {stalled * 1e3:.3g} ms "
        f"with wait=False, {stalled / blocking:.2f} of the blocking {blocking * 1e3:.3g} ms "
        f"(target: at most 0.2); the longest step meanwhile takes {np.median(longest) * 1e3:.2g} ms"
    )


def growth(folder: Path, rows: int = 4_000_000) -> str:
    table = np.memmap(folder / "table", np.float32, "w+", shape=(2 * rows, 16))
    allocate = fastopt.mapped(folder / "state")
    opt = fastopt.Adagrad(table[:rows], initial_accumulator_value=0.1, allocate=allocate)

    def add_rows() -> float:
        return timed(lambda: opt.replace(0, table[: len(opt.params) + rows // 100]))

    (grown,) = medians(add_rows)
    backwards = np.arange(len(opt.params))[::-1]
    rewritten = timed(lambda: opt.replace(0, opt.params, backwards))
    return (
        f"Growing a mapped table of {rows} rows by 1% takes {grown * 1e3:.3g} ms, "
        f"and reordering it {rewritten * 1e3:.3g} ms"
    )


def main() -> None:
    print(f"{threads.limit} threads, {backends.load('c').describe()}")
    print(buckets())
    with tempfile.TemporaryDirectory() as folder:
        print(background_save(Path(folder)))
        print(growth(Path(folder)))


if __name__ == "__main__":
    main()
