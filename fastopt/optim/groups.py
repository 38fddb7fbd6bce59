"""`param_groups`: dicts of options that the caller may edit, and the groups that kernels read."""

import math
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from dataclasses import fields, replace
from typing import Any, NamedTuple

import numpy as np

from fastopt import validation
from fastopt.backends.spans import Group
from fastopt.formats.dtypes import state_dtype_name
from fastopt.rules import BUILTIN, Rule
from fastopt.rules.builtin import SparseAdam
from fastopt.state.layout import Storage
from fastopt.system.extension import same_items
from fastopt.system.interrupts import uninterrupted
from fastopt.validation import Rate

from .settings import Settings

STORAGE_KEYS = ("ema_decay", "state_dtype")  # of a group, beside its rule's hyperparameters
_ABSENT = object()
_BY_NAME = {kind.__name__: kind for kind in (*BUILTIN, SparseAdam)}
_ABOUT_THE_PROBLEM = ("maximize", "bounds")  # and not about one rule, so that all groups inherit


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
    if type(value) in (float, bool):
        return False
    if isinstance(value, tuple):
        return any(map(is_mutable, value))
    return isinstance(value, list) or (_is_array(value) and not isinstance(value, np.generic))


def group_defaults(rule: Rule, settings: Settings, given: Mapping[str, Any]) -> dict[str, Any]:
    """`given` are the hyperparameters that `rule` was made from. Mutable ones stay the caller's."""
    mutable = {name: value for name, value in given.items() if is_mutable(value)}
    return {**rule.hyperparameters, **mutable, **{x: getattr(settings, x) for x in STORAGE_KEYS}}


def keyword_defaults(rule: Rule) -> dict[str, Any]:
    """The options that a group may lack: torch's groups do, and so do older checkpoints."""
    return {x.name: x.default for x in fields(rule) if x.kw_only}


def rule_of(group: Mapping[str, Any], rule: Rule) -> Rule:
    """A group's own rule if it has one, and else `rule`, which is the optimizer's."""
    own = group.get("rule")
    if isinstance(own, Rule):
        return own
    if own is not None and not isinstance(own, str):
        raise TypeError(f"a group's rule must be a name or a rule such as Adam(), not {own!r}")
    if own in (None, rule.name):
        return rule
    return _BY_NAME[validation.choice("a group's rule", own, _BY_NAME)]()


def completed(group: Mapping[str, Any], rule: Rule, defaults: Mapping[str, Any]) -> dict[str, Any]:
    """A new group with its options filled in. `defaults` are those of the optimizer, whose `rule`
    lends none of its own hyperparameters to a group that has another."""
    own = rule_of(group, rule)
    if own is rule and not isinstance(group.get("rule"), Rule):
        return {**defaults, **group}
    inherited = {key: x for key, x in defaults.items() if key not in rule.hyperparameters}
    shared = [key for key in _ABOUT_THE_PROBLEM if not own.hyperparameters[key]]
    if "lr_scale" in group and isinstance(group["rule"], str):  # a share of the optimizer's rate
        shared.append("lr")
    inherited |= own.hyperparameters | {key: defaults[key] for key in shared if key in defaults}
    # A name is plain data. Only a custom rule cannot be found by it.
    return {**inherited, **group, "rule": own.name if type(own) in _BY_NAME.values() else own}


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
    rule = rule_of(entry, rule)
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

    # Not in torch's groups, where schedulers such as timm's multiply by a key of that name.
    applies_lr_scale = False

    def __init__(self, entries: list[dict[str, Any]], rule: Rule, settings: Settings) -> None:
        self.entries, self.rule, self.settings = entries, rule, settings
        self.options: list[GroupOptions] = []
        self.groups: list[Group] = []
        self.rates: list[Rate] = []  # numbers or schedules
        self.unscaled: list[float] = []  # each group's present rate, before its `lr_scale`
        self.scales: list[float] = []
        self.seen: list[dict[str, Any]] = []  # each entry, when last read
        self._contents: list[dict[str, Any]] = []  # of its mutable values
        self.schedules: list[tuple[int, Any]] = []  # with the numbers of their groups
        self.must_read = False  # whether options may have changed although `seen` is still true
        for entry in entries:
            self.track(entry)

    def track(self, entry: dict[str, Any]) -> None:
        """Make a group for the next of the `entries`. `read_edits` completes it."""
        options = parse_group(entry, self.rule, self.settings)
        self.options.append(options)
        self.groups.append(Group(options.rule, options.ema_decay))
        self.rates.append(options.rule.lr)
        self.unscaled.append(self.groups[-1].lr)
        self.scales.append(1.0)
        self.seen.append({})
        self._contents.append({})

    def set_rate(self, number: int, rate: float) -> None:
        self.groups[number].set_lr(validation.finite("lr", rate * self.scales[number]))
        self.unscaled[number] = rate

    def scale_of(self, entry: Mapping[str, Any]) -> float:
        scale = entry.get("lr_scale", 1.0) if self.applies_lr_scale else 1.0
        return validation.amount("lr_scale", scale)

    def check_keys(self, number: int, entry: Mapping[str, Any]) -> None:
        """Refuse what this front does not allow in a group."""

    def read_edits(self, on_new_form: Callable[[], None]) -> None:
        """An edit that needs other state or other kernels first calls `on_new_form`."""
        if len(self.entries) != len(self.seen):
            raise ValueError("param_groups' options can be edited, but not its groups or params")
        self.must_read = True  # and it stays so if what follows is cut short
        for number, entry in enumerate(self.entries):
            seen, contents = self.seen[number], self._contents[number]
            lr, entry = entry.get("lr"), entry.copy()
            if type(lr) is type(seen.get("lr")) is float:  # the quick way for a new rate
                self.set_rate(number, lr)
                self.rates[number] = seen["lr"] = lr
            is_edited = (
                any(plain(entry.get(x)) != contents[x] for x in contents) if contents else False
            )
            if is_edited or not same_items([entry], [seen]):
                self._read(number, entry, on_new_form)
        self.must_read = any(self._contents)

    def _read(self, number: int, entry: dict[str, Any], on_new_form: Callable[[], None]) -> None:
        old = self.options[number]
        if (name := rule_of(entry, self.rule).name) != old.rule.name:
            raise ValueError(f"a group's rule cannot change from {old.rule.name} to {name}")
        self.check_keys(number, entry)
        keys = (*old.rule.hyperparameters, *STORAGE_KEYS, "lr_scale")
        contents = {x: plain(entry[x]) for x in keys if is_mutable(entry.get(x))}
        new, scale = parse_group(entry, old.rule, self.settings), self.scale_of(entry)
        is_new_form = (new.rule.variant, new.storage) != (old.rule.variant, old.storage)
        self.seen[number] = {}  # so that a change of values that is cut short is made again
        with uninterrupted() if is_new_form else nullcontext():
            if is_new_form:
                on_new_form()
            self.groups[number].set_rule(new.rule, new.ema_decay)
            self.options[number], self.rates[number] = new, new.rule.lr
            self.scales[number] = scale
            self.set_rate(number, self.groups[number].lr)
        self.schedules = [x for x in enumerate(self.rates) if callable(x[1])]
        self._contents[number], self.seen[number] = contents, entry
