"""The shape in which a caller keeps parameters: one array, containers to any depth, or groups."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence, ValuesView
from functools import cached_property
from numbers import Number
from typing import Any, NamedTuple

import numpy as np

from fastopt import validation

from .gradients import is_scipy

Path = tuple[Any, ...]  # the keys and positions that lead to one parameter
_CONTAINERS = (Mapping, list, tuple)


def is_collection(params: Any) -> bool:
    """As opposed to one array, which may be iterable too."""
    return isinstance(params, list | tuple | Iterator | ValuesView)


def _is_numbers(items: Any) -> bool:
    """Whether lists hold one array's values."""
    while isinstance(items, list | tuple) and items:
        items = items[0]
    return isinstance(items, Number)


def _is_one_array(items: Any) -> bool:
    """A list may also start with a scalar parameter's gradient, and go on with others'."""
    return _is_numbers(items) and all(map(_is_numbers, items))


def leaves(items: Any) -> list[Any]:
    """The arrays in containers of any depth, less any None."""
    if isinstance(items, Mapping) and not is_scipy(items):  # one of whose formats is a dict
        items = items.values()
    elif not is_collection(items):
        return [] if items is None else [items]
    found = []
    for item in items:
        if type(item) is np.ndarray or (is_collection(item) and _is_one_array(item)):
            found.append(item)
        elif item is not None:
            found += leaves(item)
    return found


class Branch(NamedTuple):
    """One container. A child is another, or a parameter's position in the flat list."""

    kind: type  # dict, list, or a kind of tuple
    children: dict[Any, Any]


def _name(path: Path) -> str:
    return "/".join(map(str, path))


def _twice(name: str) -> ValueError:
    return ValueError(f"params has the name {name!r} twice")


def _first_leaf(value: Any) -> Any:
    while isinstance(value, _CONTAINERS) and value:
        value = next(iter(value.values() if isinstance(value, Mapping) else value))
    return value


def require_lasting(container: Any) -> None:
    """For one whose arrays a step writes. An open .npz file, for example, is refused."""
    if type(container) is dict or not isinstance(container, Mapping):
        return
    for key in container:
        first, again = _first_leaf(container[key]), _first_leaf(container[key])
        if type(first) is np.ndarray and first.size and not np.may_share_memory(first, again):
            raise TypeError(
                f"this {type(container).__name__} makes a new {key} at each read, so the update "
                "would be lost: turn it into a dict once, and keep that"
            )


def _listed(items: Any, count: int, what: str) -> list[Any]:
    if type(items) is not list:
        if not is_collection(items):
            raise TypeError(f"{what} must be a list, like params, not {type(items).__name__}")
        items = list(items)
    if len(items) != count:
        raise ValueError(f"{what} has {len(items)} entries, but params has {count}")
    return items


def _by_keys(items: Any, keys: Any, what: str) -> list[Any]:
    if not isinstance(items, Mapping):
        raise TypeError(f"{what} must be a dict, like params, not {type(items).__name__}")
    if len(items) != len(keys) or not all(map(items.__contains__, keys)):
        validation.same_names(what, items, dict.fromkeys(keys))
    return [items[key] for key in keys]


def _collect(
    branch: Branch, items: Any, what: str, found: Any, may_lack: bool, written: bool
) -> None:
    """Enter each parameter's item in `found`, under its position. None may stand for a branch."""
    kind, children = branch
    if written:
        require_lasting(items)
    if may_lack and isinstance(items, Mapping):
        validation.same_names(what, items, [key for key in items if key in children])
        pairs: Iterable[Any] = items.items()
    elif kind is dict:
        pairs = zip(children, _by_keys(items, children, what), strict=True)
    else:
        pairs = enumerate(_listed(items, len(children), what))
    for key, item in pairs:
        if type(child := children[key]) is int:
            found[child] = item
        elif item is not None:
            _collect(child, item, f"{what}[{key!r}]", found, may_lack, written)


def _copied(node: Any) -> Any:
    if type(node) is int:
        return node
    return Branch(node.kind, {key: _copied(child) for key, child in node.children.items()})


def _rebuilt(node: Any, items: list[Any]) -> Any:
    if type(node) is int:
        return items[node]
    values = [_rebuilt(child, items) for child in node.children.values()]
    if node.kind is dict:
        return dict(zip(node.children, values, strict=True))
    return getattr(node.kind, "_make", node.kind)(values)  # a named tuple has `_make`


class Structure:
    """Turns anything shaped like the parameters into a flat list, and back."""

    nested: tuple[Branch, list[Path]] | None = None  # only where containers hold containers

    def __init__(self, keys: Sequence[Any] | None, count: int, single: bool) -> None:
        self.keys, self.count, self.single = keys, count, single
        self.signature = (keys and tuple(keys), count, single)
        if keys and len(set(self.names)) != count:
            raise _twice(Counter(self.names).most_common(1)[0][0])

    @cached_property
    def names(self) -> list[str]:
        """For checkpoints."""
        return [str(key) for key in self.keys or range(self.count)]

    @cached_property
    def paths(self) -> list[Path]:
        return self.nested[1] if self.nested else [(x,) for x in self.keys or range(self.count)]

    @cached_property
    def labels(self) -> list[str]:
        """For messages."""
        if self.single:
            return ["params"]
        return ["params" + "".join(f"[{key!r}]" for key in path) for path in self.paths]

    @cached_property
    def positions(self) -> dict[Any, int]:
        """By key, or by name where containers are nested."""
        return {key: position for position, key in enumerate(self.keys or range(self.count))}

    @cached_property
    def root(self) -> Branch:
        return (
            self.nested[0] if self.nested else Branch(dict if self.keys else list, self.positions)
        )

    def flatten(self, items: Any, what: str, written: bool = False) -> list[Any]:
        if self.single:
            return [items]
        if self.nested:
            _collect(
                self.root, items, what, flat := [None] * self.count, may_lack=False, written=written
            )
            return flat
        if written:
            require_lasting(items)
        return _by_keys(items, self.keys, what) if self.keys else _listed(items, self.count, what)

    def names_all(self, items: Any) -> bool:
        """Whether it is plain at a glance that `items` has an entry for every parameter."""
        if self.nested or self.single:
            return self.single
        is_dict = type(items) is dict or isinstance(items, Mapping)
        return not is_dict or (self.keys is not None and len(items) == self.count)

    def select(self, items: Any, what: str, written: bool) -> dict[int, Any]:
        """By position, the items of some parameters. A dict may lack keys, may stand for a list
        with positions as its keys, and at the top may have whole names as keys."""
        if self.single:
            return {0: items}
        positions = self.positions
        if type(items) is dict and items.keys() <= positions.keys():
            return {positions[key]: item for key, item in items.items()}
        found: dict[int, Any] = {}
        _collect(self.root, items, what, found, may_lack=True, written=written)
        return found

    def unflatten(self, items: Iterable[Any]) -> Any:
        if self.nested:
            return _rebuilt(self.root, list(items))
        if self.keys is not None:
            return dict(zip(self.keys, items, strict=True))
        return next(iter(items)) if self.single else list(items)

    def with_group(self, group: Any) -> tuple["Structure", dict[str, Any]]:
        """The structure with one more group's parameters at its end, and that group."""
        root = Branch(dict if self.root.kind is dict else list, _copied(self.root).children)
        parser = _Parser(root, list(self.paths), bool(self.nested))
        parsed = parser.add_group(group)
        return parser.structure(single=False), parsed


def _members(params: Any) -> list[tuple[Any, Any]]:
    """(name or None, array or container) for each entry of one group."""
    if isinstance(params, Mapping):
        require_lasting(params)
        return list(params.items())
    if isinstance(params, set | frozenset):
        raise TypeError("params must have an order, which a set does not")
    if not is_collection(params):
        return [(None, params)]
    return [
        x if isinstance(x, tuple) and len(x) == 2 and isinstance(x[0], str) else (None, x)
        for x in params
    ]


class _Parser:
    """Merges groups into one tree. At the top lists follow each other, and below it they merge."""

    def __init__(self, root: Branch, paths: list[Path], is_nested: bool) -> None:
        self._root, self._paths, self._is_nested = root, paths, is_nested

    def add_group(self, group: Any) -> dict[str, Any]:
        if not isinstance(group, Mapping) or "params" not in group:
            raise TypeError("each group in params must be a dict with the key 'params'")
        arrays: list[Any] = []
        for key, value in _members(group["params"]):
            kind, children = self._root
            if not children and key is not None:
                self._root = Branch(dict, children)
            elif (key is not None) != (kind is dict):
                raise TypeError("either every parameter has a name, or none does")
            self._add(children, (len(children) if key is None else key,), value, arrays)
        return {**group, "params": tuple(arrays)}

    def _add(self, siblings: dict[Any, Any], path: Path, value: Any, arrays: list[Any]) -> None:
        is_container = type(value) is not np.ndarray and isinstance(value, _CONTAINERS)
        if not is_container or _is_numbers(value):
            if path[-1] in siblings:
                raise _twice(_name(path))
            siblings[path[-1]] = len(self._paths)
            self._paths.append(path)
            return arrays.append(value)
        require_lasting(value)
        self._is_nested, is_dict = True, isinstance(value, Mapping)
        kind = dict if is_dict else type(value) if isinstance(value, tuple) else list
        branch = siblings.setdefault(path[-1], Branch(kind, {}))
        if type(branch) is int or branch.kind is not kind:
            raise _twice(_name(path))
        for key, child in value.items() if is_dict else enumerate(value):
            self._add(branch.children, (*path, key), child, arrays)

    def structure(self, single: bool) -> Structure:
        root, paths = self._root, self._paths
        if not paths:
            raise ValueError("params is empty")
        if not self._is_nested:
            return Structure(list(root.children) if root.kind is dict else None, len(paths), single)
        structure = Structure(list(map(_name, paths)), len(paths), single=False)
        structure.nested = root, paths
        return structure


def _is_group(entry: Any) -> bool:
    """As opposed to a layer's dict of arrays. One with only options has forgotten its params."""
    if type(entry) is np.ndarray or not isinstance(entry, Mapping):
        return False
    return "params" in entry or any(isinstance(x, Number | str) for x in entry.values())


def parse_params(params: Any) -> tuple[Structure, list[dict[str, Any]]]:
    """The structure, and each group's options with its arrays as a tuple under "params"."""
    if type(params) in (dict, list) and params:  # `update` comes here at every step
        keys, arrays = (list(params), params.values()) if type(params) is dict else (None, params)
        if not any(issubclass(kind, _CONTAINERS) for kind in set(map(type, arrays))):
            return Structure(keys, len(params), single=False), [{"params": tuple(arrays)}]
    single = not isinstance(params, Mapping) and not is_collection(params)
    kind = type(params) if isinstance(params, tuple) else list
    if is_collection(params):
        params = list(params)
    is_grouped = isinstance(params, list) and any(map(_is_group, params))
    parser = _Parser(Branch(list if is_grouped else kind, {}), [], is_nested=False)
    groups = list(map(parser.add_group, params if is_grouped else [{"params": params}]))
    return parser.structure(single), groups
