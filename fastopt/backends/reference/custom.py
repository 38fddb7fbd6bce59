"""The reference for a custom rule is its function, run by Python on one element at a time."""

import inspect
import math
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from fastopt.rules import Custom
from fastopt.rules.terms import in_order
from fastopt.rules.tracing import as_results

from .rules import Step, descent


def _run(rule: Custom, inputs: Sequence[Any], t: int, lr: float) -> np.ndarray:
    """One row for the step, and one for each state."""
    function, known = type(rule).function, {**rule.hyperparameters, "t": t, "lr": lr}
    options = {x: known[x] for x in list(inspect.signature(function).parameters)[len(inputs) :]}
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
    names = ["w", "g", *(f"state {i}" for i in range(len(rule.states)))]
    given = {f"option {name}": value for name, value in rule.scalars.items()}
    given |= {"t": x.t, "option lr": x.lr, **dict(zip(names, inputs, strict=True))}
    values: dict[int, Any] = {}
    for term in in_order(rule.formula()):
        operation, operands = term.operation, [values[id(operand)] for operand in term.operands]
        if operation is np.sqrt:  # nothing says that this one's operand stays above zero
            values[id(term)] = operands[0] ** 0.5
        elif operands:
            values[id(term)] = operation(*operands)
        else:
            leaf = given.get(operation, operation)
            values[id(term)] = x.t.exact(leaf) if isinstance(leaf, float) else leaf
    return [values[id(term)] for term in rule.formula()]


@descent.register
def _custom(rule: Custom, x: Step) -> Any:
    inputs = [x.weights, x.g, *x.state.values()]
    results: Any = _run(rule, inputs, int(np.asarray(x.t)), x.lr)
    if not isinstance(x.g, np.ndarray):
        pairs = zip(_budgets(rule, inputs, x), results, strict=True)
        results = [(budget + x.g.exact(0.0)).around(value) for budget, value in pairs]
    x.state.update(zip(x.state, results[1:], strict=True))
    return results[0]
