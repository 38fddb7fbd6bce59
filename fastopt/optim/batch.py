"""The parameters in one memory, which one native call updates."""

import copy
from collections.abc import Sequence
from itertools import compress
from operator import call as just_call
from typing import Any, NamedTuple

from fastopt.arrays import views
from fastopt.arrays.gradients import Outer, is_source
from fastopt.arrays.memory import Array, memory_of
from fastopt.backends.spans import Extras, Group
from fastopt.dispatch.dispatcher import Dispatcher, Ready
from fastopt.dispatch.plans import Call
from fastopt.dispatch.validate import Parameter
from fastopt.state.counters import Counters
from fastopt.state.holder import Holder
from fastopt.system import pages
from fastopt.system.extension import values_of

from .settings import Settings


class Member(NamedTuple):
    """One parameter, as a front describes it to the engine."""

    holder: Holder
    group: Group
    id: int  # with `offset`, it decides the noise of stochastic rounding
    offset: int = 0  # of its first element in the whole, when it is a shard


def _form(array: Array) -> tuple[Any, ...]:
    return array.shape, array.strides, array.dtype, memory_of(array)


def expect_gradient(state: dict[str, Array], grad: Any) -> None:
    """Tell the system which pages steps will write. It raises if a mapped file has no room."""
    is_sparse = is_source(grad) and not isinstance(grad, Outer)
    expect = pages.expect_few_writes if is_sparse else pages.expect_all_written
    for array in () if grad is None else state.values():
        expect(array)


class Batch:
    """It holds none of the caller's weights or state. Each step looks them up, so that the caller
    may replace them, and finds out whether they still have the form that the batch was made for."""

    def __init__(
        self,
        members: Sequence[Member],
        positions: list[int] | None,
        counters: Counters,
        settings: Settings,
        owns_state: bool,
    ) -> None:
        """`positions` are the members' among all parameters, or None if there are no others."""
        self.positions, self.counters = positions, counters
        self.takes_calls_whole = owns_state and positions is None  # so `select` can be left out
        holders = [member.holder for member in members]
        parameters = [
            Parameter(x.label, id, group, counters.clock(i), x.order, offset)
            for i, (x, group, id, offset) in enumerate(members)
        ]
        self._has_counters = bool(holders[0].counter_keys)
        around = counters.around if self._has_counters else just_call
        memory = memory_of(holders[0].weights)
        self.dispatcher = Dispatcher(parameters, memory, settings.backend, settings.check, around)
        self._forms = [_form(holder.weights) for holder in holders]
        self.own_states = [{x: h.arrays[x] for x in h.in_use} for h in holders if owns_state]

        # The caller's dicts, end to end: their keys, and which of their values a step uses.
        self._keys: list[Any] = []
        self._is_counter: list[bool] = []
        self._is_array: list[bool] = []
        self._names: list[tuple[int, str]] = []  # of each array: its parameter, and its name
        unwrappers = []
        for index, holder in enumerate(() if owns_state else holders):
            names = {holder.key_of(name): name for name in holder.in_use}
            for key in dict.keys(holder.state):
                self._keys.append(key)
                self._is_counter.append(key in holder.counter_keys)
                self._is_array.append(key in names)
                if key in names:
                    self._names.append((index, names[key]))
                    self._forms.append(_form(holder.arrays[names[key]]))
                    unwrappers.append(holder.unwrapper(names[key]))
        self._unwrappers = unwrappers if any(unwrappers) else []

    def part(self, ids: Sequence[int]) -> "Batch":
        """For a bucket: a batch of some of the members, whose state must be the engine's own."""
        part = copy.copy(self)
        part.positions, part.dispatcher = None, self.dispatcher.part(ids)
        part._forms = [self._forms[id] for id in ids]
        part.own_states = [self.own_states[id] for id in ids]
        return part

    def is_for(self, arrays: Sequence[Array]) -> bool:
        """Whether the weights, and after them any state of the caller's, still have their form."""
        return list(map(_form, arrays)) == self._forms

    def select(self, call: Call) -> Call | None:
        """This batch's part of a call, with a flat list of arrays in the place of the caller's
        dicts of state. None if those dicts have other keys now, or unusable counts."""
        if self.positions is not None:
            call = tuple([items[i] for i in self.positions] if items else [] for items in call)
        weights, grads, copies, states = call
        if not states:
            return call
        if (values := values_of(states, self._keys)) is None:
            return None
        if self._has_counters and not self.counters.load(list(compress(values, self._is_counter))):
            return None
        arrays = list(compress(values, self._is_array))
        if self._unwrappers:
            arrays = [f(x) if f else x for f, x in zip(self._unwrappers, arrays, strict=True)]
        return weights, grads, copies, arrays

    def plan(self, whole: Call, extras: Extras) -> Ready | None:
        """A plan for this batch's part of a call. None if weights or state have changed form."""
        call = self.select(whole)
        if call is None:
            return None
        if ready := self.dispatcher.find(call, extras):
            return ready
        try:
            arrays = [views.writable(x, "an array") for x in (*call[0], *call[3])]
        except (TypeError, ValueError):  # a new fit converts what it can, and names the rest
            return None
        if not self.is_for(arrays):
            return None
        for state, grad in zip(self.own_states, call[1], strict=False):
            expect_gradient(state, grad)
        count = len(call[0])
        states = self.own_states or [{} for _ in range(count)]
        for (index, name), array in zip(self._names, arrays[count:], strict=True):
            states[index][name] = array
        return self.dispatcher.validate((arrays[:count], *call[1:]), states, extras)
