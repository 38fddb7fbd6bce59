"""Cuts a data set into batches, and a batch into chunks whose gradients add up to its own."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from fastopt import validation
from fastopt.arrays import views
from fastopt.arrays.gradients import Rows, require_values, row_indices
from fastopt.arrays.memory import Array, memory_of, on_host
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
    """A weighted sum, on the host, of one parameter's gradients. Rows stay Rows."""

    def __init__(self, weights: Array, label: str) -> None:
        self._shape, self._dtype = weights.shape, wide_dtype(weights.dtype)
        self._memory, self._label = memory_of(weights), f"the gradient of {label}"
        self._dense: np.ndarray | None = None
        self._rows: list[tuple[np.ndarray, np.ndarray]] = []
        self._row_count = self._merged_count = 0

    @np.errstate(all="ignore")  # the step's guard reports what is not finite
    def add(self, grad: Any, share: float) -> None:
        if grad is None:
            return
        array = views.readable_floats(grad.values if isinstance(grad, Rows) else grad, self._label)
        values = np.asarray(np.multiply(on_host(array), share, dtype=self._dtype))
        if isinstance(grad, Rows):
            self._add_rows(grad.indices, values)
            return
        views.require_shape(values, self._shape, self._label)
        if self._dense is None:
            self._dense = values
        else:
            self._dense += values

    def _add_rows(self, indices: Any, values: np.ndarray) -> None:
        if not self._shape:
            raise ValueError(f"{self._label} cannot be Rows: it has no leading axis")
        rows = row_indices(indices, self._shape[0], f"the row indices of {self._label}")
        require_values(values, rows, self._shape, self._label)
        self._rows.append((rows.flatten(), values.reshape(rows.size, *self._shape[1:])))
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
