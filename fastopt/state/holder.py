"""Brings one parameter's state, in whatever form it is found, into the form that a step needs."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from fastopt import validation
from fastopt.arrays import views
from fastopt.arrays.layout import is_flat_in, order_for
from fastopt.arrays.memory import Array, assign, memory_of, on_host
from fastopt.formats import int8
from fastopt.formats.dtypes import INT8_CODES

from .declaration import State, Stateful
from .layout import (
    FROM_WEIGHTS,
    ArraySpec,
    Storage,
    allocate,
    layout_of,
    start,
    state_layout,
    walking_order,
)
from .rows import Move


class Holder:
    """One parameter's dict of state. Call `check`, which changes nothing, and then `convert`.

    This class keeps plain arrays under their own names. A front that keeps state in another way
    overrides the methods from `may_start` on.
    """

    counter_keys: tuple[str, ...] = ()  # the counters that the dict keeps, as 0-d arrays

    def __init__(
        self, state: dict[str, Any], weights: Array, label: str, rule: Stateful, storage: Storage
    ) -> None:
        self.state, self.weights, self.label = state, weights, label
        self.rule, self.storage = rule.for_shape(weights.shape), storage
        self.order = walking_order(self.rule, weights)
        self.in_use = state_layout(self.rule, weights, storage)
        self._reserved: dict[str, Array] = {}

    def check(self, found: Mapping[str, Any], loading: bool = False) -> None:
        """`found` has arrays under the layout's names, and may have step, the rule's carried
        numbers and block_order. When `loading`, none becomes part of the state: they are copied."""
        self.found, self.loading = dict(found), loading
        self._read_counters()
        self._found_order = order = tuple(found.get("block_order", self.order))
        if sorted(order) != sorted(self.order):
            raise ValueError(f"the block_order of {self.label} is no order of its axes: {order}")
        self._choose_layout()
        for name, spec in self.layout.items():
            if name in FROM_WEIGHTS and name in found and found[name].shape != spec.shape:
                self._drop_outdated(name)
            if name in self.found:
                self._require_shape(name, spec.shape)
        self._recoded: list[State] = [
            state for state in self._declared if self._needs_recoding(state)
        ]
        recoded = [x for state in self._recoded for x in (state.name, int8.scale_name(state.name))]
        missing = [name for name in self.layout if name not in (*self.found, *recoded)]
        self._refuse_lack([name for name in missing if not self.may_start(name)])
        present = [name for name in self.layout if name in self.found]
        self._kept: set[str] = {name for name in present if self.keeps(name, name in recoded)}

    def take_over(self, found: Mapping[str, Any], move: Move) -> None:
        """In the place of `check`, where these weights replace others: `found` is the state of
        those. It stays as it is, and its rows go on in new arrays."""
        self.found, self.loading = dict(found), False
        self._read_counters()
        self._choose_layout()
        scales = {int8.scale_name(state.name) for state in self._declared}
        for name, spec in self.layout.items():
            if name in found and name not in scales:  # an edit may ask for another shape
                self._require_shape(name, move.old_shape(name, spec.shape))
        self.found = self.moved(move)
        self._recoded, self._kept = [], set(self.found)

    def moved(self, move: Move) -> dict[str, Array]:
        """The layout's arrays, filled from those that were `found` for the old weights."""
        arrays = {name: self.allocate(name, spec) for name, spec in self.layout.items()}
        self.fill(arrays, move, {})
        return arrays

    def fill(self, arrays: Mapping[str, Array], move: Move, done: Mapping[str, int]) -> None:
        """The arrays are zero, except that some have their first `done` rows already."""
        old, scales = self.found, {int8.scale_name(state.name): state for state in self._declared}
        for name, array in arrays.items():
            if (scales[name].name if name in scales else name) not in old:
                start(array, self.layout[name], self.weights)
            elif name in scales:
                continue  # it is written with its codes
            elif INT8_CODES in (array.dtype, old[name].dtype):
                move.fill_codes(arrays, name, old, self.rule, self.order)
            else:
                move.fill(array, name, old[name], self.rule, done.get(name, 0))

    def _choose_layout(self) -> None:
        # An array that an option has switched off keeps its values, once a step has written any.
        self._declared = [
            state
            for state in self.rule.declared_states
            if state.when is not False or (state.name in self.found and self.step > 0)
        ]
        self.layout = {**layout_of(self._declared, self.weights, self.storage), **self.in_use}

    def _refuse_lack(self, names: list[str]) -> None:
        if names:
            lacking = ", ".join(names)
            raise ValueError(f"the state of {self.label} lacks {self.rule.name}'s {lacking}")

    def _read_counters(self) -> None:
        found, label = self.found, self.label
        # torch's SGD keeps no count: it has a buffer once it has taken a step.
        started = [state.name in found for state in self.rule.states if state.restarts_count]
        needed = ["step"] * any(x.name in found and not x.restarts_count for x in self.rule.states)
        needed += [*["step"] * ("row_var" in found), *self.rule.carried]
        self._refuse_lack([key for key in needed if self.loading and key not in found])
        has_buffer = any(x.restarts_count and x.name in found for x in self.rule.declared_states)
        step = validation.count(f"the step of {label}", found.get("step", int(has_buffer)))
        self.step = step if all(started) else 0
        self.carried = {
            name: validation.finite(f"{name} of {label}", found.get(name, first))
            for name, first in self.rule.carried.items()
        }

    def _drop_outdated(self, name: str) -> None:
        """Code written for torch resizes a parameter with the moments, and knows of no others."""
        if not self.loading and self.may_start(name):
            del self.found[name]

    def _require_shape(self, name: str, shape: tuple[int, ...]) -> None:
        array = self.found[name]
        kind = "the int8 codes of " if array.dtype == INT8_CODES else ""
        views.require_shape(array, shape, f"{kind}{name} of {self.label}")

    def _needs_recoding(self, state: State) -> bool:
        """Whether an array goes into or out of int8, or into blocks along other axes."""
        if state.name not in self.found:
            self.found.pop(int8.scale_name(state.name), None)
            return False
        wants_codes = self.layout[state.name].dtype == INT8_CODES
        if self.found[state.name].dtype != INT8_CODES:
            return wants_codes
        scale = int8.scale_name(state.name)
        self._refuse_lack([scale] * (scale not in self.found))
        self._require_shape(scale, (int8.block_count(self.weights.size),))
        return not wants_codes or self._found_order != self.order

    def reserve(self) -> None:
        """Allocate now what `convert` would, so that a lack of memory stops nothing half way."""
        needed = [name for name in self.layout if name not in self._kept]
        self._reserved = {name: self.allocate(name, self.layout[name]) for name in needed}

    def convert(self, copy: Callable[[Array, Array], None] = assign) -> None:
        """Make and fill the arrays that cannot stay, and put them in the dict."""
        found = self.found
        for name, signed, *_ in self._recoded:
            values, scale = on_host(found[name]), int8.scale_name(name)
            if values.dtype == INT8_CODES:
                values = int8.decode_shaped(
                    values, on_host(found[scale]), signed, self._found_order
                )
            found[name] = values
            if scale in self.layout:
                found[name], found[scale] = int8.encode_shaped(values, signed, self.order)
        self.arrays = {}
        for name, spec in self.layout.items():
            array = found[name] if name in self._kept else self._reserved.pop(name, None)
            array = self.allocate(name, spec) if array is None else array
            if name not in found:
                start(array, spec, self.weights)
            elif name not in self._kept:
                with np.errstate(all="ignore"):
                    copy(array, found[name])
            self.arrays[name] = array
        found.clear()  # so that the old arrays are freed before the next parameter's are made
        self.store()

    def fits(self, name: str) -> bool:
        """Whether a found array has the dtype and the memory that a step needs."""
        array, memory = self.found[name], memory_of(self.weights)
        return array.dtype == self.layout[name].dtype and memory_of(array) == memory

    def is_flat(self, name: str) -> bool:
        """Whether kernels can walk a found array where it lies. If not, each step copies it."""
        return is_flat_in(self.found[name], order_for(self.found[name].ndim, self.order))

    def may_start(self, name: str) -> bool:
        """Whether a missing array may start afresh."""
        return not self.loading

    def keeps(self, name: str, recoded: bool) -> bool:
        """Whether a found array stays in use. It raises for one that may be neither kept nor
        replaced."""
        return not (self.loading or recoded) and self.fits(name) and self.is_flat(name)

    def allocate(self, name: str, spec: ArraySpec) -> Array:
        """Zeros. A load fills the arrays that exist, so as to hold no second copy of the state."""
        old = self.state.get(name) if self.loading else None
        if old is not None and (old.shape, old.dtype) == spec[:2]:
            return old
        return allocate({name: spec}, self.weights, self.order)[name]

    def store(self) -> None:
        """Make the dict hold `arrays`, and any counters that it keeps."""
        self.state.clear()
        self.state.update(self.arrays)

    def key_of(self, name: str) -> str:
        """Where the dict keeps an array of the layout."""
        return name

    def unwrapper(self, name: str) -> Callable[[Any], Any] | None:
        """A function from what the dict keeps to a plain array, where those differ."""
        return None
