"""Muon's passes over memory, each of which is a step of SGD on spans that stand in for its own.

    intake      G ← the gradient, scaled and clipped. It advances the clock and zeroes the gradient.
    momentum    m ← μm + (1 − μ)G, and U ← the direction to orthogonalise.
    descent     θ ← θ(1 − ηλ) − ηsX, with the low bits, bounds, average and copy.

G and U are the "weights" of their stages, at a rate and a decay of −1: θ(1 − 1) + d is d. They
start as a huge number, which stays wherever the guard holds an element back or the step is dropped.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from fastopt.arrays.overlap import Operand
from fastopt.backends.plan import PendingOutcome, Plan, Rebind
from fastopt.backends.spans import CLOCK, Group, Outcome, Span
from fastopt.rules import SGD, Muon, Rule

_DECOUPLED = SGD(decoupled_weight_decay=True)
_OVERWRITING = _DECOUPLED.edited(lr=-1.0, weight_decay=-1.0)
_LISTS = {"weights": 0, "grad": 1, "copy": 2}  # of a call, whose last list has the state
_STATE_LIST = 3


def intake_rule(rule: Rule) -> Rule:
    return _OVERWRITING.edited(maximize=rule.maximize)


def momentum_rule(rule: Muon) -> Rule:
    momentum = max(rule.momentum, 1e-300)  # at 0, SGD would leave the buffer out
    return _OVERWRITING.edited(momentum=momentum, nesterov=rule.nesterov, momentum_form="average")


def descent_rule(rule: Muon, rate_factor: float) -> Rule:
    """For a rate of ηs."""
    return _DECOUPLED.edited(weight_decay=rule.weight_decay / rate_factor, bounds=rule.bounds)


def rate_factor(rule: Muon, shape: tuple[int, ...]) -> float:
    rows, columns = shape[0], math.prod(shape[1:])
    if rule.adjust_lr_fn == "match_rms_adamw":
        return 0.2 * math.sqrt(max(rows, columns))
    return math.sqrt(max(1, rows / columns))


def as_sgd(spans: Sequence[Span]) -> list[Span]:
    """Spans with the same arrays, for a plan that only measures. Its clock is no device's."""
    group, clock = Group(SGD(momentum=0.5)), np.zeros(1, CLOCK)
    return [
        replace(x, group=group if x.rule.orthogonalises else x.group, clock=clock) for x in spans
    ]


class Stage:
    """A backend's plan on stand-ins for some of a step's spans."""

    def __init__(
        self,
        new_plan: Callable[[Sequence[Span]], Plan],
        stand_ins: Mapping[int, Span],
        is_callers: Callable[[int, str], bool],
    ) -> None:
        """`stand_ins` are keyed by the position of the span that each stands for. `is_callers`
        takes such a position and a role, and says whether the stand-in has the caller's array."""
        self.plan = new_plan(list(stand_ins.values()))
        self._positions, self._is_callers = list(stand_ins), is_callers
        self._stand_ins = list(stand_ins.values())

    def culprit_of(self, outcome: Outcome | PendingOutcome) -> int | None:
        *_, culprit = outcome
        return culprit if culprit is None or culprit < 0 else self._positions[culprit]

    def remember(self, by_span: Mapping[int, list[tuple[int, Operand]]]) -> Rebind | None:
        """`by_span` has each span's operands, with their places in their lists of the call."""
        spans, self._stand_ins = self._stand_ins, []  # a kept plan holds none of their arrays
        lists: list[list[tuple[int, Operand]]] = [[], [], [], []]
        for index, position in enumerate(self._positions):
            for place, operand in by_span[position]:
                if self._is_callers(position, operand.role):
                    lists[list_of(operand)].append((place, operand._replace(span=index)))
        operands = [operand for own in lists for _, operand in own]
        places = [[place for place, _ in own] for own in lists]
        if (rebind := self.plan.remember(spans, operands)) is None:
            return None

        def rebind_own(*call: list[Any]) -> bool:
            pairs = zip(call, places, strict=False)
            own = [[items[i] for i in chosen] if items else [] for items, chosen in pairs]
            return not any(own) or rebind(*own)  # an engine's own state is in no call

        return rebind_own


def list_of(operand: Operand) -> int:
    return _LISTS.get(operand.role, _STATE_LIST)
