"""The engine of an `Optimizer` that was given `allocate`."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

from fastopt.arrays.containers import Structure
from fastopt.arrays.memory import Array, assign, on_host
from fastopt.arrays.overlap import Operand, refuse_overlap
from fastopt.backends.spans import Extras
from fastopt.dispatch.dispatcher import Dispatcher
from fastopt.dispatch.ledger import StepInfo
from fastopt.dispatch.plans import Call
from fastopt.rules import Rule
from fastopt.state.counters import Counters
from fastopt.state.holder import Holder
from fastopt.state.placed import Allocator, PlacedCounters, PlacedHolder
from fastopt.system import pages

from .batch import Member, expect_gradient
from .groups import GroupOptions
from .owned import OwningEngine
from .settings import Settings


class AllocatingEngine(OwningEngine):
    """Other processes may be stepping on the same state and counters at any time."""

    def __init__(
        self,
        structure: Structure,
        entries: list[dict[str, Any]],
        rule: Rule,
        settings: Settings,
        allocate: Any,
    ) -> None:
        self._allocator, self._total, self._is_loading = Allocator(allocate), None, False
        self._unseen: list[int] = []  # parameters with large state that have had no gradient yet
        super().__init__(structure, entries, rule, settings)

    def holder(
        self, name: str, label: str, state: dict[str, Array], weights: Array, options: GroupOptions
    ) -> Holder:
        rule, _, storage = options
        return PlacedHolder(state, weights, label, rule, storage, self._allocator, name)

    def allocating(self) -> AbstractContextManager[Any]:
        return self._allocator.changing()

    def fit(self, call: Call) -> None:
        with self._allocator.locked():  # so that only one process gives an array its first values
            super().fit(call)

    def add_group(self, group: Any) -> None:
        with self._allocator.locked():
            super().add_group(group)

    def members(self, call: Call) -> list[Member]:
        with self.allocating():
            members = super().members(call)
            if self._total is None:
                self._open([member.holder for member in members])
        return members

    def _open(self, holders: Sequence[Any]) -> None:
        self._total = total = self._allocator.total(self.memory)
        operands = [Operand(0, "step", "what allocate gave for 'step'", total, True)]
        for index, holder in enumerate(holders):
            for name, array in holder.arrays_in_view().items():
                operands.append(Operand(index, name, f"{name} of {holder.label}", array, True))
        refuse_overlap(operands)
        if on_host(total).item() and not any(holder.was_left for holder in holders):
            raise ValueError(
                f"{self._allocator.function!r} has the state of a run whose parameters have other "
                f"names than {self.structure.names[:5]}"
            )

    def adopt(self, members: list[Member], steps_taken: int | None, copy: Any = assign) -> None:
        super().adopt(members, steps_taken, copy)
        sizes = (max((x.nbytes for x in state.values()), default=0) for state in self.states)
        self._unseen = [index for index, size in enumerate(sizes) if size >= pages.LARGE]

    def step(self, call: Call, extras: Extras) -> StepInfo:
        """A large file gets disk space before its first gradient. Planning does that too, but a
        plan that was made while that gradient was None would be reused without planning."""
        if self._unseen:
            for index in self._unseen:
                expect_gradient(self.states[index], call[1][index])
            self._unseen = [index for index in self._unseen if call[1][index] is None]
        return super().step(call, extras)

    def steps_taken(self, exact: bool = True) -> int:
        if self.batches or self._total is None:
            return super().steps_taken(exact)
        return on_host(self._total).item()

    def counters_for(self, holders: Sequence[Holder]) -> Counters:
        self._is_loading = holders[0].loading
        return PlacedCounters(holders)

    def start_count(self, dispatcher: Dispatcher, steps_taken: int) -> None:
        dispatcher.counter = self._total
        if self._is_loading or dispatcher.ledger:  # else it would undo other processes' steps
            dispatcher.set_steps_taken(steps_taken)

    def is_unstarted(self, holder: Any, name: str, steps_taken: int | None) -> bool:
        was_never_used = holder.is_opening and not steps_taken
        return was_never_used or super().is_unstarted(holder, name, steps_taken)
