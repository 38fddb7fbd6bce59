"""Kernels that move a tile between a storage format and the arithmetic's type. They name no rule.

Each is `stage(stream, at, n)`, on elements [at, at + n) of the stream's array. A decoder fills the
stream's tile, and an encoder reads its `values`.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from fastopt.formats.dtypes import BLOCK, INT8_CODES

from . import formats
from .compiler import kernel
from .formats import HALVES, NOT_A_HALF, block_noise, block_scale, even_noise, peak_bits
from .native import inlined, pointer, use_widest_vectors
from .primitives import f32, i32, maximum, record
from .records import STREAM

# What each element of a block adds to the block's noise. Reading it is faster than computing it.
_NOISE = np.array([block_noise(0, i) for i in range(BLOCK)], np.int32)


def decoder(dtype: np.dtype, real: np.dtype, has_low_bits: bool = False) -> int:
    """For any type of float. It is 0 where the array can be used as it lies."""
    is_half, size = dtype in HALVES, dtype.itemsize
    stored = np.dtype(np.uint16) if is_half else dtype
    widen, _, _, _, join = HALVES.get(dtype, NOT_A_HALF)

    def decode(stream: int, at: int, n: int) -> int:
        use_widest_vectors()
        s = record(stream, STREAM)
        codes, low = pointer(s.data + size * at, stored), pointer(s.side + 2 * at, np.int16)
        values = pointer(s.tile, real)
        for i in range(n):
            if has_low_bits:
                values[i] = join(codes[i], low[i])
            else:
                values[i] = widen(codes[i]) if is_half else codes[i]
        return 0

    source = "joined" if has_low_bits else "plain"
    return 0 if dtype == real else kernel(decode, dtype, real, source).address


def encoder(dtype: np.dtype, real: np.dtype, noise: Any = None, has_low_bits: bool = False) -> int:
    """It keeps the low bits, or rounds stochastically by `noise`, or else rounds to nearest."""
    is_half, size, is_stochastic = dtype in HALVES, dtype.itemsize, noise is not None
    stored = np.dtype(np.uint16) if is_half else dtype
    _, narrow, rounded, split, _ = HALVES.get(dtype, NOT_A_HALF)

    def encode(stream: int, at: int, n: int) -> int:
        use_widest_vectors()
        s = record(stream, STREAM)
        codes, low = pointer(s.data + size * at, stored), pointer(s.side + 2 * at, np.int16)
        values, phase = pointer(s.values, real), even_noise(s.phase, at)
        for i in range(n):
            if has_low_bits:
                codes[i], low[i] = split(values[i])
            elif is_stochastic:
                codes[i] = rounded(f32(values[i]), noise(phase, i))
            else:
                codes[i] = narrow(f32(values[i])) if is_half else values[i]
        return 0

    rounding = "split" if has_low_bits else noise.__name__ if is_stochastic else "nearest"
    return kernel(encode, dtype, real, rounding).address


def _by_blocks(visit: Callable[[Any, int, int, int], None], *variant: Any) -> int:
    """A stage that calls `visit(stream, at, place in the tile, count)` for each block of int8."""

    def blocks(stream: int, at: int, n: int) -> int:
        use_widest_vectors()
        s, whole = record(stream, STREAM), n & -BLOCK
        for start in range(0, whole, BLOCK):
            visit(s, at + start, start, BLOCK)  # a constant count unrolls
        if whole < n:
            visit(s, at + whole, whole, n - whole)
        return 0

    return kernel(blocks, visit.__name__, *variant).address


def _int8_stages(real: np.dtype, signed: bool) -> tuple[int, int]:
    """`at` is always the start of a block."""
    size = real.itemsize

    @inlined
    def decode(s: Any, at: int, start: int, count: int) -> None:
        use_widest_vectors()
        codes, values = pointer(s.data + at, np.uint8), pointer(s.tile + size * start, real)
        scale = pointer(s.side, np.float32)[at // BLOCK]
        for i in range(count):
            values[i] = formats.decode_int8(codes[i], scale, signed)

    @inlined
    def encode(s: Any, at: int, start: int, count: int) -> None:
        use_widest_vectors()
        codes, values = pointer(s.data + at, np.uint8), pointer(s.values + size * start, real)
        peak, phase = i32(0), even_noise(s.phase, at)
        for i in range(count):
            peak = maximum(peak, peak_bits(f32(values[i]), signed))
        scale = pointer(s.side, np.float32)[at // BLOCK] = block_scale(peak, signed)
        for i in range(count):
            codes[i] = formats.encode_int8(f32(values[i]), scale, signed, i32(phase + _NOISE[i]))

    variant = real, "signed" if signed else "unsigned"
    return _by_blocks(decode, *variant), _by_blocks(encode, *variant)


def codec(
    dtype: np.dtype, real: np.dtype, noise: Any, signed: bool = True, has_low_bits: bool = False
) -> tuple[int, int]:
    """A decoder and an encoder for weights or state."""
    if dtype == real:
        return 0, 0
    if dtype == INT8_CODES:
        return _int8_stages(real, signed)
    return decoder(dtype, real, has_low_bits), encoder(dtype, real, noise, has_low_bits)
