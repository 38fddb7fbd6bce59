"""The engine of `Optimizer` and `Sharded`, which keeps the state itself."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from itertools import repeat
from typing import Any

import numpy as np

from fastopt import backends
from fastopt.arrays import views
from fastopt.arrays.containers import Structure
from fastopt.arrays.layout import order_for
from fastopt.arrays.memory import Array, assign, memory_of, on_host
from fastopt.arrays.overlap import Operand, refuse_overlap
from fastopt.dispatch.dispatcher import Dispatcher
from fastopt.dispatch.plans import Call
from fastopt.formats.dtypes import INT8_CODES
from fastopt.rules import Rule
from fastopt.state import averages
from fastopt.state.holder import Holder
from fastopt.state.rows import Move
from fastopt.system.interrupts import uninterrupted

from .batch import Batch, Member
from .engine import Engine
from .entries import FixedGroups, new_entry
from .groups import GroupOptions, group_defaults, parse_group
from .settings import Settings
from .unstarted import Unstarted

Part = tuple[Batch, list[int], list[Any]]  # a bucket's batch, parameter indices and sources


def _refuse_shared_memory(weights: Sequence[Array], labels: Sequence[str]) -> None:
    refuse_overlap(Operand(i, "weights", labels[i], x, True) for i, x in enumerate(weights))


class OwningEngine(Engine):
    """These lists have an item for each parameter: `sources` (the caller's arrays),
    `group_numbers`, `ids`, `parameters` and `states`."""

    owns_state = True
    groups: FixedGroups

    def __init__(
        self,
        structure: Structure,
        entries: list[dict[str, Any]],
        rule: Rule,
        settings: Settings,
        offsets: Sequence[int] = (),
    ) -> None:
        """`offsets` place each array in a whole parameter, where the arrays are shards."""
        super().__init__(FixedGroups(entries, rule, settings), settings)
        self.structure, self._offsets = structure, offsets
        self.defaults = group_defaults(rule, settings, {})  # for groups that are added later
        self.sources = [source for entry in entries for source in entry["params"]]
        self.group_numbers = [n for n, entry in enumerate(entries) for _ in entry["params"]]
        self.ids = list(range(structure.count))  # a load gives each its saved position
        self._unstarted = Unstarted()
        self.states: list[dict[str, Array]] = [{} for _ in self.sources]
        self.parts: dict[tuple[int, ...], Part] = {}  # by the parameters that a bucket names
        self.planned = 0  # how many parameters the `parts` have in all
        self.set_aside: dict[int, dict[str, Array]] = {}  # what the averages have displaced
        weights = views.weights_in_one_memory(self.sources, structure.labels)
        _refuse_shared_memory(weights, structure.labels)
        self.memory, self._forms = memory_of(weights[0]), [(x.shape, x.dtype) for x in weights]
        self.refresh()

    def index_of(self, param: Any) -> int:
        """`param` is the caller's array itself, or its key or name."""
        is_key = isinstance(param, str | int | np.integer)
        if is_key and param in self.structure.positions:
            return self.structure.positions[param]
        if is_key and str(param) in self.structure.names:
            return self.structure.names.index(str(param))
        for index, source in enumerate(self.sources):
            if source is param:
                return index
        which = repr(param) if is_key else "that array"
        raise ValueError(f"{which} is not one of this optimizer's parameters")

    @property
    def dispatcher(self) -> Dispatcher:
        return self.batches[self.memory].dispatcher

    def dtype_of(self, index: int) -> np.dtype:
        return self._forms[index][1]

    def call(self, grads: Any, copy_to: Any, zero_grads: bool) -> Call:
        copies = [] if copy_to is None else self.structure.flatten(copy_to, "copy_to", written=True)
        return self.sources, self.structure.flatten(grads, "grads", zero_grads), copies, []

    def weights(self) -> list[Array]:
        labels = self.structure.labels
        return views.weights_as_before(self.sources, labels, self._forms, self.memory)

    def _training_weights(self) -> list[Array]:
        """The weights, or inside `averaged()` those that the averages have displaced."""
        return [
            self.set_aside[i][averages.TRAIN_WEIGHTS] if i in self.set_aside else weights
            for i, weights in enumerate(self.weights())
        ]

    def refresh(self) -> list[Array]:
        """Take in edits to the options and to the weights' layout now. Returns the weights."""
        if not (self.in_step or self.opener):  # which keep the options that they began with
            self.follow_edits()
        weights = self.weights()
        if not (self.is_fitted and self.batches[self.memory].is_for(self._by_id(weights))):
            self.fit((self.sources, [], [], []))
        return weights

    def _by_id(self, items: list[Any]) -> list[Any]:
        return [items[i] for i in self.batches[self.memory].positions or range(len(items))]

    def adopt(self, members: list[Member], steps_taken: int | None, copy: Any = assign) -> None:
        """Notes which arrays are only a copy of the weights so far, such as a new average."""
        unstarted = {} if members[0].holder.loading else dict(self._still_unstarted())
        for index, (holder, *_) in enumerate(members):
            for name, spec in holder.layout.items():
                if spec.initial == "weights" and self.is_unstarted(holder, name, steps_taken):
                    unstarted[index, name] = None
        super().adopt(members, steps_taken, copy)
        self.ids = [member.id for member in members]
        self.parameters = [self.dispatcher.parameters[id] for id in self.ids]
        kept = {(i, name): x for (i, name), x in unstarted.items() if name in self.states[i]}
        self._unstarted = Unstarted(kept)
        self._unstarted.steps_taken, self.must_follow = steps_taken, True
        self.parts, self.planned = {}, 0

    def is_unstarted(self, holder: Holder, name: str, steps_taken: int | None) -> bool:
        if (found := holder.found.get(name)) is None:
            return True
        is_from_the_start = holder.loading and not steps_taken
        return is_from_the_start and np.array_equal(on_host(found), on_host(holder.weights))

    def _still_unstarted(self) -> Unstarted:
        if self._unstarted:
            self._unstarted.drop_written(self.states, self.steps_taken(exact=False))
        return self._unstarted

    def expose_state(self) -> None:
        """The caller gets views of the state, and may write to them."""
        self._unstarted.take_checksums(self.states)

    def follow_edits(self) -> None:
        if self._unstarted:
            with uninterrupted():
                if self._still_unstarted():
                    self._unstarted.follow(self.states, self._training_weights())
        super().follow_edits()
        self.must_follow |= bool(self._unstarted)

    def contents(self) -> list[dict[str, Any]]:
        """Each parameter's arrays and counters, as a `Holder` takes them."""
        if not self.batches:
            return [{} for _ in self.states]
        clocks, contents = self.batches[self.memory].counters.read(), []
        for state, parameter in zip(self.states, self.parameters, strict=True):
            step, carried = clocks[parameter.id]
            contents.append({"step": step, **state})
            first = parameter.group.rule.carried
            contents[-1] |= dict(zip(first, carried.tolist(), strict=False)) if step else first
            if any(array.dtype == INT8_CODES for array in state.values()):
                contents[-1]["block_order"] = list(parameter.order)
        return contents

    def members(self, call: Call) -> list[Member]:
        return self.members_from(self.contents(), self.groups.options, self.ids, loading=False)

    def members_from(
        self,
        contents: Sequence[Mapping[str, Any]],
        options: list[GroupOptions],
        ids: list[int],
        loading: bool,
    ) -> list[Member]:
        with self.allocating():
            return [
                self._member(index, weights, contents[index], options, ids[index], loading)
                for index, weights in enumerate(self.weights())
            ]

    def _member(
        self,
        index: int,
        weights: Array,
        found: Mapping[str, Any],
        options: list[GroupOptions],
        id: int,
        loading: bool = False,
    ) -> Member:
        number, offset = self.group_numbers[index], self._offsets[index] if self._offsets else 0
        name, label = self.structure.names[index], self.structure.labels[index]
        holder = self.holder(name, label, self.states[index], weights, options[number])
        holder.check(found, loading)
        return Member(holder, self.groups.groups[number], id, offset)

    def holder(
        self, name: str, label: str, state: dict[str, Array], weights: Array, options: GroupOptions
    ) -> Holder:
        return Holder(state, weights, label, options.rule, options.storage)

    def allocating(self) -> AbstractContextManager[Any]:
        """A block in which holders are checked. What they allocate is dropped if it raises."""
        return nullcontext()

    def add_group(self, group: Any) -> None:
        """Call it `uninterrupted`. If it raises, nothing has changed."""
        groups, present = self.groups, self.refresh()
        structure, group = self.structure.with_group(group)
        entry = new_entry(group, groups.rule, self.settings, self.defaults)
        options, first = parse_group(entry, groups.rule, self.settings), len(present)
        groups.scale_of(entry)
        weights = views.weights_in_one_memory([*present, *entry["params"]], structure.labels)
        _refuse_shared_memory(weights, structure.labels)
        backends.choose(self.settings.backend, self.memory, options.rule.runs_in_c)
        added = range(first, structure.count)
        with self.allocating():
            members = self.members((self.sources, [], [], []))
            holders = [
                self.holder(structure.names[i], structure.labels[i], {}, weights[i], options)
                for i in added
            ]
            for holder in holders:
                holder.check({})
                holder.reserve()

        self.structure = structure
        groups.entries.append(entry)
        groups.track(entry)
        self.sources += entry["params"]
        self.group_numbers += [len(groups.entries) - 1] * len(added)
        self.states += [holder.state for holder in holders]
        self._forms += [(x.shape, x.dtype) for x in weights[first:]]
        self._readopt([*members, *map(Member, holders, repeat(groups.groups[-1]), added)])

    def replace(self, index: int, source: Any, rows: Any) -> None:
        """Call it `uninterrupted`. If it raises, nothing has changed. It does not look at the old
        weights, which the caller may have resized or freed."""
        groups, labels, number = self.groups, self.structure.labels, self.group_numbers[index]
        super().follow_edits()
        new = views.writable_floats(source, f"the replacement for {labels[index]}")
        move = Move.checked(*self._forms[index], new, rows, labels[index])
        sources, forms = list(self.sources), list(self._forms)
        sources[index], forms[index] = source, (new.shape, new.dtype)
        weights = views.weights_as_before(sources, labels, forms, self.memory)
        _refuse_shared_memory(weights, labels)
        contents = self.contents()
        with self.allocating():
            members = [
                self._member(i, weights[i], contents[i], groups.options, id)
                for i, id in enumerate(self.ids)
                if i != index
            ]
            name, options = self.structure.names[index], groups.options[number]
            holder = self.holder(name, labels[index], self.states[index], new, options)
            holder.take_over(contents[index], move)
        members.insert(index, Member(holder, groups.groups[number], self.ids[index]))

        self._still_unstarted().drop_checksums(index)
        self.sources, self._forms = sources, forms
        own = tuple(x for x, n in zip(sources, self.group_numbers, strict=True) if n == number)
        groups.entries[number]["params"] = groups.params[number] = own
        self._readopt(members)

    def _readopt(self, members: list[Member]) -> None:
        self.note_types(self.sources)
        self.adopt(members, self.steps_taken())
        self.follow_edits()

    def commit(self) -> None:
        """Make the system back all of the state with memory now."""
        for parameter, state in zip(self.parameters, self.states, strict=True):
            for array in state.values():
                flat = array.transpose(order_for(array.ndim, parameter.order)).reshape(-1)
                self.memory.commit(flat)
