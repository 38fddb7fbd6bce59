"""The rates of an optimizer's groups as plain values, and back.

A number stands for itself, None for a user's own function, and a dict for a built-in schedule: its
"kind", its fields, and an "id" that is the same wherever one object is shared.
"""

import json
from collections.abc import Callable, Iterable, Mapping
from dataclasses import fields
from typing import Any

from fastopt import validation
from fastopt.schedules import BUILTIN, Schedule, Warmup
from fastopt.validation import Rate

_KINDS = {kind.__name__: kind for kind in BUILTIN}


def describe(rates: Iterable[Rate]) -> list[Any]:
    ids: dict[int, int] = {}

    def plain(value: Any) -> Any:
        if type(value) not in BUILTIN:  # a subclass is the user's own function too
            return None if callable(value) else value
        described = {"kind": type(value).__name__, "id": ids.setdefault(id(value), len(ids))}
        return described | {x.name: plain(getattr(value, x.name)) for x in fields(value)}

    return [plain(rate) for rate in rates]


def learns(described: Any) -> bool:
    """Whether a described rate has state from the losses that it observed."""
    return isinstance(described, dict) and (
        "best" in described or learns(described.get("schedule"))
    )


def differ(first: Any, second: Any) -> bool:
    """Whether two described values differ in what a user chose, as opposed to what was learnt."""
    if not (isinstance(first, dict) and isinstance(second, dict) and first.get("kind") in _KINDS):
        return json.dumps(first) != json.dumps(second)
    chosen = ["kind", *(x.name for x in fields(_KINDS[first["kind"]]) if x.init)]
    return any(differ(first[name], second.get(name)) for name in chosen)


def rebuild(saved: Iterable[Any], current: Iterable[Rate]) -> tuple[list[Rate], Callable[[], None]]:
    """The rates to use from now on, and a function that gives them their saved state.

    Current schedules of the right kind stay in use, since the user may hold them. Nothing changes
    until the function is called.
    """
    by_id: dict[int, Schedule] = {}
    updates: dict[Schedule, Schedule] = {}

    def rate(described: Any, own: Any) -> Rate:
        if described is None:
            return own
        if not isinstance(described, Mapping):
            return validation.finite("the saved lr", described)
        values = dict(described)
        kind = _KINDS[validation.choice("a schedule's kind", values.pop("kind", None), [*_KINDS])]
        number = validation.integer("a schedule's id", values.pop("id", None), 0)
        validation.same_names(f"the saved {kind.__name__}", values, [x.name for x in fields(kind)])
        if number not in by_id:
            if kind is Warmup:
                inner = own.schedule if type(own) is Warmup else own
                values["schedule"] = rate(values["schedule"], inner)
            loaded = kind.from_fields(values)
            by_id[number] = own if type(own) is kind and own not in updates else loaded
            updates[by_id[number]] = loaded
        return by_id[number]

    def commit() -> None:
        for schedule, loaded in updates.items():
            vars(schedule).update(vars(loaded))

    return [rate(*pair) for pair in zip(saved, current, strict=True)], commit
