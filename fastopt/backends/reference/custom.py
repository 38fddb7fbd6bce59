"""The reference for a rule of one's own is its function, run by Python on one element at a time."""

import math
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from fastopt.rules import Custom
from fastopt.rules.custom import as_results
from fastopt.rules.terms import in_order

from .rules import Step, descent


def _run(rule: Custom, inputs: Sequence[Any], t: int, lr: float) -> np.ndarray:
    """One row for the step, and one for each state."""
    function, options = type(rule).function, rule.options(t, lr, rule.numbers)
    undefined = [math.nan] * (1 + len(rule.states))

    def run_one(*element: float) -> list[float]:
        # NumPy's scalars go on past a division by zero, as kernels do, if Python's floats stop.
        for scalar in (float, np.float64):
            # Python's ways of giving no real number
            with suppress(ArithmeticError, ValueError, TypeError):
                return list(map(float, as_results(function(*map(scalar, element), **options))))
        return undefined

    results = list(map(run_one, *(np.asarray(x).tolist() for x in inputs)))
    return np.array(results).reshape(-1, len(undefined)).T


def _budgets(rule: Custom, inputs: Sequence[Any], x: Step) -> list[Any]:
    """The results of the function's formula on the verifier's numbers, for their error bounds."""
    names = ["w", "g", *(f"state{i}" for i in range(len(rule.states)))]
    given = {"t": x.t, "lr": x.lr, **dict(zip(names, inputs, strict=True))}
    given.update((f"number{i}", number) for i, number in enumerate(rule.numbers))
    values: dict[int, Any] = {}
    for term in in_order(rule.formula):
        operation, operands = term.operation, [values[id(operand)] for operand in term.operands]
        if operation is np.sqrt:  # nothing says that this one's operand stays above zero
            values[id(term)] = operands[0] ** 0.5
        elif operands:
            values[id(term)] = operation(*operands)
        else:
            leaf = given.get(operation, operation)
            values[id(term)] = x.t.exact(leaf) if isinstance(leaf, float) else leaf
    return [values[id(term)] for term in rule.formula]


@descent.register
def _custom(rule: Custom, x: Step) -> Any:
    inputs = [x.weights, x.g, *x.state.values()]
    results: Any = _run(rule, inputs, int(np.asarray(x.t)), x.lr)
    if not isinstance(x.g, np.ndarray):
        pairs = zip(_budgets(rule, inputs, x), results, strict=True)
        results = [(budget + x.g.exact(0.0)).around(value) for budget, value in pairs]
    x.state.update(zip(x.state, results[1:], strict=True))
    return results[0]
