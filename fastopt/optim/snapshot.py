"""An optimizer's state as plain values and arrays. docs/checkpoints.md lists their keys."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from fastopt import validation
from fastopt.arrays import views
from fastopt.arrays.memory import Array, assign, on_host
from fastopt.checkpoint import rates
from fastopt.state.averages import TRAIN_WEIGHTS
from fastopt.state.declaration import Stateful
from fastopt.state.holder import Holder
from fastopt.system.interrupts import uninterrupted

from .groups import keyword_defaults, parse_group
from .owned import OwningEngine

Commit = Callable[[], None]

_SECTIONS = ("rule", "step", "options", "param_groups", "state")
_SAVED_OPTIONS = ("seed", "max_grad_norm", "max_grad_value", "on_nonfinite", "master_weights")


def counter_keys(rule: Stateful) -> set[str]:
    """Those of a parameter's state that are not arrays."""
    return {"step", "block_order", *rule.carried}


def described_groups(engine: OwningEngine) -> list[dict[str, Any]]:
    """Each lists its parameters in the order of their ids, which follow that of the groups."""
    groups, pairs = engine.groups, sorted(zip(engine.ids, engine.structure.names, strict=True))
    names = (name for _, name in pairs)
    return [
        {**entry, **options.values(), "params": [next(names) for _ in entry["params"]], "lr": lr}
        | ({"rule": options.rule.name} if "rule" in entry else {})
        | ({"lr_scale": groups.scale_of(entry)} if "lr_scale" in entry else {})
        for entry, options, lr in zip(
            groups.entries, groups.options, rates.describe(groups.rates), strict=True
        )
    ]


def described_options(engine: OwningEngine) -> dict[str, Any]:
    return {name: getattr(engine.settings, name) for name in _SAVED_OPTIONS}


def live(engine: OwningEngine) -> tuple[dict[str, Any], dict[str, Array]]:
    """A state dict and the weights by name. Both hold the arrays in use, wherever they are."""
    engine.settle()
    weights, names = engine.refresh(), engine.structure.names
    saved: dict[str, Any] = {
        "rule": engine.groups.rule.name,
        "step": engine.steps_taken(),
        "options": described_options(engine),
        "param_groups": described_groups(engine),
        "state": dict(zip(names, engine.contents(), strict=True)),
    }
    for index, kept in engine.set_aside.items():
        saved["state"][names[index]].update(kept)
    return saved, dict(zip(names, weights, strict=True))


def take(engine: OwningEngine, copy: bool) -> dict[str, Any]:
    """A state dict with its arrays on the host."""
    saved, _ = live(engine)
    if not copy:
        engine.expose_state()
    for own, parameter in zip(saved["state"].values(), engine.parameters, strict=True):
        for key in own.keys() - counter_keys(parameter.group.rule):
            own[key] = np.array(on_host(own[key]), copy=copy or None)
    return saved


def _require_keys(what: str, value: Any, keys: Any) -> None:
    validation.same_names(what, validation.mapping(what, value), dict.fromkeys(keys))


def _require_same(what: str, saved: Any, own: Any) -> None:
    if saved != own:
        raise ValueError(f"the saved {what} is {saved!r}, but this optimizer's is {own!r}")


def _require_like(saved: Array, own: Array, label: str) -> None:
    views.require_shape(saved, own.shape, label)
    views.require_dtype(saved, own.dtype, label)


def checked_groups(engine: OwningEngine, saved_groups: Any) -> tuple[list[dict[str, Any]], Commit]:
    """The saved groups as entries of `param_groups`, and what loads their schedules."""
    entries = engine.groups.entries
    if not isinstance(saved_groups, list | tuple):
        raise TypeError(f"the saved param_groups must be a list, not {type(saved_groups).__name__}")
    _require_same("number of groups", len(saved_groups), len(entries))
    names = iter(engine.structure.names)
    for number, (saved, options) in enumerate(
        zip(saved_groups, engine.groups.options, strict=True)
    ):
        what, own = f"saved group {number}", options.values()
        needed = {*own, "params"} - keyword_defaults(options.rule).keys()
        name = validation.mapping(what, saved).get("rule") or engine.groups.rule.name
        _require_same(f"rule of group {number}", name, options.rule.name)
        if missing := needed - saved.keys():
            raise ValueError(f"{what} lacks {sorted(missing)}")
        own_names = [next(names) for _ in entries[number]["params"]]
        _require_keys(what, dict.fromkeys(saved["params"]), own_names)
        _require_same("state_dtype", saved["state_dtype"], own["state_dtype"])
    loaded, commit = rates.rebuild((saved["lr"] for saved in saved_groups), engine.groups.rates)
    checked = [
        {**keyword_defaults(options.rule), **saved, "lr": lr}
        | {key: entry[key] for key in ("params", "rule") if key in entry}
        for saved, entry, options, lr in zip(
            saved_groups, entries, engine.groups.options, loaded, strict=True
        )
    ]
    for number, entry in enumerate(checked):
        engine.groups.check_keys(number, entry)
    return checked, commit


def _found(saved: Any, label: str, rule: Stateful) -> dict[str, Any]:
    found = dict(validation.mapping(f"the saved state of {label}", saved))
    validation.integer(f"the saved step of {label}", found.get("step"), 0)
    for axis in found.get("block_order", ()):
        validation.integer(f"the saved block_order of {label}", axis, 0)
    for key in found.keys() - counter_keys(rule):
        found[key] = views.readable(found[key], f"the saved {key} of {label}")
    return found


def _require_exact(holder: Holder) -> None:
    """Unlike an edit, a load converts no dtype and drops no array."""
    names = [key for key in holder.found if key not in counter_keys(holder.rule)]
    validation.same_names(f"the state of {holder.label}", names, holder.layout)
    for name, spec in holder.layout.items():
        views.require_dtype(holder.found[name], spec.dtype, f"{name} of {holder.label}")


def validate(
    engine: OwningEngine,
    saved: Mapping[str, Any],
    weights: Mapping[str, Array] | None = None,
    copy: Callable[[Array, Array], None] = assign,
) -> Commit:
    """Check a state dict, and perhaps weights. Returns a function that loads them."""
    _require_keys("the state dict", saved, _SECTIONS)
    groups, names, labels = engine.groups, engine.structure.names, engine.structure.labels
    targets = dict(zip(names, engine.refresh(), strict=True))
    if weights is not None:
        validation.same_names("the saved set of weights", weights, targets)
        for name, target in targets.items():
            _require_like(weights[name], target, f"the saved parameter {name!r}")
    _require_same("rule", saved["rule"], groups.rule.name)
    steps_taken = validation.integer("the saved step", saved["step"], 0)
    _require_keys("the saved options", saved["options"], _SAVED_OPTIONS)
    settings = replace(engine.settings, **saved["options"])
    _require_same("master_weights", settings.master_weights, engine.settings.master_weights)
    _require_keys("the saved state", saved["state"], names)
    entries, load_schedules = checked_groups(engine, saved["param_groups"])
    options = [parse_group(entry, groups.rule, settings) for entry in entries]
    for loaded, present in zip(options, groups.options, strict=True):
        _require_same("rowwise", loaded.rule.walks_rows, present.rule.walks_rows)
    contents = [
        _found(saved["state"][name], label, options[number].rule)
        for name, label, number in zip(names, labels, engine.group_numbers, strict=True)
    ]
    # State that was saved inside `averaged()` brings the weights that training goes on from.
    sources = dict(weights or {})
    for name, found in zip(names, contents, strict=True):
        if TRAIN_WEIGHTS in found:
            sources[name] = found.pop(TRAIN_WEIGHTS)
            _require_like(sources[name], targets[name], f"the saved {TRAIN_WEIGHTS} of {name!r}")
    in_order = dict.fromkeys(name for group in saved["param_groups"] for name in group["params"])
    ids = {name: id for id, name in enumerate(in_order)}
    with engine.allocating():
        members = engine.members_from(contents, options, [ids[x] for x in names], loading=True)
        for member in members:
            _require_exact(member.holder)

    @uninterrupted()
    def restore() -> None:
        if sources:
            views.mark_written(engine.sources)
        for name, source in sources.items():
            copy(targets[name], source)
        for entry, loaded in zip(groups.entries, entries, strict=True):
            entry.pop("lr_scale", None)  # which a saved group lacks if it had none
            entry.update(loaded)
        load_schedules()
        engine.configure(settings)
        groups.read_edits(engine.unfit)
        engine.must_follow = True
        engine.adopt(members, steps_taken, copy)

    return restore
