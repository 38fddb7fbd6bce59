"""The Numba backend on the CPU: one native call per step, which holds no GIL."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numba
import numpy as np
from numba.core.registry import cpu_target

from fastopt.arrays.memory import Array, address
from fastopt.backends import pool
from fastopt.backends.spans import Extras, Outcome, Span
from fastopt.backends.table import TablePlan
from fastopt.formats.dtypes import FLOAT64
from fastopt.rules import Rule

from . import helpers, runs, step, tasks
from .compiler import kernel
from .element import norm_limit
from .records import DETAILS, JOB, OUT_OF_MEMORY, TASK_BYTES, TASK_RECORDS
from .stages import Form, measuring_stages, stages_for

_, _PROCESSOR, _ = cpu_target.target_context.codegen().magic_tuple()

if numba.config.DISABLE_JIT:  # type: ignore[attr-defined]
    raise ImportError("NUMBA_DISABLE_JIT is set")


def describe() -> str:
    return f"Numba {numba.__version__} for {_PROCESSOR or 'any processor'}"


def _parallel_for(openmp: pool.OpenMP | None) -> tuple[int, ...]:
    if pool.POOL:
        return pool.addresses(openmp)
    return kernel(helpers.parallel_for).address, kernel(helpers.help_once).address


class Plan(TablePlan):
    def __init__(self, spans: Sequence[Span], counter: Array) -> None:
        super().__init__(spans, counter)
        self._forms = list(map(Form.of, spans))
        self._rules: dict[Form, Rule] = {
            form: span.group.rule for form, span in zip(self._forms, spans, strict=True)
        }
        self._details = np.zeros(len(spans), DETAILS)
        self._tasks = np.empty((TASK_RECORDS + 1) * TASK_BYTES, np.uint8)
        self.job = np.zeros(1, JOB)
        self._job, self._job_at = self.job[0], address(self.job)
        self._steps_taken = memoryview(counter)
        self._all_float64 = all(form.weights == FLOAT64 for form in self._rules)
        self._job["params"], self._job["details"] = address(self.table), address(self._details)
        self._job["tasks"] = -(-address(self._tasks) // TASK_BYTES) * TASK_BYTES
        self._job["count"] = len(spans)
        self._job["thread_cost"] = 1 if pool.POOL else helpers.THREAD_COST
        self._is_prepared = False

    def configure(self, extras: Extras) -> None:
        self._is_prepared = self._is_prepared and extras.variant == self.extras.variant
        job, self.extras = self._job, extras
        job["grad_scale"] = extras.grad_scale or 1
        job["max_grad_norm"] = extras.max_grad_norm or 0
        job["max_grad_value"] = extras.max_grad_value or 0
        job["squared_norm"] = extras.squared_norm or 0
        job["has_squared_norm"] = extras.squared_norm is not None
        job["needs_norm"] = self._needs_norm = extras.needs_norm
        job["norm_limit"] = norm_limit(self._all_float64)
        job["skip_nonfinite"], job["zero_grads"] = extras.skip_nonfinite, extras.zero_grads
        job["seed"], job["threads"] = extras.seed, extras.threads
        job["counter"] = address(self.counter) if extras.counted else 0
        if extras.threads > 1:
            job["parallel_for"], job["parallel_context"] = _parallel_for(extras.openmp)

    def _compile(self, updating: bool) -> None:
        found = {
            form: stages_for(form, rule, self.extras) if updating else measuring_stages(form.grad)
            for form, rule in self._rules.items()
        }
        self._details["stages"] = [found[form] for form in self._forms]
        needed: list[Any] = [tasks.run_pass, tasks.work, runs.measure]
        needed += [runs.update] * updating + [step.find_rows] * bool(self.table["sparse"].any())
        for function in needed:
            self._job[function.__name__] = kernel(function).address
        self._run = kernel(step.step).ctypes

    def prepare(self) -> None:
        self._compile(updating=True)
        self.native = partial(self._run, self._job_at, False)
        self._is_prepared = True

    def step(self) -> Outcome:
        if not self._is_prepared:
            self.prepare()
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
        _require_memory(self._run(self._job_at, True))
        return float(self._job["measured"])


def _require_memory(status: int) -> None:
    if status == OUT_OF_MEMORY:
        raise MemoryError("there is not enough memory to find the duplicates among the rows")
