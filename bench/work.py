"""The work that every contender does, and fastopt's way of doing it."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any

import numpy as np

import fastopt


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
