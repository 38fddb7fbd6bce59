"""Validates one call's arrays and turns them into spans. Nothing is written here."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from fastopt.arrays import views
from fastopt.arrays.gradients import Rows, require_values, row_indices
from fastopt.arrays.layout import Order, Staging, c_order, inverse_of, is_flat_in, order_for
from fastopt.arrays.memory import Array, Memory
from fastopt.arrays.overlap import Operand, refuse_overlap
from fastopt.backends.spans import Group, Span
from fastopt.formats.dtypes import INT8_CODES


@dataclass(slots=True)
class Parameter:
    """What stays the same about a parameter from step to step. It holds none of its arrays."""

    label: str
    id: int
    group: Group
    clock: Array
    shape: tuple[int, ...]
    dtype: Any
    order: Order
    offset: int = 0

    def view(self, source: Any, memory: Memory) -> Array:
        """The weights as they are now: the caller may have resized or moved them."""
        weights = views.writable_floats(source, self.label)
        views.require_memory(weights, memory, self.label)
        if (weights.shape, weights.dtype) != (self.shape, self.dtype):
            raise ValueError(
                f"{self.label} was {self.dtype} of shape {self.shape}, "
                f"but is now {weights.dtype} of shape {weights.shape}"
            )
        return weights


def in_weights_order(grads: list[Any], parameters: Sequence[Parameter]) -> list[Any]:
    """`grads`, or a new list in which NumPy arrays that are not flat in their weights' order are
    copies that are. A kept plan can take those, so one such gradient does not slow all the rest."""
    tidy = grads
    for index, (grad, parameter) in enumerate(zip(grads, parameters, strict=True)):
        order = parameter.order
        usable = type(grad) is np.ndarray and grad.shape == parameter.shape
        if usable and not is_flat_in(grad, order):
            tidy = list(grads) if tidy is grads else tidy
            tidy[index] = grad.transpose(order).copy().transpose(inverse_of(order))
    return tidy


def _refuse_rows(parameter: Parameter, state: Mapping[str, Array]) -> None:
    reason = None
    if not parameter.shape:
        reason = "it has no leading axis"
    elif "ema" in state:
        reason = "its average would have to move every row. Put it in a group with ema_decay=None"
    elif any(array.dtype == INT8_CODES for array in state.values()):
        reason = "int8 blocks reach across rows. Put it in a group with state_dtype='bfloat16'"
    if reason:
        raise ValueError(f"{parameter.label} cannot take Rows: {reason}")


class Binding:
    """One call's spans, and its operands: all weights, all gradients, any copies, then state."""

    def __init__(
        self,
        parameters: Sequence[Parameter],
        memory: Memory,
        weights: Sequence[Any],
        grads: Sequence[Any],
        copies: Sequence[Any],
        states: Sequence[Mapping[str, Array]],
        zero_grads: bool,
    ) -> None:
        self._memory, self._zero_grads = memory, zero_grads
        self.staging = Staging()
        self._operands: dict[str, list[Operand]] = {"weights": [], "grad": [], "copy": [], "": []}
        rows = zip(parameters, weights, grads, copies or [None] * len(grads), states, strict=True)
        self.spans = [self._span(index, *row) for index, row in enumerate(rows)]
        if not copies:
            del self._operands["copy"]
        self.operands = [operand for kind in self._operands.values() for operand in kind]
        refuse_overlap(self.operands)

    def _span(
        self,
        index: int,
        parameter: Parameter,
        source: Any,
        grad: Any,
        copy: Any,
        state: Mapping[str, Array],
    ) -> Span:
        label, shape, order, rows = parameter.label, parameter.shape, parameter.order, None
        weights = parameter.view(source, self._memory)

        grad_label, copy_label = f"the gradient of {label}", f"copy_to for {label}"
        read_gradient = views.writable_floats if self._zero_grads else views.readable_floats
        if isinstance(grad, Rows):
            _refuse_rows(parameter, state)
            rows = row_indices(grad.indices, shape[0], f"the row indices of {label}")
            grad, order = read_gradient(grad.values, grad_label), c_order(weights)
            require_values(grad, rows, shape, grad_label)
        elif grad is not None:
            grad = read_gradient(grad, grad_label)
            views.require_shape(grad, shape, grad_label)
        if copy is not None:
            copy = views.writable_floats(copy, copy_label)
            views.require_shape(copy, shape, copy_label)

        def flat(role: str, name: str, array: Array | None, written: bool = True) -> Array | None:
            kind = role if role in self._operands else ""
            self._operands[kind].append(Operand(index, role, name, array, written))
            if array is None:
                return None
            views.require_memory(array, self._memory, name)
            return self.staging.flat(array, order_for(array.ndim, order), written)

        return Span(
            label,
            parameter.id,
            parameter.offset,
            parameter.group,
            parameter.clock,
            weights=flat("weights", label, weights),
            grad=flat("grad", grad_label, grad, self._zero_grads),
            copy=flat("copy", copy_label, copy),
            state={name: flat(name, f"{name} of {label}", array) for name, array in state.items()},
            row_width=math.prod(shape[1:]),
            rows=None if rows is None else rows.reshape(-1),
        )
