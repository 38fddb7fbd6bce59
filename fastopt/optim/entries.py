"""`param_groups` in `Optimizer` and `Sharded`, which allow only the keys that they know."""

from collections.abc import Mapping
from typing import Any

from fastopt import validation
from fastopt.rules import Rule

from .groups import STORAGE_KEYS, ParamGroups, completed, parse_group
from .settings import Settings


def new_entry(
    group: Mapping[str, Any], rule: Rule, settings: Settings, defaults: Mapping[str, Any]
) -> dict[str, Any]:
    """One of the caller's groups as an entry of `param_groups`: checked, and with every option."""
    entry = completed(group, rule, defaults)
    options = parse_group(entry, rule, settings, is_new=True)
    _require_known_keys(entry, options.rule)
    return entry | {"state_dtype": options.storage.state_dtype}


def _require_known_keys(entry: Mapping[str, Any], rule: Rule) -> None:
    known = (*rule.hyperparameters, *STORAGE_KEYS, "params", "name", "rule", "lr_scale")
    validation.known_options(f"a group of {rule.name}", entry, known)


class FixedGroups(ParamGroups):
    """Only the engine may change which parameters a group has."""

    applies_lr_scale = True

    def __init__(self, entries: list[dict[str, Any]], rule: Rule, settings: Settings) -> None:
        self.params: list[tuple[Any, ...]] = []
        super().__init__(entries, rule, settings)

    def track(self, entry: dict[str, Any]) -> None:
        super().track(entry)
        self.params.append(entry["params"])

    def check_keys(self, number: int, entry: Mapping[str, Any]) -> None:
        _require_known_keys(entry, self.options[number].rule)
        self.scale_of(entry)
        if entry.get("params") is not self.params[number]:
            raise ValueError("param_groups' options can be edited, but not its groups or params")
