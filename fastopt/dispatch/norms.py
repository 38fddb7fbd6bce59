"""The squared norm of some gradients, for steps that are split over buckets or machines."""

import math
from typing import Any

import numpy as np

from fastopt import backends, validation
from fastopt.arrays import views
from fastopt.arrays.borrowing import borrowed
from fastopt.arrays.containers import leaves
from fastopt.arrays.gradients import Masked, Outer, Rows, is_scipy, is_source
from fastopt.arrays.layout import Staging, c_order, memory_order
from fastopt.arrays.memory import Array, memory_of
from fastopt.arrays.overlap import Operand
from fastopt.arrays.sources import Shape, tidy, with_flat_left
from fastopt.backends.plan import Plan, Rebind
from fastopt.backends.spans import CLOCK, Extras, Group, Span
from fastopt.rules import SGD
from fastopt.system.threads import allowed

from .plans import CheckoutCache

_MAX_ELEMENTS = 2**48  # of the table that sparse rows belong to
_NO_RULE = Group(SGD())
_NO_CLOCK = np.zeros(1, CLOCK)

_plans: CheckoutCache[tuple[Plan, Rebind]] = CheckoutCache()


def _shape_for(grad: Any, label: str) -> Shape:
    """Of a parameter that a gradient which is not dense would fit."""
    if is_scipy(grad):
        return grad.shape
    shape = views.readable(grad.values, label).shape
    if isinstance(grad, Outer):
        return views.readable(grad.left, label).shape[-1:] + shape[-1:]
    if isinstance(grad, Masked):
        return shape
    row = shape[1 if grad.offsets is not None else views.readable(grad.indices, label).ndim :]
    return _MAX_ELEMENTS // max(math.prod(row), 1), *row


def _span(index: int, grad: Any, staging: Staging) -> tuple[Span, Array]:
    label, source, width = f"gradient {index}", None, 1
    if is_source(grad):
        height, *row = (shape := _shape_for(grad, label)) or (0,)
        source, width = tidy(grad, shape, f"parameter {index}"), math.prod(row)
        array, order = source.values, c_order(source.values)
        if isinstance(source, Rows):
            height = int(source.indices.max(initial=0)) + 1
        elif isinstance(source, Outer):
            views.require_memory(source.left, memory_of(array), label)
            source = with_flat_left(source, staging)
    else:
        array = views.readable_floats(grad, label)
        order = memory_order(array)
    flat = staging.flat(array, order, written=False)
    # Only the size and type of the weights matter here.
    weights = np.broadcast_to(np.zeros((), array.dtype), (height * width,)) if source else flat
    return Span(label, index, 0, _NO_RULE, _NO_CLOCK, weights, {}, width, flat, source), array


def squared_norm(grads: Any, *, backend: str = "auto", threads: int | None = None) -> float:
    """The sum of squares of one gradient, or of lists and dicts of them, as they are stored.

    None counts as nothing, the duplicates in `Rows` are summed first, and `Outer` is its product.
    """
    present = leaves(grads)
    validation.choice("backend", backend, ("auto", *backends.NAMES))
    most = None if threads is None else validation.integer("threads", threads, 1)
    if not present:
        return 0.0
    key = (backend, len(present), getattr(present[0], "shape", None))
    plan, rebind = _plans.take(key) or (None, None)
    if not (plan and rebind and (rebind(present) or rebind(list(map(borrowed, present))))):
        staging = Staging()
        spans, arrays = zip(
            *(_span(i, grad, staging) for i, grad in enumerate(present)), strict=True
        )
        memory = memory_of(arrays[0])
        for span, view in zip(spans, arrays, strict=True):
            views.require_memory(view, memory, span.label)
        counter = memory.zeros((1,), np.dtype(np.int64))
        plan = backends.load(backends.choose(backend, memory)).Plan(spans, counter)
        operands = [
            Operand(i, "grad", spans[i].label, view, False) for i, view in enumerate(arrays)
        ]
        reusable = not staging.copied and not any(span.source for span in spans)
        rebind = plan.remember(spans, operands) if reusable else None
    plan.configure(Extras(threads=allowed(most)))
    total = plan.squared_norm()
    if rebind:
        _plans.put(key, (plan, rebind))
    return total
