"""The records through which the CPU's kernels talk to each other."""

from typing import Any

import numpy as np

from fastopt.backends.spans import Extras
from fastopt.backends.table import PARAM
from fastopt.formats.dtypes import MAX_STATES

from .element import MAX_CONSTANTS

MAX_TASKS = 256

# A span's arrays, in the order of its streams.
WEIGHTS, GRAD, COPY, STATE = range(4)
STREAMS = STATE + MAX_STATES

# What `step` returns.
OK, NONFINITE_GRADIENT, OUT_OF_MEMORY = range(3)


def words(integers: str, floats: str = "", *others: tuple) -> np.dtype:
    """A record of int64 and float64 fields, named in two strings, and then of any `others`."""
    fields = [(name, np.int64) for name in integers.split()]
    return np.dtype([*fields, *((name, np.float64) for name in floats.split()), *others], True)


def offset_of(dtype: np.dtype, field: str) -> int:
    return dict(dtype.fields or {})[field][1]


# A step's options as in fastopt_options, for the CPU and CUDA. A bound of 0 is none.
OPTIONS = words(
    "needs_norm has_squared_norm skip_nonfinite zero_grads counted seed phase",
    "grad_scale max_grad_norm max_grad_value squared_norm norm_limit",
)


def set_options(options: Any, extras: Extras, all_float64: bool) -> None:
    options["needs_norm"], options["skip_nonfinite"] = extras.needs_norm, extras.skip_nonfinite
    options["zero_grads"], options["counted"] = extras.zero_grads, extras.counted
    options["phase"] = extras.phase
    options["seed"] = (extras.seed + 2**63) % 2**64 - 2**63  # the same bits, signed
    options["grad_scale"] = extras.grad_scale or 1
    options["max_grad_norm"] = extras.max_grad_norm or 0
    options["max_grad_value"] = extras.max_grad_value or 0
    options["squared_norm"] = extras.squared_norm or 0
    options["has_squared_norm"] = extras.squared_norm is not None
    # A gradient this large could overflow state that holds its square.
    options["norm_limit"] = 2.0**511 if all_float64 else 2.0**63


# The code for one rule in one storage, as addresses. An array that needs no decoding has 0.
STAGES = words(
    "prepare loop advance condition add squares average measure_decode measure_add measure_squares "
    "loop_conditions state_count by_row row_slots planes real_size is_wide "
    "sum_elements sum_lines sum_columns advance_factors estimate",
    "",
    ("limits", np.float64, 3),
    *((name, np.int64, STREAMS) for name in ("decode", "encode", "item_size")),
)

# A PARAM, and what else the kernels know of a span. A sparse gradient has `distinct` rows; `first`
# (by distinct row) and `next` (by position; 0 ends a chain) are arrays of int32 positions, and
# `bag` has each position's bag. An outer product has code to `multiply` about `panel` elements out.
SPAN = np.dtype(
    PARAM.descr + words("stages distinct first next bag multiply panel").descr, align=True
)

# One array on its way through a tile. `side` holds its low bits or its scales.
STREAM = words("data side tile decode encode item_size phase values")

# A thread's workspace. It starts with its streams, and `rule`, `stages` and the clock say what its
# constants were prepared for. Those and `row_state` are stored in the arithmetic's type. `panel` is
# its memory for an outer product, and `unit_size` the elements in one unit of that pass's ranges.
FRAME = words(
    "",
    "",
    ("streams", np.uint8, STREAMS * STREAM.itemsize),
    ("constants", np.float64, MAX_CONSTANTS),
    ("row_state", np.float64, MAX_STATES),
    *((name, np.int64) for name in ("rule", "stages", "step", "conditioned", "scratch")),
    *((name, np.int64) for name in ("history", "planes", "plane_size", "panel", "unit_size")),
    *((name, np.float64) for name in ("row_mean", "ema_rate", "ema_noise")),
    *((name, np.float64, 2) for name in ("carried", "squares")),
)
CONSTANTS_AT, ROW_STATE_AT = offset_of(FRAME, "constants"), offset_of(FRAME, "row_state")

# A task starts `at` an element or row of a span. Its sum of squares has three parts, of which two
# are scaled into range. After the tasks and their end come the threads' shares of them, from `next`
# to `end`. Each record is a cache line, and starts with the word that atomics act on.
TASK = words("next end span at culprit", "tiny ordinary huge")
TASK_BYTES = TASK.itemsize
TASK_RECORDS = MAX_TASKS + 1 + MAX_TASKS // 2

# One step: the spans, the code to call, the result and the options.
JOB = words(
    "spans count tasks counter threads thread_cost parallel_for parallel_context "
    "run_pass work update measure open_sources sum_and_update sum_bands sum_chunks "
    "visit_panel panels panel_bytes host_mode visit team status applied culprit",
    "factor grad_norm measured tiny ordinary huge",
    *OPTIONS.descr,
)
