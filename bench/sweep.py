"""Times what the cases leave out, and ranks it by distance from the floor.

    python -m bench.sweep [formats] [interfaces] [sizes] [conditions] [start]

The floor here is the float32 AdamW floor loop on as many weights, scaled by the bytes that the step
must move. It takes turns with each entry, so that drift hits both.
"""

import itertools
import subprocess
import sys
import tempfile
import time
import timeit
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np

import fastopt
from fastopt import rules
from fastopt.backends import c
from fastopt.formats.dtypes import BFLOAT16

from . import sparse
from .work import Work, floor, ours

ADAMW, LARGE = rules.AdamW(), 24_000_017
FORMATS: dict[str, tuple[Any, dict[str, Any]]] = {
    "float32": (np.float32, {}),
    "float64": (np.float64, {}),
    "bfloat16": (BFLOAT16, {}),
    "float16": (np.float16, {}),
    "bfloat16 state": (np.float32, {"state_dtype": "bfloat16"}),
    "int8 state": (np.float32, {"state_dtype": "int8"}),
    "compact": (BFLOAT16, {"state_dtype": "int8", "master_weights": False}),
}
# GPT-2 small, and the convolutions and norms of a ResNet's last two stages.
GPT2 = [(50257, 768), (1024, 768)] + 12 * [
    (768, 2304),
    (2304,),
    (768, 768),
    (768, 3072),
    (3072,),
    (3072, 768),
    *[(768,)] * 6,
]
RESNET = [
    shape
    for n, repeats in ((256, 6), (512, 3))
    for shape in repeats
    * [(n, 4 * n, 1, 1), (n, n, 3, 3), (4 * n, n, 1, 1), *[(n,)] * 4, *[(4 * n,)] * 2]
]

Step = Callable[[], Any]
Entries = Iterator[tuple[str, Work, Step]]


def bytes_per_weight(work: Work) -> float:
    sample = np.zeros(1024, work.dtype)
    state = fastopt.Optimizer(sample, work.rule, **work.options).state_nbytes
    return (3 * sample.nbytes + 2 * state) / sample.size


def formats() -> Entries:
    every_rule = [rule() for rule in rules.BUILTIN if rule not in (rules.Adam, rules.Muon)] + [
        rules.SGD(momentum=0.9)
    ]
    for rule, (name, (dtype, options)), backend in itertools.product(
        every_rule, FORMATS.items(), ("c", "numba")
    ):
        if rule.states or not options:
            work = Work(rule, [LARGE], dtype, options)
            yield (
                f"{rule.name} ({len(rule.states)} states), {name}, {backend}",
                work,
                ours(work, backend=backend).step,
            )


def _through(interface: str, work: Work) -> Step:
    weights, grads = work.weights(), work.grads()
    if interface == "update":
        states = [work.rule.init(array) for array in weights]
        return lambda: fastopt.update(work.rule, weights, grads, states, step=9)
    if interface == "torch":
        import torch

        params = [torch.from_numpy(array) for array in weights]
        for param, grad in zip(params, grads, strict=True):
            param.grad = torch.from_numpy(grad)
        return fastopt.torch.Optimizer(params, work.rule).step
    if interface == "fresh gradients":
        opt, turns = fastopt.Optimizer(weights, work.rule), itertools.cycle([grads, work.grads()])
        return lambda: opt.step(next(turns))
    if interface == "buckets of bfloat16":
        opt, narrow = fastopt.Optimizer(weights, work.rule), [g.astype(BFLOAT16) for g in grads]
        buckets = [[g if i % 4 == k else None for i, g in enumerate(narrow)] for k in range(4)]

        def step() -> None:
            with opt.begin_step() as bucketed:
                for bucket in buckets:
                    bucketed.update(bucket)

        return step
    if interface == "a Fortran-ordered gradient":
        opt, mixed = fastopt.Optimizer(weights, work.rule), [*grads]
        mixed[2] = np.asfortranarray(grads[2])
        return lambda: opt.step(mixed)
    if interface == "scheduled":
        return ours(
            replace(work, rule=replace(work.rule, lr=fastopt.schedules.Cosine(1e-3, 0, 10**6)))
        ).step
    return ours(work, backend=interface).step


def interfaces() -> Entries:
    names = (
        "c",
        "numba",
        "update",
        "torch",
        "fresh gradients",
        "scheduled",
        "buckets of bfloat16",
        "a Fortran-ordered gradient",
    )
    models = {
        "GPT-2": GPT2,
        "ResNet": RESNET,
        "small network": [(64, 128), (128,), (128, 10), (10,)],
    }
    for (model, shapes), name in itertools.product(models.items(), names):
        yield f"{model}, {name}", Work(ADAMW, shapes), _through(name, Work(ADAMW, shapes))


def sizes() -> Entries:
    for size in (1, 17, 999, 12_345, 40_001, 333_333, 5_000_011, 500_000_003):
        for backend in ("c", "numba"):
            yield (
                f"{size:,} weights, {backend}",
                Work(ADAMW, [size]),
                ours(Work(ADAMW, [size]), backend=backend).step,
            )


def conditions() -> Entries:
    for name in ("float32", "bfloat16", "compact"):
        work = Work(ADAMW, [LARGE], *FORMATS[name])
        yield f"{name}, one thread (the floor has all)", work, ours(work, threads=1).step
        for isa in ("avx2", "baseline"):
            c.set_isa(isa)
            yield f"{name}, {isa}", work, ours(work).step
        c.set_isa(None)
    small = Work(ADAMW, [100_003])
    steps = itertools.cycle([ours(small).step for _ in range(200)])
    yield "100K weights, cold caches (the floor's are warm)", small, lambda: next(steps)()
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as neighbour:
        try:
            for work in (small, Work(ADAMW, [LARGE])):
                yield f"{work.size:,} weights, a busy neighbour", work, ours(work).step
        finally:
            neighbour.kill()


@cache
def floor_of(size: int) -> Step:
    return floor(Work(ADAMW, [size])).step


def medians(steps: list[Step]) -> list[float]:
    samples: list[list[float]] = [[] for _ in steps]
    for _ in range(4):
        for step, times in zip(steps, samples, strict=True):
            end = time.perf_counter() + 0.01
            while (begin := time.perf_counter()) < end:
                step()
                times.append(time.perf_counter() - begin)
    return [float(np.median(times)) for times in samples]


def start() -> None:
    """What a first step costs, and sparse steps' latency from the first on, after `prepare`."""
    code = """
import time, numpy as np
begin = time.perf_counter()
import fastopt
imported = time.perf_counter()
fastopt.AdamW(np.ones(1024, np.float32)).step(np.ones(1024, np.float32))
print(f"import {(imported - begin) * 1e3:.0f} ms, ", end="")
print(f"first step {(time.perf_counter() - imported) * 1e3:.1f} ms")
"""
    subprocess.run([sys.executable, "-c", code], check=True)
    with tempfile.TemporaryFile() as file:
        for rows, mapped in ((1_000_000, False), (10_000_000, False), (1_000_000, True)):
            work = sparse.Lookups(rules.Adagrad(rowwise=True), rows)
            table = work.table()
            if mapped:
                table, values = np.memmap(file, table.dtype, "w+", shape=table.shape), table
                table[...] = values
            step = sparse.ours(work, table).step
            times = np.array(timeit.repeat(step, number=1, repeat=1000)) * 1e6
            first, median, p99 = times[0], *np.percentile(times, [50, 99])
            kind = "memory-mapped " * mapped
            print(f"{rows:,} {kind}rows: first {first:.0f}, median {median:.0f}, p99 {p99:.0f} µs")


def main() -> None:
    parts = {part.__name__: part for part in (formats, interfaces, sizes, conditions)}
    for name in sys.argv[1:] or [*parts, "start"]:
        if name == "start":
            start()
            continue
        rows = []
        for title, work, step in parts[name]():
            size = min(work.size, LARGE)  # past the caches, time grows in proportion
            step()
            seconds, floor_seconds = medians([step, floor_of(size)])
            least = floor_seconds * work.size / size * bytes_per_weight(work) / 28
            rows.append((seconds / least, seconds, title))
            del step
        print(f"\n{name}: times the floor, microseconds")
        for distance, seconds, title in sorted(rows, reverse=True):
            print(f"{distance:7.2f} {seconds * 1e6:10.1f}  {title}", flush=True)


if __name__ == "__main__":
    main()
