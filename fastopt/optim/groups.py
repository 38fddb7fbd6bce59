"""`param_groups`: dicts that the caller may edit, and the groups that kernels read."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from fastopt import validation
from fastopt.backends.spans import Group
from fastopt.formats.dtypes import state_dtype_name
from fastopt.rules import Rule
from fastopt.state.layout import Storage

from .settings import Settings


class GroupOptions(NamedTuple):
    rule: Rule
    ema_decay: float | None
    storage: Storage


class ParamGroups:
    def __init__(self, given: Sequence[Mapping[str, Any]], rule: Rule, settings: Settings) -> None:
        self._rule, self._master_weights = rule, settings.master_weights
        self._defaults = {
            **rule.hyperparameters,
            "ema_decay": settings.ema_decay,
            "state_dtype": settings.state_dtype,
        }
        self.entries = [{**self._defaults, **entry} for entry in given]
        self.options = [self.parse(entry) for entry in self.entries]
        self.groups = [Group(options.rule, options.ema_decay) for options in self.options]
        self._accept()

    def parse(self, entry: Mapping[str, Any]) -> GroupOptions:
        owner = f"a group of {self._rule.name}"
        validation.known_options(owner, entry, (*self._defaults, "params", "name"))
        entry = {**self._defaults, **entry}
        rule = replace(self._rule, **{name: entry[name] for name in self._rule.hyperparameters})
        averaged = entry["ema_decay"] is not None
        return GroupOptions(
            rule,
            validation.fraction("ema_decay", entry["ema_decay"]) if averaged else None,
            Storage(
                state_dtype_name("state_dtype", entry["state_dtype"]),
                self._master_weights,
                averaged,
            ),
        )

    def _accept(self) -> None:
        for entry, options in zip(self.entries, self.options, strict=True):
            # In plain, immutable types, so that comparing with `seen` finds every later edit.
            entry.update(options.rule.hyperparameters, ema_decay=options.ema_decay)
            entry["state_dtype"] = options.storage.state_dtype
        self.seen = [dict(entry) for entry in self.entries]
        self.schedules = [
            (group, entry["lr"])
            for group, entry in zip(self.groups, self.entries, strict=True)
            if callable(entry["lr"])
        ]

    def apply_edits(self, refit: Callable[[list[GroupOptions]], None]) -> None:
        """`refit` adapts the state to the new options, or raises and changes nothing."""
        self._apply_rates()
        if not self.edited():
            return
        if len(self.entries) != len(self.seen) or any(
            entry.get("params") is not seen["params"]
            for entry, seen in zip(self.entries, self.seen, strict=True)
        ):
            raise ValueError("param_groups' options can be edited, but not its groups or params")
        options = [self.parse(entry) for entry in self.entries]
        refit(options)
        self.adopt(options)

    def edited(self) -> bool:
        try:
            return self.entries != self.seen
        except ValueError:  # an array was put in, and has no single truth value
            return True

    def adopt(self, options: list[GroupOptions]) -> None:
        self.options = options
        for group, new in zip(self.groups, options, strict=True):
            group.set_rule(new.rule, new.ema_decay)
        self._accept()

    def set_rate(self, lr: validation.Rate, now: bool) -> None:
        for entry in self.entries:
            entry["lr"] = lr
        if now:
            self._apply_rates()

    def _apply_rates(self) -> None:
        """The quick way, for a caller who sets a new rate at every step."""
        for group, entry, seen in zip(self.groups, self.entries, self.seen, strict=False):
            lr = entry.get("lr")
            if isinstance(lr, float) and type(seen["lr"]) is float:
                entry["lr"] = seen["lr"] = validation.amount("lr", lr)
                group.set_lr(seen["lr"])

    def follow_schedules(self, steps_taken: int) -> None:
        for group, schedule in self.schedules:
            group.set_lr(validation.amount("the rate from lr", schedule(steps_taken)))
