"""The squared norm of some gradients, for steps that are split over buckets or machines."""

import math
from typing import Any

import numpy as np

from fastopt import backends, validation
from fastopt.arrays import views
from fastopt.arrays.containers import leaves
from fastopt.arrays.gradients import Rows, require_values, row_indices
from fastopt.arrays.layout import Staging, c_order, memory_order
from fastopt.arrays.memory import Array, memory_of
from fastopt.arrays.overlap import Operand
from fastopt.backends.plan import Plan, Rebind
from fastopt.backends.spans import CLOCK, Extras, Group, Span
from fastopt.rules import SGD
from fastopt.system.threads import allowed

from .plans import CheckoutCache, viewed

_MAX_ELEMENTS = 2**48  # of the table that sparse rows belong to
_NO_RULE = Group(SGD())
_NO_CLOCK = np.zeros(1, CLOCK)

_plans: CheckoutCache[tuple[Plan, Rebind]] = CheckoutCache()


def _span(index: int, grad: Any, staging: Staging) -> tuple[Span, Array]:
    label, rows, width = f"gradient {index}", None, 1
    array = views.readable_floats(grad.values if isinstance(grad, Rows) else grad, label)
    size, order = array.size, memory_order(array)
    if isinstance(grad, Rows):
        row_shape = array.shape[views.readable(grad.indices, label).ndim :]
        width, order = math.prod(row_shape), c_order(array)
        rows = row_indices(
            grad.indices, _MAX_ELEMENTS // max(width, 1), f"the row indices of {label}"
        )
        require_values(array, rows, (0, *row_shape), label)
        rows = rows.reshape(-1)
        size = (int(rows.max(initial=0)) + 1) * width
    flat = staging.flat(array, order, written=False)
    # Only the size and type of the weights matter here.
    weights = flat if rows is None else np.broadcast_to(np.zeros((), array.dtype), (size,))
    return Span(label, index, 0, _NO_RULE, _NO_CLOCK, weights, {}, width, flat, rows), array


def squared_norm(grads: Any, *, backend: str = "auto", threads: int | None = None) -> float:
    """The sum of squares of one gradient, or of lists and dicts of them, as they are stored.

    None counts as nothing, and the duplicates in `Rows` are summed first.
    """
    present = leaves(grads)
    validation.choice("backend", backend, ("auto", *backends.NAMES))
    most = None if threads is None else validation.integer("threads", threads, 1)
    if not present:
        return 0.0
    key = (backend, len(present), getattr(present[0], "shape", None))
    plan, rebind = _plans.take(key) or (None, None)
    if not (plan and rebind and (rebind(present) or rebind(list(map(viewed, present))))):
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
        reusable = not staging.copied and all(span.rows is None for span in spans)
        rebind = plan.remember(spans, operands) if reusable else None
    plan.configure(Extras(threads=allowed(most)))
    total = plan.squared_norm()
    if rebind:
        _plans.put(key, (plan, rebind))
    return total
