"""`update`: the front whose options come with each call, and whose state the caller owns."""

from collections.abc import Mapping
from functools import lru_cache
from typing import Any

import numpy as np

from fastopt import validation
from fastopt.arrays import views
from fastopt.arrays.containers import Structure, parse_params, require_lasting
from fastopt.arrays.memory import memory_of
from fastopt.backends.spans import Group
from fastopt.dispatch.ledger import StepInfo
from fastopt.dispatch.plans import Call, CheckoutCache
from fastopt.rules import Rule
from fastopt.rules.base import require_rule
from fastopt.state.holder import Holder
from fastopt.state.layout import bare_order, layout_of, storage_of

from .batch import Member
from .engine import Engine
from .groups import ParamGroups, plain
from .settings import OPTIONS, Settings

# The other options are `rule.init`'s, and show in the state itself.
_OPTIONS = [name for name in OPTIONS if name not in ("state_dtype", "master_weights")]
_SINGLE = Structure(None, 1, single=True)


class _CallersState(Holder):
    """State that must be right as it is: the caller would never see a new array."""

    def __init__(self, state: dict[str, Any], weights: Any, label: str, group: Group, step: int):
        rule, averaged = group.rule.for_shape(weights.shape), group.ema_decay is not None
        found = {key: views.writable(x, f"{key} of {label}") for key, x in state.items()}
        if "ema" in found and not averaged:
            raise ValueError(f"the state of {label} has an average, so update needs ema_decay")
        storage = storage_of(rule, found)._replace(ema=averaged)
        super().__init__(state, weights, label, rule, storage)
        self.order = bare_order(rule, weights, storage)
        self.counter_keys = tuple(rule.carried)
        switched_off = layout_of(rule.declared_states, weights, storage).keys() - self.in_use.keys()
        found = {key: array for key, array in found.items() if key not in switched_off}
        validation.same_names(f"the state of {label}", found, [*self.in_use, *self.counter_keys])
        for key in self.counter_keys:
            views.require_shape(found[key], (), f"{key} of {label}")
            if found[key].dtype != np.float32:
                views.require_dtype(found[key], np.dtype(np.float64), f"{key} of {label}")
        self.check({**found, "step": step})

    def keeps(self, name: str, recoded: bool) -> bool:
        array, label = self.found[name], f"{name} of {self.label}"
        views.require_memory(array, memory_of(self.weights), label)
        views.require_dtype(array, self.layout[name].dtype, label)
        return True

    def store(self) -> None:
        pass


class _UpdateEngine(Engine):
    """Kept between calls on arrays that are alike."""

    follows_one_run = False

    def __init__(self, rule: Rule, settings: Settings, labels: list[str]) -> None:
        super().__init__(ParamGroups([], rule, settings), settings)
        self._group, self._labels = Group(rule, settings.ema_decay), labels

    def set_options(self, rule: Rule, settings: Settings, lr: float, steps_taken: int) -> None:
        if rule is not self._group.rule or settings is not self.settings:
            self.configure(settings)
            self._group.set_rule(rule, settings.ema_decay)
        self._group.set_lr(lr)
        self._steps = steps_taken
        for batch in self.batches.values():
            batch.counters.set_steps(steps_taken)
            batch.dispatcher.set_steps_taken(steps_taken)

    def members(self, call: Call) -> list[Member]:
        weights = views.weights_in_one_memory(call[0], self._labels)
        return [
            Member(_CallersState(*own, self._group, self._steps), self._group, index)
            for index, own in enumerate(zip(call[3], weights, self._labels, strict=True))
        ]


_engines: CheckoutCache[_UpdateEngine] = CheckoutCache()


@lru_cache(typed=True)
def _settings(**options: Any) -> Settings:
    validation.known_options("update", options, _OPTIONS)
    return Settings(**options)


def _flatten(param: Any) -> tuple[Structure, list[Any], frozenset[type]]:
    """The structure, the arrays, and their types."""
    if isinstance(param, np.ndarray):
        return _SINGLE, [param], frozenset()
    if type(param) is list and set(map(type, param)) == {np.ndarray}:
        return Structure(None, len(param), single=False), param, frozenset()
    structure, groups = parse_params(param)
    if len(groups) > 1 or len(groups[0]) > 1:
        raise TypeError("update takes no groups: call it once for each")
    return structure, list(groups[0]["params"]), frozenset(map(type, groups[0]["params"]))


def update(
    rule: Rule,
    param: Any,
    grad: Any,
    state: Any,
    *,
    step: int,
    lr: float | None = None,
    grad_scale: Any = None,
    zero_grads: bool = False,
    copy_to: Any = None,
    squared_norm: Any = None,
    **options: Any,
) -> StepInfo:
    """Take step number `step`, counted from 1, on `param` and `state` in place.

        rule = fastopt.rules.Adam(lr=1e-3)
        state = rule.init(param)
        fastopt.update(rule, param, grad, state, step=1)

    `param` may be a list or dict of arrays, with `grad`, `state` and `copy_to` to match. `lr`
    overrides the rule's. The other options are those of `Optimizer`, `step` and `begin_step`.
    """
    require_rule(rule)
    steps_taken = validation.integer("step", step, 1) - 1
    rate = rule.lr if lr is None else lr
    rate = validation.finite("lr", rate(steps_taken) if callable(rate) else rate)
    settings = _settings(**{name: plain(x) for name, x in options.items()} if options else {})
    structure, weights, kinds = _flatten(param)
    states = structure.flatten(state, "state")
    if set(map(type, states)) != {dict}:
        if not all(isinstance(own, Mapping) for own in states):
            raise TypeError("each parameter's state must be a dict of arrays, as rule.init gives")
        for own in states:
            require_lasting(own)
        states = [own if type(own) is dict else dict(own) for own in states]
    copies = [] if copy_to is None else structure.flatten(copy_to, "copy_to", written=True)
    call = weights, structure.flatten(grad, "grad", zero_grads), copies, states

    shape = getattr(weights[0], "shape", None)
    code = rule.variant, settings.backend, settings.check, settings.ema_decay is None
    key = code, structure.signature, kinds, shape, *states[0]
    engine = _engines.take(key) or _UpdateEngine(rule, settings, structure.labels)
    try:
        engine.set_options(rule, settings, rate, steps_taken)
        return engine.step(call, engine.extras(grad_scale, zero_grads, squared_norm))
    finally:
        _engines.put(key, engine)
