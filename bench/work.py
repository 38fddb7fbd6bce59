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
        ("pointers", ctypes.c_void_p * 5),
        ("size", ctypes.c_int64),
        ("states", ctypes.c_int32),
        ("threads", ctypes.c_int32),
    )


@cache
def _floor_step() -> Any:
    include = Path(fastopt.get_include())
    with tempfile.TemporaryDirectory() as folder:
        library = f"{folder}/floor.so"
        sources = [Path(__file__).with_name("floor.c"), include.with_name("lib") / "libfastopt.a"]
        flags = ["-O3", "-march=native", "-shared", "-fPIC", "-pthread", f"-I{include}"]
        subprocess.run(["cc", *flags, *sources, "-lm", "-o", library], check=True)
        return ctypes.CDLL(library).floor_step


def floor(work: Work) -> Contender:
    (weights,), (grad,), step = work.weights(), work.grads(), _floor_step()
    state = [HOST.zeros(weights.shape, weights.dtype, weights) for _ in work.rule.states]
    held = [weights, grad, *state]
    arrays = _Arrays((ctypes.c_void_p * 5)(*map(address, held)), weights.size, len(state))
    arrays.held, pointer, is_small = held, ctypes.byref(arrays), weights.size < 32768

    def touch() -> None:
        arrays.threads = 1 if is_small else threads.limit
        step(pointer)

    return Contender(touch, None)
