"""Kernels that move a tile between a storage format and the arithmetic's type. They name no rule.

Each is `stage(stream, at, n)`, on elements [at, at + n) of the stream's array. A decoder fills the
stream's tile, and an encoder reads its `values`.
"""

from collections.abc import Callable

import numpy as np

from fastopt.formats.dtypes import BLOCK, INT8_CODES

from .compiler import kernel
from .formats import (
    HALVES,
    block_noise,
    block_scale,
    decode_int8,
    encode_int8,
    even_noise,
    hashed_noise,
    peak_bits,
)
from .native import inlined, pointer, record
from .primitives import Real, f32, i32, maximum
from .records import STREAM


@inlined
def _unchanged(x: Real) -> Real:
    return x


def _stored_as(dtype: np.dtype) -> np.dtype:
    return np.dtype(np.uint16) if dtype in HALVES else dtype


def float_decoder(dtype: np.dtype, real: np.dtype) -> int:
    """0 where the array can be used as it lies."""
    stored, size = _stored_as(dtype), dtype.itemsize
    widen = HALVES[dtype].widen if dtype in HALVES else _unchanged

    def decode(stream: int, at: int, n: int) -> int:
        s = record(stream, STREAM)
        codes, values = pointer(s.data + size * at, stored), pointer(s.tile, real)
        for i in range(n):
            values[i] = widen(codes[i])
        return 0

    return 0 if dtype == real else kernel(decode, dtype, real).address


def nearest_encoder(dtype: np.dtype, real: np.dtype) -> int:
    stored, size, is_half = _stored_as(dtype), dtype.itemsize, dtype in HALVES
    narrow = HALVES[dtype].narrow if is_half else _unchanged

    def encode_nearest(stream: int, at: int, n: int) -> int:
        s = record(stream, STREAM)
        codes, values = pointer(s.data + size * at, stored), pointer(s.values, real)
        for i in range(n):
            codes[i] = narrow(f32(values[i])) if is_half else values[i]
        return 0

    return kernel(encode_nearest, dtype, real).address


def _stochastic_encoder(dtype: np.dtype, real: np.dtype, noise: Callable[[int, int], int]) -> int:
    rounded = HALVES[dtype].round

    def encode(stream: int, at: int, n: int) -> int:
        s = record(stream, STREAM)
        codes, values = pointer(s.data + 2 * at, np.uint16), pointer(s.values, real)
        phase = even_noise(s.phase, at)
        for i in range(n):
            codes[i] = rounded(f32(values[i]), noise(phase, i))
        return 0

    return kernel(encode, dtype, real, noise.__name__).address


def _low_bits_stages(dtype: np.dtype) -> tuple[int, int]:
    split_one, join_one = HALVES[dtype].split, HALVES[dtype].join

    def join(stream: int, at: int, n: int) -> int:
        s = record(stream, STREAM)
        visible, low = pointer(s.data + 2 * at, np.uint16), pointer(s.side + 2 * at, np.int16)
        values = pointer(s.tile, np.float32)
        for i in range(n):
            values[i] = join_one(visible[i], low[i])
        return 0

    def split(stream: int, at: int, n: int) -> int:
        s = record(stream, STREAM)
        visible, low = pointer(s.data + 2 * at, np.uint16), pointer(s.side + 2 * at, np.int16)
        values = pointer(s.values, np.float32)
        for i in range(n):
            visible[i], low[i] = split_one(values[i])
        return 0

    return kernel(join, dtype).address, kernel(split, dtype).address


def _int8_stages(real: np.dtype, signed: bool) -> tuple[int, int]:
    """`at` is always the start of a block."""
    size = real.itemsize

    def decode_blocks(stream: int, at: int, n: int) -> int:
        s = record(stream, STREAM)
        for start in range(0, n, BLOCK):
            codes = pointer(s.data + at + start, np.uint8)
            values = pointer(s.tile + size * start, real)
            scale = pointer(s.side, np.float32)[(at + start) // BLOCK]
            for i in range(min(BLOCK, n - start)):
                values[i] = decode_int8(codes[i], scale, signed)
        return 0

    def encode_blocks(stream: int, at: int, n: int) -> int:
        s = record(stream, STREAM)
        for start in range(0, n, BLOCK):
            codes = pointer(s.data + at + start, np.uint8)
            values, count = pointer(s.values + size * start, real), min(BLOCK, n - start)
            peak = i32(0)
            for i in range(count):
                peak = maximum(peak, peak_bits(f32(values[i]), signed))
            scale = pointer(s.side, np.float32)[(at + start) // BLOCK] = block_scale(peak, signed)
            phase = even_noise(s.phase, at + start)
            for i in range(count):
                codes[i] = encode_int8(f32(values[i]), scale, signed, block_noise(phase, i))
        return 0

    variant = real, "signed" if signed else "unsigned"
    return kernel(decode_blocks, *variant).address, kernel(encode_blocks, *variant).address


def weight_stages(dtype: np.dtype, real: np.dtype, has_low_bits: bool) -> tuple[int, int]:
    """A decoder and an encoder."""
    if dtype == real:
        return 0, 0
    if has_low_bits:
        return _low_bits_stages(dtype)
    return float_decoder(dtype, real), _stochastic_encoder(dtype, real, hashed_noise)


def state_stages(dtype: np.dtype, real: np.dtype, signed: bool) -> tuple[int, int]:
    if dtype == real:
        return 0, 0
    if dtype == INT8_CODES:
        return _int8_stages(real, signed)
    return float_decoder(dtype, real), _stochastic_encoder(dtype, real, even_noise)
