"""Compare every kernel with the NumPy reference. Exits with 1 on a mismatch."""

import argparse
import itertools
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
from tqdm import tqdm

from fastopt import backends, rules
from fastopt.arrays.gradients import Masked, Outer, Rows
from fastopt.arrays.memory import HOST, Array
from fastopt.backends.blas import LARGE_BATCH
from fastopt.errors import VerificationError
from fastopt.formats.dtypes import BFLOAT16, BLOCK, FLOAT16, FLOAT32, FLOAT64, NARROW_STATE
from fastopt.optim.optimizer import Optimizer

SHAPE = (7, 2 * BLOCK + 37)  # whole blocks and a ragged tail, in all and in each row
ROWS, OFFSETS, ROW_WEIGHTS = np.array([5, 0, 5, 6]), np.array([0, 3, 3, 4]), np.arange(4.0) - 1.5
SAMPLES = {"outer": 3, "large outer": LARGE_BATCH}
SPARSE_STEPS = ("rows", "bags", "masked")
STEPS = ("plain", "fused", *SAMPLES, *SPARSE_STEPS)

_KERNEL_BACKENDS = [name for name in backends.NAMES if name != "numpy"]
_RULES = {rule.__name__: rule for rule in rules.BUILTIN}
_INSTRUCTION_SETS = ("avx512", "avx2", "neon", "baseline")


class Format(NamedTuple):
    weights: np.dtype
    grads: np.dtype
    state_dtype: str | None = None
    master_weights: bool = True

    def __str__(self) -> str:
        parts = [f"{self.weights} weights", f"{self.grads} gradients"]
        parts += [f"{self.state_dtype} state"] if self.state_dtype else []
        return ", ".join(parts + ([] if self.master_weights else ["no master weights"]))


_WIDE = [Format(FLOAT32, FLOAT32), Format(FLOAT64, FLOAT64)]
_NARROW = [
    *(Format(x.weights, x.grads, state) for x in _WIDE for state in NARROW_STATE),
    *(
        Format(dtype, dtype, state, master)
        for dtype in (BFLOAT16, FLOAT16)
        for state in (None, *NARROW_STATE)
        for master in (True, False)
    ),
    *(Format(FLOAT32, x) for x in (FLOAT64, FLOAT16, BFLOAT16)),
    *(Format(FLOAT64, x) for x in (FLOAT32, FLOAT16, BFLOAT16)),
]


class Case(NamedTuple):
    rule: rules.Rule
    storage: Format
    step: str  # "plain", "fused" for every extra at once, or the gradient's form


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--backend", choices=_KERNEL_BACKENDS, help="default: all that can run")
    parser.add_argument("--rule", choices=_RULES, help="default: all")
    parser.add_argument(
        "--exhaustive", action="store_true", help="every pairing of rule, format and kind of step"
    )


def cases(kinds: list[type[rules.Rule]], exhaustive: bool) -> Iterator[Case]:
    """Formats and extras are written apart from rules, so by default only AdamW meets them all.
    A rule that has passes of its own meets the extras too."""
    for kind in kinds:
        for rule, storage, step in itertools.product(kind.examples(), _WIDE + _NARROW, STEPS):
            if step == "plain":
                needed = storage in _WIDE or rule == rules.AdamW()
            elif step in ("bags", "masked", "large outer"):
                needed = storage in _WIDE and rule == rules.AdamW()
            else:
                has_own_passes = rule.walks_rows or rule.needs_whole_tensor
                needed = storage in _WIDE and (rule == rules.AdamW() or has_own_passes)
            needs_dense = rule.needs_dense or storage.state_dtype == "int8"
            if (needed or exhaustive) and not (step in SPARSE_STEPS and needs_dense):
                yield Case(rule, storage, step)


def _check(case: Case, backend: str) -> None:
    """Two steps, of which the optimizer compares every element."""
    rule, (weights, grads, state_dtype, master_weights), step = case
    memory = backends.load("cuda").current_memory() if backend == "cuda" else HOST
    rng = np.random.default_rng(0)

    def normal(shape: tuple[int, ...], dtype: np.dtype) -> Array:
        array = memory.zeros(shape, dtype)
        memory.put(array, ..., rng.standard_normal(shape).astype(dtype))
        return array

    def gradient() -> Any:
        height, width = SHAPE
        match step:
            case "outer" | "large outer":
                return Outer(*(normal((SAMPLES[step], n), grads) for n in SHAPE))
            case "rows":
                return Rows(ROWS, normal((ROWS.size, width), grads))
            case "bags":
                return Rows(ROWS, normal((OFFSETS.size - 1, width), grads), OFFSETS, ROW_WEIGHTS)
            case "masked":
                return Masked(np.isin(np.arange(height), ROWS), normal(SHAPE, grads))
        return normal(SHAPE, grads)

    options: dict[str, Any] = {"state_dtype": state_dtype, "master_weights": master_weights}
    extras: dict[str, Any] = {}
    if step == "fused":
        rule = rule.edited(weight_decay=0.1, maximize=True, bounds=(-1.0, 2.0))
        rule = rule if rule.orthogonalises else rule.edited(decoupled_weight_decay=False)
        options |= {"max_grad_norm": 9.0, "max_grad_value": 0.3, "ema_decay": 0.9}
        extras = {"grad_scale": 2.0, "zero_grads": True, "copy_to": normal(SHAPE, BFLOAT16)}
    opt = Optimizer(normal(SHAPE, weights), rule, backend=backend, check="full", **options)
    for _ in range(2):
        opt.step(gradient(), **extras)


def _configurations(backend: str) -> Iterator[str]:
    """Puts a backend in each of its configurations in turn, and names them."""
    module = backends.load(backend)
    if backend != "c":
        yield module.describe()
        return
    original = module.isa()
    try:
        for name in _INSTRUCTION_SETS:
            with suppress(ValueError):  # this processor lacks it
                module.set_isa(name)
                yield module.describe()
    finally:
        module.set_isa(original)


def run(arguments: argparse.Namespace) -> int:
    kinds = [_RULES[arguments.rule]] if arguments.rule else list(rules.BUILTIN)
    chosen, failed = list(cases(kinds, arguments.exhaustive)), False
    for backend in [arguments.backend] if arguments.backend else _KERNEL_BACKENDS:
        if not arguments.backend and (reason := backends.why_unavailable(backend)):
            print(f"{backend}: unavailable: {reason}")
            continue
        for configuration in _configurations(backend):
            title, agreed = f"{backend}, {configuration}", 0
            for case in tqdm(chosen, title, leave=False, disable=None):
                try:
                    _check(case, backend)
                    agreed += 1
                except VerificationError as error:
                    tqdm.write(f"MISMATCH ({case.step} step, {case.storage}): {error}")
                    failed = True
            print(f"{title}: {agreed} of {len(chosen)} cases agree with the reference", flush=True)
    return int(failed)
