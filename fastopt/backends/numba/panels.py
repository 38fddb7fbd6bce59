"""An outer product is multiplied out a panel at a time, which passes take for a dense gradient."""

from typing import Any

import numpy as np

from fastopt.backends import blas
from fastopt.backends.spans import Span
from fastopt.backends.sums import BAND_ROWS, CHUNK
from fastopt.formats.dtypes import DTYPE_CODES, FLOAT64

from .compiler import kernel
from .native import call, inlined, libc, pointer, stack
from .primitives import record
from .records import FRAME, JOB, SPAN, words

PRODUCT = words("left right out rows columns batch left_stride stride dtype")  # fastopt_product
_PRODUCT_BYTES, _SPAN_BYTES, _FLOAT64 = PRODUCT.itemsize, SPAN.itemsize, DTYPE_CODES[FLOAT64]
_STRIP = 512  # columns, whose part of four samples stays in the first cache level

_memcpy = libc("memcpy", 3)


def multiplier(real: np.dtype) -> int:
    """The address of a fastopt_multiply. It adds four samples at a time, and then the rest."""
    size = real.itemsize

    def multiply(product_at: int) -> int:
        x = record(product_at, PRODUCT)
        left, apart, stride = pointer(x.left, real), x.left_stride, size * x.stride
        for column in range(0, x.columns, _STRIP):
            n, right = min(_STRIP, x.columns - column), x.right + size * column
            for row in range(x.rows):
                out = pointer(x.out + row * stride + size * column, real)
                for j in range(n):
                    out[j] = 0
            for b in range(0, x.batch & -4, 4):
                r0, r1 = pointer(right, real), pointer(right + stride, real)
                r2, r3 = pointer(right + 2 * stride, real), pointer(right + 3 * stride, real)
                for row in range(x.rows):
                    out, at = pointer(x.out + row * stride + size * column, real), b * apart + row
                    l0, l1 = left[at], left[at + apart]
                    l2, l3 = left[at + 2 * apart], left[at + 3 * apart]
                    for j in range(n):
                        out[j] = out[j] + l0 * r0[j] + l1 * r1[j] + l2 * r2[j] + l3 * r3[j]
                right += 4 * stride
            for b in range(x.batch & -4, x.batch):
                r0 = pointer(right, real)
                for row in range(x.rows):
                    out = pointer(x.out + row * stride + size * column, real)
                    l0 = left[b * apart + row]
                    for j in range(n):
                        out[j] += l0 * r0[j]
                right += stride
        return 0

    return kernel(multiply, real).address


def panel_of(span: Span) -> int:
    """A panel's elements. Each panel reads all of the right factor, which BLAS also packs, so it
    needs enough rows to repay that."""
    height = span.weights.size // max(span.row_width, 1)
    rows = min(height // 8, 256) if blas.takes(span.source) else 0
    return min(max(rows, 8) * span.row_width, 1 << 20)


@inlined
def panel_bytes(p: Any) -> int:
    """A thread's room for a panel. A pass doubles its unit (a chunk, a row or a band) until that
    has `p.panel` elements, so it may overshoot that by up to twice."""
    band = min(p.matrix_rows, BAND_ROWS) * p.matrix_columns
    return 8 * max(2 * p.panel, CHUNK, p.row_width, band) + 63 & -64


@inlined
def _fill(p: Any, panel: int, size: int, begin: int, end: int) -> None:
    x, at, width = record(stack(_PRODUCT_BYTES), PRODUCT), begin, p.row_width
    x.batch, x.left_stride, x.stride, x.dtype = p.row_count, p.size // width, width, p.grad_dtype
    while at < end:  # part of a row, then whole rows, then part of a row
        row, column = divmod(at, width)
        x.columns = min(width - column, end - at)
        x.rows = (end - at) // width if x.columns == width else 1
        x.left, x.right = p.left + size * row, p.grad + size * column
        x.out = panel + size * (at - begin)
        call(p.multiply, x)
        at += x.rows * x.columns


def visit_panel(frame: int, job_at: int, task: int, span: int, begin: int, end: int) -> int:
    """Multiply a slice out, and visit it as a dense one."""
    p, scale = record(span, SPAN), record(frame, FRAME).unit_size
    size, panel = 8 if p.grad_dtype == _FLOAT64 else 4, record(frame, FRAME).panel
    _fill(p, panel, size, begin * scale, min(end * scale, p.size))
    dense = stack(_SPAN_BYTES)  # a copy of the span, since other threads have other panels
    _memcpy(dense, span, _SPAN_BYTES)
    record(dense, SPAN).grad = panel - size * begin * scale  # where element 0 would lie
    return call(record(job_at, JOB).visit, frame, job_at, task, dense, begin, end)
