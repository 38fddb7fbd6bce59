"""State in arrays that the caller's allocator gives, where it may outlive its optimizer."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np

from fastopt.arrays import views
from fastopt.arrays.layout import c_order, is_flat_in
from fastopt.arrays.memory import Array, Memory, address, assign, memory_of, on_host
from fastopt.arrays.overlap import Operand, refuse_overlap
from fastopt.formats.int8 import scale_name
from fastopt.system import pages

from .counters import CLOCK, Counters, clock_of
from .declaration import Stateful
from .holder import Holder
from .layout import FACTORS, FROM_WEIGHTS, ArraySpec, Storage, allocate, layout_of
from .rows import Move, has_rows

Allocate = Callable[[str, tuple[int, ...], Any], Any]  # takes a key, a shape and a dtype

# What an allocator keeps for each parameter, as int64. Zeros stand for one that is new.
RECORD = np.dtype([("clock", CLOCK), ("started", np.int64), ("rule", "S32")])
_WORD = np.dtype(np.int64)
_SIDE_ARRAYS = (*FROM_WEIGHTS, "history", *FACTORS)  # their bits of `started` precede the rule's


class Allocator:
    """The caller's function, and the records that it has given."""

    def __init__(self, function: Any) -> None:
        if not callable(function):
            raise TypeError(
                f"allocate must be a function of (key, shape, dtype), such as "
                f"fastopt.mapped(folder), not {function!r}"
            )
        self.function = function
        self.is_folder = hasattr(type(function), "grown")  # `mapped`, which is imported on demand
        self.records: dict[str, Array] = {}  # by the names of the parameters in use

    def locked(self) -> AbstractContextManager[None]:
        return self.function.locked() if self.is_folder else nullcontext()

    def changing(self) -> AbstractContextManager[None]:
        return self.function.changing() if self.is_folder else nullcontext()

    def array(self, key: str, shape: tuple[int, ...], dtype: np.dtype, memory: Memory) -> Array:
        label = f"what allocate gave for {key!r}"
        array = views.writable(self.function(key, shape, dtype), label)
        views.require_shape(array, shape, label)
        views.require_dtype(array, dtype, label)
        views.require_memory(array, memory, label)
        if not is_flat_in(array, c_order(array)) or address(array) % dtype.itemsize:
            raise ValueError(f"{label} must be aligned, and contiguous in C order")
        return array

    def total(self, memory: Memory) -> Array:
        """The count of the optimizer's steps."""
        return self.array("step", (1,), _WORD, memory)


class PlacedHolder(Holder):
    """It takes up what an earlier optimizer left, and refuses what it could not use in place."""

    def __init__(
        self,
        state: dict[str, Any],
        weights: Array,
        label: str,
        rule: Stateful,
        storage: Storage,
        allocator: Allocator,
        name: str,
    ) -> None:
        super().__init__(state, weights, label, rule, storage)
        self.order = c_order(weights)  # so that the arrays mean the same under any weights
        self._allocator, self._name, self._memory = allocator, name, memory_of(weights)
        self.is_opening = name not in allocator.records
        words = (RECORD.itemsize // _WORD.itemsize,)
        self.record = (
            allocator.array(self._key("step"), words, _WORD, self._memory)
            if self.is_opening
            else allocator.records[name]
        )
        self._bits = {name: 1 << bit for bit, name in enumerate(_SIDE_ARRAYS)}
        for bit, (own, *_) in enumerate(self.rule.declared_states, len(_SIDE_ARRAYS)):
            self._bits[own] = self._bits[scale_name(own)] = 1 << bit
        self._tag = self.rule.name.encode()[: RECORD["rule"].itemsize]

    def _key(self, name: str) -> str:
        return f"state/{self._name}/{name}"

    def _placed(self, name: str, spec: ArraySpec) -> Array:
        return self._allocator.array(self._key(name), spec.shape, spec.dtype, self._memory)

    def _new(self, name: str, spec: ArraySpec) -> Array:
        """An array that an edit once dropped still has its file, whose shape may be outdated."""
        record = self._read_record()
        is_out_of_use = record["rule"] and not record["started"] & self._bits[name]
        if self._allocator.is_folder and is_out_of_use:
            self._allocator.function.refit(self._key(name), spec.shape, spec.dtype)
        return self._placed(name, spec)

    def _read_record(self) -> Any:
        return np.array(on_host(self.record)).view(RECORD)[0]

    def check(self, found: Mapping[str, Any], loading: bool = False) -> None:
        super().check(found if loading else {**self._left_behind(found), **found}, loading)
        self.reserve()
        for name, array in self._reserved.items():
            if loading or self.layout[name].initial:
                pages.expect_all_written(array)
        self._counted = None if loading else self.found.get("step")

    def _left_behind(self, known: Mapping[str, Any]) -> dict[str, Any]:
        """The counters, and the arrays that have been started but that this process lacks."""
        record = self._read_record()
        (step, carried), started = record["clock"].item(), int(record["started"])
        self.was_left = bool(record["rule"] or started or step)  # by an earlier optimizer
        if self.was_left and record["rule"] != self._tag:
            whose = record["rule"].decode(errors="replace") or "no rule"
            raise ValueError(
                f"the allocated state of {self.label} is {whose}'s, not {self.rule.name}'s"
            )
        possible = layout_of(self.rule.declared_states, self.weights, self.storage) | self.in_use
        unwanted = [x for x in _SIDE_ARRAYS if started & self._bits[x] and x not in possible]
        if unwanted and self.is_opening:
            raise ValueError(
                f"the allocated state of {self.label} has {unwanted[0]}, which these options "
                "would drop: give those that it was made with"
            )
        found = {
            "step": step,
            **(dict(zip(self.rule.carried, carried, strict=False)) if step else {}),
        }
        for name, spec in possible.items():
            if started & self._bits[name] and name.removesuffix(scale_name("")) not in known:
                found[name] = self._placed(name, spec)
        return found

    def arrays_in_view(self) -> dict[str, Array]:
        """After `check`: all that a step will write."""
        kept = {name: self.found[name] for name in self._kept}
        return {"weights": self.weights, "step": self.record, **kept, **self._reserved}

    def keeps(self, name: str, recoded: bool) -> bool:
        if not self.loading and (recoded or not self.fits(name)):
            raise ValueError(
                f"{name} of {self.label} is {self.found[name].dtype}, and under allocate it cannot "
                "be converted: undo the edit of state_dtype"
            )
        return not self.loading

    def allocate(self, name: str, spec: ArraySpec) -> Array:
        old = self.state.get(name)
        is_same = old is not None and (old.shape, old.dtype) == spec[:2]
        return old if is_same else self._new(name, spec)

    def moved(self, move: Move) -> dict[str, Array]:
        self._counted = self.step
        for name in self.layout.keys() & self.found.keys():
            self.keeps(name, recoded=False)
        if self._allocator.is_folder:
            return self._moved_in_folder(move)
        # The caller's new arrays may lie over the old ones, so those are read first.
        self.fill(values := allocate(self.layout, self.weights, self.order), move, {})
        arrays = {name: self._placed(name, spec) for name, spec in self.layout.items()}
        refuse_overlap(Operand(0, x, f"{x} of {self.label}", arrays[x], True) for x in arrays)
        for name, array in arrays.items():
            assign(array, values[name])
        return arrays

    def _moved_in_folder(self, move: Move) -> dict[str, Array]:
        folder, arrays, done, unchanged = self._allocator.function, {}, {}, {}
        for name, spec in self.layout.items():
            if name not in self.found:
                arrays[name] = self._new(name, spec)
            elif not has_rows(name, self.weights):  # it keeps its file, which others may share
                unchanged[name] = self.found[name]
            elif move.appends_to(name, self.layout):
                arrays[name], done[name] = folder.grown(
                    self._key(name), self.found[name], spec.shape
                )
            else:
                arrays[name] = folder.successor(self._key(name), self.found[name], spec.shape)
        self.fill(arrays, move, done)
        return arrays | unchanged

    def store(self) -> None:
        """Other processes may be counting, so it writes only what has changed."""
        record = self._read_record()
        before = np.array([record], RECORD).view(_WORD)
        for name in self.state.keys() - self.arrays.keys():
            record["started"] &= ~self._bits[name]
            self._memory.put(self.state[name], ..., 0)  # as an allocator gives it, should it return
        for name in self.arrays:
            record["started"] |= self._bits[name]
        record["rule"] = self._tag
        if self.step != self._counted:
            record["clock"] = clock_of(self)
        after = np.array([record], RECORD).view(_WORD)
        for word in reversed(np.flatnonzero(after != before).tolist()):  # the rule's name first
            self._memory.put(self.record, slice(word, word + 1), after[word])
        self._allocator.records[self._name] = self.record
        super().store()


class PlacedCounters(Counters):
    """Kernels count in the records themselves."""

    def __init__(self, holders: Sequence[Any]) -> None:
        self._clocks = [x.record[: CLOCK.itemsize // _WORD.itemsize].view(CLOCK) for x in holders]

    def clock(self, index: int) -> Array:
        return self._clocks[index]

    def read(self) -> list[Any]:
        return [on_host(clock).item() for clock in self._clocks]
