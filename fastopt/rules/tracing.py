"""Finds a scalar function's formula by running it on terms, once for each way through its ifs."""

import builtins
import inspect
import itertools
import math
from collections.abc import Callable, Sequence
from functools import partial, reduce
from types import CellType, FunctionType, SimpleNamespace
from typing import Any, NamedTuple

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


class Traced(NamedTuple):
    """A formula's results, without the unused state."""

    result: Term  # what to subtract from the weight, or under `returns_weight` the new weight
    state: list[Term]
    carried: list[Term]
    measured: list[Term]  # the values of which it took a `norm`
    factoring: list[Term]  # what it gave `factored`


class _Requests:
    """The functions through which one run of a built-in formula asks for reductions."""

    def __init__(self, formula: Formula) -> None:
        self._formula = formula
        self.measured: list[Any] = []
        self.factoring: list[Any] = []

    def norm(self, x: Any) -> Term:
        self.measured.append(x)
        return np.sqrt(self._formula.input(f"squares {len(self.measured) - 1}", False))

    def factored(self, beta: Any, least_mean: Any) -> Term:
        self.factoring = [beta, least_mean]
        return self._formula.input("g2", True)


def _inputs(formula: Formula, rule: Rule) -> dict[str, Any]:
    """What a function may take by name."""

    def stand_in(name: str, value: Any) -> Any:
        if isinstance(value, tuple):
            return tuple(stand_in(f"{name}[{i}]", x) for i, x in enumerate(value))
        return value if isinstance(value, bool | str) else formula.input(f"option {name}", False)

    def project(weight: Any) -> Any:
        ends = (formula.input(end, False) for end in ("lowest", "highest"))
        return formula.apply(np.clip, weight, *ends) if rule.bounds else weight

    options = {name: stand_in(name, value) for name, value in rule.hyperparameters.items()}
    inputs = {x: formula.input(x, varies=x == "g2") for x in ("g2", "t", "size")}
    for i, (name, first) in enumerate(rule.carried.items()):
        inputs[name] = formula.apply(
            np.where, inputs["t"] > 1, formula.input(f"carried {i}", False), first
        )
    return {**inputs, "project": project, "o": SimpleNamespace(**options), **options}


def _formula(function: FunctionType, rule: Rule) -> Traced:
    formula, declared, slots = Formula(), rule.declared_states, itertools.count()
    element = [formula.input(x, True) for x in ("w", "g")] + [
        None if x.when is False else formula.input(f"state {next(slots)}", True) for x in declared
    ]
    inputs, taken = _inputs(formula, rule), list(inspect.signature(function).parameters)
    outputs = ["the step", *(x.name for x in declared), *rule.carried]
    traced, runs = _taking_terms(function), itertools.count(1)

    def explore(assumed: dict[int, bool]) -> list[list[Term]]:
        if next(runs) >= 2 * MAX_PATHS:
            raise TypeError(f"there are over {MAX_PATHS} ways through it, or a loop on its values")
        formula.assumed, asked = assumed, _Requests(formula)
        named = {"norm": asked.norm, "factored": asked.factored, **inputs}
        try:
            results = as_results(traced(*element, **{x: named[x] for x in taken[len(element) :]}))
            if len(results) != len(outputs):
                raise TypeError(f"it must return {', '.join(outputs)}")
            state = [
                x for x, own in zip(results[1:], declared, strict=False) if own.when is not False
            ]
            parts = (
                results[:1],
                state,
                results[1 + len(declared) :],
                asked.measured,
                asked.factoring,
            )
            return [list(map(formula.number, part)) for part in parts]
        except Undecided as branch:
            condition = branch.args[0]
        yes = explore({**assumed, id(condition): True})
        no = explore({**assumed, id(condition): False})
        either = partial(formula.either, condition)
        return [list(map(either, a, b)) for a, b in zip(yes, no, strict=True)]

    (result,), *others = explore({})
    return Traced(result, *others)


_formulas: dict[tuple[Any, ...], Traced] = {}


def formula_of(function: FunctionType, rule: Rule) -> Traced:
    """What a rule's function does under the rule's switches.

    Its inputs are "w", "g", "g2", "t", "tiny", "size", "lowest" and "highest"; "state 0",
    "carried 0", "squares 0" and so on; and for each number among the options one such as
    "option lr" or "option betas[0]".
    """
    key = type(rule), rule.switches
    if key not in _formulas:
        try:
            _formulas[key] = _formula(function, rule)
        except Exception as error:
            raise TypeError(f"{rule.name} cannot become a kernel: {error}") from error
    return _formulas[key]
