"""Runs steps on a backend, checks them, and reports how they went."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from fastopt import backends
from fastopt.arrays.memory import HOST, Array, Memory
from fastopt.backends.plan import Plan
from fastopt.backends.spans import Extras
from fastopt.errors import NonFiniteGradientError
from fastopt.system.interrupts import uninterrupted

from .ledger import Ledger
from .plans import Call, KeptPlan, KeptPlans
from .validate import Binding, Parameter, in_weights_order
from .verify import Check, probe

States = Sequence[Mapping[str, Array]]


class StepInfo(NamedTuple):
    """How a step went."""

    step: int  # steps applied so far, this one included
    lr: float  # of the first group
    grad_norm: float | None  # unscaled, before clipping; None when no norm was needed
    skipped: bool


_new_tuple = tuple.__new__  # twice as fast as a named tuple's own constructor


class Dispatcher:
    """Steps a fixed list of parameters. It is not thread-safe, and keeps no caller's array alive.

    The first call is validated in full. Later ones reuse a plan for as long as the backend's
    fast check finds that their arrays are alike. On a device, steps do not wait for their outcome
    unless they are compared with the reference: a ledger follows them.
    """

    def __init__(
        self, parameters: Sequence[Parameter], memory: Memory, backend: str, check: str
    ) -> None:
        self.parameters, self.memory, self._check = parameters, memory, check
        self._first_group = parameters[0].group
        in_c_library = self._first_group.rule.kind is not None
        self.backend = backends.choose(backend, memory, in_c_library)
        self._counter = memory.zeros((1,), np.dtype(np.int64))
        self._kept = KeptPlans()
        self._compares = check in ("sample", "full")
        self._ledger = None if memory is HOST or self._compares else Ledger()

    @property
    def steps_taken(self) -> int:
        if self._ledger:
            return self._ledger.steps(exact=True)
        return int(self.memory.take(self._counter)[0])

    @steps_taken.setter
    def steps_taken(self, steps: int) -> None:
        self.memory.put(self._counter, ..., steps)
        if self._ledger:
            self._ledger.restart_at(steps)

    @property
    def steps_expected(self) -> int:
        """For schedules. It does not wait for a step that would be an error if it were refused."""
        return self._ledger.steps(exact=False) if self._ledger else self.steps_taken

    def succeed(self, earlier: "Dispatcher") -> None:
        """Take over the errors that a dispatcher which this one replaces has yet to report."""
        if self._ledger and earlier._ledger:
            self._ledger.succeed(earlier._ledger)

    def settle(self) -> None:
        """Raise any error that an earlier step has yet to report."""
        if self._ledger:
            self._ledger.settle()

    def forget_plan(self) -> None:
        """Call this after replacing a state array, or changing a rule's variant."""
        self._kept.clear()

    def accepts(self, call: Call, extras: Extras) -> bool:
        """Whether a kept plan fits this call. If so, it now stands for it."""
        return self._kept.find(call, extras)

    def step(self, call: Call, states: States, extras: Extras, accepted: bool = False) -> StepInfo:
        """`accepted` says that `accepts` has just been true for this call."""
        kept = self._kept.latest
        if kept is None or not (accepted or kept.accepts(call, extras)):
            call, kept = self._search(call, extras)
        if kept is None:
            bound, plan = self._plan_for(call, states, extras)
            full = self._check == "full"
            check = Check(bound.spans, extras, self.backend, full) if self._compares else None
            with uninterrupted():
                outcome = plan.step()
                bound.staging.write_back()
                if self._ledger:
                    return self._defer(outcome, extras)
            if check:
                check.compare(outcome)
        elif kept.plan.uninterruptible:
            outcome = kept.plan.step()
        else:
            with uninterrupted():
                outcome = kept.plan.step()
                if self._ledger:
                    return self._defer(outcome, extras)

        steps, norm, applied, culprit = outcome
        if culprit is not None:
            label = self.parameters[culprit].label if culprit >= 0 else None
            raise NonFiniteGradientError(label, applied)
        return _new_tuple(StepInfo, (steps, self._first_group.lr, norm, not applied))

    def prepare(self, call: Call, states: States, extras: Extras) -> None:
        """Do all that `step` would, short of stepping."""
        # The binding must outlive this: the plan points into its converted copies.
        _bound, plan = self._plan_for(call, states, extras)
        plan.prepare()

    def _search(self, call: Call, extras: Extras) -> tuple[Call, KeptPlan | None]:
        """The call, which may now hold copies of some gradients, and a kept plan that fits it."""
        found = self._kept.search(call, extras)
        if not found and not extras.zero_grads:
            grads = in_weights_order(call[1], self.parameters)
            if grads is not call[1]:
                call = (call[0], grads, *call[2:])
                found = self._kept.find(call, extras)
        return call, self._kept.latest if found else None

    def _plan_for(self, call: Call, states: States, extras: Extras) -> tuple[Binding, Plan]:
        weights, grads, copies = call[:3]
        bound = Binding(
            self.parameters, self.memory, weights, grads, copies, states, extras.zero_grads
        )
        if self._check != "off" and self.backend != "numpy":
            probe(bound.spans, extras, self.backend)
        plan = backends.load(self.backend).Plan(bound.spans, self._counter)
        plan.configure(extras)
        if not self._compares and not bound.staging.copied:
            rebind = plan.remember(bound.spans, bound.operands)
            if rebind:
                self._kept.keep(plan, rebind, call, extras)
        return bound, plan

    def _defer(self, outcome: Any, extras: Extras) -> Any:
        assert self._ledger
        return self._ledger.add(outcome, self.parameters, extras, self._first_group.lr)
