"""The part of `fastopt.jit` that is compiled into the user's function.

It checks the gradients, points a plan's table at them, and calls the plan's kernels by address.
Addresses come as arguments, never as constants, so the user's function may be cached on disk.
Faults are noted and raised in one place, since every `raise` costs its callers reference counting.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from numba import types
from numba.core.errors import TypingError
from numba.extending import overload, register_jitable

from fastopt.backends.spans import RULE
from fastopt.errors import NonFiniteGradientError, RowIndexError

from .handle import GROUP, PARAMETER
from .native import INLINED, call, inlined, pointer
from .primitives import record
from .records import JOB, OUT_OF_MEMORY, SPAN

_SHAPE, _LAYOUT, _SHARED, _NO_ROWS, _BAD_ROW, _COUNT = range(1, 7)  # faults; 0 is none
_COMPLAINTS = {
    _SHAPE: "has the wrong shape",
    _LAYOUT: "must be contiguous, in the same order as the weights",
    _SHARED: "shares memory with weights or state",
    _NO_ROWS: "cannot be Rows: those need a rule that takes them, weights in C order, and neither "
    "int8 state nor an average",
    _BAD_ROW: "has a row index outside the table",
}


class Rows(NamedTuple):
    """`fastopt.Rows` for compiled code: int64 indices, and one row of values for each."""

    indices: np.ndarray
    values: np.ndarray


class GradientError(ValueError):
    """Compiled code cannot format a message, so it gives the parts."""

    def __str__(self) -> str:
        return f"the gradient of {self.args[0]} {_COMPLAINTS[self.args[1]]}"


class GradientRowError(GradientError, RowIndexError):
    pass


@inlined
def _parameter(handle: Any, index: int) -> Any:
    return record(handle.parameters, PARAMETER, index)


@inlined
def _span(handle: Any, index: int) -> Any:
    return record(record(handle.job, JOB).spans, SPAN, index)


@inlined
def _require(handle: Any, holds: bool, fault: int, index: int) -> None:
    if not holds and not handle.fault:
        handle.fault, handle.culprit = fault, index


@inlined
def _unshared_address(handle: Any, index: int, array: Any) -> int:
    start, written = np.int64(array.ctypes.data), pointer(handle.written, np.int64)
    low, high = 0, handle.written_count
    while low < high:  # for the first range that ends after `start`
        middle = (low + high) >> 1
        low, high = (low, middle) if written[2 * middle + 1] > start else (middle + 1, high)
    apart = low == handle.written_count or written[2 * low] >= start + array.nbytes
    _require(handle, apart or array.size == 0, _SHARED, index)
    return int(start)


@inlined
def _bind_values(handle: Any, index: int, values: Any, length: int) -> None:
    """`length` is that of the leading axis."""
    own, p = _parameter(handle, index), _span(handle, index)
    shape, strides = values.shape + (1,), values.strides + (1,)  # noqa: RUF005  (never empty)
    _require(handle, values.ndim == own.ndim, _SHAPE, index)
    for axis in range(values.ndim):
        _require(handle, shape[axis] == (own.shape[axis] if axis else length), _SHAPE, index)
    for axis in range(values.ndim if values.size else 0):
        is_dense = shape[axis] == 1 or strides[axis] == own.strides[axis] * values.itemsize
        _require(handle, is_dense, _LAYOUT, index)
    p.grad = _unshared_address(handle, index, values)
    p.stages = own.stages[values.itemsize // 8]


def _bind(handle: Any, index: int, grad: Any) -> None:
    """Point one parameter at its gradient."""


def _is_floats(kind: Any) -> bool:
    is_array = isinstance(kind, types.Array) and kind.aligned
    return is_array and kind.dtype in (types.float32, types.float64)


@overload(_bind, jit_options=INLINED, strict=False)
def _bind_by_type(handle: Any, index: Any, grad: Any) -> Any:
    def absent(handle: Any, index: int, grad: None) -> None:
        p = _span(handle, index)
        p.grad, p.sparse, p.next = 0, False, 0

    def dense(handle: Any, index: int, grad: Any) -> None:
        _bind(handle, index, None)
        _bind_values(handle, index, grad, _parameter(handle, index).shape[0])

    def sparse(handle: Any, index: int, grad: Rows) -> None:
        own, p, indices = _parameter(handle, index), _span(handle, index), grad.indices
        _require(handle, own.takes_rows != 0, _NO_ROWS, index)
        inside = True
        for i in range(indices.size):
            inside &= (indices[i] >= 0) & (indices[i] < own.shape[0])
        _require(handle, inside, _BAD_ROW, index)
        _bind_values(handle, index, grad.values, indices.size)
        p.sparse, p.row_count = True, indices.size
        p.rows = _unshared_address(handle, index, indices)
        record(handle.job, JOB).open_sources = handle.open_sources

    if grad == types.none:
        return absent
    if _is_floats(grad):
        return dense
    if getattr(grad, "instance_class", None) is Rows and _is_floats(grad[1]):
        rows = grad[0]
        is_flat = isinstance(rows, types.Array) and rows.ndim == 1 and rows.layout == "C"
        if is_flat and rows.dtype == types.int64:
            return sparse
        raise TypingError(f"row indices must be a flat, contiguous int64 array, not {rows}")
    raise TypingError(f"a gradient must be a float32 or float64 array, Rows or None, not {grad}")


def _bind_all(handle: Any, first: int, grads: Any) -> None:
    """Point the parameters from `first` on at one gradient, or at a tuple or list of them."""


@overload(_bind_all, jit_options={"forceinline": True}, strict=False)
def _bind_all_by_type(handle: Any, first: Any, grads: Any) -> Any:
    def single(handle: Any, first: int, grads: Any) -> None:
        _bind_all(handle, first, (grads,))

    def alike(handle: Any, first: int, grads: Any) -> None:
        _require(handle, first + len(grads) == record(handle.job, JOB).count, _COUNT, 0)
        for i in range(0 if handle.fault else len(grads)):
            _bind(handle, first + i, grads[i])

    def mixed(handle: Any, first: int, grads: Any) -> None:
        _bind_all(handle, first + 1, grads[1:])  # which checks the count
        if not handle.fault:
            _bind(handle, first, grads[0])

    if isinstance(grads, types.UniTuple | types.List | types.ListType):
        return alike
    return mixed if isinstance(grads, types.Tuple) and len(grads) else single


@register_jitable
def _raise(handle: Any, status: int) -> None:
    if handle.fault == _COUNT:
        raise ValueError("step needs one gradient for each parameter, in their order")
    if handle.fault == _BAD_ROW:
        raise GradientRowError(_parameter(handle, handle.culprit).label, handle.fault)
    if handle.fault:
        raise GradientError(_parameter(handle, handle.culprit).label, handle.fault)
    if status == OUT_OF_MEMORY:
        raise MemoryError("there is not enough memory to find the duplicates among the rows")
    job = record(handle.job, JOB)
    raise NonFiniteGradientError(_parameter(handle, job.culprit).label, job.applied != 0)


@register_jitable(forceinline=True)
def take_step(handle: Any, grads: Any, lr: float | None) -> tuple[int, float, float | None, bool]:
    if not handle.job:
        raise RuntimeError("the `with fastopt.jit.lend` block has ended: step inside it")
    if lr is None and handle.has_schedule:
        raise ValueError("compiled code cannot call the optimizer's schedule: give step an lr")
    if lr is not None:  # noqa: SIM102  (so that Numba drops the branch)
        if not math.isfinite(lr):
            raise ValueError("lr must be finite")
    for i in range(handle.group_count):
        group = record(handle.groups, GROUP, i)
        record(group.rule, RULE).lr = group.lr if lr is None else lr * group.lr_scale

    job = record(handle.job, JOB)
    job.open_sources = handle.fault = 0  # until a gradient turns out to be Rows, or wrong
    _bind_all(handle, 0, grads)
    status = 0 if handle.fault else call(handle.step, handle.job, False)
    if handle.fault or status:
        _raise(handle, status)
    steps = pointer(job.counter, np.int64)[0]
    rate = record(record(handle.groups, GROUP).rule, RULE).lr
    return steps, rate, job.grad_norm if job.needs_norm else None, not job.applied
