"""What one thread of each block does before the others start: all of a step's float64."""

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

from fastopt.backends import spans
from fastopt.backends.numba import formats
from fastopt.backends.numba.element import NO_TOTALS, Element, verdict
from fastopt.backends.numba.formats import even_noise, noise_key, state_phase, weight_phase
from fastopt.backends.numba.primitives import record, scalar, sqrt
from fastopt.formats.dtypes import MAX_STATES

from . import records
from .access import ALIGNMENT, access, atomic_add, atomic_max, atomic_swap, word
from .measure import norm_of
from .records import GRAD, HEADER, HISTORY, INDEX, LAST_RANK, RANK_BITS, SIBLINGS
from .threads import fence, never_inlined

# What that thread tells the others, beside the rule's constants. ACTION is one of three.
ACTION, ALIGNED, WEIGHT_PHASE, STATE_PHASE = range(4)
FACTS = STATE_PHASE + MAX_STATES
NOTHING, ZERO_ONLY, UPDATE = range(3)

_load_integer, _store_integer = access(np.dtype(np.int64))[2:]
_load_total = access(np.dtype(np.float64)).load_one


@scalar
def blame(header: int, serial: int, rank: int) -> None:
    atomic_max(word(header, records.STATUS_AT) + records.BLAME, serial << RANK_BITS | rank)


@scalar
def _judge(header: int, serial: int, reports: bool) -> tuple[bool, float]:
    """Whether the step goes ahead, and the factor for its gradients. Every block finds the same."""
    h = record(header, HEADER)
    status, scale = record(h["status"], records.STATUS), h["grad_scale"]
    norm, apply, factor = 0.0, True, 1 / scale
    if h["needs_norm"]:
        measured = norm_of(status["tiny"], status["ordinary"], status["huge"])
        norm = (sqrt(h["squared_norm"]) if h["has_squared_norm"] else measured) / scale
        apply, factor = verdict(norm, scale, h)
    if reports:
        steps = _load_integer(h["counter"], 0) + (h["counted"] if apply else 0)
        _store_integer(h["counter"], 0, steps)
        status["steps"], status["applied"], status["norm"] = steps, apply, norm
        if not apply and not h["skip_nonfinite"]:
            # A combined norm may be too large through the fault of another call.
            is_alone = not h["has_squared_norm"]
            is_own = is_alone or status["suspect"] >> RANK_BITS == records.NOT_FINITE
            blame(header, serial, status["suspect"] & LAST_RANK if is_own else 0)
    return apply, factor


@scalar
def _note_facts(key: int, span: int, step: int, facts: Any) -> None:
    offset = word(span, records.OFFSET)  # the phases are those of the span's first element
    addresses = word(span, records.WEIGHTS) | word(span, GRAD) | word(span, records.COPY)
    addresses |= word(span, HISTORY) | word(span, records.LOW_BITS) | word(span, records.EMA)
    facts[WEIGHT_PHASE] = even_noise(weight_phase(key, step), offset)
    for slot in range(MAX_STATES):
        facts[STATE_PHASE + slot] = even_noise(state_phase(key, step, slot), offset)
        addresses |= word(span, records.STATE + slot)
    if word(span, HISTORY):
        addresses |= 4 * word(span, records.SIZE)  # where its second plane starts
    facts[ALIGNED] = addresses & ALIGNMENT - 1 == 0


@scalar
def _is_last_reader(header: int, entry: int) -> bool:
    """Whether all the other blocks of this span have read its clock."""
    if word(entry, SIBLINGS) == 1:
        return True
    ticket = record(header, HEADER)["tickets"] + 8 * word(entry, INDEX)
    fence()
    is_last = atomic_add(ticket, 1) + 1 == word(entry, SIBLINGS)
    if is_last:
        atomic_swap(ticket, 0)
    return is_last


@cache
def preparer(element: Element, limits: tuple[float, ...], updates: bool) -> Callable[..., None]:
    """The constants that it leaves are the element's, and then the average's rate and noise.

    Only a kernel that `updates` has the tensor's totals, and counts the step.
    """
    prepare_rule, advance = element.prepare, element.advance
    count = element.constant_count

    @scalar
    def prepare(
        header: int, entry: int, span: int, serial: int, reports: bool, constants: Any, facts: Any
    ) -> None:
        never_inlined()
        h, (apply, factor) = record(header, HEADER), _judge(header, serial, reports)
        facts[ACTION] = NOTHING
        if not word(span, GRAD) or not (apply or h["zero_grads"]):
            return
        facts[ACTION] = UPDATE if apply else ZERO_ONLY
        clock = record(word(span, records.CLOCK), spans.CLOCK)
        rule = record(word(span, records.RULE), spans.RULE)
        steps, sums, totals = clock["step"], word(span, records.SPAN_SUMS), NO_TOTALS
        if updates and sums:
            totals = _load_total(sums, 0), _load_total(sums, 1), _load_total(sums, 2)
        prepare_rule(constants, rule, clock, factor, h["max_grad_value"], limits, totals)
        key = noise_key(h["seed"], word(span, records.ID))
        constants[count] = 1 - rule["ema_decay"]
        constants[count + 1] = formats.average_noise(key, steps + 1)
        _note_facts(key, span, steps + 1, facts)
        if updates and apply and _is_last_reader(header, entry):
            advance(rule, clock)

    return prepare
