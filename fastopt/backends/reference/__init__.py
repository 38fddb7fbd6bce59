"""The NumPy reference: textbook formulas in float64, sharing no arithmetic with the kernels."""

from . import custom as custom  # which registers the reference for custom rules
