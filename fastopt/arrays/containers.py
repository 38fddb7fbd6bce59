"""The shape in which a caller keeps parameters: one array, a sequence, a dict, or groups."""

from collections.abc import Iterable, Iterator, Mapping, Sequence, ValuesView
from functools import cached_property
from typing import Any

from fastopt import validation


def is_collection(params: Any) -> bool:
    """As opposed to one array, which may be iterable too."""
    return isinstance(params, list | tuple | Iterator | ValuesView)


def _members(params: Any) -> list[tuple[Any, Any]]:
    """(name or None, array) for each parameter of one group."""
    if isinstance(params, Mapping):
        return list(params.items())
    if isinstance(params, set | frozenset):
        raise TypeError("params must have an order, which a set does not")
    if not is_collection(params):
        return [(None, params)]
    return [
        x if isinstance(x, tuple) and len(x) == 2 and isinstance(x[0], str) else (None, x)
        for x in params
    ]


class Structure:
    """Turns anything shaped like the parameters into a flat list, and back."""

    def __init__(self, keys: Sequence[Any] | None, count: int, single: bool) -> None:
        self.keys, self.count, self.single = keys, count, single
        self.signature = (keys and tuple(keys), count, single)
        if keys and len(set(self.names)) != count:
            repeated = next(name for name in self.names if self.names.count(name) > 1)
            raise ValueError(f"params has the name {repeated!r} twice")

    @cached_property
    def names(self) -> list[str]:
        """For checkpoints."""
        return [str(key) for key in self.keys or range(self.count)]

    @cached_property
    def labels(self) -> list[str]:
        """For messages."""
        return [
            "params" if self.single else f"params[{key!r}]"
            for key in self.keys or range(self.count)
        ]

    def flatten(self, items: Any, what: str) -> list[Any]:
        if self.single:
            return [items]
        if self.keys is not None:
            if not isinstance(items, Mapping):
                raise TypeError(f"{what} must be a dict, like params, not {type(items).__name__}")
            if len(items) != self.count or not all(map(items.__contains__, self.keys)):
                validation.same_names(what, items, dict.fromkeys(self.keys))
            return [items[key] for key in self.keys]
        if type(items) is not list:
            if not is_collection(items):
                raise TypeError(f"{what} must be a list, like params, not {type(items).__name__}")
            items = list(items)
        if len(items) != self.count:
            raise ValueError(f"{what} has {len(items)} entries, but params has {self.count}")
        return items

    def unflatten(self, items: Iterable[Any]) -> Any:
        if self.keys is not None:
            return dict(zip(self.keys, items, strict=True))
        return next(iter(items)) if self.single else list(items)


def parse_params(params: Any) -> tuple[Structure, list[dict[str, Any]]]:
    """The structure, and each group's options with its arrays as a tuple under "params"."""
    single = not isinstance(params, Mapping) and not is_collection(params)
    if is_collection(params):
        params = list(params)
    grouped = isinstance(params, list) and any(isinstance(entry, Mapping) for entry in params)
    groups, keys = [], []
    for entry in params if grouped else [{"params": params}]:
        if not isinstance(entry, Mapping) or "params" not in entry:
            raise TypeError("each group in params must be a dict with the key 'params'")
        members = _members(entry["params"])
        keys += [key for key, _ in members]
        groups.append({**entry, "params": tuple(array for _, array in members)})
    if not keys:
        raise ValueError("params is empty")
    named = [key is not None for key in keys]
    if any(named) and not all(named):
        raise TypeError("either every parameter has a name, or none does")
    return Structure(keys if all(named) else None, len(keys), single), groups
