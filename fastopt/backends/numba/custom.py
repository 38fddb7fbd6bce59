"""Turns a custom rule's formula into the two functions that a built-in rule has.

What is the same for every element, such as `1 - beta**t`, goes into `prepare` and is float64. What
is left has no literals, and so keeps the weights' type.
"""

import hashlib
import math
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
from numba.extending import overload

from fastopt.formats.dtypes import MAX_STATES
from fastopt.rules import Custom
from fastopt.rules.custom import MAX_NUMBERS
from fastopt.rules.terms import ELEMENTARY, Term, in_order

from .primitives import double_of, like, scalar, select, sqrt

MAX_CONSTANTS = 58

_SPELLINGS: dict[Any, str] = {
    np.add: "{} + {}", np.subtract: "{} - {}", np.multiply: "{} * {}", np.divide: "{} / {}",
    np.power: "{} ** {}", np.remainder: "{} % {}", np.floor_divide: "{} // {}",
    np.negative: "-{}", np.absolute: "abs({})", np.sqrt: "sqrt({})",
    np.less: "{} < {}", np.less_equal: "{} <= {}", np.equal: "{} == {}",
    np.greater: "{} > {}", np.greater_equal: "{} >= {}", np.not_equal: "{} != {}",
    np.logical_and: "{} & {}", np.logical_or: "{} | {}", np.logical_not: "not {}",
    np.where: "select({}, {}, {})",
    **{x: f"{x.__name__}({', '.join(['{}'] * x.nin)})" for x in ELEMENTARY},
}  # fmt: skip
_INPUTS = {
    "w": "w",
    "g": "g",
    "t": "t",
    "lr": "r['lr']",
    **{f"state{i}": f"state[{i}]" for i in range(MAX_STATES)},
    **{f"number{i}": f"double_of(r['reserved'][{i}])" for i in range(MAX_NUMBERS)},
}


def _elementary(ufunc: np.ufunc, function: Callable[..., float]) -> Callable[..., Any]:
    """NumPy's function in Python, since it never raises; math's in a kernel, since CUDA has it."""

    def plain(*args: Any) -> Any:
        return ufunc(*args)

    def compiled(*args: Any) -> Any:
        return like(args[0], function(*args))

    compiled.__qualname__ = ufunc.__name__
    overload(plain, jit_options={"forceinline": True}, strict=False)(lambda *args: compiled)
    return plain


_VOCABULARY = {
    **{x.__name__: x for x in (double_of, like, select, sqrt)},
    **{ufunc.__name__: _elementary(ufunc, function) for ufunc, function in ELEMENTARY.items()},
    "inf": math.inf,
    "nan": math.nan,
}


class _Source:
    """The text of `prepare` and `update`."""

    def __init__(self, results: list[Term]) -> None:
        self._prepare: list[str] = []
        self._update: list[str] = []
        self.constants = ["r['lr']"]  # never none, since Numba cannot slice to an empty tuple
        self._names: dict[int, str] = {}
        for term in in_order(results):
            name = self._names[id(term)] = f"x{len(self._names)}"
            lines = self._update if term.varies else self._prepare
            lines.append(f"{name} = {self._expression(term)}")
        step, *state = map(self._in_update, results)
        self._update.append(f"return {step}, ({''.join(f'{x}, ' for x in state)})")
        self._prepare.append(f"return ({', '.join(self.constants)},)")

    def _constant(self, expression: str) -> str:
        if expression not in self.constants:
            self.constants.append(expression)
        return f"k[{self.constants.index(expression)}]"

    def _in_update(self, term: Term) -> str:
        name = self._names[id(term)]
        if term.varies:
            return name
        if term.is_condition:
            return f"({self._constant(f'select({name}, 1.0, 0.0)')} != like(g, 0))"
        return self._constant(name)

    def _expression(self, term: Term) -> str:
        operation, operands = term.operation, term.operands
        if not operands:
            return _INPUTS[operation] if isinstance(operation, str) else f"like(t, {operation!r})"
        if not term.varies:
            return _SPELLINGS[operation].format(*(self._names[id(x)] for x in operands))
        if operation is np.divide and not operands[1].varies:
            inverse = self._constant(f"1 / {self._names[id(operands[1])]}")
            return f"{self._in_update(operands[0])} * {inverse}"
        return _SPELLINGS[operation].format(*map(self._in_update, operands))

    def __str__(self) -> str:
        prepare = "\n    ".join(["def prepare(r, t, product, tiny):", *self._prepare])
        update = "\n    ".join(["def update(k, w, g, g2, state):", *self._update])
        return f"{prepare}\n{update}\n"


@cache
def _define(source: str) -> tuple[Callable[..., Any], Callable[..., Any]]:
    # Naming them after their text keeps the disk cache right, whatever the user edits.
    name = f"custom_{hashlib.sha256(source.encode()).hexdigest()[:16]}"
    namespace: dict[str, Any] = {**_VOCABULARY, "__name__": __name__}
    exec(compile(source, f"<{name}>", "exec"), namespace)
    prepare, update = namespace["prepare"], namespace["update"]
    prepare.__qualname__ = f"prepare_{name}"
    update.__name__ = update.__qualname__ = name
    return scalar(prepare), scalar(update)


def functions_of(rule: Custom) -> tuple[Callable[..., Any], Callable[..., Any]]:
    source = _Source(rule.formula)
    if len(source.constants) > MAX_CONSTANTS:
        raise ValueError(f"{rule.name} needs more than {MAX_CONSTANTS} constants in each step")
    return _define(str(source))
