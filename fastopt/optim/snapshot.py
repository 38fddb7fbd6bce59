"""An optimizer's state as plain values and arrays: `state_dict` and `load_state_dict`.

rule          the rule's name
step          steps applied so far
options       seed, clipping, on_nonfinite and master_weights
param_groups  each group's options, with its parameters' names under "params"
state         by parameter name: "step", its arrays, "mu_product" if the rule keeps one, and
              "block_order" (the axes along which int8 blocks run, slowest first) if need be
"""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from fastopt import validation
from fastopt.arrays import views
from fastopt.arrays.memory import Array, memory_of
from fastopt.backends.spans import CLOCK
from fastopt.checkpoint import rates as schedule_state
from fastopt.formats import int8
from fastopt.formats.dtypes import INT8_CODES
from fastopt.formats.int8 import scale_name
from fastopt.state.layout import allocate, require_layout, state_layout

from .groups import GroupOptions

if TYPE_CHECKING:
    from .optimizer import Optimizer

Commit = Callable[[], None]

_SECTIONS = ("rule", "step", "options", "param_groups", "state")
_SAVED_OPTIONS = ("seed", "max_grad_norm", "max_grad_value", "on_nonfinite", "master_weights")


def _names_by_group(opt: "Optimizer") -> list[list[str]]:
    names = iter(opt._structure.names)
    return [[next(names) for _ in entry["params"]] for entry in opt._groups.entries]


def weights(opt: "Optimizer") -> dict[str, Array]:
    """Views of the weights, by name."""
    return {name: opt._store.weights(index) for index, name in enumerate(opt._structure.names)}


def live(opt: "Optimizer") -> dict[str, Any]:
    """A state dict that holds the optimizer's own arrays, wherever they are."""
    opt._dispatcher.settle()
    opt._refresh()
    store, entries, state = opt._store, opt._groups.entries, {}
    rates = schedule_state.describe(entry["lr"] for entry in entries)
    clocks = store.memory.take(store.clocks)
    for name, parameter, own, clock in zip(
        opt._structure.names, store.parameters, store.states, clocks, strict=True
    ):
        saved: dict[str, Any] = {"step": int(clock["step"]), **own}
        if opt._rule.keeps_product:
            saved["mu_product"] = float(clock["mu_product"]) if clock["step"] else 1.0
        if any(array.dtype == INT8_CODES for array in own.values()):
            saved["block_order"] = list(parameter.order)
        state[name] = saved
    return {
        "rule": opt._rule.name,
        "step": opt.steps_taken,
        "options": {name: getattr(opt._settings, name) for name in _SAVED_OPTIONS},
        "param_groups": [
            {**entry, "params": names, "lr": lr}
            for entry, names, lr in zip(entries, _names_by_group(opt), rates, strict=True)
        ],
        "state": state,
    }


def take(opt: "Optimizer", copy: bool) -> dict[str, Any]:
    saved, store = live(opt), opt._store
    for own, state in zip(saved["state"].values(), store.states, strict=True):
        for key, array in state.items():
            own[key] = np.array(store.memory.take(array), copy=copy or None)
    return saved


def require_dict(what: str, value: Any) -> Any:
    if not isinstance(value, Mapping):
        raise TypeError(f"{what} must be a dict, not {type(value).__name__}")
    return value


def _require_keys(what: str, value: Any, keys: Iterable[str]) -> None:
    validation.same_names(what, require_dict(what, value), dict.fromkeys(keys))


def _require_same(what: str, saved: Any, own: Any) -> None:
    if saved != own:
        raise ValueError(f"the saved {what} is {saved!r}, but this optimizer's is {own!r}")


def _checked_groups(opt: "Optimizer", saved_groups: Any) -> tuple[list[dict[str, Any]], Commit]:
    """The saved groups as entries of `param_groups`, and what loads their schedules."""
    entries = opt._groups.entries
    if not isinstance(saved_groups, list | tuple):
        raise TypeError(f"the saved param_groups must be a list, not {type(saved_groups).__name__}")
    _require_same("number of groups", len(saved_groups), len(entries))
    for number, names in enumerate(_names_by_group(opt)):
        what, entry = f"saved group {number}", entries[number]
        saved = require_dict(what, saved_groups[number])
        if missing := entry.keys() - saved.keys() - {"name"}:
            raise ValueError(f"{what} lacks {sorted(missing)}")
        _require_keys(what, dict.fromkeys(saved["params"]), names)
        _require_same("state_dtype", saved["state_dtype"], entry["state_dtype"])
    rates, commit = schedule_state.rebuild(
        (saved["lr"] for saved in saved_groups), (entry["lr"] for entry in entries)
    )
    checked = [
        {**saved, "params": entry["params"], "lr": lr}
        for saved, entry, lr in zip(saved_groups, entries, rates, strict=True)
    ]
    return checked, commit


def _checked_state(
    opt: "Optimizer", index: int, saved: Mapping[str, Any], options: GroupOptions
) -> tuple[tuple[int, float], dict[str, Array]]:
    """One parameter's clock and arrays."""
    parameter, rule = opt._store.parameters[index], options.rule
    label = parameter.label
    saved = dict(require_dict(f"the saved state of {label}", saved))
    step = validation.integer(f"the saved step of {label}", saved.pop("step", None), 0)
    product = saved.pop("mu_product", None) if rule.keeps_product else 0.0
    clock = step, validation.fraction(f"the saved mu_product of {label}", product)
    axes = saved.pop("block_order", parameter.order)
    order = tuple(validation.integer(f"the saved block_order of {label}", x, 0) for x in axes)
    if sorted(order) != sorted(parameter.order):
        raise ValueError(f"the saved block_order of {label} is no order of its axes: {order}")

    found = {
        key: views.readable(array, f"the saved {key} of {label}") for key, array in saved.items()
    }
    require_layout(found, state_layout(rule, opt._store.weights(index), options.storage), label)
    for name, signed, *_ in rule.states if order != parameter.order else ():
        scale = scale_name(name)
        if scale in found:  # the weights are now laid out differently, and so are their blocks
            codes, scales = (memory_of(found[key]).take(found[key]) for key in (name, scale))
            values = int8.decode_shaped(codes, scales, signed, order)
            found[name], found[scale] = int8.encode_shaped(values, signed, parameter.order)
    return clock, found


def assign(target: Array, source: Array) -> None:
    memory = memory_of(target)
    same = memory_of(source) == memory
    memory.put(target, ..., source if same else memory_of(source).take(source))


def validate(
    opt: "Optimizer", saved: Mapping[str, Any], copy: Callable[[Array, Array], None] = assign
) -> Commit:
    """Check a state dict against `opt`. Returns a function that loads it, and cannot be refused."""
    _require_keys("the state dict", saved, _SECTIONS)
    opt._refresh()
    store, groups, names = opt._store, opt._groups, opt._structure.names
    _require_same("rule", saved["rule"], opt._rule.name)
    steps_taken = validation.integer("the saved step", saved["step"], 0)
    _require_keys("the saved options", saved["options"], _SAVED_OPTIONS)
    settings = replace(opt._settings, **saved["options"])
    _require_same("master_weights", settings.master_weights, opt._settings.master_weights)
    _require_keys("the saved state", saved["state"], names)
    entries, load_schedules = _checked_groups(opt, saved["param_groups"])
    options = [groups.parse(entry) for entry in entries]
    for loaded, present in zip(options, groups.options, strict=True):
        _require_same("rowwise", loaded.rule.walks_rows, present.rule.walks_rows)

    clocks, sources, states = np.zeros(len(names), CLOCK), [], []
    for index, (name, own) in enumerate(zip(names, store.per_parameter(options), strict=True)):
        clocks[index], found = _checked_state(opt, index, saved["state"][name], own)
        weights, old = store.weights(index), store.states[index]
        # Arrays that exist are filled in place, so that loading holds no second copy of the state.
        kept = {
            key: old[key]
            for key in found
            if key in old
            and (old[key].shape, old[key].dtype) == (found[key].shape, found[key].dtype)
        }
        missing = {
            k: v for k, v in state_layout(own.rule, weights, own.storage).items() if k not in kept
        }
        states.append({**kept, **allocate(missing, weights, store.parameters[index].order)})
        sources.append(found)

    def restore() -> None:
        for state, found in zip(states, sources, strict=True):
            for key, array in state.items():
                copy(array, found[key])
        store.states = states
        store.memory.put(store.clocks, ..., clocks)
        for entry, loaded in zip(groups.entries, entries, strict=True):
            entry.update(loaded)
        load_schedules()
        groups.adopt(options)
        opt._settings, opt._extras_key = settings, ()
        opt._dispatcher.steps_taken = steps_taken
        opt._dispatcher.forget_plan()

    return restore
