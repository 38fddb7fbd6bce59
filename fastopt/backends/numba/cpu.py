"""The Numba backend on the CPU. It picks the kernels that each span needs, and then makes one
native call per step, which holds no GIL."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numba
import numpy as np

from fastopt.arrays.memory import Array, address
from fastopt.backends import blas, pool
from fastopt.backends.spans import Extras, Form, Outcome, Span
from fastopt.backends.table import TablePlan
from fastopt.formats.dtypes import FLOAT64, wide_dtype
from fastopt.rules import Rule

from . import helpers, loops, panels, records, runs, sources, step, storage, sums, tasks
from .compiler import PROCESSOR, kernel
from .element import element_of
from .formats import even_noise, hashed_noise
from .loops import Conditioning
from .records import COPY, GRAD, JOB, SPAN, STAGES, STATE, TASK_BYTES, WEIGHTS, set_options

if numba.config.DISABLE_JIT:  # type: ignore[attr-defined]
    raise ImportError("NUMBA_DISABLE_JIT is set")

_stages: dict[Any, np.ndarray] = {}  # by form and conditioning


def describe() -> str:
    return f"Numba {numba.__version__} for {PROCESSOR or 'any processor'}"


def _parallel_for(openmp: pool.OpenMP | None) -> tuple[int, ...]:
    if pool.POOL:
        return pool.addresses(openmp)
    return kernel(helpers.parallel_for).address, kernel(helpers.help_once).address


def _fill_updating(stages: Any, form: Form, rule: Rule, conditioning: Conditioning) -> None:
    real, copy = form.real, form.weights if form.copy is None else form.copy
    weights = storage.codec(form.weights, real, hashed_noise, has_low_bits=form.has_low_bits)
    streams = {
        WEIGHTS: (form.weights, *weights),
        GRAD: (form.grad, storage.decoder(form.grad, real), 0),
        COPY: (copy, 0, storage.encoder(copy, real)),
    }
    for slot, (dtype, signed) in enumerate(form.states):
        streams[STATE + slot] = (dtype, *storage.codec(dtype, real, even_noise, signed))
    for index, (dtype, decode, encode) in streams.items():
        stages["item_size"][index] = dtype.itemsize
        stages["decode"][index], stages["encode"][index] = decode, encode

    element = element_of(rule, real)
    stages["prepare"] = loops.preparation(element, real)
    # A reduction of g² needs the gradient conditioned first, in a stage of its own.
    fused = Conditioning() if rule.reductions else conditioning
    if rule.sums_tensor:
        stages["sum_elements"] = loops.measuring_loop(rule, real, fused)
    for name, stage in sums.factor_stages(element, real).items() if rule.is_factored else ():
        stages[name] = stage
    stages["loop"], stages["loop_conditions"] = loops.rule_loop(rule, real, fused), any(fused)
    stages["advance"] = loops.clock_advance(element) if rule.carried else 0
    stages["condition"], stages["add"] = loops.conditioner(real), loops.addition(real)
    stages["squares"] = loops.square_sum(real)
    stages["average"] = loops.averaging(real) if form.has_ema else 0
    stages["state_count"], stages["real_size"] = len(form.states), real.itemsize
    stages["by_row"], stages["planes"] = rule.walks_rows, rule.history_length
    stages["row_slots"] = element.row_slots
    stages["is_wide"] = not stages["decode"].any()
    stages["limits"] = form.limits


def stages_for(form: Form, rule: Rule, extras: Extras | None) -> int:
    """The address of a STAGES that is never freed. With no extras it can only measure."""
    conditioning = extras and Conditioning(
        # A tensor whose sums show a bad gradient is scaled by NaN.
        scales=bool(rule.maximize or rule.sums_tensor or extras.grad_scale or extras.max_grad_norm),
        clips=extras.max_grad_value is not None,
        decays=rule.outer_decay == "l2",
    )
    if (form, conditioning) not in _stages:
        record, real = np.zeros(1, STAGES), wide_dtype(form.grad)
        record["item_size"][0, GRAD] = form.grad.itemsize
        record["measure_decode"] = storage.decoder(form.grad, real)
        record["measure_add"] = loops.addition(real)
        record["measure_squares"] = loops.square_sum(real)
        if conditioning is not None:
            _fill_updating(record[0], form, rule, conditioning)
        _stages.setdefault((form, conditioning), record)
    return address(_stages[form, conditioning])


class Plan(TablePlan):
    def __init__(self, spans: Sequence[Span], counter: Array) -> None:
        super().__init__(spans, counter, SPAN)
        self._forms = list(map(Form.of, spans))
        self._rules = {form: span.rule for form, span in zip(self._forms, spans, strict=True)}
        self._tasks = np.empty((records.TASK_RECORDS + 1) * TASK_BYTES, np.uint8)
        self.job = np.zeros(1, JOB)
        self._job, self._job_at = self.job[0], address(self.job)
        self._all_float64 = all(form.weights == FLOAT64 for form in self._rules)
        self._job["spans"], self._job["count"] = address(self.table), len(spans)
        self._job["tasks"] = -(-address(self._tasks) // TASK_BYTES) * TASK_BYTES
        self._job["counter"] = address(counter)
        self._job["thread_cost"] = 1 if pool.POOL else helpers.THREAD_COST
        self._is_prepared = False
        self.table["panel"] = [panels.panel_of(span) if span.is_outer else 0 for span in spans]
        self._by_blas = [self.uses_blas and blas.takes(span.source) for span in spans]

    def configure(self, extras: Extras) -> None:
        self._is_prepared = self._is_prepared and extras.variant == self.extras.variant
        job, self.extras, self._needs_norm = self._job, extras, extras.needs_norm
        set_options(job, extras, self._all_float64)
        job["threads"] = extras.threads
        if extras.threads > 1:
            job["parallel_for"], job["parallel_context"] = _parallel_for(extras.openmp)

    def _compile(self, updating: bool) -> None:
        extras = self.extras if updating else None
        found = {form: stages_for(form, rule, extras) for form, rule in self._rules.items()}
        self.table["stages"] = [found[form] for form in self._forms]
        needed: list[Any] = [tasks.run_pass, tasks.work, runs.measure]
        for index in np.flatnonzero([form.is_outer for form in self._forms]):
            by_blas, real = self._by_blas[index], self._forms[index].grad
            self.table["multiply"][index] = blas.MULTIPLY if by_blas else panels.multiplier(real)
        needed += [runs.update] * updating
        needed += [sources.open_sources] * any(x.is_sparse or x.is_outer for x in self._rules)
        needed += [panels.visit_panel] * any(form.is_outer for form in self._rules)
        rules = self._rules.values() if updating else ()
        needed += [sums.sum_and_update, sums.sum_chunks] * any(x.sums_tensor for x in rules)
        needed += [sums.sum_bands] * any(x.is_factored for x in rules)
        for function in needed:
            self._job[function.__name__] = kernel(function).address
        self._run = kernel(step.step).ctypes

    def prepare(self) -> None:
        self._compile(updating=True)
        self.native = None if self.uses_blas else partial(self._run, self._job_at, False)
        self._is_prepared = True

    def step(self) -> Outcome:
        if not self._is_prepared:
            self.prepare()
        with self.around_kernels():
            return self.outcome(self._run(self._job_at, False))

    def outcome(self, status: int) -> Outcome:
        if not status and not self._needs_norm:
            return self._steps_taken[0], None, True, None
        _require_memory(status)
        job = self._job
        norm = float(job["grad_norm"]) if self._needs_norm else None
        culprit = int(job["culprit"]) if status else None
        return self._steps_taken[0], norm, bool(job["applied"]), culprit

    def squared_norm(self) -> float:
        if not self._job["measure"]:
            self._compile(updating=False)
        with self.around_kernels():
            _require_memory(self._run(self._job_at, True))
        return float(self._job["measured"])


def _require_memory(status: int) -> None:
    if status == records.OUT_OF_MEMORY:
        raise MemoryError("there is not enough memory for the lists of sparse rows or the panels")
