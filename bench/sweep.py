"""Times what the cases leave out, and ranks it by distance from the floor.

    python -m bench.sweep [formats] [forms] [muon] [interfaces] [sizes] [conditions] [start]

Sizes and shapes are odd ones, which nothing was tuned to. FASTOPT_ISA=avx2 picks the C backend's
instruction set, and FASTOPT_BACKEND=numba the other backend. `bench.ranks` times `fastopt.mpi`, and
`bench.layouts` inputs that need copying.

The floor here is the float32 AdamW floor loop on as many weights, scaled by the bytes that the step
must move. Muon is bound by arithmetic, so its floor is the textbook iteration's matrix products in
the same library. The floor takes turns with each entry, so that drift hits both.
"""

import ctypes
import itertools
import subprocess
import sys
import tempfile
import time
import timeit
import weakref
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse
import torch

import fastopt
from fastopt import backends, rules
from fastopt.arrays.memory import HOST, address
from fastopt.formats.dtypes import BFLOAT16
from fastopt.system import threads

from . import sparse
from .floors import compiled, floor
from .models import MODELS
from .work import Work, ours, random_array

ADAMW = rules.AdamW()
LARGE, SMALL = (4_001, 5_999), (37, 811)
FORMATS: dict[str, tuple[Any, dict[str, Any]]] = {
    "float32": (np.float32, {}),
    "float64": (np.float64, {}),
    "bfloat16": (BFLOAT16, {}),
    "float16": (np.float16, {}),
    "bfloat16 state": (np.float32, {"state_dtype": "bfloat16"}),
    "int8 state": (np.float32, {"state_dtype": "int8"}),
    "compact": (BFLOAT16, {"state_dtype": "int8", "master_weights": False}),
}


class Entry(NamedTuple):
    title: str
    work: Work  # the weights that it updates
    step: Callable[[], Any]
    steps_per_call: int = 1
    own_floor: Callable[[], Any] | None = None


Entries = Iterator[Entry]


def bytes_per_weight(work: Work) -> float:
    sample = np.zeros((128, 128), work.dtype)
    state = fastopt.Optimizer(sample, work.rule, **work.options).state_nbytes
    return (3 * sample.nbytes + 2 * state) / sample.size


def formats() -> Entries:
    every_rule = [rule() for rule in rules.BUILTIN if rule not in (rules.Adam, rules.Muon)]
    every_rule += [rules.SGD(momentum=0.9), rules.Adam(rowwise=True), rules.Adagrad(rowwise=True)]
    for rule, (name, (dtype, options)), shape in itertools.product(
        every_rule, FORMATS.items(), (LARGE, SMALL)
    ):
        if rule.states or not options:
            work = Work(rule, [shape], dtype, options)
            title = f"{'row-wise ' * rule.walks_rows}{rule.name}, {len(rule.states)} states"
            yield Entry(f"{title}, {name}, {work.size:,}", work, ours(work).step)


def _sources(height: int, width: int) -> Iterator[tuple[str, int, Any]]:
    """Gradients in each form, with the number of rows that they update."""
    rng, count = np.random.default_rng(0), height // 7 * 5
    for batch in (1, 5, 45, 200):
        factors = random_array((batch, height), 1), random_array((batch, width), 2)
        yield f"Outer of {batch}", height, fastopt.Outer(*factors)
    mask = rng.random(height) < 0.2
    yield "Masked", mask.sum(), fastopt.Masked(mask, random_array((height, width), 1))
    ids, values = rng.integers(height, size=count), random_array((count, width), 1)
    distinct, offsets = len(np.unique(ids)), np.arange(0, count + 1, 5)
    yield "Rows", distinct, fastopt.Rows(ids, values)
    yield "bags", distinct, fastopt.Rows(ids, values[: count // 5], offsets, values[:, 0].copy())
    entries = values[:, 0], (ids, rng.integers(width, size=count))
    yield "SciPy", distinct, scipy.sparse.csr_array(entries, (height, width))


def forms() -> Entries:
    for shape, name in itertools.product((LARGE, (400_009, 37), SMALL), ("float32", "bfloat16")):
        for form, rows, grad in _sources(*shape):
            opt = fastopt.AdamW(random_array(shape, 0, FORMATS[name][0]))
            opt.prepare(grad)
            work = Work(ADAMW, [(rows, shape[1])], *FORMATS[name])
            yield Entry(f"{form}, {name}, {shape}", work, partial(opt.step, grad))


def _from_c(work: Work, steps: int) -> Callable[[], Any]:
    library, arrays = compiled("from_c.c"), (work.weights(), work.grads())
    columns = [[x.size for x in arrays[0]], *(list(map(address, own)) for own in arrays)]
    library.open_model.restype, count = ctypes.c_void_p, len(work.shapes)
    given = [(ctypes.c_int64 * count)(*column) for column in columns]
    model = ctypes.c_void_p(library.open_model(ctypes.c_int64(count), *given, threads.limit))
    step = partial(library.take_steps, model, ctypes.c_int64(steps))
    weakref.finalize(step, lambda _: library.close_model(model), arrays)
    return step


def _through(interface: str, work: Work) -> Callable[[], Any]:
    weights, grads = work.weights(), work.grads()
    if interface == "update":
        states = [work.rule.init(array) for array in weights]
        return lambda: fastopt.update(work.rule, weights, grads, states, step=9)
    if interface == "torch":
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
    return ours(work).step


def interfaces() -> Entries:
    names = (
        "Optimizer",
        "update",
        "torch",
        "fresh gradients",
        "scheduled",
        "buckets of bfloat16",
        "a Fortran-ordered gradient",
    )
    for model, shapes in MODELS.items():
        work = Work(ADAMW, shapes)
        for name in names:
            yield Entry(f"{model}, {name}", work, _through(name, work))
        steps = 1 + 10**6 // work.size
        yield Entry(f"{model}, from C", work, _from_c(work, steps), steps)


def _products(matrices: list[Any]) -> None:
    for x in matrices * rules.Muon().ns_steps:
        gram = x @ x.T
        gram @ gram @ x


def muon() -> Entries:
    for shapes in ([SMALL], [(2_003, 499)], [(701, 701)], [(45, 37)] * 99):
        work = Work(rules.Muon(), shapes)
        matrices = [random_array(sorted(x), 1) / 1000 for x in shapes]
        least, title = partial(_products, matrices), f"{len(shapes)} of {shapes[0]}"
        for name in ("Optimizer", "update"):
            yield Entry(f"{title}, {name}", work, _through(name, work), own_floor=least)
        # After NumPy's products its threads spin, and would take a core from torch's.
        in_torch = partial(_products, list(map(torch.from_numpy, matrices)))
        yield Entry(f"{title}, torch", work, _through("torch", work), own_floor=in_torch)
        for name in ("bfloat16", "compact"):
            narrow = Work(work.rule, shapes, *FORMATS[name])
            yield Entry(f"{title}, {name}", narrow, ours(narrow).step, own_floor=least)


def sizes() -> Entries:
    for size in (1, 17, 999, 12_345, 40_001, 333_333, 5_000_011, 500_000_003):
        work = Work(ADAMW, [size])
        yield Entry(f"{size:,} weights", work, ours(work).step)


def conditions() -> Entries:
    for name in ("float32", "bfloat16", "compact"):
        work = Work(ADAMW, [LARGE], *FORMATS[name])
        yield Entry(f"{name}, one thread (the floor has all)", work, ours(work, threads=1).step)
    small = Work(ADAMW, [100_003])
    steps = itertools.cycle([ours(small).step for _ in range(200)])
    yield Entry("100K weights, cold caches (the floor's are warm)", small, lambda: next(steps)())
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as neighbour:
        try:
            for work in (small, Work(ADAMW, [LARGE])):
                yield Entry(f"{work.size:,} weights, a busy neighbour", work, ours(work).step)
        finally:
            neighbour.kill()


@cache
def floor_of(size: int) -> Callable[[], Any]:
    return floor(Work(ADAMW, [size])).step


def medians(steps: list[Callable[[], Any]]) -> list[float]:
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


def rank(name: str, entries: Entries) -> None:
    rows = []
    for title, work, step, steps_per_call, own_floor in entries:
        size = min(work.size, LARGE[0] * LARGE[1])  # past the caches, time grows in proportion
        step()
        seconds, least = medians([step, own_floor or floor_of(size)])
        seconds /= steps_per_call
        if not own_floor:
            least *= work.size / size * bytes_per_weight(work) / 28
        rows.append((seconds / least, seconds, title))
        del step
    print(f"\n{name}: times the floor, microseconds")
    for distance, seconds, title in sorted(rows, reverse=True):
        print(f"{distance:7.2f} {seconds * 1e6:10.1f}  {title}", flush=True)


def main() -> None:
    ranked = {part.__name__: part for part in (formats, forms, muon, interfaces, sizes, conditions)}
    print(backends.describe(backends.choose("auto", HOST)))
    for name in sys.argv[1:] or [*ranked, "start"]:
        start() if name == "start" else rank(name, ranked[name]())


if __name__ == "__main__":
    main()
