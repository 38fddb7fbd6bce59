"""The parameters on one device, which one native call updates."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from operator import is_
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastopt.arrays import views
from fastopt.arrays.memory import memory_of
from fastopt.backends.spans import CLOCK, Extras, Group
from fastopt.dispatch.dispatcher import Dispatcher, States, StepInfo
from fastopt.dispatch.plans import Call
from fastopt.dispatch.validate import Parameter
from fastopt.optim.groups import GroupOptions
from fastopt.optim.settings import Settings
from fastopt.state.layout import require_layout, walking_order

from . import sharding, tensors
from .state import StateForm, unwrap

TorchState = dict[Tensor, dict[str, Any]]


class Member(NamedTuple):
    position: int  # among all of the optimizer's parameters
    param: Tensor
    label: str
    id: int
    group: Group
    options: GroupOptions


class Counters:
    """torch counts in float tensors, and the kernels in clocks. This keeps the two equal."""

    def __init__(self, states: list[dict[str, Any]], keeps_product: bool, device: torch.device):
        words = torch.zeros(2 * len(states), dtype=torch.int64, device=device)
        self.clocks = views.writable(words, "the clocks").view(CLOCK)
        fields = {"step": words[::2], "mu_product": words.view(torch.float64)[1::2]}
        self._keys = list(fields) if keeps_product else ["step"]
        self._pairs: list[tuple[Any, Any]] = []
        for key in self._keys:
            counts = torch.stack([state[key] for state in states]).to(device)
            pair = counts, fields[key]
            # NumPy copies a few numbers ten times as fast.
            self._pairs.append((pair[0].numpy(), pair[1].numpy()) if counts.is_cpu else pair)
            for state, count in zip(states, counts, strict=True):
                state[key] = count
        self._addresses = self._addresses_in(states)

    def _addresses_in(self, states: list[Any]) -> list[int]:
        return [state[key].data_ptr() for key in self._keys for state in states]

    def are_in(self, states: list[Any]) -> bool:
        return self._addresses_in(states) == self._addresses

    def around(self, step: Callable[[], StepInfo]) -> StepInfo:
        for counts, field in self._pairs:
            field[...] = counts
        try:
            return step()
        finally:
            for counts, field in self._pairs:
                counts[...] = field


class Batch:
    """It holds no gradient and no state array: each step looks them up, so they may be replaced."""

    def __init__(self, members: Sequence[Member], state: TorchState, settings: Settings) -> None:
        """Brings the members' state into the form that the kernels need."""
        self._positions = [member.position for member in members]
        self._params = [member.param for member in members]
        self._wrapped = any(map(tensors.is_wrapped, self._params))
        forms = [StateForm(x.param, x.label, x.options) for x in members]
        self._layouts = [form.layout for form in forms]
        self._slots = [
            (index, key, spec)
            for index, form in enumerate(forms)
            for key, spec in zip(form.keys, form.layout.values(), strict=True)
        ]

        states = [state.setdefault(param, {}) for param in self._params]
        for form, own in zip(forms, states, strict=True):
            conformed = form.conform(own, owned=own)
            own.clear()
            own.update(conformed)
        steps_taken = int(max(own["step"].item() for own in states))
        keeps_product = members[0].options.rule.keeps_product
        self._counters = Counters(states, keeps_product, self._params[0].device)

        parameters = [
            Parameter(
                member.label,
                member.id,
                member.group,
                self._counters.clocks[i : i + 1],
                form.weights.shape,
                form.weights.dtype,
                form.order,
                sharding.offset_of(member.param),
            )
            for i, (member, form) in enumerate(zip(members, forms, strict=True))
        ]
        memory = memory_of(forms[0].weights)
        self.dispatcher = Dispatcher(parameters, memory, settings.backend, settings.check)
        self.dispatcher.steps_taken = steps_taken

    def bind(
        self, grads: list[Any], state: TorchState, extras: Extras, validate_now: bool
    ) -> Callable[[], StepInfo] | None:
        """What takes this step, or None if the weights or their state have changed form."""
        if len(grads) != len(self._positions):
            grads = [grads[position] for position in self._positions]
        try:
            call = self._call(grads, state)
        except (KeyError, TypeError, AttributeError):  # the state was emptied or rewritten
            return None
        if call is None:
            return None
        dispatcher = self.dispatcher
        accepted = dispatcher.accepts(call, extras)
        found_views = () if accepted else self._views(call)
        if found_views is None:
            return None
        if validate_now and not accepted:
            dispatcher.prepare(call, found_views, extras)
        return partial(
            self._counters.around, partial(dispatcher.step, call, found_views, extras, accepted)
        )

    def _call(self, grads: list[Any], state: Mapping[Tensor, Any]) -> Call | None:
        # Hashing a tensor is a Python call, which the usual order of the keys makes needless.
        in_order = len(state) == len(self._params) and all(map(is_, state, self._params))
        states: list[Any] = list(state.values() if in_order else map(state.get, self._params))
        if not self._counters.are_in(states):
            return None
        if not self._wrapped:
            return self._params, grads, [], [states[i][key] for i, key, _ in self._slots]
        held = [unwrap(key, states[i][key], spec) for i, key, spec in self._slots]
        return list(map(tensors.plain, self._params)), grads, [], held

    def _views(self, call: Call) -> States | None:
        """The state as the core's arrays, if it and the weights still have their form."""
        dispatcher, held, found_views = self.dispatcher, iter(call[3]), []
        try:
            for parameter, source, layout in zip(
                dispatcher.parameters, call[0], self._layouts, strict=True
            ):
                weights = parameter.view(source, dispatcher.memory)
                if walking_order(parameter.group.rule, weights) != parameter.order:
                    return None
                own = {name: views.writable(next(held), name) for name in layout}
                require_layout(own, layout, parameter.label)
                for name, array in own.items():
                    views.require_memory(array, dispatcher.memory, name)
                found_views.append(own)
        except (TypeError, ValueError):  # a new batch converts what it can, and reports the rest
            return None
        return found_views
