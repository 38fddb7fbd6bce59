"""Steps from inside `numba.njit` code, with no return to the interpreter.

@numba.njit
def train(loan, weights):
    for _ in range(1000):
        fastopt.jit.step(loan, gradient_of(weights))

with fastopt.jit.lend(fastopt.Adam(weights)) as loan:
    train(loan, weights)
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numba
import numpy as np

from fastopt.arrays import views
from fastopt.dispatch.plans import Call
from fastopt.optim.owned import OwningEngine

from . import backends
from .arrays.memory import HOST, address
from .backends.numba import step as stepping
from .backends.numba.compiler import kernel
from .backends.numba.loan import GROUP, LOAN, PARAMETER, Rows, take_step
from .backends.numba.stages import Form, stages_for
from .backends.spans import Extras, Span
from .dispatch.ledger import StepInfo
from .dispatch.validate import Parameter, ValidatedCall
from .dispatch.verify import probe
from .formats.dtypes import FLOAT32, FLOAT64, INT8_CODES
from .optim.optimizer import Optimizer

__all__ = ["Rows", "lend", "step"]


@numba.njit(nogil=True)
def step(loan: np.ndarray, grads: Any, lr: float | None = None) -> StepInfo:
    """Take one step of a lent optimizer.

    `grads` is a float32 or float64 array, `Rows` or None; or a tuple or list with one of those for
    each parameter, in their order. `lr` replaces every group's rate, for this step alone.
    """
    return StepInfo(*take_step(loan[0], grads, lr))


def _with_each_gradient(span: Span) -> list[Span]:
    return [replace(span, grad=np.empty(0, dtype)) for dtype in (FLOAT32, FLOAT64)]


def _describe(
    parameters: Sequence[Parameter], weights: list[Any], spans: Sequence[Span], extras: Extras
) -> np.ndarray:
    records = np.zeros(len(spans), PARAMETER)
    for own, parameter, array, span in zip(records, parameters, weights, spans, strict=True):
        shape, order, stride = array.shape, parameter.order, 1
        own["label"], own["ndim"] = parameter.label, len(shape)
        for axis in reversed(order):
            own["shape"][axis], own["strides"][axis] = shape[axis], stride
            stride *= shape[axis]
        has_blocks = any(array.dtype == INT8_CODES for array in span.state.values())
        in_c_order = bool(order) and list(order) == sorted(order)
        own["takes_rows"] = in_c_order and not has_blocks and "ema" not in span.state
        forms = map(Form.of, _with_each_gradient(span))
        own["stages"] = [stages_for(form, span.group.rule, extras) for form in forms]
    return records


def _written_ranges(spans: Sequence[Span]) -> np.ndarray:
    arrays = [x for span in spans for x in (span.weights, *span.state.values()) if x.size]
    return np.array(sorted((address(x), address(x) + x.nbytes) for x in arrays), np.int64)


def _spans_of(engine: OwningEngine, weights: list[Any]) -> list[Span]:
    check, batch = engine.settings.check, engine.batches[engine.memory]
    if engine.memory is not HOST:
        raise ValueError(f"compiled code on the host cannot update arrays on {engine.memory}")
    if check in ("sample", "full"):
        raise ValueError(f"check={check!r} needs the interpreter at every step: use 'probe'")
    call: Call = weights, [None] * len(weights), [], []
    validated = ValidatedCall(batch.dispatcher.parameters, HOST, call, batch.own_states, False)
    if validated.staging.copied:
        raise ValueError("compiled code can only update weights that are contiguous and aligned")
    return validated.spans


@contextmanager
def lend(opt: Optimizer) -> Iterator[np.ndarray]:
    """Let compiled code `step` an optimizer, on the Numba kernels, for the length of a block.

    The steps are the optimizer's own: they use its options, and move its state and its counters.
    One thread at a time may use the loan.
    """
    if not isinstance(opt, Optimizer):
        raise TypeError(f"lend takes an optimizer such as fastopt.Adam(weights), not {opt!r}")
    engine = opt.engine
    with engine.lock:
        weights = engine.refresh()
        spans, extras = _spans_of(engine, weights), engine.extras(None, False)
        views.mark_written(engine.sources)
        plan = backends.load("numba").Plan(spans, engine.dispatcher.counter)
        plan.configure(extras)
        plan.prepare()
        if engine.settings.check == "probe":
            probe([x for span in spans for x in _with_each_gradient(span)], extras, "numba")
        # The loan has its own copy of the rules, so that its rates never reach the optimizer's.
        groups = engine.groups.groups
        rules = {id(group): group.record.copy() for group in groups}
        plan.table["rule"] = [address(rules[id(span.group)]) for span in spans]
        tables = {
            "job": plan.job,
            "parameters": _describe(engine.dispatcher.parameters, weights, spans, extras),
            "groups": np.array([(address(rules[id(x)]), x.lr) for x in groups], GROUP),
            "written": _written_ranges(spans),
        }
        loan = np.zeros(1, LOAN)
        for name, table in tables.items():
            loan[name] = address(table)
        loan["group_count"], loan["written_count"] = len(groups), len(tables["written"])
        loan["step"], loan["find_rows"] = (
            kernel(x).address for x in (stepping.step, stepping.find_rows)
        )
        loan["has_schedule"] = engine.groups.has_schedule
        try:
            yield loan
        finally:
            loan["job"] = 0
