"""The narrow formats, as arithmetic on float64 values."""

import numpy as np

from ...formats import (
    BFLOAT16,
    BLOCK,
    FLOAT16,
    FLOAT32,
    INT8_CODES,
    LOW_BITS,
    NOISE_MIXER,
    NOISE_STRIDE,
    STATE_TURNS,
)

FLOAT16_MAX = 65504.0
_PRECISION = {FLOAT16: (10, -14), BFLOAT16: (7, -126), INT8_CODES: (3, -126)}


def spacing(values: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """The gap between the format's neighbours on either side of each value."""
    mantissa_bits, lowest_exponent = _PRECISION[dtype]
    _, exponent = np.frexp(np.maximum(np.abs(values), 2.0**lowest_exponent))
    return np.ldexp(1.0, exponent - 1 - mantissa_bits)


def round_to(dtype: np.dtype, values: np.ndarray, noise: np.ndarray | float) -> np.ndarray:
    """Round away from zero when the distance covered, plus noise in [0, 1), is a whole gap."""
    gap = spacing(values, dtype)
    return np.copysign(np.floor(np.abs(values) / gap + noise) * gap, values)


def saturate(dtype: np.dtype, values: np.ndarray) -> np.ndarray:
    """Finite float16 weights stay finite."""
    if dtype != FLOAT16:
        return values
    return np.where(np.isfinite(values), np.clip(values, -FLOAT16_MAX, FLOAT16_MAX), values)


def _low_bit(magnitudes: np.ndarray, dtype: np.dtype) -> np.ndarray:
    return spacing(magnitudes, dtype) / (2**15 if dtype == FLOAT16 else 2**16)


def split(dtype: np.dtype, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """16-bit weights, and the low bits that their rounding left over."""
    master = saturate(dtype, values.astype(FLOAT32).astype(np.float64))
    visible = (master if dtype == FLOAT16 else round_to(dtype, master, 0.5)).astype(dtype)
    remainder = np.abs(master) - np.abs(visible.astype(np.float64))
    return visible, np.nan_to_num(remainder / _low_bit(master, dtype)).astype(LOW_BITS)


def join(visible: np.ndarray, low_bits: np.ndarray) -> np.ndarray:
    """The master weights. Low bits never carry an overwritten weight past zero or infinity."""
    values = visible.astype(np.float64)
    magnitudes = np.abs(values)
    beside = np.where(low_bits < 0, np.nextafter(magnitudes, 0), magnitudes)
    joined = np.maximum(magnitudes + low_bits * _low_bit(beside, visible.dtype), 0)
    return np.copysign(saturate(visible.dtype, joined), values)


def per_block(values: np.ndarray) -> np.ndarray:
    """Each block's largest value."""
    return np.maximum.reduceat(values, np.arange(0, values.size, BLOCK))


def per_element(block_values: np.ndarray, size: int) -> np.ndarray:
    return np.repeat(block_values, BLOCK)[:size]


def _rung(magnitudes: np.ndarray) -> np.ndarray:
    """Position on the ladder of floats with three mantissa bits."""
    return (magnitudes.astype(FLOAT32).view(np.uint32) >> 20).astype(np.int64)


def _at_rung(rungs: np.ndarray) -> np.ndarray:
    return (rungs.astype(np.uint32) << 20).view(FLOAT32).astype(np.float64)


def decode_int8(codes: np.ndarray, scales: np.ndarray, signed: bool) -> np.ndarray:
    scale = per_element(scales, codes.size)
    if not signed:
        return _at_rung(_rung(scale) + codes)
    return np.where(codes < 128, 1, -1) * (_at_rung(_rung(scale) + codes % 128) - scale)


def encode_int8(
    values: np.ndarray, signed: bool, noise: np.ndarray | float
) -> tuple[np.ndarray, np.ndarray]:
    """Codes, and one scale per block."""
    magnitudes = np.abs(values) if signed else np.maximum(values, 0)
    top = per_block(magnitudes)
    if signed:
        # A power of two, 15 octaves down; 14 where rounding up could run out of codes.
        scales = _at_rung(np.maximum((_rung(top) + 2) // 8 - 15, 7) * 8)
    else:
        scales = _at_rung(np.maximum(_rung(top) + (_at_rung(_rung(top)) < top) - 255, 0))
    scale = per_element(scales, values.size)
    lifted = magnitudes + scale if signed else np.maximum(magnitudes, scale)
    codes = _rung(round_to(INT8_CODES, lifted, noise)) - _rung(scale)
    return (codes + 128 * (signed & (values < 0))).astype(INT8_CODES), scales.astype(FLOAT32)


def _scramble(x: int) -> int:
    """SplitMix64's output function."""
    x = (x + 0x9E3779B97F4A7C15) % 2**64
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    x = (x ^ x >> 27) * 0x94D049BB133111EB % 2**64
    return x ^ x >> 31


def noise(
    seed: int, parameter: int, step: int, elements: np.ndarray, slot: int | None
) -> np.ndarray:
    """Numbers in [0, 1) for rounding one state array, or with no slot the weights."""
    key = _scramble(_scramble(seed) + parameter)
    phase = _scramble(key + step) if slot is None else key + step * STATE_TURNS[slot]
    bits = elements.astype(np.uint32) * np.uint32(NOISE_STRIDE) + np.uint32(phase % 2**32)
    if slot is None:
        bits = (bits ^ bits >> 15) * np.uint32(NOISE_MIXER)
    return bits / 2.0**32


def decode_shaped(
    codes: np.ndarray, scales: np.ndarray, signed: bool, order: tuple[int, ...]
) -> np.ndarray:
    """Decode int8 state of any shape, whose blocks run along the axes in `order`."""
    values = np.empty(codes.shape)
    walked = values.transpose(order)
    walked[...] = decode_int8(codes.transpose(order).ravel(), scales, signed).reshape(walked.shape)
    return values


def encode_shaped(
    values: np.ndarray, signed: bool, order: tuple[int, ...]
) -> tuple[np.ndarray, np.ndarray]:
    """The inverse of `decode_shaped`, rounding to nearest."""
    codes = np.empty(values.shape, INT8_CODES)
    walked = codes.transpose(order)
    flat, scales = encode_int8(values.transpose(order).ravel().astype(np.float64), signed, 0.5)
    walked[...] = flat.reshape(walked.shape)
    return codes, scales
