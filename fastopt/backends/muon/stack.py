"""Matrices of one shape and one group, which share each product of the iteration."""

import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from fastopt.arrays.layout import inverse_of
from fastopt.arrays.memory import Array, memory_of
from fastopt.backends.plan import Plan
from fastopt.backends.reference.muon import orthogonalised, smallest_norm
from fastopt.backends.spans import Group, Span
from fastopt.formats.dtypes import FLOAT32, wide_dtype
from fastopt.state.layout import FROM_WEIGHTS

from . import stages
from .iteration import Iteration
from .libraries import Library, Matrices
from .scratch import Spec, carve
from .stages import Stage

_DESCENT_ROLES = ("weights", "copy", *FROM_WEIGHTS)


def stack_key(span: Span) -> Hashable:
    """Equal for spans that can share a stack. A shard has its own, so that all ranks gather their
    shards in the same order."""
    if span.whole:
        return object()
    return id(span.group), span.shape, span.order, wide_dtype(span.weights.dtype)


def _matrix_in_memory(span: Span) -> tuple[int, int] | None:
    """The iteration commutes with transposing and with reordering columns, so it can run on the
    elements as they lie, unless the first axis lies between others."""
    walked, first = [span.shape[axis] for axis in span.order], span.order.index(0)
    before, after = math.prod(walked[:first]), math.prod(walked[first + 1 :])
    if span.whole or min(before, after) > 1:
        return None
    return (span.shape[0], after) if before == 1 else (before, span.shape[0])


class Stack:
    """Make it, see how much scratch it needs, `place` it, and then `make_stages`."""

    def __init__(
        self, positions: list[int], first: Span, library: Library, is_reference: bool
    ) -> None:
        self.positions, self._library, self._is_reference = positions, library, is_reference
        self._group, self._whole, self._order = first.group, first.whole, first.order
        self._walked = tuple(first.shape[axis] for axis in first.order)
        self._shape = shape = first.whole.shape if first.whole else first.shape
        self._wide = wide = wide_dtype(first.weights.dtype)
        self._rule: Any = None
        # A norm from here on shows a bad gradient, as it does to the kernels.
        self._limit = 2.0**63 if wide == FLOAT32 else 2.0**511
        self._unwritten = self._limit * 2**16
        self._narrow = narrow = wide if is_reference else library.precision(wide)

        in_memory, count = _matrix_in_memory(first), len(positions)
        self._is_rearranged = in_memory is None
        self._rows = count, first.weights.size  # a shape with one row for each span
        batch = (count,) * (count > 1)  # one matrix alone gets the libraries' plain product
        matrix = in_memory or (shape[0], math.prod(shape[1:]))
        square = (*batch, min(matrix), min(matrix))
        stored = (*batch, *(in_memory or (math.prod(self._walked[:-1]), self._walked[-1])))
        self.gradient_spec: Spec = stored, wide
        # U, the iteration's squares, and two matrices to iterate in if it cannot work in place.
        self.work_specs: list[Spec] = [(stored, wide), *[(square, narrow)] * 4]
        self.work_specs += [((*batch, *matrix), narrow)] * 2 * self._is_rearranged

    def place(self, gradients: Array, work: Array) -> None:
        """Take an array of `gradient_spec`, and a buffer of bytes for `work_specs`."""
        directions, *others = carve(work, self.work_specs)
        # G is no longer needed once U is known, so X takes its place. In 16 bits, two X fit there.
        count = self._wide.itemsize // self._narrow.itemsize
        slots = gradients.reshape(-1).view(self._narrow).reshape((count, *gradients.shape))
        pair = others[4:] or (slots[0], slots[1] if count > 1 else directions)
        arrays, view = (gradients, directions, slots[0]), self._library.view
        self._by_span = [array.reshape(self._rows) for array in arrays]
        self._gradients, self._directions, self._x = map(view, arrays)
        self._iterated, spare = map(view, pair)
        self._iteration = Iteration(self._library, self._iterated, spare, [*map(view, others[:4])])

    def make_stages(
        self, spans: Sequence[Span], clocks: Array, new_plan: Callable[[Sequence[Span]], Plan]
    ) -> dict[int, Span]:
        """Returns the stand-ins for the intake, which is shared with other stacks. Each of the two
        rows of `clocks` has a copy of every span's clock."""
        intake, self._momentum, self._descent = (
            Group(stages.intake_rule(self._group.rule)) for _ in range(3)
        )
        self.follow_group()
        intakes, momenta, descents = {}, {}, {}
        for row, at in enumerate(self.positions):
            span, (g, u, x) = spans[at], (array[row] for array in self._by_span)
            first, second = clocks[0, at : at + 1], clocks[1, at : at + 1]
            buffer = {name: array for name, array in span.state.items() if name not in FROM_WEIGHTS}
            rest = {name: array for name, array in span.state.items() if name in FROM_WEIGHTS}
            intakes[at] = replace(span, group=intake, weights=g, state={}, copy=None)
            momenta[at] = replace(
                span, group=self._momentum, clock=first, weights=u, state=buffer, grad=g, copy=None
            )
            descents[at] = replace(span, group=self._descent, clock=second, state=rest, grad=x)
            momenta[at].source = descents[at].source = None
        self.stages = (
            Stage(new_plan, momenta, lambda _, role: role not in ("grad", *_DESCENT_ROLES)),
            Stage(new_plan, descents, lambda _, role: role in _DESCENT_ROLES),
        )
        return intakes

    def follow_group(self) -> None:
        """Hand the stages the group's present hyperparameters."""
        group: Any = self._group
        if group.rule is not self._rule or group.ema_decay != self._descent.ema_decay:
            self._factor = stages.rate_factor(group.rule, self._shape)
            self._momentum.set_rule(stages.momentum_rule(group.rule), None)
            self._descent.set_rule(stages.descent_rule(group.rule, self._factor), group.ema_decay)
            self._rule = group.rule
        self._descent.set_lr(group.lr * self._factor)

    def before_intake(self) -> None:
        self._gradients[...] = self._unwritten

    def step(self) -> list[Any]:
        """All that follows the intake. Returns the two stages' outcomes.

        A matrix with a bad element becomes NaN throughout, so that the kernels' guard holds all of
        it back, with no decision on the host.
        """
        library, (momentum, descent) = self._library, self.stages
        with library.turn():
            norms = library.norms(self._gradients)
            self._gradients *= self._unless_bad(norms, library.xp.ones_like(norms))
            self._directions[...] = self._unwritten
        outcome = momentum.plan.step()
        with library.turn():
            if self._is_rearranged:
                self._orthogonalise_rearranged()
            else:
                self._orthogonalise(self._directions)
        return [outcome, descent.plan.step()]

    def result_of(self, position: int) -> np.ndarray:
        """A copy of the X that a span has just moved by, flat and on the host."""
        x = self._by_span[-1]
        return memory_of(x).take(x, self.positions.index(position)).copy()

    def _unless_bad(self, norms: Matrices, values: Any) -> Matrices:
        return self._library.xp.where(norms < self._limit, values, math.nan)

    def _orthogonalise(self, u: Matrices) -> None:
        norms, rule = self._library.norms(u), self._rule
        if self._is_reference:
            exact = orthogonalised(rule, np.asarray(u, np.float64), self._wide)
            np.asarray(self._iterated)[...] = exact * np.asarray(self._unless_bad(norms, 1.0))
        else:
            factors = 1 / norms.clip(smallest_norm(rule, self._wide), None)
            self._iteration.run(u, self._unless_bad(norms, factors), rule.triples)

    def _orthogonalise_rearranged(self) -> None:
        axes = (0, *(1 + axis for axis in inverse_of(self._order)))
        u, x = (
            self._library.permuted(array.reshape(len(self.positions), *self._walked), axes)
            for array in (self._directions, self._x)
        )
        whole, result = self._whole, self._iterated
        self._orthogonalise((whole.gather(u[0]) if whole else u).reshape(result.shape))
        x[...] = whole.part_of(result.reshape(whole.shape)) if whole else result.reshape(x.shape)
