"""How a rule declares the values that each of its options may have."""

import math
import sys
from collections.abc import Callable
from dataclasses import Field, field
from functools import partial
from numbers import Real
from typing import Any, NamedTuple

from fastopt import validation

Check = Callable[[str, Any], Any]  # takes a name and a value, and returns it in its plain type


class Range(NamedTuple):
    """A constructor wants a sensible value. At a step the formula need only be defined, because
    schedulers overshoot. csrc/traits.h has the same ranges."""

    at_start: Check
    at_step: Check
    choices: tuple[Any, ...] = ()  # of an option that is not a number


def _below(limit: float, wanted: str) -> Check:
    def check(name: str, value: Any) -> float:
        if not abs(number := validation.number(name, value)) < limit:
            raise ValueError(f"{name} must be {wanted}, not {value!r}")
        return number

    return check


def _flag_or_bit(name: str, value: Any) -> bool:
    is_bit = isinstance(value, Real) and value in (0, 1)
    return validation.flag(name, bool(value) if is_bit else value)


def always(check: Check, choices: tuple[Any, ...] = ()) -> Range:
    return Range(check, check, choices)


def one_of(*choices: str) -> Range:
    return always(partial(validation.choice, choices=choices), choices)


def within(lowest: float, highest: float, wanted: str) -> Range:
    def check(name: str, value: Any) -> float:
        if not lowest <= (number := validation.finite(name, value)) <= highest:
            raise ValueError(f"{name} must be {wanted}, not {value!r}")
        return number

    return always(check)


def integer(lowest: int, highest: int = 2**53) -> Range:
    return always(partial(validation.integer, lowest=lowest, highest=highest))


_finite = _below(math.inf, "finite")
ANY_NUMBER = always(_finite)
AMOUNT = Range(validation.amount, _finite)
PENALTY = always(validation.amount)
FRACTION = always(validation.fraction)
DECAY = Range(validation.decay, _finite)
FIRST_BETA = Range(validation.decay, _below(1, "in (-1, 1)"))  # 1 − βᵗ divides
SECOND_BETA = always(validation.decay)  # and a root is taken
FLAG = Range(validation.flag, _flag_or_bit, (False, True))
STEP_COUNT = integer(0)

Bounds = tuple[float | None, float | None]


def _bounds(name: str, value: Any) -> Bounds | None:
    """None stands for no bound, since a checkpoint's JSON has no infinity."""
    if value is None:
        return None
    if not hasattr(value, "__len__") or len(value) != 2:
        raise TypeError(f"{name} must be a pair such as (0.0, None), not {value!r}")
    low = -math.inf if value[0] is None else validation.number(f"{name}[0]", value[0])
    high = math.inf if value[1] is None else validation.number(f"{name}[1]", value[1])
    if not low < high:
        raise ValueError(f"{name} must have its lower end below its upper end, not {value!r}")
    pair = None if low == -math.inf else low, None if high == math.inf else high
    return None if pair == (None, None) else pair


BOUNDS = always(_bounds)


def option(default: Any, *ranges: Range, kw_only: bool = False) -> Any:
    """A field with a range, or a tuple's with one for each member or one for the whole. A plain
    field is a FLAG if its default is a bool, and otherwise an AMOUNT."""
    return field(default=default, kw_only=kw_only, metadata={"ranges": ranges})


def ranges_of(declared: Field[Any]) -> tuple[Range, ...]:
    return declared.metadata.get("ranges") or (FLAG if type(declared.default) is bool else AMOUNT,)


def checked(declared: Field[Any], value: Any, at_step: bool) -> Any:
    name = declared.name
    checks = [x.at_step if at_step else x.at_start for x in ranges_of(declared)]
    if isinstance(value, float) and abs(value) < sys.float_info.min:
        value = 0.0  # as the kernels would read it
    if not isinstance(declared.default, tuple) or len(checks) < len(declared.default):
        return value if name == "lr" and callable(value) else checks[0](name, value)
    if not hasattr(value, "__len__") or len(value) != len(declared.default):
        raise TypeError(f"{name} must be {len(declared.default)} numbers, not {value!r}")
    return tuple(checks[i](f"{name}[{i}]", x) for i, x in enumerate(value))
