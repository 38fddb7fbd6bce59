"""Rounding float64 values to a narrow format, and the noise that makes it stochastic."""

import math
from collections.abc import Mapping
from typing import Any

import ml_dtypes
import numpy as np

from .dtypes import (
    BFLOAT16,
    FLOAT16,
    INT8_CODES,
    NARROW_STATE,
    NOISE_MIXER,
    NOISE_SHUFFLER,
    NOISE_STRIDE,
    wide_dtype,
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


def is_stochastic(weights: Any, state: Mapping[str, Any]) -> bool:
    """Whether a step rounds these weights, or any narrow array of their state, with noise."""
    has_narrow_state = any(array.dtype in NARROW_STATE.values() for array in state.values())
    return has_narrow_state or (weights.dtype.itemsize == 2 and "low_bits" not in state)


def _scramble(x: int) -> int:
    """SplitMix64's output function."""
    x = (x + 0x9E3779B97F4A7C15) % 2**64
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    x = (x ^ x >> 27) * 0x94D049BB133111EB % 2**64
    return x ^ x >> 31


def stratified(start: int, step: Any) -> Any:
    """32 bits that are stratified over consecutive steps, and have no pattern at any period."""
    x = step
    for level, mask in enumerate((0x55555555, 0x33333333, 0x0F0F0F0F, 0x00FF00FF, 0x0000FFFF)):
        x = x >> (1 << level) & mask | (x & mask) << (1 << level)  # which reverses the bits
    x += start
    for _ in range(4):
        x = (x ^ x * NOISE_SHUFFLER) & 0xFFFFFFFF
    return x


def noise(
    seed: int, parameter: int, step: int, elements: np.ndarray, slot: int | None
) -> np.ndarray:
    """Numbers in [0, 1) for rounding one state array, the average (slot 4) or else the weights."""
    key = _scramble(_scramble(seed) + parameter)
    phase = _scramble(key + step) if slot is None else stratified(key >> 8 * slot, step)
    bits = elements.astype(np.uint32) * np.uint32(NOISE_STRIDE) + np.uint32(phase % 2**32)
    if slot is None:
        bits = (bits ^ bits >> 15) * np.uint32(NOISE_MIXER)
    return bits / 2.0**32


def grid_of(dtype: np.dtype) -> tuple[float, float]:
    """The gaps between a type's values: in those of float64, and the smallest that is kept."""
    limits, wide = ml_dtypes.finfo(dtype), np.finfo(wide_dtype(dtype))
    return 2.0 ** (52 - limits.nmant), max(float(limits.smallest_subnormal), float(wide.tiny))


def inwards(bounds: tuple[float | None, float | None], dtype: np.dtype) -> tuple[float, float]:
    """The ends as values of a type, so that rounding to that type cannot cross them."""
    (low, high), (coarseness, finest) = bounds, grid_of(dtype)

    def rounded_up(x: float) -> float:
        gap = max(math.ulp(x) * coarseness, finest)
        return math.ceil(x / gap) * gap

    lowest = -math.inf if low is None else rounded_up(low)
    return lowest, math.inf if high is None else -rounded_up(-high)
