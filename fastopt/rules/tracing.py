"""Finds a scalar function's formula by running it on terms, once for each way through its ifs."""

import builtins
import inspect
import itertools
import math
from collections.abc import Callable, Sequence
from functools import reduce
from types import CellType, FunctionType, SimpleNamespace
from typing import Any

import numpy as np

from .base import Rule
from .terms import ELEMENTARY, Formula, Term, Undecided

MAX_PATHS = 256


def _on_terms(plain: Callable[..., Any], traced: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *args: (traced if any(isinstance(x, Term) for x in args) else plain)(*args)


def _extreme(plain: Callable[..., Any], beats: np.ufunc) -> Callable[..., Any]:
    """min or max with no branch, which would double the number of paths."""
    pair = _on_terms(plain, lambda a, b: np.where(beats(b, a), b, a))
    return lambda *args: reduce(pair, args if len(args) > 1 else args[0])


_SAME_NAME = "sqrt", "fabs", "floor", "ceil", "log2", "log10"  # in math and NumPy
# These would ask a term for its value.
_EQUIVALENTS: dict[Any, Any] = {
    **{plain: ufunc for ufunc, plain in ELEMENTARY.items()},
    **{getattr(math, name): getattr(np, name) for name in _SAME_NAME},
    math.log: lambda x, *base: np.log(x) / np.log(*base) if base else np.log(x),
    math.pow: np.power,
    float: lambda x: x.formula.number(x),
}
_STAND_INS: dict[int, Any] = {id(x): _on_terms(x, traced) for x, traced in _EQUIVALENTS.items()}
_STAND_INS[id(max)], _STAND_INS[id(min)] = _extreme(max, np.greater), _extreme(min, np.less)
_STAND_INS[id(math)] = SimpleNamespace(
    **{name: _STAND_INS.get(id(x), x) for name, x in vars(math).items()}
)
_BUILTINS = {name: _STAND_INS.get(id(x), x) for name, x in vars(builtins).items()}


def uncompiled(function: Any) -> Any:
    """The Python function under a Numba decorator, if there is one."""
    return function.py_func if type(function).__module__.startswith("numba.") else function


def _stand_in(value: Any) -> Any:
    is_function = isinstance(value, FunctionType) or type(value).__name__ == "CPUDispatcher"
    if not is_function:
        return _STAND_INS.get(id(value), value)
    return lambda *args, **kwargs: _taking_terms(uncompiled(value))(*args, **kwargs)


def _taking_terms(function: FunctionType) -> FunctionType:
    """The same code, where `math` and the helpers that it calls accept terms."""
    names = {name: _stand_in(value) for name, value in function.__globals__.items()}
    cells = tuple(CellType(_stand_in(cell.cell_contents)) for cell in function.__closure__ or ())
    copy = FunctionType(
        function.__code__, {**names, "__builtins__": _BUILTINS}, None, function.__defaults__, cells
    )
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


def as_results(returned: Any) -> Sequence[Any]:
    return returned if isinstance(returned, tuple | list) else [returned]


def _formula(function: FunctionType, rule: Rule) -> list[Term]:
    formula, declared, slots = Formula(), rule.declared_states, itertools.count()

    def stand_in(name: str, value: Any) -> Any:
        if isinstance(value, tuple):
            return tuple(stand_in(f"{name}[{i}]", x) for i, x in enumerate(value))
        return value if isinstance(value, bool | str) else formula.input(f"option {name}", False)

    options = {name: stand_in(name, value) for name, value in rule.hyperparameters.items()}
    inputs = {x: formula.input(x, varies=x == "g2") for x in ("g2", "t", "mu_product")}
    named = {**inputs, "o": SimpleNamespace(**options), **options}
    element = [formula.input(x, True) for x in ("w", "g")] + [
        None if x.when is False else formula.input(f"state {next(slots)}", True) for x in declared
    ]
    taken = {x: named[x] for x in list(inspect.signature(function).parameters)[len(element) :]}
    outputs = ["the step", *(x.name for x in declared), *["mu_product"] * rule.keeps_product]
    unused = {1 + i for i, state in enumerate(declared) if state.when is False}
    traced, runs = _taking_terms(function), itertools.count(1)

    def explore(assumed: dict[int, bool]) -> list[Term]:
        if next(runs) >= 2 * MAX_PATHS:
            raise TypeError(f"there are over {MAX_PATHS} ways through it, or a loop on its values")
        formula.assumed = assumed
        try:
            results = as_results(traced(*element, **taken))
            if len(results) != len(outputs):
                raise TypeError(f"it must return {', '.join(outputs)}")
            return [formula.number(x) for i, x in enumerate(results) if i not in unused]
        except Undecided as branch:
            condition = branch.args[0]
        yes = explore({**assumed, id(condition): True})
        no = explore({**assumed, id(condition): False})
        return [formula.either(condition, a, b) for a, b in zip(yes, no, strict=True)]

    return explore({})


_formulas: dict[tuple[Any, ...], list[Term]] = {}


def formula_of(function: FunctionType, rule: Rule) -> list[Term]:
    """What a rule's function returns under the rule's switches, without the unused state.

    Its inputs are "w", "g", "g2", "t", "mu_product", "tiny", "state 0" and so on, and for each
    number among the options one such as "option lr" or "option betas[0]".
    """
    key = type(rule), rule.switches
    if key not in _formulas:
        try:
            _formulas[key] = _formula(function, rule)
        except Exception as error:
            raise TypeError(f"{rule.name} cannot become a kernel: {error}") from error
    return _formulas[key]
