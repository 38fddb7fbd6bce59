"""Runs steps on a backend, checks them, and reports how they went."""

import copy
from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import partial
from operator import call as just_call
from typing import Any, NamedTuple

import numpy as np

from fastopt import backends
from fastopt.arrays.borrowing import borrowed
from fastopt.arrays.layout import Staging
from fastopt.arrays.memory import HOST, Array, Memory
from fastopt.backends.plan import Plan
from fastopt.backends.spans import Extras, Whole
from fastopt.backends.sums import SUM_COLUMNS, SUM_TENSORS, UPDATE
from fastopt.errors import NonFiniteGradientError
from fastopt.system.interrupts import uninterrupted

from .ledger import Ledger, Skips, StepInfo
from .planner import Planner
from .plans import Call, KeptPlan, pattern_of
from .validate import Parameter, ValidatedCall, in_weights_order, tidied
from .verify import Check, probe

MOST_PLANS = 64  # a step in buckets needs one for each

# Takes a phase and each parameter's `sums`, and adds to those the other shards' sums.
Combine = Callable[[int, list[Array | None]], None]

_new_tuple = tuple.__new__  # twice as fast as a named tuple's own constructor


class Ready(NamedTuple):
    """A plan that points at one call's arrays, some of which may be copies."""

    plan: Plan
    held: tuple[Call, ...]  # those arrays, and the tensors that their views borrow from
    validated: ValidatedCall | None = None  # None if the plan was a kept one
    staging: Staging | None = None


class Dispatcher:
    """Steps a fixed list of parameters. It is not thread-safe, and keeps no caller's array alive.

    `validate` makes a plan for a call. Later calls `find` that plan for as long as their arrays are
    alike. On a device, steps do not wait for their outcome unless they are compared with the
    reference: a ledger follows them.
    """

    def __init__(
        self,
        parameters: Sequence[Parameter],
        memory: Memory,
        backend: str,
        check: str,
        around: Callable[..., Any] = just_call,
    ) -> None:
        """`around` is called with the function that writes each step, and must call it."""
        self.parameters, self.memory, self._check, self._around = parameters, memory, check, around
        self._first_group = parameters[0].group
        in_c_library = all(x.group.rule.runs_in_c for x in parameters)
        self.backend = backends.choose(backend, memory, in_c_library)
        self._planner = Planner(self.backend, memory)
        self.counter = memory.zeros((1,), np.dtype(np.int64))
        self.latest: KeptPlan | None = None  # the one last found or kept
        self._kept: dict[Hashable, KeptPlan] = {}
        self._compares = check in ("sample", "full")
        self.combine: Combine | None = None  # for a front whose parameters are shards
        self.wholes: Mapping[int, Whole] = {}  # by id, for such shards under Muon: set it first
        self.skips = Skips()
        self.ledger = None if memory is HOST or self._compares else Ledger(self.skips)

    def part(self, positions: Sequence[int]) -> "Dispatcher":
        """One for some of the parameters, which counts and reports together with this one."""
        part = copy.copy(self)
        part.parameters, part.latest, part._kept = [self.parameters[i] for i in positions], None, {}
        return part

    def hand_over(self, successor: "Dispatcher | None") -> None:
        """Leave what is yet to be reported to the dispatcher that replaces this one, if any."""
        if successor:
            successor.skips.count = self.skips.count
        if self.ledger and successor and successor.ledger:
            self.ledger.hand_over(successor.ledger)
        elif self.ledger:
            self.ledger.settle()

    def steps_taken(self, exact: bool = True) -> int:
        """Unless `exact`, it does not wait for a step that would be an error if it were refused."""
        return self.ledger.steps(exact) if self.ledger else self.memory.take(self.counter).item()

    def set_steps_taken(self, steps: int) -> None:
        self.memory.put(self.counter, ..., steps)
        if self.ledger:
            self.ledger.restart_at(steps)

    def _in_order(self, call: Call, extras: Extras) -> Call:
        if extras.zero_grads:  # which must reach the caller's own gradients
            return call
        return call[0], in_weights_order(call[1], self.parameters), *call[2:]

    def find(self, call: Call, extras: Extras) -> Ready | None:
        """A kept plan that fits the call, or fits it once its arrays are tidy."""
        kept = self.latest = self._kept.get(pattern_of(call, extras), self.latest)
        if kept is None or kept.with_copies != bool(call[2]):
            return None
        if kept.accepts(call, extras):
            return Ready(kept.plan, (call,))
        given, call = call, tuple(list(map(borrowed, items)) for items in call)
        try:
            call = call[0], tidied(call, self.parameters, extras.zero_grads), *call[2:]
        except (TypeError, ValueError):  # validation reports it, unless the weights are at fault
            return None
        call, staging = self._in_order(call, extras), None
        if kept.restage and not (call := kept.restage(call, staging := Staging())):
            return None
        fits = kept.accepts(call, extras)
        return Ready(kept.plan, (given, call), staging=staging) if fits else None

    def validate(self, call: Call, states: Sequence[Mapping[str, Array]], extras: Extras) -> Ready:
        """Check the call in full, probe its kernels, and make its plan. Nothing is written."""
        given = call
        call = self._in_order((call[0], list(map(borrowed, call[1])), *call[2:]), extras)
        validated = ValidatedCall(self.parameters, self.memory, call, states, extras.zero_grads)
        for span in validated.spans if self.wholes else ():
            span.whole = self.wholes.get(span.id)
        self._planner.choose_library(validated.spans, given[1])
        if self._check != "off" and self.backend != "numpy":
            probe(validated.spans, extras, self._planner)
        plan = self._planner.plan(validated.spans, self.counter, extras)
        keeping = None if self._compares else validated.for_keeping()
        if keeping and (rebind := plan.remember(validated.spans, keeping[0])):
            pattern = pattern_of(given, extras)
            if len(self._kept) >= MOST_PLANS and pattern not in self._kept:
                self._kept.popitem()
            self.latest = KeptPlan(plan, rebind, extras, bool(call[2]), keeping[1])
            self._kept[pattern] = self.latest
        return Ready(plan, (given, call), validated, validated.staging)

    def run(self, plan: Plan, extras: Extras, ready: Ready | None = None) -> StepInfo:
        """`ready` is needed unless the plan accepted the caller's arrays as they are."""
        staging = ready.staging if ready else None
        if staging is None and plan.native and not self.combine:  # no handler can interrupt it
            outcome = plan.outcome(self._around(plan.native))
        else:
            check = None
            if ready and ready.validated and self._compares:
                full, whole = self._check == "full", self.combine is None
                check = Check(ready.validated.spans, extras, self.backend, full, whole=whole)
                check.watch(plan)
            with uninterrupted():
                outcome = self._around(partial(self._write, plan, extras, staging))
                if self.ledger:
                    return self.ledger.add(outcome, self.parameters, extras, self._first_group.lr)
            if check:
                check.compare(outcome)

        steps, norm, applied, culprit = outcome
        if culprit is not None:
            label = self.parameters[culprit].label if culprit >= 0 else None
            raise NonFiniteGradientError(label, applied)
        if (self.skips.count or not applied) and (error := self.skips.note(applied, extras)):
            raise error.detached()
        return _new_tuple(StepInfo, (steps, self._first_group.lr, norm, not applied))

    def _write(self, plan: Plan, extras: Extras, staging: Staging | None) -> Any:
        if self.combine:
            for phase in (SUM_COLUMNS, SUM_TENSORS):
                plan.configure(extras._replace(phase=phase))
                plan.step()
                self.combine(phase, plan.sums)
            plan.configure(extras._replace(phase=UPDATE))
        outcome = plan.step()
        if staging:
            staging.write_back()
        return outcome
