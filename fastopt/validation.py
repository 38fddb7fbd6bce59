"""Checks of scalar arguments. Each returns the value in its plain Python type."""

import math
import operator
from collections.abc import Callable, Collection, Iterable, Mapping
from difflib import get_close_matches
from typing import Any

import numpy as np

Rate = float | Callable[[int], float]


def number(name: str, value: Any) -> float:
    if not isinstance(value, bool | np.bool_ | str | bytes):
        try:
            return float(value)
        except TypeError:
            pass
    raise TypeError(f"{name} must be a number, not {value!r}")


def _ranged(accepts: Callable[[float], bool], wanted: str) -> Callable[[str, Any], float]:
    def check(name: str, value: Any) -> float:
        result = value if type(value) is float else number(name, value)
        if not accepts(result):
            raise ValueError(f"{name} must be {wanted}, not {value!r}")
        return result

    return check


amount = _ranged(lambda x: 0 <= x < math.inf, "finite and not negative")
positive = _ranged(lambda x: 0 < x < math.inf, "finite and above 0")
bound = _ranged(lambda x: x > 0, "above 0")
decay = _ranged(lambda x: 0 <= x < 1, "in [0, 1)")
fraction = _ranged(lambda x: 0 <= x <= 1, "in [0, 1]")
finite = _ranged(math.isfinite, "finite")


def count(name: str, value: Any) -> int:
    """A whole number, which torch keeps in a float."""
    if type(value) is not int and not number(name, value).is_integer():
        raise ValueError(f"{name} must be a whole number, not {value!r}")
    return integer(name, int(value), 0)


def rate(name: str, value: Any) -> Rate:
    return value if callable(value) else amount(name, value)


def integer(name: str, value: Any, lowest: int, highest: int = 2**63 - 2) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be an integer, not {value!r}")
    result = operator.index(value)
    if not lowest <= result <= highest:
        limit = f"at least {lowest}" if result < lowest else f"at most {highest}"
        raise ValueError(f"{name} must be {limit}, not {result}")
    return result


def flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise TypeError(f"{name} must be True or False, not {value!r}")
    return bool(value)


def choice[T](name: str, value: T, choices: Collection[T]) -> T:
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}")
    return value


def mapping(name: str, value: Any) -> Any:
    if not isinstance(value, Mapping):
        raise TypeError(f"{name} must be a dict, not {type(value).__name__}")
    return value


def known_options(owner: str, given: Iterable[str], known: Collection[str]) -> None:
    for name in given:
        if name not in known:
            close = get_close_matches(str(name), known, n=1)
            hint = f"; did you mean {close[0]!r}?" if close else ""
            raise TypeError(f"{owner} has no option {name!r}{hint}")


def same_names(what: str, given: Collection[Any], wanted: Collection[Any]) -> None:
    missing = [name for name in wanted if name not in given]
    unknown = [name for name in given if name not in wanted]
    faults = [
        f"{kind} {names[:5]}"
        for kind, names in (("lacks", missing), ("has unknown", unknown))
        if names
    ]
    if faults:
        raise ValueError(f"{what} {' and '.join(faults)}")
