"""The C glue (csrc/python/glue.c), or None after an install with no compiler.

The glue only recognises what Python has accepted before. Without it, Python does so, more slowly.
"""

from importlib import import_module
from itertools import chain
from operator import is_
from typing import Any

try:
    glue: Any = import_module("fastopt._glue")
except ImportError:
    glue = None


def _same_items(first: list[Any], second: list[Any]) -> bool:
    """Whether two lists' lists or dicts hold the very same objects."""

    def items(containers: list[Any]) -> list[Any]:
        return [
            x for c in containers for x in (chain(*dict.items(c)) if isinstance(c, dict) else c)
        ]

    same_sizes = list(map(len, first)) == list(map(len, second))
    return same_sizes and all(map(is_, items(first), items(second)))


def _values_of(dicts: list[Any], keys: list[Any]) -> list[Any] | None:
    """The dicts' values, end to end, if their keys are the very objects in `keys`."""
    is_same = _same_items([[key for x in dicts for key in dict.keys(x)]], [keys])
    return [value for x in dicts for value in dict.values(x)] if is_same else None


same_items = glue.same_items if glue else _same_items
values_of = glue.values_of if glue else _values_of
grads_of = glue.grads_of if glue else lambda params: [param.grad for param in params]
