"""The NumPy reference: textbook formulas in float64, sharing no arithmetic with the kernels."""

from . import custom as custom
from .plan import Plan

__all__ = ["Plan", "describe"]


def describe() -> str:
    return "the float64 reference"
