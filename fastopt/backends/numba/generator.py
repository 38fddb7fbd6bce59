"""Turns a rule's formula, built in or of one's own, into three scalar functions.

prepare(r, t, product, tiny) -> k
    What is the same for every element, such as `1 - beta**t`, in float64. r is the group's RULE
    record, `product` the clock's, and `tiny` the smallest number that does not flush to zero.
update(k, w, g, g2, state) -> (the formula's first result, state)
    The rest. It has no literals, and so keeps the weights' type. `state` has MAX_STATES values.
product_after(r, t, product) -> the clock's product after step t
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
from fastopt.rules.tracing import formula_of

from .primitives import like, scalar, select, sqrt
from .rules import FORMULAS

MAX_OWN_CONSTANTS = 58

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
    "mu_product": "select(t > 1, product, 1.0)",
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
    """The text of the three functions."""

    def __init__(self, results: list[Term], rule: Rule) -> None:
        self._inputs = _INPUTS | {
            f"option {name}": f"r['slots'][{at}]" if isinstance(at, int) else f"like(t, r[{at!r}])"
            for name, at in places(rule).items()
        }
        self.constants = ["r['lr']"]  # never none, since Numba cannot slice to an empty tuple
        terms, count = in_order(results), len(rule.states)
        self._names = {id(term): f"x{i}" for i, term in enumerate(terms)}
        first, *state = map(self._in_update, results[: 1 + count])
        state += [f"state[{i}]" for i in range(count, MAX_STATES)]
        product = results[1 + count :]
        after = self._names[id(product[0])] if product else "product"
        # `update` comes first, because writing it finds the constants.
        self.text = f"""
def update(k, w, g, g2, state):
    {self._statements(term for term in terms if term.varies)}
    return {first}, ({", ".join(state)})
def prepare(r, t, product, tiny):
    {self._statements(term for term in terms if not term.varies)}
    return ({", ".join(self.constants)},)
def product_after(r, t, product):
    {self._statements(in_order(product))}
    return {after}
"""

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
    for function in (module.prepare, module.update, module.product_after):
        function.__qualname__ = f"{function.__name__}_of_{name}"
        scalar(function)
    return module


def scalar_rule(rule: Rule) -> ModuleType:
    """The three functions under the rule's present switches, with a `name` and `constant_count`."""
    built_in = next((FORMULAS[kind] for kind in type(rule).__mro__ if kind in FORMULAS), None)
    function = type(rule).function if isinstance(rule, Custom) else built_in
    if function is None:
        raise TypeError(f"{rule.name} has no Numba kernel: define it with fastopt.rules.custom")
    source = _Source(formula_of(function, rule), rule)
    if len(source.constants) > MAX_OWN_CONSTANTS:
        raise ValueError(f"{rule.name} needs more than {MAX_OWN_CONSTANTS} constants in each step")
    title = re.sub("[^a-z0-9]", "", function.__name__.lower())[:20]
    return _define(title, source.text, len(source.constants))
