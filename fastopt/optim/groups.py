"""`param_groups`: dicts of options that the caller may edit, and the groups that kernels read."""

import math
from collections.abc import Callable, Mapping
from dataclasses import fields, replace
from typing import Any, NamedTuple

import numpy as np

from fastopt import validation
from fastopt.backends.spans import Group
from fastopt.formats.dtypes import state_dtype_name
from fastopt.rules import Rule
from fastopt.state.layout import Storage
from fastopt.system.extension import glue

from .settings import Settings

STORAGE_KEYS = ("ema_decay", "state_dtype")  # of a group, beside its rule's hyperparameters
_ABSENT = object()

# Whether two lists of dicts hold the very same objects under the same keys.
same_items: Callable[[Any, Any], bool] = glue.same_items if glue else lambda first, second: False


def _is_array(value: Any) -> bool:
    return hasattr(value, "shape") and not isinstance(value, type | np.dtype)


def plain(value: Any) -> Any:
    """An option's present value in Python's own immutable types."""
    if _is_array(value) and math.prod(value.shape) == 1:
        return value.item() if hasattr(value, "item") else float(value)
    if _is_array(value) or isinstance(value, tuple | list):
        return tuple(map(plain, value))
    return value


def is_mutable(value: Any) -> bool:
    """Whether the caller can change an option in place, as schedulers do with a tensor."""
    if isinstance(value, tuple):
        return any(map(is_mutable, value))
    return isinstance(value, list) or (_is_array(value) and not isinstance(value, np.generic))


def group_defaults(rule: Rule, settings: Settings, given: Mapping[str, Any]) -> dict[str, Any]:
    """`given` are the hyperparameters that `rule` was made from. Mutable ones stay the caller's."""
    mutable = {name: value for name, value in given.items() if is_mutable(value)}
    return {**rule.hyperparameters, **mutable, **{x: getattr(settings, x) for x in STORAGE_KEYS}}


class GroupOptions(NamedTuple):
    """A group's dict, checked."""

    rule: Rule
    ema_decay: float | None
    storage: Storage

    def values(self) -> dict[str, Any]:
        """In Python's own types, whatever the caller's dict holds."""
        storage = {"ema_decay": self.ema_decay, "state_dtype": self.storage.state_dtype}
        return {**self.rule.hyperparameters, **storage}


def parse_group(
    entry: Mapping[str, Any], rule: Rule, settings: Settings, is_new: bool = False
) -> GroupOptions:
    """A new group gets a constructor's checks, and an edited one only those that a step needs."""
    # torch's groups have our keyword options only where they are used: absent, one is at default.
    values = {x.name: entry.get(x.name, x.default if x.kw_only else _ABSENT) for x in fields(rule)}
    if missing := [name for name, value in values.items() if value is _ABSENT]:
        raise ValueError(f"a group of {rule.name} lacks {missing}")
    averaged = entry.get("ema_decay") is not None
    state_dtype = state_dtype_name("state_dtype", entry.get("state_dtype"))
    return GroupOptions(
        replace(rule, **values) if is_new else rule.edited(**values),
        validation.fraction("ema_decay", entry["ema_decay"]) if averaged else None,
        Storage(state_dtype, settings.master_weights, averaged),
    )


class ParamGroups:
    """Parallel lists: the caller's `entries`, their `options` and `rates`, and the `groups`.

    An edit is noticed by identity and not by equality, under which np.float16(0.1) is 0.1.
    """

    def __init__(self, entries: list[dict[str, Any]], rule: Rule, settings: Settings) -> None:
        self.entries, self.rule, self.settings = entries, rule, settings
        self._keys = {*rule.hyperparameters, *STORAGE_KEYS}
        self.options = [parse_group(entry, rule, settings) for entry in entries]
        self.groups = [Group(options.rule, options.ema_decay) for options in self.options]
        self.rates = [options.rule.lr for options in self.options]  # numbers or schedules
        self.seen: list[dict[str, Any]] = [{} for _ in entries]  # each entry, when last read
        self._contents: list[dict[str, Any]] = [{} for _ in entries]  # of its mutable values
        self.has_schedule = self._must_read = False
        self.is_polled = False  # whether options may change while `seen` stays true

    def check_keys(self, number: int, entry: Mapping[str, Any]) -> None:
        """Refuse what this front does not allow in a group."""

    def follow(self, steps_taken: Callable[[], int], on_new_form: Callable[[], None]) -> None:
        """Take in edits, and the schedules' rates for the next step."""
        if self._must_read or not same_items(self.entries, self.seen):
            self.read_edits(on_new_form)
        if self.has_schedule:
            steps = steps_taken()
            for group, rate in zip(self.groups, self.rates, strict=True):
                if callable(rate):
                    group.set_lr(validation.finite("the rate from lr", rate(steps)))

    def read_edits(self, on_new_form: Callable[[], None]) -> None:
        """An edit that needs other state or other kernels first calls `on_new_form`."""
        if len(self.entries) != len(self.seen):
            raise ValueError("param_groups' options can be edited, but not its groups or params")
        self.is_polled = self._must_read = True  # and they stay so if what follows is cut short
        for number, entry in enumerate(self.entries):
            self._read(number, entry.copy(), on_new_form)
        self.has_schedule = any(map(callable, self.rates))
        self._must_read = any(self._contents)
        self.is_polled = self.has_schedule or self._must_read

    def _read(self, number: int, entry: dict[str, Any], on_new_form: Callable[[], None]) -> None:
        seen, contents, group = self.seen[number], self._contents[number], self.groups[number]
        edited = [key for key, value in entry.items() if seen.get(key, _ABSENT) is not value]
        if contents:
            edited += [key for key, value in contents.items() if plain(entry.get(key)) != value]
        if len(entry) == len(seen) and edited == ["lr"] and type(entry["lr"]) is float:
            # The quick way, for a caller who sets a new rate at every step.
            self.rates[number] = rate = validation.finite("lr", entry["lr"])
            group.set_lr(rate)
            contents.pop("lr", None)
        elif edited or len(entry) != len(seen):
            self.check_keys(number, entry)
            if self._keys.intersection([*edited, *seen.keys() - entry.keys()]):
                self._parse(number, entry, on_new_form)
        self.seen[number] = entry

    def _parse(self, number: int, entry: dict[str, Any], on_new_form: Callable[[], None]) -> None:
        contents = {x: plain(entry[x]) for x in self._keys if is_mutable(entry.get(x))}
        new, old = parse_group(entry, self.rule, self.settings), self.options[number]
        if (new.rule.variant, new.storage) != (old.rule.variant, old.storage):
            on_new_form()
        self.groups[number].set_rule(new.rule, new.ema_decay)
        self.options[number], self.rates[number] = new, new.rule.lr
        self._contents[number] = contents
