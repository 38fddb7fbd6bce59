"""Validates one call's arrays and turns them into spans. Nothing is written here."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from fastopt.arrays import views
from fastopt.arrays.gradients import Masked, Outer, Rows, Source, is_source
from fastopt.arrays.layout import Order, Staging, c_order, flat_or_copied, is_flat_in, order_for
from fastopt.arrays.memory import HOST, Array, Memory
from fastopt.arrays.overlap import Operand, refuse_overlap
from fastopt.arrays.sources import Shape, gathered, in_order, tidy, with_flat_left
from fastopt.backends.spans import Group, Span
from fastopt.backends.sums import new_sums
from fastopt.formats.dtypes import INT8_CODES
from fastopt.formats.rounding import is_stochastic

from .plans import Call
from .restaging import Restager


class Parameter(NamedTuple):
    """What stays the same about a parameter from step to step. It holds none of its arrays."""

    label: str
    id: int
    group: Group
    clock: Array
    order: Order
    offset: int


def in_weights_order(grads: list[Any], parameters: Sequence[Parameter]) -> list[Any]:
    """`grads`, with copies in the place of NumPy arrays that are not flat in their weights' order.
    A kept plan can take those, so one such gradient does not slow all the rest."""
    return [
        flat_or_copied(grad, order)
        if type(grad) is np.ndarray and grad.ndim == len(order)
        else grad
        for grad, order in zip(grads, (x.order for x in parameters), strict=True)
    ]


def tidied(call: Call, parameters: Sequence[Parameter], zero_grads: bool) -> list[Any]:
    """The call's gradients as a kept plan takes them: tidy sources, or arrays of floats."""

    def one(weights: Any, grad: Any, label: str) -> Any:
        if is_source(grad):
            return tidy(grad, getattr(weights, "shape", ()), label, zero_grads)
        return grad if grad is None or zero_grads else views.readable_floats(grad, label)

    return list(map(one, call[0], call[1], [x.label for x in parameters]))


def _refuse_rows(parameter: Parameter, state: Mapping[str, Array], form: str) -> None:
    reason = None
    if parameter.group.rule.needs_dense:
        reason = f"under {parameter.group.rule.name} {parameter.group.rule.needs_dense}"
    elif "ema" in state:
        reason = "its average would have to move every row. Put it in a group with ema_decay=None"
    elif any(array.dtype == INT8_CODES for array in state.values()):
        reason = "int8 blocks reach across rows. Put it in a group with state_dtype='bfloat16'"
    if reason:
        raise ValueError(f"{parameter.label} cannot take {form}: {reason}")


class ValidatedCall:
    """One call's spans, and its operands: all weights, all gradients, any copies, then state."""

    def __init__(
        self,
        parameters: Sequence[Parameter],
        memory: Memory,
        call: Call,
        states: Sequence[Mapping[str, Array]],
        zero_grads: bool,
    ) -> None:
        """The call's weights are views already, of the form that the parameters were made for."""
        (weights, grads, copies, _), self._memory, self._zero_grads = call, memory, zero_grads
        self.staging = Staging()
        self._operands: dict[str, list[Operand]] = {"weights": [], "grad": [], "copy": [], "": []}
        self._sides: list[Operand] = []
        self._stand_ins: dict[tuple[int, str], tuple[Array, Order]] = {}  # by span and role
        rows = zip(parameters, weights, grads, copies or [None] * len(grads), states, strict=True)
        self.spans = [self._span(index, *row) for index, row in enumerate(rows)]
        if not copies:
            del self._operands["copy"]
        self._given = [operand for kind in self._operands.values() for operand in kind]
        self._in_call = sum(map(len, call))  # the rest is the engine's own state
        refuse_overlap(self._given + self._sides)

    def for_keeping(self) -> tuple[list[Operand], Restager | None] | None:
        """The operands as the spans have them, and what a later call needs to be like that.
        None if such a call must be validated again."""
        if not self.staging.copied:
            return self._given, None
        operands, orders = list(self._given), {}
        for at, operand in enumerate(operands):
            if found := self._stand_ins.get(operand[:2]):
                if at >= self._in_call or self.spans[operand.span].is_sparse:
                    return None
                operands[at], orders[at] = operand._replace(array=found[0]), found[1]
        return (operands, Restager(self._given, orders)) if self._memory is HOST else None

    def _source(
        self, index: int, parameter: Parameter, grad: Any, shape: Shape, state: Mapping[str, Array]
    ) -> Source:
        if not isinstance(grad, Outer):
            _refuse_rows(parameter, state, type(grad).__name__)
        source = in_order(tidy(grad, shape, parameter.label, self._zero_grads), parameter.order)
        label = f"the gradient of {parameter.label}"
        self._sides += [
            Operand(index, x, label, array, False) for x, array in source.sides().items()
        ]
        if not isinstance(source, Outer):
            return source
        views.require_memory(source.left, self._memory, label)
        return with_flat_left(source, self.staging)

    def _copies_rows(self, weights: Array, *others: Array | None) -> bool:
        """A sparse step on the host copies just its own rows, unless all arrays are in C order."""
        arrays = (x for x in (weights, *others) if x is not None)
        is_flat = all(is_flat_in(x, c_order(x)) for x in arrays)
        return self._memory is HOST and weights.size > 0 and not is_flat

    def _span(
        self,
        index: int,
        parameter: Parameter,
        weights: Array,
        grad: Any,
        copy: Any,
        state: Mapping[str, Array],
    ) -> Span:
        label, shape, order = parameter.label, weights.shape, parameter.order
        source, row_width, zeroes = None, math.prod(shape[1:]), self._zero_grads

        grad_label, copy_label = f"the gradient of {label}", f"copy_to for {label}"
        read_gradient = views.writable_floats if zeroes else views.readable_floats
        if is_source(grad):
            source = self._source(index, parameter, grad, shape, state)
            grad = source.values
            if isinstance(source, Outer):
                row_width, zeroes = grad.shape[-1], False
            else:
                order = c_order(weights)
        elif grad is not None:
            grad = read_gradient(grad, grad_label)
            views.require_shape(grad, shape, grad_label)
        if copy is not None:
            copy = views.writable_floats(copy, copy_label)
            views.require_shape(copy, shape, copy_label)

        rows, copy_rows = None, self.staging.shadow
        if isinstance(source, Rows | Masked) and self._copies_rows(weights, copy, *state.values()):
            rows, packed = gathered(source)
            # Rounding noise depends on an element's position, so such rows must stay in place.
            if rows.size and not is_stochastic(weights, state):
                source, shape, copy_rows = packed, (rows.size, *shape[1:]), self.staging.gather

        def flat(role: str, name: str, array: Array | None, written: bool = True) -> Array | None:
            kind = role if role in self._operands else ""
            self._operands[kind].append(Operand(index, role, name, array, written))
            if array is None:
                return None
            views.require_memory(array, self._memory, name)
            own = c_order(array) if source and role == "grad" else order_for(array.ndim, order)
            if rows is None or (role == "grad" and isinstance(source, Rows)):
                staged = self.staging.stand_in(array, own, written)
            else:
                has_planes = array.ndim > len(shape)
                staged = copy_rows(array, (slice(None), rows) if has_planes else rows, written)
            if staged is not array:
                self._stand_ins[index, role] = staged, own
            return staged.transpose(own).reshape(-1)

        return Span(
            label,
            parameter.id,
            parameter.offset,
            parameter.group,
            parameter.clock,
            weights=flat("weights", label, weights),
            grad=flat("grad", grad_label, grad, zeroes),
            copy=flat("copy", copy_label, copy),
            state={name: flat(name, f"{name} of {label}", array) for name, array in state.items()},
            row_width=row_width,
            source=source,
            shape=shape,
            order=order,
            sums=new_sums(parameter.group.rule, shape, self._memory),
        )
