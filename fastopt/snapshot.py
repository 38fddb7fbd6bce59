"""An optimizer's state as plain values and arrays: `state_dict` and `load_state_dict`.

rule          the rule's name
step          steps applied so far
options       seed, clipping, on_nonfinite and master_weights
param_groups  each group's options, with its parameters' names under "params"
state         by parameter name: "step", its arrays, "mu_product" if the rule keeps one, and
              "block_order" (the axes along which int8 blocks run, slowest first) if need be
"""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from . import arrays, schedules, validation
from .backends.reference import formats
from .formats import INT8_CODES
from .groups import GroupOptions
from .memory import Array, memory_of
from .spans import CLOCK
from .state import allocate, require_layout, scale_name, state_layout

if TYPE_CHECKING:
    from .optimizer import Optimizer

_SECTIONS = ("rule", "step", "options", "param_groups", "state")
_SAVED_OPTIONS = ("seed", "max_grad_norm", "max_grad_value", "on_nonfinite", "master_weights")


def _names_by_group(opt: "Optimizer") -> list[list[str]]:
    names = iter(opt._structure.names)
    return [[next(names) for _ in entry["params"]] for entry in opt._groups.entries]


def take(opt: "Optimizer", copy: bool) -> dict[str, Any]:
    store, state = opt._store, {}
    clocks = store.memory.take(store.clocks)
    for name, parameter, own, clock in zip(
        opt._structure.names, store.parameters, store.states, clocks, strict=True
    ):
        saved: dict[str, Any] = {"step": int(clock["step"])}
        for key, array in own.items():
            saved[key] = np.array(store.memory.take(array), copy=copy or None)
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
            {**entry, "params": names, "lr": schedules.describe(entry["lr"])}
            for entry, names in zip(opt._groups.entries, _names_by_group(opt), strict=True)
        ],
        "state": state,
    }


def _require_same(what: str, saved: Any, own: Any) -> None:
    if saved != own:
        raise ValueError(f"the saved {what} is {saved!r}, but this optimizer's is {own!r}")


def _checked_groups(opt: "Optimizer", saved_groups: Any) -> list[dict[str, Any]]:
    """The saved groups as entries of `param_groups`, with new schedule objects."""
    entries = opt._groups.entries
    _require_same("number of groups", len(saved_groups), len(entries))
    checked = []
    for number, (saved, entry, names) in enumerate(
        zip(saved_groups, entries, _names_by_group(opt), strict=True)
    ):
        validation.same_names(f"saved group {number}", saved["params"], names)
        _require_same("state_dtype", saved["state_dtype"], entry["state_dtype"])
        lr = schedules.rebuild(saved["lr"], entry["lr"])
        checked.append({**saved, "params": entry["params"], "lr": lr})
    return checked


def _checked_state(
    opt: "Optimizer", index: int, saved: Mapping[str, Any], options: GroupOptions
) -> tuple[tuple[int, float], dict[str, Array]]:
    """One parameter's clock and arrays."""
    parameter, rule, saved = opt._store.parameters[index], options.rule, dict(saved)
    label = parameter.label
    step = validation.integer(f"the saved step of {label}", saved.pop("step", None), 0)
    product = saved.pop("mu_product", None) if rule.keeps_product else 0.0
    clock = step, validation.fraction(f"the saved mu_product of {label}", product)
    order = tuple(saved.pop("block_order", parameter.order))
    if sorted(order) != sorted(parameter.order):
        raise ValueError(f"the saved block_order of {label} is no order of its axes: {order}")

    found = {
        key: arrays.readable(array, f"the saved {key} of {label}") for key, array in saved.items()
    }
    require_layout(found, state_layout(rule, opt._store.weights(index), options.storage), label)
    for name, signed, _, _ in rule.states if order != parameter.order else ():
        scale = scale_name(name)
        if scale in found:  # the weights are now laid out differently, and so are their blocks
            codes, scales = (memory_of(found[key]).take(found[key]) for key in (name, scale))
            values = formats.decode_shaped(codes, scales, signed, order)
            found[name], found[scale] = formats.encode_shaped(values, signed, parameter.order)
    return clock, found


def validate(opt: "Optimizer", saved: Mapping[str, Any]) -> Callable[[], None]:
    """Check a state dict against `opt`. Returns a function that loads it, and cannot be refused."""
    if not isinstance(saved, Mapping):
        raise TypeError(f"a state dict must be a dict, not {type(saved).__name__}")
    validation.same_names("the state dict", saved, _SECTIONS)
    opt._refresh()
    store, groups, names = opt._store, opt._groups, opt._structure.names
    _require_same("rule", saved["rule"], opt._rule.name)
    steps_taken = validation.integer("the saved step", saved["step"], 0)
    validation.same_names("the saved options", saved["options"], _SAVED_OPTIONS)
    settings = replace(opt._settings, **saved["options"])
    _require_same("master_weights", settings.master_weights, opt._settings.master_weights)
    validation.same_names("the saved state", saved["state"], dict.fromkeys(names))
    try:
        entries = _checked_groups(opt, saved["param_groups"])
    except KeyError as error:
        raise ValueError(f"a saved group lacks {error}") from None
    options = [groups.parse(entry) for entry in entries]
    for new, old in zip(options, groups.options, strict=True):
        _require_same("rowwise", new.rule.by_row, old.rule.by_row)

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
                store.memory.put(array, ..., found[key])
        store.states = states
        store.memory.put(store.clocks, ..., clocks)
        for own, entry in zip(groups.entries, entries, strict=True):
            own.update(entry, lr=schedules.adopt(own["lr"], entry["lr"]))
        groups.adopt([groups.parse(entry) for entry in groups.entries])
        opt._settings, opt._extras_key = settings, ()
        opt._dispatcher.steps_taken = steps_taken
        opt._dispatcher.forget_plan()

    return restore
