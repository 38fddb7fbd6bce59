"""The records through which the CPU's kernels talk to each other."""

import numpy as np

from fastopt.backends import table
from fastopt.backends.spans import CLOCK, RULE
from fastopt.formats.dtypes import BLOCK, MAX_STATES

from .element import MAX_CONSTANTS

__all__ = ["CLOCK", "RULE"]

TILE = 4 * BLOCK  # elements that are decoded at a time: few enough to stay in the first cache level
TILE_BYTES = 8 * TILE + 5 * 64  # the extra lines keep tiles out of each other's cache sets
MAX_TASKS = 256

# A span's arrays, in the order of its streams.
WEIGHTS, GRAD, COPY, STATE = range(4)
STREAMS = STATE + MAX_STATES

# What `step` returns.
OK, NONFINITE_GRADIENT, OUT_OF_MEMORY = range(3)


def words(integers: str, floats: str = "", *others: tuple) -> np.dtype:
    fields = [(name, np.int64) for name in integers.split()]
    return np.dtype([*fields, *((name, np.float64) for name in floats.split()), *others], True)


def offset_of(dtype: np.dtype, field: str) -> int:
    return dict(dtype.fields or {})[field][1]


# With signed addresses, since Numba adds a uint64 to an int64 as floats.
PARAM = np.dtype(
    [(name, kind.replace("u8", "i8"), *shape) for name, kind, *shape in table.PARAM.descr if name],
    align=True,
)
PARAM_BYTES = PARAM.itemsize

# The code for one rule in one storage, as addresses. An array that needs no decoding has 0.
STAGES = words(
    "prepare loop advance condition add squares average measure_decode measure_add measure_squares "
    "loop_conditions state_count by_row row_slots planes real_size is_wide",
    "limit",
    *((name, np.int64, STREAMS) for name in ("decode", "encode", "item_size")),
)

# What the kernels know of a span beyond its PARAM. A sparse gradient has `distinct` rows; `first`
# (by distinct row) and `next` (by position; 0 ends a chain) are arrays of int32 positions.
DETAILS = words("stages distinct first next")
DETAILS_BYTES = DETAILS.itemsize

# One array on its way through a tile. `side` holds its low bits or its scales.
STREAM = words("data side tile decode encode item_size phase values")
STREAM_BYTES = STREAM.itemsize

# A thread's workspace. It starts with its streams, and `rule`, `stages` and the clock say what its
# constants were prepared for. Those and `row_state` are stored in the arithmetic's type.
FRAME = words(
    "",
    "",
    ("streams", np.uint8, STREAMS * STREAM_BYTES),
    ("constants", np.float64, MAX_CONSTANTS),
    ("row_state", np.float64, MAX_STATES),
    *((name, np.int64) for name in ("rule", "stages", "step", "conditioned", "scratch")),
    *((name, np.int64) for name in ("history", "planes", "plane_size")),
    *((name, np.float64) for name in ("mu_product", "row_mean", "ema_rate")),
)
CONSTANTS_AT, ROW_STATE_AT = offset_of(FRAME, "constants"), offset_of(FRAME, "row_state")
FRAME_BYTES = -(-FRAME.itemsize // 64) * 64

# A task starts `at` an element or row of a span. Its sum of squares has three parts, of which two
# are scaled into range. After the tasks and their end come the threads' shares of them, from `next`
# to `end`. Each record is a cache line.
TASK = words("span at culprit next end", "tiny ordinary huge")
TASK_BYTES = TASK.itemsize
TASK_RECORDS = MAX_TASKS + 1 + MAX_TASKS // 2

# One step: the spans, the options as in fastopt_options, the code to call, and the result.
JOB = words(
    "params details count tasks counter threads thread_cost parallel_for parallel_context "
    "skip_nonfinite zero_grads needs_norm has_squared_norm "
    "run_pass work update measure find_rows host_mode visit team status applied culprit",
    "grad_scale max_grad_norm max_grad_value squared_norm norm_limit factor grad_norm measured "
    "tiny ordinary huge",
    ("seed", np.uint64),
)
