"""Custom rules, from one scalar function."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, make_dataclass
from types import FunctionType
from typing import Any, ClassVar, Literal, Self

import numpy as np

from fastopt import validation
from fastopt.formats.dtypes import MAX_STATES
from fastopt.state.declaration import State

from .base import MAX_SLOTS, Rule
from .options import ANY_NUMBER, FLAG, always, option
from .terms import Term
from .tracing import formula_of, uncompiled

# Checkpoints and groups keep these beside a rule's own state and options.
_TAKEN_STATE = "weights grad copy history low_bits ema step mu_product block_order t lr"
_TAKEN_OPTIONS = "params ema_decay state_dtype rule lr_scale"


def _text(name: str, value: Any) -> str:
    if not isinstance(value, str):
        raise TypeError(f"{name} must be a string, not {value!r}")
    return value


def _field(name: str, default: Any) -> Any:
    if isinstance(default, bool | str):
        return option(default, FLAG if isinstance(default, bool) else always(_text))
    return default if name == "lr" else option(default, *[ANY_NUMBER] * np.size(default))


@dataclass(frozen=True)
class Custom(Rule):
    """What the classes from `custom` have in common."""

    function: ClassVar[FunctionType]

    def __post_init__(self) -> None:
        super().__post_init__()
        self.formula()  # so that a function that cannot be compiled is refused now

    def edited(self, **values: Any) -> Self:
        rule = super().edited(**values)
        rule.formula()
        return rule

    def formula(self) -> list[Term]:
        traced = formula_of(type(self).function, self)
        return [traced.result, *traced.state]


def _checked_states(states: Sequence[Any]) -> tuple[State, ...]:
    if not all(isinstance(state, State) for state in states):
        raise TypeError(
            "custom takes the state, as in @custom(State('m', signed=True)) or @custom()"
        )
    if len(states) > MAX_STATES:
        raise ValueError(f"a rule may keep {MAX_STATES} state arrays, not {len(states)}")
    for name, signed, min_bytes, initial, per, *_ in states:
        if name in _TAKEN_STATE.split() or name.endswith("_scale"):
            raise ValueError(f"state cannot be called {name!r}, which has another use")
        validation.flag(f"signed of {name}", signed)
        validation.choice(f"min_bytes of {name}", min_bytes, (1, 2, 4))
        validation.choice(f"per of {name}", per, ("element",))
        (ANY_NUMBER.at_start if signed else validation.amount)(f"initial of {name}", initial)
    # All of a parameter's state has one format, and signed int8 codes can only start from zero.
    widest = max((max(x.min_bytes, 2 * bool(x.signed and x.initial)) for x in states), default=1)
    return tuple(state._replace(min_bytes=widest) for state in states)


def _checked_options(function: FunctionType, states: Sequence[State]) -> dict[str, Any]:
    """The defaults of the arguments that follow the state."""
    name, arguments = function.__name__, list(inspect.signature(function).parameters.values())
    names, first_option = [state.name for state in states], 2 + len(states)
    options = {x.name: x.default for x in arguments[first_option:]}
    if [x.name for x in arguments[2:first_option]] != names or "lr" not in options:
        expected = ", ".join(["w", "g", *names, "t", "lr=0.001", "..."])
        raise TypeError(f"{name} must take the weight, the gradient and the state: ({expected})")
    for key, default in options.items():
        if key == "weight_decay":
            raise ValueError(f"{name} must not take weight_decay: every rule gets it applied")
        if key != "lr" and (key in _TAKEN_OPTIONS.split() or hasattr(Custom, key)):
            raise ValueError(f"an option of {name} cannot be called {key!r}")
        if key != "t" and not isinstance(default, int | float | str | tuple):
            raise TypeError(f"{key} of {name} needs a default: a number, tuple, bool or string")
    options.pop("t", None)
    if sum(np.size(x) for x in options.values() if not isinstance(x, bool | str)) > 1 + MAX_SLOTS:
        raise ValueError(f"{name} may take {MAX_SLOTS} numbers besides lr")
    return options


def custom(
    *states: State, returns: Literal["step", "weight"] = "step"
) -> Callable[[Callable[..., Any]], type[Any]]:
    """Make a rule class from a function of one weight.

        @custom(State("m", signed=True))
        def Signum(w, g, m, t, lr=1e-3, beta=0.9):
            m = beta * m + (1 - beta) * g
            return lr * np.sign(m), m

        opt = fastopt.Optimizer(params, Signum(lr=0.01, weight_decay=0.1))

    The function takes a weight, its gradient and its state, then the step number `t` if it wants
    it, `lr` and further options. It returns what to subtract from the weight, and the new state.
    Under `returns="weight"` it returns the new weight itself, which is then stored exactly.
    """
    returns_weight = validation.choice("returns", returns, ("step", "weight")) == "weight"
    declared = _checked_states(states)

    def define(function: Callable[..., Any]) -> type[Any]:
        plain = uncompiled(function)
        if not isinstance(plain, FunctionType):
            raise TypeError(f"custom decorates a Python function, not {function!r}")
        options = _checked_options(plain, declared)
        namespace = {
            "function": staticmethod(plain),
            "declare_states": lambda self: declared,
            "returns_weight": returns_weight,
        }
        columns: list[Any] = [(name, Any, _field(name, x)) for name, x in options.items()]
        columns.append(("weight_decay", float, field(default=0.0, kw_only=True)))
        rule = make_dataclass(
            plain.__name__, columns, bases=(Custom,), namespace=namespace, frozen=True
        )
        rule.__module__, rule.__qualname__ = plain.__module__, plain.__qualname__
        rule.__doc__ = plain.__doc__
        rule()  # which traces the function
        return rule

    return define
