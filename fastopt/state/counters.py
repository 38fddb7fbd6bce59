"""Kernels count in clocks. Where the caller keeps the counts in scalars, both must stay equal."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from fastopt import validation
from fastopt.arrays import views
from fastopt.arrays.borrowing import borrowed
from fastopt.arrays.memory import HOST, Array, address, memory_of, on_host
from fastopt.system.extension import glue

from .holder import Holder

CLOCK = np.dtype([("step", np.int64), ("carried", np.float64, 2)])  # fastopt_clock
SCALAR_DTYPES = (np.float32, np.float64)
STEP = -1  # in the place of an index into `carried`


def clock_of(holder: Holder) -> tuple[int, list[float]]:
    return holder.step, [*holder.carried.values(), 0.0, 0.0][:2]


def place_of(holder: Holder, key: str) -> int:
    """Where in its clock one of a holder's `counter_keys` lies."""
    return STEP if key == "step" else list(holder.carried).index(key)


def _column(clocks: np.ndarray, place: int) -> np.ndarray:
    return clocks["step"] if place == STEP else clocks["carried"][:, place]


class Counters:
    """One clock for each holder. The scalars are those of each dict's `counter_keys`, in turn."""

    def __init__(self, holders: Sequence[Holder]) -> None:
        self._memory = memory_of(holders[0].weights)
        self._start = np.array(list(map(clock_of, holders)), CLOCK)
        self.clocks: Any = self._start
        if self._memory is not HOST:
            self.clocks = self._memory.zeros((len(holders),), CLOCK)
            self._memory.put(self.clocks, ..., self._start)
        self._places = [
            (index, place_of(holder, key))
            for index, holder in enumerate(holders)
            for key in dict.keys(holder.state)
            if key in holder.counter_keys
        ]
        self._loaded: list[tuple[Any, Any]] = []
        self._mirror = None
        if self._places and glue and self._memory is HOST:
            # No Python runs between the glue's step and its count, and so no signal handler.
            places = [(address(self.clocks) + i * CLOCK.itemsize, at) for i, at in self._places]
            self._mirror = glue.mirror(places)
            self.around = partial(glue.count_around, self._mirror)  # type: ignore[method-assign]

    def clock(self, index: int) -> Array:
        return self.clocks[index : index + 1]

    def read(self) -> list[Any]:
        """Each clock's step and carried numbers."""
        return on_host(self.clocks).tolist()

    def set_steps(self, steps: int) -> None:
        """For a caller who gives the count with each step."""
        self._start["step"] = steps
        if self._start is not self.clocks:
            self._memory.put(self.clocks, ..., self._start)

    def load(self, scalars: list[Any]) -> bool:
        """Copy the scalars to the clocks. Returns False if one of them cannot be a counter."""
        if self._mirror and glue.load_counts(self._mirror, scalars):
            return True
        clocks, loaded = on_host(self.clocks), []
        try:
            for (index, place), source in zip(self._places, scalars, strict=True):
                scalar = views.writable(borrowed(source), "a counter")
                if scalar.shape or scalar.dtype not in SCALAR_DTYPES:
                    return False
                check = validation.count if place == STEP else validation.finite
                _column(clocks, place)[index] = value = check("a counter", on_host(scalar).item())
                loaded.append((scalar, value))
        except (TypeError, ValueError):
            return False
        if self._mirror:  # which reads only NumPy's arrays and plain tensors
            return glue.load_counts(self._mirror, [scalar for scalar, _ in loaded])
        self._memory.put(self.clocks, ..., clocks)
        self._loaded = loaded
        return True

    def around[T](self, step: Callable[[], T]) -> T:
        """Take a step, and bring the scalars that were last loaded up to date."""
        result, clocks = step(), on_host(self.clocks)
        for (index, place), (scalar, before) in zip(self._places, self._loaded, strict=True):
            # Adding, and not overwriting, keeps the steps of other processes that share the count.
            others = on_host(scalar).item() - before if place == STEP else 0
            memory_of(scalar).put(scalar, ..., _column(clocks, place)[index] + others)
        self._loaded = []
        return result
