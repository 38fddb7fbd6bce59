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

from fastopt.errors import NonFiniteGradientError, RowIndexError

from .compiler import DIGEST
from .native import INLINED, call, inlined, pointer, record
from .records import JOB, OUT_OF_MEMORY, RULE, words
from .tasks import param_at, span_at

MAX_DIMENSIONS = 64

# An optimizer as compiled code sees it. `job` is 0 once the loan has ended. `written` lists the
# start and end of each range of memory that a step writes, in order. The last name makes the type
# differ between versions of these sources, so that Numba never loads a caller compiled for another.
LOAN = words(
    "job step find_rows parameters groups group_count written written_count has_schedule "
    f"fault culprit version_{DIGEST}"
)
GROUP = words("rule", "lr")

# What each parameter takes. `stages` has the code for float32 and for float64 gradients.
PARAMETER = words(
    "ndim takes_rows",
    "",
    ("stages", np.int64, 2),
    ("shape", np.int64, MAX_DIMENSIONS),
    ("strides", np.int64, MAX_DIMENSIONS),  # in elements
    ("label", "U80"),
)
_GROUP_BYTES, _PARAMETER_BYTES = GROUP.itemsize, PARAMETER.itemsize

_NONE, _SHAPE, _LAYOUT, _SHARED, _NO_ROWS, _BAD_ROW, _COUNT = range(7)
_COMPLAINTS = {
    _SHAPE: "has the wrong shape",
    _LAYOUT: "must be contiguous, in the same order as the weights",
    _SHARED: "shares memory with weights or state",
    _NO_ROWS: "cannot be Rows, which need weights in C order, no int8 state and no average",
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
def _parameter(loan: Any, index: int) -> Any:
    return record(loan.parameters + index * _PARAMETER_BYTES, PARAMETER)


@inlined
def _require(loan: Any, holds: bool, fault: int, index: int) -> None:
    if not holds and not loan.fault:
        loan.fault, loan.culprit = fault, index


@inlined
def _unshared_address(loan: Any, index: int, array: Any) -> int:
    start, written = np.int64(array.ctypes.data), pointer(loan.written, np.int64)
    low, high = 0, loan.written_count
    while low < high:  # for the first range that ends after `start`
        middle = (low + high) >> 1
        low, high = (low, middle) if written[2 * middle + 1] > start else (middle + 1, high)
    apart = low == loan.written_count or written[2 * low] >= start + array.nbytes
    _require(loan, apart or array.size == 0, _SHARED, index)
    return int(start)


@inlined
def _bind_values(loan: Any, index: int, values: Any, length: int) -> None:
    """`length` is that of the leading axis."""
    own, job = _parameter(loan, index), record(loan.job, JOB)
    shape, strides = values.shape + (1,), values.strides + (1,)  # noqa: RUF005  (never empty)
    _require(loan, values.ndim == own.ndim, _SHAPE, index)
    for axis in range(values.ndim):
        _require(loan, shape[axis] == (own.shape[axis] if axis else length), _SHAPE, index)
    for axis in range(values.ndim if values.size else 0):
        is_dense = shape[axis] == 1 or strides[axis] == own.strides[axis] * values.itemsize
        _require(loan, is_dense, _LAYOUT, index)
    param_at(job, index).grad = _unshared_address(loan, index, values)
    span_at(job, index).stages = own.stages[values.itemsize // 8]


def _bind(loan: Any, index: int, grad: Any) -> None:
    """Point one parameter at its gradient."""


def _is_floats(kind: Any) -> bool:
    is_array = isinstance(kind, types.Array) and kind.aligned
    return is_array and kind.dtype in (types.float32, types.float64)


def _is_rows(kind: Any) -> bool:
    return getattr(kind, "instance_class", None) is Rows


@overload(_bind, jit_options=INLINED, strict=False)
def _bind_by_type(loan: Any, index: Any, grad: Any) -> Any:
    def absent(loan: Any, index: int, grad: None) -> None:
        job = record(loan.job, JOB)
        p = param_at(job, index)
        p.grad, p.sparse, span_at(job, index).next = 0, False, 0

    def dense(loan: Any, index: int, grad: Any) -> None:
        _bind(loan, index, None)
        _bind_values(loan, index, grad, _parameter(loan, index).shape[0])

    def sparse(loan: Any, index: int, grad: Rows) -> None:
        own, job, indices = _parameter(loan, index), record(loan.job, JOB), grad.indices
        _require(loan, own.takes_rows != 0, _NO_ROWS, index)
        inside = True
        for i in range(indices.size):
            inside &= (indices[i] >= 0) & (indices[i] < own.shape[0])
        _require(loan, inside, _BAD_ROW, index)
        _bind_values(loan, index, grad.values, indices.size)
        p = param_at(job, index)
        p.sparse, p.rows, p.row_count = True, _unshared_address(loan, index, indices), indices.size
        job.find_rows = loan.find_rows

    if grad == types.none:
        return absent
    if _is_floats(grad):
        return dense
    if _is_rows(grad) and _is_floats(grad[1]):
        rows = grad[0]
        if isinstance(rows, types.Array) and (rows.dtype, rows.ndim, rows.layout) == (
            types.int64,
            1,
            "C",
        ):
            return sparse
        raise TypingError(f"row indices must be a flat, contiguous int64 array, not {rows}")
    raise TypingError(f"a gradient must be a float32 or float64 array, Rows or None, not {grad}")


def _bind_all(loan: Any, first: int, grads: Any) -> None:
    """Point the parameters from `first` on at one gradient, or at a tuple or list of them."""


@overload(_bind_all, jit_options={"forceinline": True}, strict=False)
def _bind_all_by_type(loan: Any, first: Any, grads: Any) -> Any:
    def single(loan: Any, first: int, grads: Any) -> None:
        _bind_all(loan, first, (grads,))

    def alike(loan: Any, first: int, grads: Any) -> None:
        _require(loan, first + len(grads) == record(loan.job, JOB).count, _COUNT, 0)
        for i in range(0 if loan.fault else len(grads)):
            _bind(loan, first + i, grads[i])

    def mixed(loan: Any, first: int, grads: Any) -> None:
        _bind_all(loan, first + 1, grads[1:])  # which checks the count
        if not loan.fault:
            _bind(loan, first, grads[0])

    if isinstance(grads, types.UniTuple | types.List | types.ListType):
        return alike
    return mixed if isinstance(grads, types.Tuple) and len(grads) else single


@register_jitable
def _raise(loan: Any, status: int) -> None:
    if loan.fault == _COUNT:
        raise ValueError("step needs one gradient for each parameter, in their order")
    if loan.fault == _BAD_ROW:
        raise GradientRowError(_parameter(loan, loan.culprit).label, loan.fault)
    if loan.fault:
        raise GradientError(_parameter(loan, loan.culprit).label, loan.fault)
    if status == OUT_OF_MEMORY:
        raise MemoryError("there is not enough memory to find the duplicates among the rows")
    job = record(loan.job, JOB)
    raise NonFiniteGradientError(_parameter(loan, job.culprit).label, job.applied != 0)


@register_jitable(forceinline=True)
def take_step(loan: Any, grads: Any, lr: float | None) -> tuple[int, float, float | None, bool]:
    if not loan.job:
        raise RuntimeError("the loan has ended: step inside the `with fastopt.jit.lend` block")
    if lr is None and loan.has_schedule:
        raise ValueError("compiled code cannot call the optimizer's schedule: give step an lr")
    if lr is not None:  # noqa: SIM102  (so that Numba drops the branch)
        if not 0 <= lr < math.inf:
            raise ValueError("lr must be finite and not negative")
    for i in range(loan.group_count):
        group = record(loan.groups + i * _GROUP_BYTES, GROUP)
        record(group.rule, RULE).lr = group.lr if lr is None else lr

    job = record(loan.job, JOB)
    job.find_rows = loan.fault = _NONE
    _bind_all(loan, 0, grads)
    status = 0 if loan.fault else call(loan.step, loan.job, False)
    if loan.fault or status:
        _raise(loan, status)
    steps, rate = (
        pointer(job.counter, np.int64)[0],
        record(record(loan.groups, GROUP).rule, RULE).lr,
    )
    return steps, rate, job.grad_norm if job.needs_norm else None, not job.applied
