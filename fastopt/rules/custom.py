"""Rules of one's own, from one scalar function."""

import inspect
import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, make_dataclass
from functools import cached_property
from types import FunctionType
from typing import Any, ClassVar

from fastopt import validation
from fastopt.formats.dtypes import MAX_STATES
from fastopt.state.declaration import State

from .base import Rule
from .terms import Formula, Term
from .tracing import trace, uncompiled

MAX_NUMBERS = 8  # the `reserved` words of a fastopt_rule, which carry them to the kernels

# Checkpoints and groups keep these beside a rule's own state and options.
_TAKEN_STATE = "weights grad copy history low_bits ema step mu_product block_order t lr"
_TAKEN_OPTIONS = "params ema_decay state_dtype"


def _checked_number(name: str, value: Any) -> float:
    if re.match(r"beta(\d*$|s\[)", name):
        return validation.decay(name, value)
    if not math.isfinite(number := validation.number(name, value)):
        raise ValueError(f"{name} must be finite, not {value!r}")
    return number


def _checked_like(default: Any, name: str, value: Any) -> Any:
    if isinstance(default, bool):
        return validation.flag(name, value)
    if isinstance(default, str):
        if not isinstance(value, str):
            raise TypeError(f"{name} must be a string, not {value!r}")
        return value
    if not isinstance(default, tuple):
        return _checked_number(name, value)
    if not hasattr(value, "__len__") or len(value) != len(default):
        raise TypeError(f"{name} must be {len(default)} numbers, not {value!r}")
    return tuple(_checked_number(f"{name}[{i}]", x) for i, x in enumerate(value))


@dataclass(frozen=True)
class Custom(Rule):
    """What the classes from `custom` have in common."""

    function: ClassVar[FunctionType]
    _declared: ClassVar[tuple[State, ...]]
    _defaults: ClassVar[dict[str, Any]]  # of the function's options, other than lr
    _takes_t: ClassVar[bool]
    _formulas: ClassVar[dict[tuple[Any, ...], list[Term]]]

    def __post_init__(self) -> None:
        super().__post_init__()
        self.formula  # noqa: B018  (so that a function that cannot be compiled is refused now)

    def _checked(self, name: str, value: Any) -> Any:
        if name in self._defaults:
            return _checked_like(self._defaults[name], name, value)
        return super()._checked(name, value)

    @property
    def declared_states(self) -> tuple[State, ...]:
        return self._declared

    @cached_property
    def numbers(self) -> list[float]:
        """The function's numeric options, other than lr, in one flat list."""
        values = (getattr(self, name) for name in self._defaults)
        parts = (
            x if isinstance(x, tuple) else [x] for x in values if not isinstance(x, bool | str)
        )
        return [number for part in parts for number in part]

    def options(self, t: Any, lr: Any, numbers: Sequence[Any]) -> dict[str, Any]:
        """The function's keyword arguments, with these in the place of its own `numbers`."""
        options, rest = {"t": t, "lr": lr} if self._takes_t else {"lr": lr}, iter(numbers)
        for name in self._defaults:
            value = getattr(self, name)
            if isinstance(value, tuple):
                options[name] = tuple(next(rest) for _ in value)
            else:
                options[name] = value if isinstance(value, bool | str) else next(rest)
        return options

    @property
    def formula(self) -> list[Term]:
        """The step and the new state, from inputs named w, g, state0..., t, lr and number0...."""
        values = (getattr(self, name) for name in self._defaults)
        switches = tuple(x for x in values if isinstance(x, bool | str))
        if switches not in self._formulas:
            try:
                self._formulas[switches] = self._trace()
            except Exception as error:
                raise TypeError(f"{self.name} cannot become a kernel: {error}") from error
        return self._formulas[switches]

    def _trace(self) -> list[Term]:
        formula, names = Formula(), [state.name for state in self.states]
        own = ["w", "g", *(f"state{i}" for i in range(len(names)))]
        shared = ["t", "lr", *(f"number{i}" for i in range(len(self.numbers)))]
        element = [formula.input(name, varies=True) for name in own]
        t, lr, *numbers = (formula.input(name, varies=False) for name in shared)

        def call(function: FunctionType) -> Sequence[Any]:
            results = as_results(function(*element, **self.options(t, lr, numbers)))
            if len(results) != 1 + len(names):
                raise TypeError(f"it must return {', '.join(['the step', *names])}")
            return results

        return trace(type(self).function, formula, call)


def as_results(returned: Any) -> Sequence[Any]:
    return returned if isinstance(returned, tuple | list) else [returned]


def _checked_states(states: Sequence[Any]) -> tuple[State, ...]:
    if not all(isinstance(state, State) for state in states):
        raise TypeError(
            "custom takes the state, as in @custom(State('m', signed=True)) or @custom()"
        )
    if len(states) > MAX_STATES:
        raise ValueError(f"a rule may keep {MAX_STATES} state arrays, not {len(states)}")
    for name, signed, min_bytes, initial, *_ in states:
        if name in _TAKEN_STATE.split() or name.endswith("_scale"):
            raise ValueError(f"state cannot be called {name!r}, which has another use")
        validation.flag(f"signed of {name}", signed)
        validation.choice(f"min_bytes of {name}", min_bytes, (1, 2, 4))
        (_checked_number if signed else validation.amount)(f"initial of {name}", initial)
    # A parameter's state has one format, and signed int8 codes can only start from zero.
    needs = (max(x.min_bytes, 2 if x.signed and x.initial else 1) for x in states)
    widest = max(needs, default=1)
    return tuple(state._replace(min_bytes=widest) for state in states)


def _checked_options(function: FunctionType, states: Sequence[State]) -> dict[str, Any]:
    """The defaults of the arguments that follow the state."""
    name, arguments = function.__name__, list(inspect.signature(function).parameters.values())
    names, first_option = [state.name for state in states], 2 + len(states)
    options = {x.name: x.default for x in arguments[first_option:]}
    if [x.name for x in arguments[2:first_option]] != names or "lr" not in options:
        expected = ", ".join(["w", "g", *names, "t", "lr=0.001", "..."])
        raise TypeError(f"{name} must take the weight, the gradient and the state: ({expected})")
    for option, default in options.items():
        if option == "weight_decay":
            raise ValueError(f"{name} must not take weight_decay: every rule gets it applied")
        if option != "lr" and (option in _TAKEN_OPTIONS.split() or hasattr(Custom, option)):
            raise ValueError(f"an option of {name} cannot be called {option!r}")
        if option != "t" and not isinstance(default, int | float | str | tuple):
            raise TypeError(f"{option} of {name} needs a default: a number, tuple, bool or string")
    return options


def custom(*states: State) -> Callable[[Callable[..., Any]], type[Any]]:
    """Make a rule class from a function of one weight.

        @custom(State("m", signed=True))
        def Signum(w, g, m, t, lr=1e-3, beta=0.9):
            m = beta * m + (1 - beta) * g
            return lr * np.sign(m), m

        opt = fastopt.Optimizer(params, Signum(lr=0.01, weight_decay=0.1))

    The function takes a weight, its gradient and its state, then the step number `t` if it wants
    it, `lr` and further options. It returns what to subtract from the weight, and the new state.
    """
    declared = _checked_states(states)

    def define(function: Callable[..., Any]) -> type[Any]:
        plain = uncompiled(function)
        if not isinstance(plain, FunctionType):
            raise TypeError(f"custom decorates a Python function, not {function!r}")
        options = _checked_options(plain, declared)
        defaults = {name: x for name, x in options.items() if name not in ("t", "lr")}
        namespace = {
            "function": staticmethod(plain),
            "_declared": declared,
            "_defaults": defaults,
            "_takes_t": "t" in options,
            "_formulas": {},
        }
        columns: list[Any] = [(x, Any, field(default=options[x])) for x in options if x != "t"]
        columns.append(("weight_decay", float, field(default=0.0, kw_only=True)))
        rule = make_dataclass(
            plain.__name__, columns, bases=(Custom,), namespace=namespace, frozen=True
        )
        rule.__module__, rule.__qualname__ = plain.__module__, plain.__qualname__
        rule.__doc__ = plain.__doc__
        if len(rule().numbers) > MAX_NUMBERS:
            raise ValueError(f"{plain.__name__} may take {MAX_NUMBERS} numbers besides lr")
        return rule

    return define
