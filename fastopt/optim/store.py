"""The state that an optimizer owns, beside the caller's weights."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from fastopt.arrays import views
from fastopt.arrays.gradients import row_indices
from fastopt.arrays.layout import order_for
from fastopt.arrays.memory import Array, memory_of
from fastopt.arrays.overlap import Operand, refuse_overlap
from fastopt.backends.spans import CLOCK
from fastopt.dispatch.validate import Parameter
from fastopt.formats import int8
from fastopt.formats.dtypes import FLOAT32, INT8_CODES, wide_dtype
from fastopt.formats.int8 import scale_name
from fastopt.formats.low_bits import join, split
from fastopt.state.layout import fresh_state, state_layout, walking_order

from .groups import GroupOptions, ParamGroups


class Store:
    """Parallel lists: the caller's `sources`, their `parameters`, and their `states`."""

    def __init__(self, groups: ParamGroups, labels: Sequence[str]) -> None:
        self.sources = [source for entry in groups.entries for source in entry["params"]]
        self._group_numbers = [n for n, entry in enumerate(groups.entries) for _ in entry["params"]]
        found_views = list(map(views.writable_floats, self.sources, labels))
        self.memory = memory_of(found_views[0])
        for view, label in zip(found_views, labels, strict=True):
            views.require_memory(view, self.memory, label)
        refuse_overlap(
            Operand(i, "weights", labels[i], view, True) for i, view in enumerate(found_views)
        )

        self.clocks = self.memory.zeros((len(found_views),), CLOCK)
        self.parameters = []
        for i, view in enumerate(found_views):
            group = groups.groups[self._group_numbers[i]]
            order = walking_order(group.rule, view)
            clock = self.clocks[i : i + 1]
            self.parameters.append(
                Parameter(labels[i], i, group, clock, view.shape, view.dtype, order)
            )
        self.states: list[dict[str, Array]] = [{} for _ in found_views]
        self.refit(groups.options)

    def weights(self, index: int) -> Array:
        return self.parameters[index].view(self.sources[index], self.memory)

    def per_parameter(self, options: Sequence[GroupOptions]) -> list[GroupOptions]:
        return [options[number] for number in self._group_numbers]

    def refit(self, options: Sequence[GroupOptions]) -> None:
        """Add and drop arrays to suit new options. Those that stay must keep their form."""
        states = []
        for index, (rule, _, storage) in enumerate(self.per_parameter(options)):
            parameter, weights, old = (
                self.parameters[index],
                self.weights(index),
                self.states[index],
            )
            layout = state_layout(rule, weights, storage)
            kept = {name: old[name] for name in layout if name in old}
            reshaped = any(
                (array.shape, array.dtype) != layout[name] for name, array in kept.items()
            )
            if reshaped or rule.walks_rows != parameter.group.rule.walks_rows:
                raise ValueError(
                    f"state_dtype, window, rowwise and centered fix the form of the state of "
                    f"{parameter.label}: this edit needs a new optimizer"
                )
            missing = {name: spec for name, spec in layout.items() if name not in kept}
            states.append({**kept, **fresh_state(rule, missing, weights, parameter.order)})
        self.states = states

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for state in self.states for array in state.values())

    def commit(self) -> None:
        for parameter, state in zip(self.parameters, self.states, strict=True):
            for array in state.values():
                self.memory.commit(
                    array.transpose(order_for(array.ndim, parameter.order)).reshape(-1)
                )

    @np.errstate(all="ignore")
    def read_master(self, index: int) -> np.ndarray:
        weights, low_bits = (
            self.memory.take(self.weights(index)),
            self.states[index].get("low_bits"),
        )
        if low_bits is not None:
            return np.asarray(join(weights, self.memory.take(low_bits)), FLOAT32)
        return weights.astype(wide_dtype(weights.dtype))

    @np.errstate(all="ignore")
    def write_master(self, index: int, values: np.ndarray) -> None:
        weights, low_bits = self.weights(index), self.states[index].get("low_bits")
        if low_bits is not None:
            values, remainder = split(weights.dtype, values)
            self.memory.put(low_bits, ..., remainder)
        self.memory.put(weights, ..., values)

    def read_state(self, index: int, name: str) -> np.ndarray:
        """One of the rule's state arrays as wide values on the host, shaped like the parameter."""
        parameter, state = self.parameters[index], self.states[index]
        stored, wide = self.memory.take(state[name]), wide_dtype(parameter.dtype)
        if stored.dtype != INT8_CODES:
            return stored.astype(wide)
        signed = next(x.signed for x in parameter.group.rule.states if x.name == name)
        scales = self.memory.take(state[scale_name(name)])
        return int8.decode_shaped(stored, scales, signed, parameter.order).astype(wide)

    def reset_rows(self, index: int, indices: Any) -> None:
        parameter, state = self.parameters[index], self.states[index]
        if not parameter.shape or any(array.dtype == INT8_CODES for array in state.values()):
            raise ValueError(
                f"{parameter.label} has no rows, or int8 blocks that reach across them"
            )
        rows = row_indices(indices, parameter.shape[0], "indices").ravel()
        initial: dict[str, Any] = {x.name: x.initial for x in parameter.group.rule.states}
        if "ema" in state:
            initial["ema"] = self.memory.take(self.weights(index), rows)
        for name, array in state.items():
            self.memory.put(
                array, (slice(None), rows) if name == "history" else rows, initial.get(name, 0)
            )
