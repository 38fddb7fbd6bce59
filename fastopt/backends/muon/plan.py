"""A step in which some spans follow Muon, made of several of one backend's plans."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from fastopt.arrays.memory import HOST, Array, address
from fastopt.arrays.overlap import Operand
from fastopt.backends.plan import PendingOutcome, Plan, Rebind
from fastopt.backends.reference.plan import Plan as ReferencePlan
from fastopt.backends.spans import CLOCK, Extras, Group, Outcome, Span
from fastopt.backends.sums import UPDATE, WHOLE_STEP
from fastopt.formats.dtypes import FLOAT64

from .libraries import Library
from .scratch import Scratch, bytes_for, carve
from .stack import Stack, stack_key
from .stages import Stage, as_sgd, intake_rule, list_of

# Elements in a stack: few enough for each host thread's cache, and enough to fill a GPU.
HOST_STACK, DEVICE_STACK = 2**17, 2**25
_WORD = np.dtype(np.int64)


def _stacked(spans: Sequence[Span], most: int) -> Iterator[list[int]]:
    """The positions of the matrices that have a step to take, stack by stack."""
    alike: dict[Hashable, list[int]] = defaultdict(list)
    for position, span in enumerate(spans):
        size = math.prod((span.whole or span).shape)
        if span.rule.orthogonalises and span.grad is not None and size:
            alike[stack_key(span)].append(position)
    for positions in alike.values():
        yield from cut_into_stacks(positions, spans[positions[0]].weights.size, most)


def cut_into_stacks(positions: list[int], size: int, most: int) -> list[list[int]]:
    """For matrices that are alike and have `size` elements each."""
    per_stack = max(most // max(size, 1), 1)
    return [x.tolist() for x in np.array_split(positions, math.ceil(len(positions) / per_stack))]


class _ClockCopies:
    """The intake advances the real clocks. The other two stages need the count for their noise."""

    def __init__(self, spans: Sequence[Span], library: Library) -> None:
        self.arrays = library.memory.zeros((2, len(spans)), CLOCK)
        self._steps = library.view(self.arrays.view(_WORD))[:, :: CLOCK.itemsize // 8]
        # One view that reaches from the first clock to the last, so that one call reads them all.
        first = min((span.clock for span in spans), key=address).view(_WORD)
        places = [(address(span.clock) - address(first)) // 8 for span in spans]
        words = as_strided(library.memory.footprint(first), (max(places) + 1,), subok=True)
        self._words = library.view(words if library.memory is HOST else first.viewed_as(words))
        self._places = library.indices(places)

    def refresh(self) -> None:
        self._steps[...] = self._words[self._places]


class MuonPlan(Plan):
    """It runs in rounds: an intake, and then the rest of the step for the stacks that it filled.
    All rounds use the same scratch. The spans of other rules take their step in the first intake.
    """

    def __init__(
        self,
        spans: Sequence[Span],
        counter: Array,
        extras: Extras,
        plan_type: Callable[[Sequence[Span], Array], Plan],
        library: Library,
        scratch: Scratch,
    ) -> None:
        """Later extras must be of the same variant."""
        self._library, self.sums = library, [span.sums for span in spans]
        self._is_on_host = library.memory is HOST
        self._kept: dict[int, np.ndarray] = {}
        self._watched: set[int] = set()

        def new_plan(own: Sequence[Span]) -> Plan:
            return plan_type(own, counter)

        self._all = new_plan(as_sgd(spans))  # it takes the norm and checks calls, but never steps
        self._clocks = _ClockCopies(spans, library)

        most = HOST_STACK * extras.threads if self._is_on_host else DEVICE_STACK
        self._stacks = stacks = [
            Stack(positions, spans[positions[0]], library, plan_type is ReferencePlan)
            for positions in _stacked(spans, most)
        ]
        rounds = [stacks] if self._needs_one_round(spans, extras) else [[x] for x in stacks] or [[]]
        work_bytes = max((bytes_for(stack.work_specs) for stack in stacks), default=0)
        round_specs = [[stack.gradient_spec for stack in own] for own in rounds]
        buffer = scratch.at_least(work_bytes + max(map(bytes_for, round_specs)))

        stacked = {position for stack in stacks for position in stack.positions}
        stand_ins = {at: _unstacked(x) for at, x in enumerate(spans) if at not in stacked}
        others = {at for at in stand_ins if not spans[at].rule.orthogonalises}
        fed = {at for at, span in enumerate(spans) if span.grad is not None}

        def is_callers(position: int, role: str) -> bool:
            return position in others or (role == "grad" and position in fed)

        def rank(position: int) -> int:
            """A kept plan finds a span's arrays at the span's index in the call's lists. So the
            spans that have all of those come first, and then those that have only a gradient."""
            return 0 if position in others else 1 if position in fed else 2

        self._rounds: list[tuple[Stage, list[Stack]]] = []
        for own, specs in zip(rounds, round_specs, strict=True):
            for stack, gradients in zip(own, carve(buffer[work_bytes:], specs), strict=True):
                stack.place(gradients, buffer)
                stand_ins |= stack.make_stages(spans, self._clocks.arrays, new_plan)
            in_order = {at: stand_ins[at] for at in sorted(stand_ins, key=rank)}
            self._rounds.append((Stage(new_plan, in_order, is_callers), own))
            stand_ins = {}

    def _needs_one_round(self, spans: Sequence[Span], extras: Extras) -> bool:
        """Rounds share the norm as a square on the host. A device would have to be waited for, and
        the square of a float64 norm may overflow."""
        would_wait = not self._is_on_host and extras.squared_norm is None
        return extras.needs_norm and (would_wait or any(x.weights.dtype == FLOAT64 for x in spans))

    def _stages(self) -> Iterator[Stage]:
        for intake, stacks in self._rounds:
            yield intake
            for stack in stacks:
                yield from stack.stages

    def configure(self, extras: Extras) -> None:
        self.extras = extras
        self._all.configure(extras)
        self._configure_intakes(extras)
        # After a dropped step every matrix is NaN. The host does not know that of a device in time
        # to leave these stages out, so there they drop their steps too.
        later = Extras(
            skip_nonfinite=extras.needs_norm and not self._is_on_host,
            seed=extras.seed,
            counted=False,
            threads=extras.threads,
            openmp=extras.openmp,
        )
        for stack in self._stacks:
            for stage in stack.stages:
                stage.plan.configure(later)

    def _configure_intakes(self, extras: Extras) -> None:
        for intake, _ in self._rounds:
            intake.plan.configure(extras)
            extras = extras._replace(counted=False, phase=WHOLE_STEP)

    def prepare(self) -> None:
        for stage in self._stages():
            stage.plan.prepare()

    def squared_norm(self) -> float:
        return self._all.squared_norm()

    def watch(self, positions: Collection[int]) -> dict[int, np.ndarray]:
        self._watched = set(positions)
        return self._kept

    def step(self) -> Any:
        extras, library = self.extras, self._library
        if len(self._rounds) > 1 and extras.needs_norm and extras.squared_norm is None:
            self._configure_intakes(extras._replace(squared_norm=self.squared_norm()))
        if extras.phase not in (WHOLE_STEP, UPDATE):  # only other rules have sums to take
            return self._rounds[0][0].plan.step()
        with library.turn():
            self._clocks.refresh()
        intakes: list[tuple[Stage, Any]] = []
        later: list[tuple[Stage, Any]] = []
        for intake, stacks in self._rounds:
            with library.turn():
                for stack in stacks:
                    stack.before_intake()
            outcome = intake.plan.step()
            intakes.append((intake, outcome))
            for stack in stacks if not self._is_on_host or outcome[2] else ():
                stack.follow_group()
                later += zip(stack.stages, stack.step(), strict=True)
                for position in self._watched.intersection(stack.positions):
                    self._kept[position] = stack.result_of(position)
        if self._is_on_host:
            return _combined(intakes, later)
        return PendingOutcome((intakes + later)[-1][1].is_ready, partial(_combined, intakes, later))

    def remember(self, spans: Sequence[Span], operands: Sequence[Operand]) -> Rebind | None:
        by_span, lengths = defaultdict(list), Counter[int]()
        for operand in operands:
            by_span[operand.span].append((lengths[list_of(operand)], operand))
            lengths[list_of(operand)] += 1
        rebinds: list[Any] = [self._all.remember(as_sgd(spans), operands)]
        rebinds += [stage.remember(by_span) for stage in self._stages()]
        if not all(rebinds):
            return None
        matrices = [at for at, span in enumerate(spans) if span.rule.orthogonalises]
        absent = [spans[at].grad is None for at in matrices]

        def rebind(*call: list[Any]) -> bool:
            has_same_stacks = [call[1][at] is None for at in matrices] == absent
            return has_same_stacks and all(own(*call) for own in rebinds)

        return rebind


def _unstacked(span: Span) -> Span:
    """A span of another rule; or a matrix with no gradient or no elements, as only a clock."""
    if not span.rule.orthogonalises:
        return span
    weights = span.weights[:0]
    return replace(span, group=Group(intake_rule(span.rule)), weights=weights, state={}, copy=None)


def _combined(intakes: list[tuple[Stage, Any]], later: list[tuple[Stage, Any]]) -> Outcome:
    steps, norm, applied, _ = intakes[0][1]
    found = {stage.culprit_of(x) for stage, x in (intakes + later if applied else intakes)}
    culprits = [x for x in found if x is not None]
    return steps, norm, applied, min(culprits, key=lambda x: (x < 0, x), default=None)
