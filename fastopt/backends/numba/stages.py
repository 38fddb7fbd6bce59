"""Picks and compiles the kernels that one rule needs in one storage."""

from typing import Any, NamedTuple

import numpy as np

from fastopt.arrays.memory import address
from fastopt.backends.spans import Extras, Span
from fastopt.formats.dtypes import FLOAT64, wide_dtype
from fastopt.rules import Rule

from . import loops, storage
from .element import element_of, value_limit
from .loops import Conditioning
from .records import COPY, GRAD, STAGES, STATE, WEIGHTS


class Form(NamedTuple):
    """What decides a span's code, without keeping the span's arrays alive."""

    variant: tuple[Any, ...]
    weights: np.dtype
    grad: np.dtype
    copy: np.dtype
    states: tuple[np.dtype, ...]
    has_low_bits: bool
    has_average: bool

    @classmethod
    def of(cls, span: Span) -> "Form":
        """An absent array is taken to be like the weights, should a later step bring it."""
        rule, state, weights = span.group.rule, span.state, span.weights
        return cls(
            rule.variant,
            weights.dtype,
            (weights if span.grad is None else span.grad).dtype,
            (weights if span.copy is None else span.copy).dtype,
            tuple(state[declared.name].dtype for declared in rule.states),
            "low_bits" in state,
            "ema" in state,
        )


_records: dict[Any, np.ndarray] = {}


def _fill_measuring(stages: Any, grad: np.dtype) -> None:
    real = wide_dtype(grad)
    stages["item_size"][GRAD] = grad.itemsize
    stages["measure_decode"] = storage.float_decoder(grad, real)
    stages["measure_add"], stages["measure_squares"] = loops.addition(real), loops.square_sum(real)


def _fill_updating(stages: Any, form: Form, rule: Rule, conditioning: Conditioning) -> None:
    real = wide_dtype(form.weights)
    streams = {
        WEIGHTS: (form.weights, *storage.weight_stages(form.weights, real, form.has_low_bits)),
        GRAD: (form.grad, storage.float_decoder(form.grad, real), 0),
        COPY: (form.copy, 0, storage.nearest_encoder(form.copy, real)),
    }
    for slot, (dtype, declared) in enumerate(zip(form.states, rule.states, strict=True)):
        streams[STATE + slot] = (dtype, *storage.state_stages(dtype, real, declared.signed))
    for index, (dtype, decode, encode) in streams.items():
        stages["item_size"][index] = dtype.itemsize
        stages["decode"][index], stages["encode"][index] = decode, encode

    element = element_of(rule, real)
    stages["prepare"] = loops.preparation(element, real)
    # A reduction of g² needs the gradient conditioned first, in a stage of its own.
    fused = Conditioning() if rule.reductions else conditioning
    stages["loop"], stages["loop_conditions"] = loops.rule_loop(rule, real, fused), any(fused)
    stages["advance"] = loops.product_advance(element) if rule.keeps_product else 0
    stages["condition"], stages["add"] = loops.conditioner(real), loops.addition(real)
    stages["squares"] = loops.square_sum(real)
    stages["average"] = loops.averaging(real) if form.has_average else 0
    stages["state_count"], stages["real_size"] = len(form.states), real.itemsize
    stages["by_row"], stages["planes"] = rule.walks_rows, rule.history_length
    stages["row_slots"] = element.row_slots
    stages["is_wide"] = not stages["decode"].any()
    stages["limit"] = value_limit(all(dtype == FLOAT64 for dtype in (form.weights, *form.states)))


def measuring_stages(grad: np.dtype) -> int:
    """The address of a STAGES record that can only measure. It lasts as long as the process."""
    if grad not in _records:
        record = np.zeros(1, STAGES)
        _fill_measuring(record[0], grad)
        _records.setdefault(grad, record)
    return address(_records[grad])


def stages_for(form: Form, rule: Rule, extras: Extras) -> int:
    """The address of a whole STAGES record."""
    conditioning = Conditioning(
        scales=rule.maximize or extras.grad_scale is not None or extras.max_grad_norm is not None,
        clips=extras.max_grad_value is not None,
        decays=rule.weight_decay != 0 and not rule.decoupled_weight_decay,
    )
    if (form, conditioning) not in _records:
        record = np.zeros(1, STAGES)
        _fill_measuring(record[0], form.grad)
        _fill_updating(record[0], form, rule, conditioning)
        _records.setdefault((form, conditioning), record)
    return address(_records[form, conditioning])
