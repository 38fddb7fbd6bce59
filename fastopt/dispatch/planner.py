"""Makes the plan for a list of spans: the backend's own, or one around it for Muon."""

from collections.abc import Sequence
from typing import Any

from fastopt import backends
from fastopt.arrays.memory import Array, Memory
from fastopt.backends.muon import Library, MuonPlan, Scratch, library_for
from fastopt.backends.plan import Plan
from fastopt.backends.spans import Extras, Form, Span


class Planner:
    """Its plans share their scratch, so only one of them may run at a time."""

    def __init__(self, backend: str, memory: Memory) -> None:
        self.backend, self._memory, self._scratch = backend, memory, Scratch(memory)
        self._library = Library(memory)

    def choose_library(self, spans: Sequence[Span], grads: Sequence[Any]) -> None:
        """Later plans take any matrix products from the library of these gradients."""
        if any(span.rule.orthogonalises for span in spans):
            self._library = library_for(grads, self._memory)

    def code_of(self, span: Span) -> tuple[Any, ...]:
        """What decides the code that a span runs."""
        form = Form.of(span)
        if not span.rule.orthogonalises:
            return (form,)
        return form, type(self._library), self._library.precision(form.real)

    def plan(self, spans: Sequence[Span], counter: Array, extras: Extras) -> Plan:
        plan_type = backends.load(self.backend).Plan
        if any(span.rule.orthogonalises for span in spans):
            plan = MuonPlan(spans, counter, extras, plan_type, self._library, self._scratch)
        else:
            plan = plan_type(spans, counter)
        plan.configure(extras)
        return plan
