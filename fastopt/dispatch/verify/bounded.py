"""Numbers that carry a bound on their rounding error.

Running the reference on these gives each result an error budget of its own, which follows the size
of its operands and any cancellation between them.
"""

import itertools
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

    def exact(self, value: float) -> "Bounded":
        """A constant in the same arithmetic."""
        return Bounded(np.float64(value), 0.0, self.dtype)

    def around(self, value: np.ndarray) -> "Bounded":
        """The same budget, for a value that was worked out another way."""
        radius = np.nan_to_num(self.radius, nan=np.inf, posinf=np.inf)
        return Bounded(value, np.broadcast_to(radius, value.shape), self.dtype)

    def __bool__(self) -> bool:
        return bool(self.value)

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
            values, radii, _ = _unpack(args[0])
            return Bounded(np.stack(values), np.stack(radii), self.dtype)
        if function is np.where:
            (condition, a, b), (doubt, ra, rb), narrowest = _unpack(args)
            either = np.nan_to_num(np.abs(a - b) + ra + rb, nan=np.inf, posinf=np.inf)
            radius = np.where(doubt, either, np.where(condition, ra, rb))
            return Bounded(np.where(condition, a, b), radius, narrowest.dtype)
        if function is not np.mean:
            return NotImplemented
        size = np.mean(abs(self.value), **kwargs) * self.value.shape[-1]
        return self._rounded(np.mean(self.value, **kwargs), np.mean(self.radius, **kwargs), size)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any) -> Any:
        operands, radii, narrowest = _unpack(inputs)
        value = ufunc(*operands)
        a, b, ra, rb = operands[0], operands[-1], radii[0], radii[-1]
        size = np.abs(value)
        match ufunc:
            # A condition's radius says whether rounding could turn it.
            case np.not_equal if inputs[0] is inputs[1]:
                return Bounded(value, False, self.dtype)
            case np.greater | np.less | np.greater_equal | np.less_equal | np.equal | np.not_equal:
                return Bounded(value, ~(np.abs(a - b) >= ra + rb), narrowest.dtype)
            case np.logical_and | np.logical_or | np.logical_not:
                return Bounded(value, np.logical_or(ra, rb), narrowest.dtype)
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
            case _:
                # To first order, a function is furthest off at the ends of its operands' ranges.
                ends = ((x - r, x + r) for x, r in zip(operands, radii, strict=True))
                gaps = [np.abs(ufunc(*corner) - value) for corner in itertools.product(*ends)]
                radius = np.nan_to_num(np.max(gaps, axis=0), nan=np.inf, posinf=np.inf)
        return narrowest._rounded(value, radius, size)


def _unpack(inputs: Any) -> tuple[list[Any], list[Any], Bounded]:
    """Values, radii, and the input in whose arithmetic they meet."""
    narrowest = min((x for x in inputs if isinstance(x, Bounded)), key=lambda x: x.dtype.itemsize)

    def radius(x: Any) -> Any:
        if not isinstance(x, Bounded):
            return 0.0
        if x.dtype == narrowest.dtype or np.asarray(x.value).dtype == bool:
            return x.radius
        rounded = np.asarray(x.value).astype(narrowest.dtype)
        flushed = np.where(np.abs(rounded) < np.finfo(narrowest.dtype).tiny, 0.0, rounded)
        return x.radius + np.where(flushed == x.value, 0.0, np.abs(flushed - x.value))

    values = [x.value if isinstance(x, Bounded) else x for x in inputs]
    return values, list(map(radius, inputs)), narrowest
