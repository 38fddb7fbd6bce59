"""Kernels on runs of decoded values: a rule's loop, and the extras. They name no format."""

from typing import Any, NamedTuple

import numpy as np

from fastopt.backends.spans import CLOCK, RULE
from fastopt.formats.dtypes import MAX_STATES
from fastopt.rules import Rule

from .compiler import kernel
from .element import NO_TOTALS, SHARED, Element, average, condition, element_of, needs_conditioning
from .native import add_in_any_order, disguised, inlined, pointer, use_widest_vectors
from .primitives import head, like, record, select
from .records import CONSTANTS_AT, FRAME, JOB, ROW_STATE_AT, SPAN, STAGES, STATE, STREAM


@inlined
def _state_values(frame: int, slot: int, real: Any) -> Any:
    return pointer(record(frame, STREAM, STATE + slot).values, real)


@inlined
def _sum_window(x: Any, grads: Any, n: int, real: Any) -> None:
    sums = pointer(x.scratch, real)
    for i in range(n):
        sums[i] = grads[i] * grads[i]
    for plane in range(x.planes):
        earlier = pointer(x.history + plane * x.plane_size, real)
        for i in range(n):
            sums[i] += earlier[i]


@inlined
def _shift_window(x: Any, n: int, real: Any) -> None:
    """The scratch tile holds each new g², or a negative number where the window is to stay."""
    newest = pointer(x.scratch, real)
    for plane in range(x.planes - 1, -1, -1):
        at = x.history + plane * x.plane_size
        own, newer = pointer(at, real), pointer(at - x.plane_size if plane else x.scratch, real)
        for i in range(n):
            own[i] = select(newest[i] < like(own[i], 0), own[i], newer[i])


class Conditioning(NamedTuple):
    """What a step may do to its gradients, so that a loop need not pay for the rest."""

    scales: bool = False
    clips: bool = False
    decays: bool = False


def rule_loop(rule: Rule, real: np.dtype, conditioning: Conditioning) -> int:
    """The kernel does that much conditioning, and returns whether the guard held anything back."""
    element, by_row, windowed = element_of(rule, real), rule.walks_rows, rule.history_length > 0
    conditions, (_, clips, decays) = any(conditioning), conditioning
    count, update, zero = element.constant_count, element.update, real.type(0)
    has0, has1, has2, has3 = (bool(element.element_slots >> i & 1) for i in range(MAX_STATES))
    row_slots, in_scratch = element.row_slots, windowed or rule.is_factored

    def loop(frame: int, weights_at: int, grads_at: int, n: int) -> int:
        use_widest_vectors()
        x, k = record(frame, FRAME), head(pointer(frame + CONSTANTS_AT, real), count)
        weights, grads = pointer(weights_at, real), pointer(grads_at, real)
        s0, s1 = _state_values(frame, 0, real), _state_values(frame, 1, real)
        s2, s3 = _state_values(frame, 2, real), _state_values(frame, 3, real)
        window, row_mean = pointer(x.scratch, real), like(zero, x.row_mean)
        row = head(pointer(frame + ROW_STATE_AT, real), MAX_STATES)
        if windowed:
            _sum_window(x, grads, n, real)
        if row_slots:  # whose new values depend on no element of the row
            new_row = update(k, zero, zero, row_mean, row)[1]
            for slot in range(MAX_STATES):
                if row_slots >> slot & 1:
                    _state_values(frame, slot, real)[0] = new_row[slot]
        any_held, nothing = False, frame & 63  # frames start at cache lines
        for i in range(n):
            g = condition(k, grads[i], weights[i], clips, decays) if conditions else grads[i]
            g2 = row_mean if by_row else window[i] if in_scratch else g * g
            old = (
                s0[i] if has0 else row[0],
                s1[i] if has1 else row[1],
                s2[i] if has2 else row[2],
                s3[i] if has3 else row[3],
            )
            weights[i], new, held = update(k, disguised(weights[i], nothing), g, g2, old)
            any_held |= held
            if has0:
                s0[i] = new[0]
            if has1:
                s1[i] = new[1]
            if has2:
                s2[i] = new[2]
            if has3:
                s3[i] = new[3]
            if windowed:
                window[i] = select(held, like(g, -1), g * g)
        if windowed:
            _shift_window(x, n, real)
        return any_held

    features = {
        "by_row": by_row,
        "windowed": windowed,
        "in_scratch": in_scratch,
        **conditioning._asdict(),
    }
    return kernel(loop, element.name, *(name for name in features if features[name])).address


def preparation(element: Element, real: np.dtype) -> int:
    """The kernel fills the frame's constants for a parameter's next step."""
    prepare_constants = element.prepare

    def prepare(frame: int, span: int, job_at: int, totals_at: int) -> int:
        use_widest_vectors()
        x, p, job = record(frame, FRAME), record(span, SPAN), record(job_at, JOB)
        r, k = record(p.rule, RULE), pointer(frame + CONSTANTS_AT, real)
        stages = record(x.stages, STAGES)
        totals = head(pointer(totals_at, np.float64), 3) if totals_at else NO_TOTALS
        clock, limits = record(p.clock, CLOCK), head(stages.limits, 3)
        prepare_constants(k, r, clock, job.factor, job.max_grad_value, limits, totals)
        x.conditioned = needs_conditioning(k) and not stages.loop_conditions
        x.ema_rate = 1 - r.ema_decay
        return 0

    return kernel(prepare, element.name).address


def clock_advance(element: Element) -> int:
    advance_clock = element.advance

    def advance(span: int) -> int:
        use_widest_vectors()
        p = record(span, SPAN)
        advance_clock(record(p.rule, RULE), record(p.clock, CLOCK))
        return 0

    return kernel(advance, element.name).address


def measuring_loop(rule: Rule, real: np.dtype, conditioning: Conditioning) -> int:
    """The kernel adds the squares of what the rule measures to the frame's two sums."""
    element, is_factored = element_of(rule, real), rule.is_factored
    conditions, (_, clips, decays) = any(conditioning), conditioning
    count, measure, zero = element.constant_count, element.measure, real.type(0)
    has0, has1, has2, has3 = (bool(element.element_slots >> i & 1) for i in range(MAX_STATES))

    def sum_elements(frame: int, weights_at: int, grads_at: int, n: int) -> int:
        use_widest_vectors()
        x, k = record(frame, FRAME), head(pointer(frame + CONSTANTS_AT, real), count)
        weights, grads = pointer(weights_at, real), pointer(grads_at, real)
        s0, s1 = _state_values(frame, 0, real), _state_values(frame, 1, real)
        s2, s3 = _state_values(frame, 2, real), _state_values(frame, 3, real)
        estimates, first, second = pointer(x.scratch, real), x.squares[0], x.squares[1]
        for i in range(n):
            g = condition(k, grads[i], weights[i], clips, decays) if conditions else grads[i]
            state = (
                s0[i] if has0 else zero,
                s1[i] if has1 else zero,
                s2[i] if has2 else zero,
                s3[i] if has3 else zero,
            )
            a, b = measure(k, weights[i], g, estimates[i] if is_factored else g * g, state)
            first = add_in_any_order(first, np.float64(a) * np.float64(a))
            second = add_in_any_order(second, np.float64(b) * np.float64(b))
        x.squares[0], x.squares[1] = first, second
        return 0

    features = (name for name, is_on in conditioning._asdict().items() if is_on)
    return kernel(sum_elements, element.name, *features).address


def conditioner(real: np.dtype) -> int:
    def condition_all(frame: int, out_at: int, grads_at: int, weights_at: int, n: int) -> int:
        use_widest_vectors()
        k = head(pointer(frame + CONSTANTS_AT, real), SHARED)
        out, grads = pointer(out_at, real), pointer(grads_at, real)
        weights = pointer(weights_at, real)
        for i in range(n):
            out[i] = condition(k, grads[i], weights[i])
        return 0

    return kernel(condition_all, real).address


def averaging(real: np.dtype) -> int:
    def average_all(frame: int, averages_at: int, weights_at: int, n: int) -> int:
        use_widest_vectors()
        averages, weights = pointer(averages_at, real), pointer(weights_at, real)
        x = record(frame, FRAME)
        rate, noise = like(weights[0], x.ema_rate), like(weights[0], x.ema_noise)
        for i in range(n):
            averages[i] = average(averages[i], weights[i], rate, noise)
        return 0

    return kernel(average_all, real).address


def addition(real: np.dtype) -> int:
    def add(sums_at: int, terms_at: int, n: int, is_first: int, weight_at: int) -> int:
        use_widest_vectors()
        sums, terms = pointer(sums_at, real), pointer(terms_at, real)
        weight = like(terms[0], pointer(weight_at, np.float64)[0])
        for i in range(n):
            sums[i] = weight * terms[i] if is_first else sums[i] + weight * terms[i]
        return 0

    return kernel(add, real).address


def square_sum(real: np.dtype) -> int:
    """The kernel leaves a float64 sum of squares in a cell, from which it first takes a factor
    for float64 values. The squares of float32 values are always in range."""
    is_float64 = real.itemsize == 8

    def squares(cell_at: int, values_at: int, n: int) -> int:
        use_widest_vectors()
        cell, values = pointer(cell_at, np.float64), pointer(values_at, real)
        factor, total = cell[0], 0.0
        for i in range(n):
            x = values[i] * factor if is_float64 else like(total, values[i])
            total = add_in_any_order(total, x * x)
        cell[0] = total
        return 0

    return kernel(squares, real).address
