"""int8 state: one code for each element, and a side array with one scale for each block."""

from typing import Any

import numpy as np

from .dtypes import BLOCK, FLOAT32, INT8_CODES
from .rounding import round_to


def scale_name(state: str) -> str:
    return f"{state}_scale"


def block_count(size: int) -> int:
    return -(-size // BLOCK)


def scale_of(value: Any) -> float:
    """The scale under which unsigned code 0 is nearest to `value`: three bits of its mantissa."""
    return float(((np.float32(value).view(np.uint32) + 0x80000) & 0xFFF00000).view(np.float32))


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


def decode(codes: np.ndarray, scales: np.ndarray, signed: bool) -> np.ndarray:
    scale = per_element(scales, codes.size)
    if not signed:
        return _at_rung(_rung(scale) + codes)
    return np.where(codes < 128, 1, -1) * (_at_rung(_rung(scale) + codes % 128) - scale)


def encode(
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


def decode_shaped(
    codes: np.ndarray, scales: np.ndarray, signed: bool, order: tuple[int, ...]
) -> np.ndarray:
    """Decode int8 state of any shape, whose blocks run along the axes in `order`."""
    values = np.empty(codes.shape)
    walked = values.transpose(order)
    walked[...] = decode(codes.transpose(order).ravel(), scales, signed).reshape(walked.shape)
    return values


def encode_shaped(
    values: np.ndarray, signed: bool, order: tuple[int, ...]
) -> tuple[np.ndarray, np.ndarray]:
    """The inverse of `decode_shaped`, rounding to nearest."""
    codes = np.empty(values.shape, INT8_CODES)
    walked = codes.transpose(order)
    flat, scales = encode(values.transpose(order).ravel().astype(np.float64), signed, 0.5)
    walked[...] = flat.reshape(walked.shape)
    return codes, scales
