"""The dtypes and constants of the storage formats."""

from typing import Any

import ml_dtypes
import numpy as np

FLOAT64 = np.dtype(np.float64)
FLOAT32 = np.dtype(np.float32)
FLOAT16 = np.dtype(np.float16)
BFLOAT16 = np.dtype(ml_dtypes.bfloat16)
INT8_CODES = np.dtype(np.uint8)
LOW_BITS = np.dtype(np.int16)

FLOATS = (FLOAT32, FLOAT64, FLOAT16, BFLOAT16)
DTYPE_CODES = {dtype: code for code, dtype in enumerate((*FLOATS, INT8_CODES))}  # fastopt_dtype
NARROW_STATE = {"bfloat16": BFLOAT16, "int8": INT8_CODES}

BLOCK = 128  # elements that share one scale in int8 state
MAX_STATES = 4

# Stochastic rounding, as in csrc/formats/noise.h.
NOISE_STRIDE = 0x9E3779B1
NOISE_MIXER = 0x2C1B3C6D
NOISE_SHUFFLER = 0xB82F1E52


def wide_dtype(weight_dtype: np.dtype) -> np.dtype:
    """The type of the arithmetic, and of state that is not narrowed."""
    return FLOAT64 if weight_dtype == FLOAT64 else FLOAT32


def state_dtype_name(option: str, value: Any) -> str | None:
    """The key in NARROW_STATE for a dtype in any library's spelling, or None for wide state."""
    name = getattr(value, "__name__", None) or str(value).rpartition(".")[2]
    if value is None or name == "float32":
        return None
    if name not in NARROW_STATE:
        raise ValueError(f"{option} must be None, 'bfloat16' or 'int8', not {value!r}")
    return name
