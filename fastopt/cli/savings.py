"""The demo's part on steps that move fewer bytes: compact storage, and outer products."""

import math
import timeit
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

import numpy as np

from fastopt import rules
from fastopt.arrays.gradients import Outer
from fastopt.formats.dtypes import BFLOAT16, FLOAT32
from fastopt.optim.optimizer import Optimizer

TIMED_STEPS, SAMPLES = 15, 8
STORAGES: dict[str, tuple[np.dtype, dict[str, Any]]] = {
    "float32": (FLOAT32, {}),
    "bfloat16 with master weights": (BFLOAT16, {}),
    "bfloat16 with int8 state": (BFLOAT16, {"state_dtype": "int8", "master_weights": False}),
}

# A title, a step, and the bytes of its weights, gradient and state.
Contender = tuple[str, Callable[[], Any], int]


def _storages(start: np.ndarray) -> Iterator[Contender]:
    for title, (dtype, options) in STORAGES.items():
        weights, grad = start.astype(dtype), start[::-1].astype(dtype, order="C")
        opt = Optimizer(weights, rules.AdamW(), **options)
        yield title, partial(opt.step, grad), weights.nbytes + grad.nbytes + opt.state_nbytes


def _products(start: np.ndarray) -> Iterator[Contender]:
    rng, grad = np.random.default_rng(1), np.empty_like(start)
    inputs, errors = (rng.standard_normal((SAMPLES, n), np.float32) for n in start.shape)
    opt = Optimizer(start.copy(), rules.AdamW())
    held = start.nbytes + opt.state_nbytes + inputs.nbytes + errors.nbytes
    yield (
        "NumPy's product, then the step",
        lambda: opt.step(np.matmul(inputs.T, errors, out=grad)),
        held + grad.nbytes,
    )
    yield "fastopt.Outer", partial(opt.step, Outer(inputs, errors)), held


def _show(heading: str, contenders: Iterable[Contender], size: int) -> None:
    print(f"\n{heading:<40}{'ms':>8}{'speed-up':>10}{'MB':>8}{'bytes per weight':>18}")
    baseline = 0.0
    for title, step, nbytes in contenders:
        step()
        seconds = float(np.median(timeit.repeat(step, number=1, repeat=TIMED_STEPS)))
        baseline = baseline or seconds
        times = f"{seconds * 1e3:>8.2f}{baseline / seconds:>9.1f}x"
        print(f"{title:<40}{times}{nbytes / 1e6:>8.0f}{nbytes / size:>18.1f}", flush=True)


def show_savings(size: int) -> None:
    side = math.isqrt(size)
    start = np.random.default_rng(0).standard_normal((side, side), np.float32)
    print("\nA large float32 step waits on memory, so fewer bytes are what speeds it up.")
    print(f"AdamW on {side:,} x {side:,} weights; memory is for weights, gradient and state.")
    _show("storage", _storages(start), start.size)
    _show(f"a layer's gradient from {SAMPLES} samples", _products(start), start.size)
