"""Points a kept table at a later step's gradients, where some of them are not dense."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from fastopt.arrays.gradients import Outer
from fastopt.arrays.sources import in_order, is_tidy

from . import blas
from .spans import Span


class Expected(NamedTuple):
    """What a span's source must be like for its plan to fit. It holds none of its arrays."""

    kind: type
    sides: tuple[str, ...]
    shape: tuple[int, ...]
    order: tuple[int, ...]
    uses_blas: bool


def expected_of(spans: Sequence[Span]) -> dict[int, Expected]:
    """By position, for the spans that have a source."""
    return {
        index: Expected(
            type(x.source), (*x.source.sides(),), x.shape, x.order, blas.takes(x.source)
        )
        for index, x in enumerate(spans)
        if x.source
    }


def counts_of(source: Any) -> tuple[int, int]:
    """A fastopt_param's row_count and bag_count."""
    if isinstance(source, Outer):
        return source.left.shape[0], 0
    offsets = getattr(source, "offsets", None)
    return len(getattr(source, "indices", ())), 0 if offsets is None else len(offsets) - 1


class SourceBinder:
    """It takes tidy sources only, so it has no copy to keep alive. `rebind` judges their arrays:
    first a list of all their sides, and then the call's own lists."""

    def __init__(self, table: np.ndarray, spans: Sequence[Span], rebind: Callable[..., bool]):
        self._row_counts, self._bag_counts = table["row_count"], table["bag_count"]
        self._expected, self._rebind = expected_of(spans), rebind

    def __call__(self, weights: list[Any], grads: list[Any], *others: list[Any]) -> bool:
        values, sources = list(grads), []
        all_sides: list[Any] = []
        for index, (kind, names, shape, order, uses_blas) in self._expected.items():
            if (source := grads[index]) is None:
                all_sides += [None] * len(names)
                continue
            if type(source) is not kind:
                return False
            if kind is Outer:
                source = in_order(_with_batch_axis(source), order)
            if tuple(sides := source.sides()) != names:
                return False
            all_sides += sides.values()
            values[index] = source.values
            sources.append((index, source, shape[0], uses_blas))
        if not self._rebind(all_sides, weights, values, *others):
            return False
        for index, source, height, uses_blas in sources:
            if not is_tidy(source, height) or blas.takes(source) != uses_blas:
                return False
            self._row_counts[index], self._bag_counts[index] = counts_of(source)
        return True


def _with_batch_axis(source: Any) -> Outer:
    left, right = source.left, source.right
    if type(left) is type(right) is np.ndarray and left.ndim == right.ndim == 1:
        return Outer(left[None], right[None])
    return source
