"""Makes the plan for a list of spans: the backend's own, or one around it for Muon."""

from collections.abc import Sequence
from importlib import import_module
from typing import Any

from fastopt import backends
from fastopt.arrays.gradients import stored
from fastopt.arrays.memory import Array, Memory
from fastopt.backends.plan import Plan
from fastopt.backends.spans import Extras, Form, Span


def _muon() -> Any:
    return import_module("fastopt.backends.muon")  # on first use, to keep `import fastopt` quick


class Planner:
    """Its plans share their scratch, so only one of them may run at a time."""

    def __init__(self, backend: str, memory: Memory) -> None:
        self.backend, self._memory = backend, memory
        self._library: Any = None
        self._scratch: Any = None

    def choose_library(self, spans: Sequence[Span], grads: Sequence[Any]) -> None:
        """Call it first. Plans then take matrix products from the library of these gradients."""
        if any(span.rule.orthogonalises for span in spans):
            self._library = _muon().library_for(list(map(stored, grads)), self._memory)
            self._scratch = self._scratch or _muon().Scratch(self._memory)

    def code_of(self, span: Span) -> tuple[Any, ...]:
        """What decides the code that a span runs."""
        form, sides = Form.of(span), span.source and tuple(span.source.sides())
        if not span.rule.orthogonalises:
            return form, sides
        return form, sides, type(self._library), self._library.precision(form.real)

    def plan(self, spans: Sequence[Span], counter: Array, extras: Extras) -> Plan:
        plan_type = backends.load(self.backend).Plan
        if any(span.rule.orthogonalises for span in spans):
            plan = _muon().MuonPlan(spans, counter, extras, plan_type, self._library, self._scratch)
        else:
            plan = plan_type(spans, counter)
        plan.configure(extras)
        return plan
