"""Where things lie in a span's `sums`: float64 totals, and then scratch. As in csrc/sums.h."""

import math
from typing import Any

from fastopt.arrays.memory import Array, Memory
from fastopt.formats.dtypes import FLOAT64
from fastopt.rules import Rule

CHUNK, BAND_ROWS = 8192, 64
SIZE, SQUARES, ROWS, COLUMNS = 0, 1, 3, 4  # the tensor's size and two sums; a matrix's line sums

WHOLE_STEP, SUM_COLUMNS, SUM_TENSORS, UPDATE = range(4)  # fastopt_phase


def matrices_of(rule: Rule, shape: tuple[int, ...]) -> tuple[int, int, int]:
    """How many matrices a factored rule sees, and the rows and the columns of each."""
    return (math.prod(shape[:-2]), *shape[-2:]) if rule.is_factored else (0, 0, 0)  # type: ignore[return-value]


def scratch_of(size: Any, matrices: Any, rows: Any, columns: Any) -> tuple[int, int, int, int]:
    """Where the chunks' sums, the rows' and the bands' start, and where the last end."""
    chunks_at = COLUMNS + matrices * columns
    rows_at = chunks_at + 2 * ((size + CHUNK - 1) // CHUNK)
    bands_at = rows_at + matrices * rows
    bands = matrices * ((rows + BAND_ROWS - 1) // BAND_ROWS)
    return chunks_at, rows_at, bands_at, bands_at + bands * columns


def new_sums(rule: Rule, shape: tuple[int, ...], memory: Memory) -> Array | None:
    if not rule.sums_tensor:
        return None
    length = scratch_of(math.prod(shape), *matrices_of(rule.for_shape(shape), shape))[-1]
    return memory.zeros((length,), FLOAT64)
