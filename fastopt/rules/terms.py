"""Stand-ins for numbers, which record the formula that a scalar function applies to them."""

import math
import operator
from collections.abc import Callable, Iterable
from functools import reduce
from numbers import Real
from typing import Any

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

COMPARISONS = (np.less, np.less_equal, np.greater, np.greater_equal, np.equal, np.not_equal)
LOGIC = (np.logical_and, np.logical_or, np.logical_not)
ARITHMETIC = (np.add, np.subtract, np.multiply, np.divide, np.negative, np.absolute, np.sqrt)
# NumPy's name for each of math's functions that a kernel can call.
ELEMENTARY: dict[Any, Any] = {
    np.exp: math.exp, np.expm1: math.expm1, np.log: math.log, np.log1p: math.log1p,
    np.sin: math.sin, np.cos: math.cos, np.tanh: math.tanh, np.arctan: math.atan,
    np.arctan2: math.atan2, np.hypot: math.hypot, np.copysign: math.copysign,
}  # fmt: skip
_RECORDED = {*ARITHMETIC, *COMPARISONS, *ELEMENTARY, np.power, np.remainder, np.floor_divide}


class Undecided(BaseException):
    """The function branched on a condition that its caller has assumed nothing about."""


class Term(NDArrayOperatorsMixin):
    """`operation` applied to `operands`. A leaf's operation is an input's name, or a constant."""

    __slots__ = ("formula", "is_condition", "operands", "operation", "varies")
    __hash__ = object.__hash__

    def __init__(self, formula: "Formula", operation: Any, operands: tuple["Term", ...]) -> None:
        self.formula, self.operation, self.operands = formula, operation, operands
        self.is_condition = operation in (*COMPARISONS, *LOGIC)
        self.varies: bool = any(x.varies for x in operands)  # from one element to the next

    def __bool__(self) -> bool:
        condition = self.formula.condition(self)
        if id(condition) not in self.formula.assumed:
            raise Undecided(condition)
        return self.formula.assumed[id(condition)]

    def __float__(self) -> float:
        raise TypeError("a value went where only a plain number can; try NumPy's function for it")

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> "Term":
        # `x += y` arrives with out=(x,), and gives a new term as it would give a new float.
        target = options.pop("out", inputs)[0]
        if options or method != "__call__" or target is not inputs[0]:
            raise TypeError(f"kernels have {ufunc.__name__} only in its plain form")
        return self.formula.apply(ufunc, *inputs)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> "Term":
        return self.formula.apply(function, *args, **kwargs)


def _power(x: Term, exponent: Any) -> Any:
    """Multiplications and a root where they will do, since a general power does not vectorise."""
    if isinstance(exponent, Term) or not x.varies or abs(exponent) > 8 or exponent * 4 % 1:
        return x.formula.record(np.power, x, exponent)
    if exponent <= 0:
        return 1 / x**-exponent if exponent else 1.0
    whole, quarters = divmod(int(exponent * 4), 4)
    roots = [np.sqrt(x)] * (quarters // 2) + [np.sqrt(np.sqrt(x))] * (quarters % 2)
    return reduce(operator.mul, [x] * whole + roots)


# Operations that are written in terms of the recorded ones.
_DERIVED: dict[Any, Callable[..., Any]] = {
    np.maximum: lambda a, b: np.where((b > a) | (b != b), b, a),
    np.minimum: lambda a, b: np.where((b < a) | (b != b), b, a),
    np.clip: lambda x, low, high: np.minimum(np.maximum(x, low), high),
    np.sign: lambda x: np.where(x > 0, 1, np.where(x < 0, -1, x * 0)),
    np.floor: lambda x: x // 1,
    np.ceil: lambda x: -(-x // 1),
    np.square: lambda x: x * x,
    np.fabs: abs,
    np.positive: lambda x: x,
    np.log2: lambda x: np.log(x) / math.log(2),
    np.log10: lambda x: np.log(x) / math.log(10),
    np.bitwise_and: np.logical_and,
    np.bitwise_or: np.logical_or,
    np.invert: np.logical_not,
}


class Formula:
    """Makes terms, each only once: so equal ones are the same object."""

    def __init__(self) -> None:
        self._terms: dict[Any, Term] = {}
        self.assumed: dict[int, bool] = {}  # by the id of a condition

    def _term(self, operation: Any, *operands: Term) -> Term:
        key = (repr(operation), *map(id, operands))
        return self._terms.setdefault(key, Term(self, operation, operands))

    def input(self, name: str, varies: bool) -> Term:
        term = self._term(name)
        term.varies = varies
        return term

    def number(self, x: Any) -> Term:
        if isinstance(x, Term):
            return self.apply(np.where, x, 1, 0) if x.is_condition else x
        if not isinstance(x, Real | np.bool_) and getattr(x, "shape", None) != ():
            raise TypeError(f"{x!r} is not a number")
        return self._term(float(x))

    def condition(self, x: Any) -> Term:
        return x if isinstance(x, Term) and x.is_condition else self.record(np.not_equal, x, 0)

    def record(self, operation: Any, *operands: Any) -> Term:
        return self._term(operation, *map(self.number, operands))

    def apply(self, operation: Any, *operands: Any) -> Term:
        if operation is np.where:
            condition, a, b = operands
            return self._term(operation, self.condition(condition), self.number(a), self.number(b))
        if operation in LOGIC:
            return self._term(operation, *map(self.condition, operands))
        if operation is np.power:
            return self.number(_power(self.number(operands[0]), operands[1]))
        if operation in _DERIVED:
            result = _DERIVED[operation](*operands)
            return result if isinstance(result, Term) else self.number(result)
        if operation not in _RECORDED:
            raise TypeError(f"kernels have no {operation.__name__}")
        return self.record(operation, *operands)

    def either(self, condition: Term, a: Term, b: Term) -> Term:
        """`a if condition else b`, choosing as early as it can so as to share the later work."""
        if a is b:
            return a
        key = ("either", id(condition), id(a), id(b))
        if key not in self._terms:
            if a.operation is b.operation and a.operation in ARITHMETIC:
                pairs = zip(a.operands, b.operands, strict=True)
                chosen = self._term(a.operation, *(self.either(condition, *x) for x in pairs))
            else:
                chosen = self._term(np.where, condition, a, b)
            self._terms[key] = chosen
        return self._terms[key]


def smallest_normal(like: Any) -> Term:
    """That of the kernel's arithmetic and state, as a term of the same formula as `like`."""
    return like.formula.input("tiny", varies=False)


def in_order(results: Iterable[Term]) -> list[Term]:
    """All that the results depend on, each after its operands."""
    ordered: dict[int, Term] = {}

    def visit(term: Term) -> None:
        if id(term) not in ordered:
            for operand in term.operands:
                visit(operand)
            ordered[id(term)] = term

    for result in results:
        visit(result)
    return list(ordered.values())
