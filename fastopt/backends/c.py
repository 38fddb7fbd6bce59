"""The C backend: libfastopt through cffi."""

import os
from collections.abc import Sequence
from functools import partial

from fastopt.arrays.memory import Array, address

from . import blas, pool
from .spans import Extras, Outcome, Span
from .table import TablePlan

try:
    from fastopt._fastopt_c import ffi, lib
except ModuleNotFoundError as error:
    raise ImportError("it was not built; install again with a C compiler present") from error


def isa() -> str:
    return ffi.string(lib.fastopt_isa()).decode()


def set_isa(name: str | None) -> None:
    """Use one instruction set in this process; None for the best."""
    if lib.fastopt_set_isa(name.encode() if name else ffi.NULL) != lib.FASTOPT_OK:
        raise ValueError(f"FASTOPT_ISA is {name!r}, which is no instruction set of this processor")


def describe() -> str:
    return f"instruction set {isa()}"


set_isa(os.environ.get("FASTOPT_ISA"))


def _failure(status: int) -> Exception:
    message = ffi.string(lib.fastopt_status_message(status)).decode()
    return (MemoryError if status == lib.FASTOPT_OUT_OF_MEMORY else ValueError)(message)


class Plan(TablePlan):
    def __init__(self, spans: Sequence[Span], counter: Array) -> None:
        super().__init__(spans, counter)
        self._options = ffi.new("fastopt_options *")
        self._result = ffi.new("fastopt_result *")
        self._squared_norm = ffi.new("double *")
        self._counter = ffi.cast("int64_t *", address(counter))
        self._call = (ffi.cast("fastopt_param *", address(self.table)), len(spans), self._options)
        self._step = partial(lib.fastopt_step, *self._call, self._result)
        if self.uses_blas:
            self._options.multiply = ffi.cast("fastopt_multiply", blas.MULTIPLY)
        else:
            self.native = self._step

    def configure(self, extras: Extras) -> None:
        options = self._options
        options.grad_scale = extras.grad_scale or 0
        options.max_grad_norm = extras.max_grad_norm or 0
        options.max_grad_value = extras.max_grad_value or 0
        self._squared_norm[0] = extras.squared_norm or 0
        options.squared_norm = ffi.NULL if extras.squared_norm is None else self._squared_norm
        options.seed = extras.seed
        options.steps_taken = self._counter if extras.counted else ffi.NULL
        options.parallel_for, options.parallel_context = pool.parallel_for(extras.openmp)
        options.threads = extras.threads
        options.skip_nonfinite = extras.skip_nonfinite
        options.zero_grads = extras.zero_grads
        options.phase = extras.phase
        self._needs_norm = extras.needs_norm

    def prepare(self) -> None:
        self.squared_norm()  # which writes nothing, and starts as many threads as a step would

    def step(self) -> Outcome:
        with self.around_kernels():
            return self.outcome(self._step())

    def outcome(self, status: int) -> Outcome:
        if not status and not self._needs_norm:
            return self._steps_taken[0], None, True, None
        if status not in (lib.FASTOPT_OK, lib.FASTOPT_NONFINITE_GRADIENT):
            raise _failure(status)
        result = self._result
        norm = result.grad_norm if self._needs_norm else None
        return self._steps_taken[0], norm, result.applied, result.culprit if status else None

    def squared_norm(self) -> float:
        total = ffi.new("double *")
        with self.around_kernels():
            if status := lib.fastopt_squared_norm(*self._call, total):
                raise _failure(status)
        return total[0]
