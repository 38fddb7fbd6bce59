"""The records through which the host and a step's kernels talk to each other."""

import numpy as np

from fastopt.backends.numba.records import OPTIONS, offset_of, words
from fastopt.backends.table import PARAM

# One step's addresses and options, as the host last uploaded them.
HEADER = words("spans tickets status counter partials measuring_blocks", "", *OPTIONS.descr)

# What the device writes. `blame` holds a step's serial number above a span's rank, so that it never
# needs clearing. Measuring leaves the sum of squares in three scalings, and a `suspect`: the bits
# of the largest block's sum above its span's rank. `rival` and `measured` are its scratch.
STATUS = words("steps applied blame suspect rival measured", "norm tiny ordinary huge")
RANK_BITS = 24
LAST_RANK = 2**RANK_BITS - 1  # that of span 0: the first at fault has the highest
NOT_FINITE = 0x7FFFFFFF  # in the place of a suspect's sum

# Each block of a launch has four words: its span, which of that span's blocks it is, how many those
# are, and the elements in each (for dense spans) or the threads for each row.
INDEX, NUMBER, SIBLINGS, SHARE = range(4)
BLOCK_BYTES = 32

# A span is a PARAM. For sparse rows, `row_count` counts distinct rows and `rows` leads to three
# int64 arrays in a row: those rows, where each starts in the third and the last ends, and the
# terms' rows in the gradient. `row_weights` follow the terms' order.
SPAN_BYTES = PARAM.itemsize


def _words(dtype: np.dtype, names: str) -> list[int]:
    return [offset_of(dtype, name) // 8 for name in names.split()]


# Positions among a record's int64.
RULE, SIZE, WEIGHTS, GRAD, COPY, ID, OFFSET = _words(PARAM, "rule size weights grad copy id offset")
ROWS, ROW_COUNT, ROW_WIDTH, CLOCK = _words(PARAM, "rows row_count row_width clock")
STATE, SCALES, HISTORY, LOW_BITS, EMA = _words(PARAM, "state scales history low_bits ema")
MATRICES, MATRIX_ROWS, MATRIX_COLUMNS = _words(PARAM, "matrices matrix_rows matrix_columns")
SPAN_SUMS, OFFSETS, ROW_WEIGHTS, LEFT = _words(PARAM, "sums offsets row_weights left")
SPANS, STATUS_AT, ZERO_GRADS = _words(HEADER, "spans status zero_grads")
BLAME, SUSPECT, RIVAL, MEASURED, SUMS = (
    8 * position for position in _words(STATUS, "blame suspect rival measured tiny")
)  # in bytes, for atomics
