"""Master weights: a 16-bit weight, and an int16 beside it that holds what rounding left over."""

import numpy as np

from .dtypes import FLOAT16, FLOAT32, LOW_BITS
from .rounding import round_to, saturate, spacing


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
