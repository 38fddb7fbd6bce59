"""Cuts a data set into batches, and a batch into chunks whose gradients add up to its own."""

import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from fastopt import validation
from fastopt.arrays import views
from fastopt.arrays.gradients import Masked, Outer, Rows, is_source
from fastopt.arrays.memory import Array, memory_of, on_host
from fastopt.arrays.sources import terms_of, tidy
from fastopt.formats.dtypes import wide_dtype
from fastopt.optim.optimizer import Optimizer

Samples = range | np.ndarray  # positions in the data set
LossAndGrads = Callable[..., tuple[Any, Any]]


class Dataset:
    """Arrays whose leading axis runs over the same samples. Only a batch at a time is read."""

    def __init__(self, data: Any) -> None:
        given = data if isinstance(data, tuple | list) else (data,)
        columns = [np.asarray(x) if isinstance(x, tuple | list) else x for x in given]
        if isinstance(data, Mapping) or not all(getattr(x, "shape", ()) for x in columns):
            raise TypeError("data must be an array, or a tuple of arrays such as (X, y)")
        lengths = [column.shape[0] for column in columns]
        if len(set(lengths)) > 1:
            raise ValueError(f"the arrays in data differ in length: {lengths}")
        if not any(lengths):
            raise ValueError("data has no samples")
        self.size = lengths[0]
        self._columns = [getattr(x, "iloc", x) for x in columns]  # pandas indexes by label

    def __getitem__(self, samples: Samples) -> list[Any]:
        index = slice(samples.start, samples.stop) if isinstance(samples, range) else samples
        return [column[index] for column in self._columns]

    def batches(self, batch_size: int | None, seed: int, epoch: int) -> Iterator[Samples]:
        """The order depends on `seed` and `epoch` alone, so a resumed run meets the same one."""
        if batch_size is None or batch_size >= self.size:
            return iter([range(self.size)])
        order = np.random.default_rng([seed, epoch]).permutation(self.size)
        return map(np.sort, _cut(order, batch_size))  # sorted, a file is read front to back


def _cut(samples: Any, size: int) -> Iterator[Any]:
    return (samples[start : start + size] for start in range(0, len(samples), size))


class _GradientSum:
    """A weighted sum, on the host, of one parameter's gradients. Sparse ones stay sparse."""

    def __init__(self, weights: Array, label: str) -> None:
        self._shape, self._dtype = weights.shape, wide_dtype(weights.dtype)
        self._memory, self._name = memory_of(weights), label
        self._dense: np.ndarray | None = None
        self._rows: list[tuple[np.ndarray, np.ndarray]] = []
        self._factors: list[tuple[np.ndarray, np.ndarray]] = []
        self._row_count = self._merged_count = self._factor_size = 0

    @np.errstate(all="ignore")  # the step's guard reports what is not finite
    def add(self, grad: Any, share: float) -> None:
        if grad is None:
            return
        if is_source(grad):
            source = tidy(grad, self._shape, self._name)
            if isinstance(source, Outer):
                return self._add_factors(source, share)
            return self._add_rows(source, share)
        label = f"the gradient of {self._name}"
        values = self._scaled(views.readable_floats(grad, label), share)
        views.require_shape(values, self._shape, label)
        self._add_dense(values)

    def _scaled(self, array: Array, factor: Any) -> np.ndarray:
        return np.asarray(np.multiply(on_host(array), factor, dtype=self._dtype))

    def _add_dense(self, values: np.ndarray) -> None:
        if self._dense is None:
            self._dense = values
        else:
            self._dense += values

    def _add_factors(self, source: Outer, share: float) -> None:
        """They stay factors for as long as those take less memory than their product."""
        left, right = self._scaled(source.left, share), self._scaled(source.right, 1)
        self._factors.append((np.atleast_2d(left), np.atleast_2d(right)))
        self._factor_size += left.size + right.size
        if self._factor_size > math.prod(self._shape):
            self._multiply_factors()

    def _multiply_factors(self) -> None:
        left, right = map(np.concatenate, zip(*self._factors, strict=True))
        self._factors, self._factor_size = [], 0
        self._add_dense(left.T @ right)

    def _add_rows(self, source: Rows | Masked, share: float) -> None:
        (rows, terms), row_shape = terms_of(source), self._shape[1:]
        values = on_host(source.values)
        values = values.reshape(math.prod(values.shape[: values.ndim - len(row_shape)]), *row_shape)
        weights = source.sides().get("row_weights", np.ones(1)).reshape(-1, *[1] * len(row_shape))
        self._rows.append((rows.copy(), self._scaled(values[terms], share * weights)))
        self._row_count += rows.size
        # Merging at each doubling keeps the memory near that of the distinct rows, in linear time.
        if self._row_count > 2 * self._merged_count:
            rows, values = self._joined_rows()
            distinct, places = np.unique(rows, return_inverse=True)
            merged = np.zeros((distinct.size, *self._shape[1:]), self._dtype)
            np.add.at(merged, places, values)
            self._rows = [(distinct, merged)]
            self._row_count = self._merged_count = distinct.size

    def _joined_rows(self) -> tuple[np.ndarray, np.ndarray]:
        rows, values = zip(*self._rows, strict=True)
        return np.concatenate(rows), np.concatenate(values)

    @np.errstate(all="ignore")
    def total(self) -> Any:
        if self._factors and self._dense is None and not self._rows:
            joined = map(np.concatenate, zip(*self._factors, strict=True))
            return Outer(*map(self._beside_weights, joined))
        if self._factors:
            self._multiply_factors()
        if not self._rows:
            return None if self._dense is None else self._beside_weights(self._dense)
        rows, values = self._joined_rows()
        if self._dense is None:
            return Rows(rows, self._beside_weights(values))
        np.add.at(self._dense, rows, values)
        return self._beside_weights(self._dense)

    def _beside_weights(self, values: np.ndarray) -> Array:
        if memory_of(values) == self._memory:
            return values
        moved = self._memory.zeros(values.shape, values.dtype)
        self._memory.put(moved, ..., values)
        return moved


def _evaluate(loss_and_grads: LossAndGrads, batch: list[Any]) -> tuple[float, Any]:
    result = loss_and_grads(*batch)
    if not isinstance(result, tuple | list) or len(result) != 2:
        raise TypeError(f"loss_and_grads must return (loss, grads), not {type(result).__name__}")
    return validation.number("the loss from loss_and_grads", result[0]), result[1]


def mean_loss_and_grads(
    opt: Optimizer,
    loss_and_grads: LossAndGrads,
    data: Dataset,
    samples: Samples,
    chunk_size: int | None,
) -> tuple[float, Any]:
    """The means over `samples`, from calls that each see at most `chunk_size` of them."""
    if chunk_size is None or len(samples) <= chunk_size:
        return _evaluate(loss_and_grads, data[samples])
    structure, mean_loss = opt.engine.structure, 0.0
    sums = list(map(_GradientSum, opt.engine.weights(), structure.labels))
    for chunk in _cut(samples, chunk_size):
        loss, grads = _evaluate(loss_and_grads, data[chunk])
        share = len(chunk) / len(samples)
        mean_loss += loss * share
        for running, grad in zip(sums, structure.flatten(grads, "grads"), strict=True):
            running.add(grad, share)
    return mean_loss, structure.unflatten(running.total() for running in sums)
