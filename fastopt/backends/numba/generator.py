"""Turns a rule's formula, built in or custom, into scalar functions.

prepare(r, t, carried, tiny, bounds, totals) -> k
    What is the same for every element, such as `1 - beta**t`, in float64. r is the group's RULE
    record, `carried` the clock's, `tiny` the smallest number that does not flush to zero, and
    `totals` the tensor's size and its two sums of squares.
update(k, w, g, g2, state) -> (the formula's first result, state)
    The rest. It has no literals, and so keeps the weights' type. `state` has MAX_STATES values.
measure(k, w, g, g2, state) -> the two values whose squares make up `totals`
carried_after(r, t, carried) -> what the clock carries after step t
factoring(r, t, tiny) -> what a factored rule gave `factored`
"""

import hashlib
import math
import re
from collections.abc import Callable, Iterable
from functools import cache
from types import ModuleType
from typing import Any

import numpy as np
from numba.extending import overload

from fastopt.backends.spans import places
from fastopt.formats.dtypes import MAX_STATES
from fastopt.rules import Custom, Rule
from fastopt.rules.terms import ELEMENTARY, Term, in_order
from fastopt.rules.tracing import Traced, formula_of

from .primitives import like, scalar, select, sqrt
from .rules import FORMULAS

MAX_OWN_CONSTANTS = 58
_FUNCTIONS = "prepare", "update", "measure", "carried_after", "factoring"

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
    **{name: name for name in ("w", "g", "g2", "t", "tiny")},
    **{f"state {i}": f"state[{i}]" for i in range(MAX_STATES)},
    **{f"carried {i}": f"carried[{i}]" for i in range(2)},
    **{name: f"bounds[{i}]" for i, name in enumerate(("lowest", "highest"))},
    **{name: f"totals[{i}]" for i, name in enumerate(("size", "squares 0", "squares 1"))},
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
    **{x.__name__: x for x in (like, select, sqrt)},
    **{ufunc.__name__: _elementary(ufunc, function) for ufunc, function in ELEMENTARY.items()},
    "inf": math.inf,
    "nan": math.nan,
}


class _Source:
    """The text of the functions."""

    def __init__(self, traced: Traced, rule: Rule) -> None:
        self._inputs = _INPUTS | {
            f"option {name}": f"r['slots'][{at}]" if isinstance(at, int) else f"like(t, r[{at!r}])"
            for name, at in places(rule).items()
        }
        self.constants = ["r['lr']"]  # never none, since Numba cannot slice to an empty tuple
        results, measured = [traced.result, *traced.state], traced.measured
        terms = in_order([*results, *measured])
        everything = in_order([*terms, *traced.carried, *traced.factoring])
        self._names = {id(term): f"x{i}" for i, term in enumerate(everything)}
        first, *state = map(self._in_update, results)
        state += [f"state[{i}]" for i in range(len(state), MAX_STATES)]
        # The first two come first, because writing them finds the constants.
        self.text = f"""
def update(k, w, g, g2, state):
    {self._statements(term for term in in_order(results) if term.varies)}
    return {first}, ({", ".join(state)})
def measure(k, w, g, g2, state):
    {self._statements(term for term in in_order(measured) if term.varies)}
    return {self._pair(measured, "like(g, 0)")}
def prepare(r, t, carried, tiny, bounds, totals):
    {self._statements(term for term in terms if not term.varies)}
    return ({", ".join(self.constants)},)
def carried_after(r, t, carried):
    {self._statements(in_order(traced.carried))}
    return {self._pair(traced.carried, "0.0")}
def factoring(r, t, tiny):
    {self._statements(in_order(traced.factoring))}
    return {self._pair(traced.factoring, "0.0")}
"""

    def _pair(self, terms: list[Term], filler: str) -> str:
        return ", ".join([*(self._names[id(term)] for term in terms), filler, filler][:2])

    def _statements(self, terms: Iterable[Term]) -> str:
        return "\n    ".join(f"{self._names[id(x)]} = {self._expression(x)}" for x in terms)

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
            return self._inputs.get(operation) or f"like(t, {operation!r})"
        if not term.varies:
            return _SPELLINGS[operation].format(*(self._names[id(x)] for x in operands))
        if operation is np.divide and not operands[1].varies:
            inverse = self._constant(f"1 / {self._names[id(operands[1])]}")
            return f"{self._in_update(operands[0])} * {inverse}"
        return _SPELLINGS[operation].format(*map(self._in_update, operands))


@cache
def _define(title: str, source: str, constant_count: int) -> ModuleType:
    # Naming them after their text keeps the disk cache right, whatever the user edits.
    name = f"{title}_{hashlib.sha256(source.encode()).hexdigest()[:16]}"
    module = ModuleType(__name__)
    vars(module).update(_VOCABULARY, name=name, constant_count=constant_count)
    exec(compile(source, f"<{name}>", "exec"), vars(module))
    for function in map(vars(module).__getitem__, _FUNCTIONS):
        function.__qualname__ = f"{function.__name__}_of_{name}"
        scalar(function)
    return module


def scalar_rule(rule: Rule) -> ModuleType:
    """The functions under the rule's present switches, with a `name` and `constant_count`."""
    built_in = next((FORMULAS[kind] for kind in type(rule).__mro__ if kind in FORMULAS), None)
    function = type(rule).function if isinstance(rule, Custom) else built_in
    if function is None:
        raise TypeError(f"{rule.name} has no Numba kernel: define it with fastopt.rules.custom")
    source = _Source(formula_of(function, rule), rule)
    if len(source.constants) > MAX_OWN_CONSTANTS:
        raise ValueError(f"{rule.name} needs more than {MAX_OWN_CONSTANTS} constants in each step")
    title = re.sub("[^a-z0-9]", "", function.__name__.lower())[:20]
    return _define(title, source.text, len(source.constants))
