"""Numbers that carry a bound on their rounding error.

Running the reference on these gives each result an error budget of its own, which follows the size
of its operands and any cancellation between them.
"""

from typing import Any

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

# Each operation may be off by this many epsilons. One half is its own rounding; the rest allows
# for rounded constants, and for a kernel that groups the same formula differently.
EPSILONS = 2
# And by this many of the smallest normal number, since kernels flush to zero.
UNDERFLOW = 1024


class Bounded(NDArrayOperatorsMixin):
    """`value` in float64, within `radius` of what arithmetic in `dtype` may give."""

    def __init__(self, value: Any, radius: Any, dtype: np.dtype) -> None:
        self.value, self.radius, self.dtype = value, radius, dtype

    @classmethod
    def stored(cls, value: np.ndarray, dtype: np.dtype) -> "Bounded":
        return cls(value, np.full(value.shape, float(np.finfo(dtype).tiny)), dtype)

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        return np.asarray(self.value)

    def __iter__(self) -> Any:
        return (Bounded(*row, self.dtype) for row in zip(self.value, self.radius, strict=True))

    def _rounded(self, value: Any, radius: Any, size: Any) -> "Bounded":
        limits = np.finfo(self.dtype)
        radius = radius + EPSILONS * float(limits.eps) * size + UNDERFLOW * float(limits.tiny)
        # Near overflow, a kernel may rightly give anything that the guard lets through.
        return Bounded(value, np.where(size > float(limits.max) / 4, np.inf, radius), self.dtype)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> "Bounded":
        if function is np.stack:
            parts = args[0]
            return Bounded(
                np.stack([x.value for x in parts]), np.stack([x.radius for x in parts]), self.dtype
            )
        if function is not np.mean:
            return NotImplemented
        terms = self.value.shape[-1]
        value, radius, size = (
            np.mean(x, **kwargs) for x in (self.value, self.radius, abs(self.value))
        )
        return self._rounded(value, radius, size * terms)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any) -> Any:
        bounded = [x for x in inputs if isinstance(x, Bounded)]
        narrowest = min(bounded, key=lambda x: x.dtype.itemsize)
        operands = [x.value if isinstance(x, Bounded) else x for x in inputs]
        radii = [x.radius if isinstance(x, Bounded) else 0.0 for x in inputs]
        value = ufunc(*operands)
        a, b, ra, rb = operands[0], operands[-1], radii[0], radii[-1]
        size = np.abs(value)
        match ufunc:
            case np.greater | np.less:
                return value
            case np.negative | np.absolute:
                return Bounded(value, ra, self.dtype)
            case np.sign:
                return Bounded(value, np.where(np.abs(a) > ra, 0.0, 2.0), self.dtype)
            case np.maximum | np.minimum:
                radius = np.maximum(ra, rb)
            case np.add | np.subtract:
                radius, size = ra + rb, np.abs(a) + np.abs(b)
            case np.multiply:
                radius = np.abs(a) * rb + np.abs(b) * ra + ra * rb
            case np.divide:
                radius = (ra + size * rb) / np.maximum(np.abs(b) - rb, 0)
            case np.sqrt:
                radius = np.fmin(ra / value, np.sqrt(ra))
            case np.power:
                radius = np.abs(np.power(a, b + rb) - value)
            case _:
                return NotImplemented
        return narrowest._rounded(value, radius, size)
