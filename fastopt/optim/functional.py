"""Steps for engines that own their state."""

from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np

from fastopt import validation
from fastopt.arrays import views
from fastopt.arrays.containers import Structure, parse_params
from fastopt.arrays.memory import HOST, Array, memory_of
from fastopt.backends.spans import CLOCK, Extras, Group
from fastopt.dispatch.dispatcher import Dispatcher, StepInfo
from fastopt.dispatch.recent import Recent
from fastopt.dispatch.validate import Parameter
from fastopt.rules import Rule
from fastopt.rules.base import require_rule
from fastopt.state.layout import bare_order, require_layout, state_layout, storage_of
from fastopt.system import threads

from .settings import OPTIONS, Settings

# The other options are `rule.init`'s, and show in the state itself.
_OPTIONS = [name for name in OPTIONS if name not in ("state_dtype", "master_weights")]
_SINGLE = Structure(None, 1, single=True)


class _Updater:
    """What `update` keeps between calls on arrays that are alike. It holds none of them."""

    def __init__(
        self,
        rule: Rule,
        settings: Settings,
        labels: list[str],
        weights: list[Any],
        states: list[dict[str, Array]],
    ) -> None:
        found_views = list(map(views.writable_floats, weights, labels))
        self.settings, self.group = settings, Group(rule, settings.ema_decay)
        self.memory = memory_of(found_views[0])
        self.clocks = self.memory.zeros((len(found_views),), CLOCK)
        self._host_clocks = (
            self.clocks if self.memory is HOST else np.zeros(len(found_views), CLOCK)
        )
        self._steps = self._host_clocks["step"]
        parameters = []
        for i, (label, view, state) in enumerate(zip(labels, found_views, states, strict=True)):
            if "ema" in state and settings.ema_decay is None:
                raise ValueError(f"the state of {label} has an average, so update needs ema_decay")
            storage = storage_of(rule, state)._replace(ema=settings.ema_decay is not None)
            require_layout(state, state_layout(rule, view, storage), label)
            clock, order = self.clocks[i : i + 1], bare_order(rule, view, storage)
            parameters.append(Parameter(label, i, self.group, clock, view.shape, view.dtype, order))
        self.dispatcher = Dispatcher(parameters, self.memory, settings.backend, settings.check)
        self._extras = Extras()
        self._extras_key: tuple[Any, ...] = ()

    def extras(self, *arguments: Any) -> Extras:
        if (*arguments, threads.limit) != self._extras_key:
            extras = self._extras = self.settings.extras(*arguments)
            self._extras_key = (
                extras.grad_scale,
                extras.zero_grads,
                extras.squared_norm,
                threads.limit,
            )
        return self._extras

    def set_clocks(self, steps_taken: int, products: list[np.ndarray]) -> None:
        self._steps.fill(steps_taken)
        if products:
            self._host_clocks["mu_product"] = [
                validation.fraction("mu_product", x[()]) for x in products
            ]
        if self.memory is not HOST:
            self.memory.put(self.clocks, ..., self._host_clocks)
        self.dispatcher.steps_taken = steps_taken

    def store_products(self, products: list[np.ndarray]) -> None:
        for product, value in zip(
            products, self.memory.take(self.clocks)["mu_product"], strict=True
        ):
            memory_of(product).put(product, ..., value)


_updaters: Recent[_Updater] = Recent()


def _take_products(states: list[Any], labels: list[str]) -> tuple[list[Any], list[np.ndarray]]:
    """The states without their running products, and those."""
    products = []
    for state, label in zip(states, labels, strict=True):
        products.append(views.writable_floats(state.get("mu_product"), f"mu_product of {label}"))
        views.require_shape(products[-1], (), f"mu_product of {label}")
    return [{k: v for k, v in state.items() if k != "mu_product"} for state in states], products


def _flatten(param: Any) -> tuple[Structure, list[Any]]:
    if isinstance(param, np.ndarray):
        return _SINGLE, [param]
    if type(param) is list and set(map(type, param)) == {np.ndarray}:
        return Structure(None, len(param), single=False), param
    structure, groups = parse_params(param)
    if len(groups) > 1 or len(groups[0]) > 1:
        raise TypeError("update takes no groups: call it once for each")
    return structure, list(groups[0]["params"])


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
    rate = validation.amount("lr", rate(steps_taken) if callable(rate) else rate)
    structure, weights = _flatten(param)
    states = structure.flatten(state, "state")
    products: list[np.ndarray] = []
    if not all(type(x) is dict or isinstance(x, Mapping) for x in states):
        raise TypeError("each parameter's state must be a dict of arrays, as rule.init gives")
    if rule.keeps_product:
        states, products = _take_products(states, structure.labels)
    copies = [] if copy_to is None else structure.flatten(copy_to, "copy_to")
    call = (
        weights,
        structure.flatten(grad, "grad"),
        copies,
        [x for s in states for x in s.values()],
    )

    shape = getattr(weights[0], "shape", None)
    key: Hashable = (
        rule.variant,
        structure.signature,
        shape,
        *map(tuple, states),
        *options.items(),
    )
    updater = _updaters.take(key)
    arguments = (grad_scale, zero_grads, squared_norm)
    accepted = updater is not None and updater.dispatcher.accepts(call, updater.extras(*arguments))
    if updater is None or not accepted:
        validation.known_options("update", options, _OPTIONS)
        states = [
            {name: views.writable(x, f"{name} of {label}") for name, x in own.items()}
            for own, label in zip(states, structure.labels, strict=True)
        ]
        earlier = updater
        updater = _Updater(rule, Settings(**options), structure.labels, weights, states)
        if earlier:
            updater.dispatcher.succeed(earlier.dispatcher)
    if updater.group.rule is not rule:
        updater.group.set_rule(rule, updater.group.ema_decay)
    updater.group.set_lr(rate)
    updater.set_clocks(steps_taken, products)
    try:
        return updater.dispatcher.step(call, states, updater.extras(*arguments), accepted)
    finally:
        if products:
            updater.store_products(products)
        _updaters.put(key, updater)
