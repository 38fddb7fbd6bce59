"""The work that every contender does, and fastopt's and the floor's ways of doing it."""

import ctypes
import subprocess
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np

import fastopt
from fastopt.arrays.memory import HOST, address
from fastopt.system import threads


@cache
def _pattern(seed: int) -> np.ndarray:
    return np.random.default_rng(seed).standard_normal(1_000_003, np.float32)


def random_array(shape: Any, seed: int, dtype: Any = np.float32) -> np.ndarray:
    """Normal values; a long array repeats a prime number of them, which is quicker to make."""
    size = int(np.prod(shape))
    pattern = _pattern(seed)[:size].astype(dtype)
    return np.resize(pattern, size).reshape(shape).copy()


@dataclass
class Work:
    rule: fastopt.rules.Rule
    shapes: list[Any]
    dtype: Any = np.float32
    options: dict[str, Any] = field(default_factory=dict)  # of the optimizer
    step_options: dict[str, Any] = field(default_factory=dict)

    def weights(self) -> list[np.ndarray]:
        return [random_array(shape, 0, self.dtype) for shape in self.shapes]

    def grads(self) -> list[np.ndarray]:
        return [random_array(shape, 1, self.dtype) for shape in self.shapes]

    @property
    def size(self) -> int:
        return sum(int(np.prod(shape)) for shape in self.shapes)


@dataclass
class Contender:
    step: Callable[[], Any]
    first_weights: Callable[[], Any] | None  # of the first parameter; None for the floor


def ours(work: Work, **options: Any) -> Contender:
    weights, grads, extras = work.weights(), work.grads(), work.step_options
    single = len(weights) == 1
    opt = fastopt.Optimizer(weights[0] if single else weights, work.rule, **work.options, **options)
    step = partial(opt.step, grads[0] if single else grads, **extras)
    return Contender(step, lambda: opt.read_master() if single else opt.read_master()[0])


class _Arrays(ctypes.Structure):
    _fields_ = (
        ("read", ctypes.c_void_p * 3),
        ("written", ctypes.c_void_p * 4),
        ("size", ctypes.c_int64),
        ("reads", ctypes.c_int32),
        ("writes", ctypes.c_int32),
        ("threads", ctypes.c_int32),
    )


@cache
def _floor_pass() -> Any:
    include = Path(fastopt.get_include())
    with tempfile.TemporaryDirectory() as folder:
        library = f"{folder}/floor.so"
        sources = [Path(__file__).with_name("floor.c"), include.with_name("lib") / "libfastopt.a"]
        flags = ["-O3", "-march=native", "-shared", "-fPIC", "-pthread", f"-I{include}"]
        subprocess.run(["cc", *flags, *sources, "-lm", "-o", library], check=True)
        return ctypes.CDLL(library).floor_pass


# The fewest passes that a rule needs over each tensor: the arrays that each only reads, and those
# that it writes. w is the weights, g the gradient, and digits are state.
_PASSES = {
    "LAMB": [("wg", "01"), ("01", "w")],
    "LARS": [("wg", ""), ("g", "w0")],
    "StableAdamW": [("g", "1"), ("g1", "w0")],
    "Adafactor": [("wg", ""), ("g", "w")],
}


def floor(work: Work) -> Contender:
    run, passes = _floor_pass(), []
    for weights, grad in zip(work.weights(), work.grads(), strict=True):
        states = [x for x in work.rule.for_shape(weights.shape).states if x.per == "element"]
        state = {
            str(i): HOST.zeros(weights.shape, weights.dtype, weights) for i in range(len(states))
        }
        held = {"w": weights, "g": grad, **state}
        for read, written in _PASSES.get(work.rule.name, [("g", ["w", *state])]):
            pointers = (tuple(address(held[x]) for x in names) for names in (read, written))
            passes.append(_Arrays(*pointers, weights.size, len(read), len(written)))
            passes[-1].held = held
    calls = [(arrays, ctypes.byref(arrays), arrays.size < 32768) for arrays in passes]

    def touch() -> None:
        for arrays, pointer, is_small in calls:
            arrays.threads = 1 if is_small else threads.limit
            run(pointer)

    return Contender(touch, None)
