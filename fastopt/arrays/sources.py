"""Checks a gradient that is not dense, and brings its arrays into the form that kernels read.

In a tidy source, indices and offsets are int64, the mask is bool, and all of those and the weights
are contiguous and on the host. Offsets start at 0 and end at the number of indices.
"""

import math
from typing import Any

import numpy as np

from fastopt.errors import RowIndexError
from fastopt.formats.dtypes import wide_dtype

from . import views
from .gradients import Masked, Outer, Rows, Source
from .layout import Order, Staging, c_order, is_flat_in
from .memory import Array, on_host

MAX_ROWS = 2**31 - 1
Shape = tuple[int, ...]


def _integers(source: Any, label: str) -> np.ndarray:
    found = views.readable(source, label)
    if found.size > MAX_ROWS:
        raise ValueError(f"{label} has {found.size} entries; the limit is {MAX_ROWS}")
    if found.size and found.dtype.kind not in "iu":
        raise TypeError(f"{label} must be integers, not {found.dtype}")
    found = on_host(found)
    if found.dtype.kind == "u" and found.itemsize == 8 and found.max(initial=0) >= 2**63:
        raise RowIndexError(f"{label} holds {found.max()}, which is past the end")
    return np.require(found, np.int64, ["C", "A"])


def _require_in_table(rows: np.ndarray, row_count: int, label: str) -> None:
    if rows.size and rows.view(np.uint64).max() >= row_count:
        bad = rows[rows.view(np.uint64) >= row_count].flat[0]
        raise RowIndexError(f"{label} holds {bad}, but the table has {row_count} rows")


def row_indices(indices: Any, row_count: int, label: str) -> np.ndarray:
    """Indices on the host as contiguous int64, every one a row of the table."""
    rows = _integers(indices, label)
    _require_in_table(rows, row_count, label)
    return rows


def _require_rising(offsets: np.ndarray, count: int, label: str) -> None:
    if offsets.ndim != 1 or not offsets.size:
        raise ValueError(f"{label} must be flat, with each bag's start and the last one's end")
    if (falls := offsets[1:] < offsets[:-1]).any():
        at = int(falls.argmax())
        raise ValueError(f"{label} fall from {offsets[at]} to {offsets[at + 1]} at bag {at}")
    if offsets[0] < 0 or offsets[-1] > count:
        raise ValueError(
            f"{label} run from {offsets[0]} to {offsets[-1]}, but there are {count} indices"
        )


def _values(source: Any, label: str, written: bool) -> Array:
    """A copy in C order where that is harmless, since a kept plan can take it."""
    if written:
        return views.writable_floats(source, label)
    array = views.readable_floats(source, label)
    return np.require(array, None, ["C", "A"]) if type(array) is np.ndarray else array


def _reshaped(array: Array, shape: Shape) -> Array:
    """Only where that needs no copy."""
    return array.reshape(shape) if is_flat_in(array, c_order(array)) else array


def _tidy_rows(grad: Rows, shape: Shape, name: str, written: bool) -> Rows:
    label, rows_label = f"the gradient of {name}", f"the row indices of {name}"
    rows, values = _integers(grad.indices, rows_label), _values(grad.values, label, written)
    offsets, weights, leading = None, None, rows.shape
    if grad.weights is not None:
        weights = on_host(views.readable_floats(grad.weights, f"the row weights of {name}"))
        views.require_shape(weights, rows.shape, f"the row weights of {name}")
        with np.errstate(over="ignore"):  # the step's guard reports it
            weights = np.require(weights, wide_dtype(values.dtype), ["C", "A"]).reshape(-1)
    if grad.offsets is not None:
        if rows.ndim != 1:
            raise ValueError(f"{rows_label} must be flat to have offsets, not {rows.shape}")
        offsets = _integers(grad.offsets, f"the offsets of {name}")
        _require_rising(offsets, rows.size, f"the offsets of {name}")
        used, leading = slice(offsets[0], offsets[-1]), (offsets.size - 1,)
        rows, weights = rows[used], None if weights is None else weights[used]
        offsets = offsets - offsets[0]
        if values.ndim == len(shape) and values.shape[0] != leading[0]:
            raise ValueError(
                f"{label} has {values.shape[0]} bags, so it needs {values.shape[0] + 1} offsets, "
                f"the last bag's end included, and not {offsets.size}"
            )
    _require_in_table(rows, shape[0], rows_label)
    if math.prod(leading) or values.size:  # no rows at all may come as a bare empty list
        views.require_shape(values, (*leading, *shape[1:]), label)
    values = _reshaped(values, (math.prod(leading), *shape[1:]))
    return Rows(rows.reshape(-1), values, offsets, weights)


def _tidy_masked(grad: Masked, shape: Shape, name: str, written: bool) -> Masked:
    label, mask_label = f"the gradient of {name}", f"the mask of {name}"
    mask, values = views.readable(grad.mask, mask_label), _values(grad.grad, label, written)
    if mask.size and mask.dtype != np.bool_:
        raise TypeError(f"{mask_label} must be bool, not {mask.dtype}: indices go in fastopt.Rows")
    views.require_shape(mask, shape[:1], mask_label)
    views.require_shape(values, shape, label)
    if mask.size > MAX_ROWS:
        raise ValueError(f"{mask_label} has {mask.size} entries; the limit is {MAX_ROWS}")
    return Masked(np.require(on_host(mask), np.bool_, ["C"]), values)


def _tidy_outer(grad: Outer, shape: Shape, name: str) -> Outer:
    if len(shape) != 2:
        raise ValueError(f"{name} cannot take Outer: it has shape {shape}, and not two axes")
    left = views.readable_floats(grad.left, f"the left factor of {name}")
    right = views.readable_floats(grad.right, f"the right factor of {name}")
    batch = left.shape[:-1]
    if len(batch) > 1 or (left.shape, right.shape) != ((*batch, shape[0]), (*batch, shape[1])):
        raise ValueError(
            f"the factors of {name} have shapes {left.shape} and {right.shape}, but need "
            f"(batch, {shape[0]}) and (batch, {shape[1]}), or no batch axis in either"
        )
    if (samples := math.prod(batch)) > MAX_ROWS:
        raise ValueError(f"the factors of {name} have {samples} samples; the limit is {MAX_ROWS}")
    if type(left) is type(right) is np.ndarray:
        wide = max(wide_dtype(left.dtype), wide_dtype(right.dtype))
        left, right = np.require(left, wide, ["C", "A"]), np.require(right, wide, ["C", "A"])
    elif left.dtype != right.dtype:
        raise TypeError(f"the factors of {name} need one type, not {left.dtype} and {right.dtype}")
    return Outer(_reshaped(left, (samples, shape[0])), _reshaped(right, (samples, shape[1])))


def _rows_with_entries(matrix: Any, shape: Shape, name: str, written: bool) -> Rows:
    label = f"the gradient of {name}"
    if written:
        raise TypeError(f"{label} is a SciPy matrix, which zero_grads cannot zero in place")
    views.require_shape(matrix, shape, label)
    if matrix.ndim != 2:
        matrix = matrix.tocoo().reshape((shape[0], math.prod(shape[1:])))
    if matrix.format == "csr":
        counts = matrix.indptr[1:] - matrix.indptr[:-1]
        (rows,), used = counts.nonzero(), slice(matrix.indptr[-1])
        places = np.arange(rows.size).repeat(counts[rows])
        columns, data = matrix.indices[used], matrix.data[used]
    else:  # in time that follows the entries, and not the table
        entries = matrix.tocoo()
        rows, places = np.unique(entries.row, return_inverse=True)
        columns, data = entries.col, entries.data
    data, width = views.readable_floats(data, label), matrix.shape[1]
    values = np.zeros(rows.size * width, data.dtype)
    with np.errstate(over="ignore", invalid="ignore"):  # the step's guard reports it
        np.add.at(values, places * width + columns, data)
    return Rows(rows.astype(np.int64), values.reshape(rows.size, *shape[1:]))


def tidy(grad: Any, shape: Shape, name: str, written: bool = False) -> Source:
    """For the parameter of this shape and name. `written` is whether the step zeroes gradients."""
    if isinstance(grad, Outer):
        return _tidy_outer(grad, shape, name)
    if not shape:
        raise ValueError(f"{name} cannot take {type(grad).__name__}: it has no leading axis")
    if isinstance(grad, Rows):
        return _tidy_rows(grad, shape, name, written)
    if isinstance(grad, Masked):
        return _tidy_masked(grad, shape, name, written)
    return _rows_with_entries(grad, shape, name, written)


def is_tidy(source: Source, height: int) -> bool:
    """For a source whose arrays are like a tidy one's in all but their lengths and contents."""
    count = len(source.values)
    if isinstance(source, Outer):
        return len(source.left) == count <= MAX_ROWS
    if isinstance(source, Masked):
        return len(source.mask) == count == height
    rows, offsets, weights = source.indices, source.offsets, source.weights
    try:
        _require_in_table(rows, height, "")
        if offsets is not None:
            _require_rising(offsets, rows.size, "")
    except (RowIndexError, ValueError):
        return False
    if max(rows.size, count) > MAX_ROWS or (weights is not None and weights.size != rows.size):
        return False
    if offsets is None:
        return count == rows.size
    return count == offsets.size - 1 and offsets[0] == 0 and offsets[-1] == rows.size


def in_order(source: Any, order: Order) -> Source:
    """For weights that are flat in `order`. The transpose of a product has its factors swapped."""
    is_swapped = order == (1, 0) and isinstance(source, Outer)
    return Outer(source.right, source.left) if is_swapped else source


def with_flat_left(source: Outer, staging: Staging) -> Outer:
    """A device's tidy factors may still be strided, and may then lack their batch axis."""
    *batch, height = source.left.shape
    left = staging.flat(source.left, c_order(source.left), written=False)
    return Outer(left.reshape((math.prod(batch), height)), source.right)


def terms_of(source: Rows | Masked) -> tuple[np.ndarray, np.ndarray]:
    """For each term of a tidy source: the parameter's row, and the row of `values` that it adds."""
    if isinstance(source, Masked):
        return (np.flatnonzero(source.mask),) * 2
    rows, offsets = source.indices, source.offsets
    if offsets is None:
        return rows, np.arange(rows.size)
    return rows, np.repeat(np.arange(offsets.size - 1), np.diff(offsets))


def gathered(source: Rows | Masked) -> tuple[np.ndarray, Rows | Masked]:
    """The distinct rows of a tidy source, and the source for a table of just those rows."""
    if isinstance(source, Masked):
        used = np.flatnonzero(source.mask)
        return used, Masked(np.ones(used.size, bool), source.grad)
    used, positions = np.unique(source.indices, return_inverse=True)
    return used, Rows(positions.astype(np.int64), source.values, source.offsets, source.weights)
