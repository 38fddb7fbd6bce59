"""The one path of a step. `Optimizer`, `update`, `fastopt.torch` and `Sharded` all take it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from itertools import compress, repeat
from operator import is_not
from typing import Any

import numpy as np

from fastopt import validation
from fastopt.arrays import views
from fastopt.arrays.gradients import Outer, stored
from fastopt.arrays.memory import Array, Memory, assign, memory_of
from fastopt.backends.spans import Extras
from fastopt.dispatch.dispatcher import Dispatcher, Ready
from fastopt.dispatch.ledger import StepInfo
from fastopt.dispatch.norms import squared_norm
from fastopt.dispatch.plans import Call
from fastopt.errors import NonFiniteGradientError
from fastopt.state.counters import Counters
from fastopt.state.holder import Holder
from fastopt.system import threads
from fastopt.system.extension import same_items
from fastopt.system.interrupts import uninterrupted

from .batch import Batch, Member
from .groups import ParamGroups
from .guard import Guard
from .settings import Settings


class Engine(Guard, ABC):
    """Notices edits, fits the state to the options, and runs a step's passes.

    A front subclasses it to say where it keeps state (`members`), and hands it `ParamGroups` to say
    where it keeps options.
    """

    owns_state = False  # if not, every call brings the caller's dicts of state
    follows_one_run = True  # if not, one call's dropped step says nothing of the next call's

    def __init__(self, groups: ParamGroups, settings: Settings) -> None:
        super().__init__()
        self.groups, self.must_follow = groups, False  # true if `seen` cannot show every change
        self.batches: dict[Memory, Batch] = {}
        self.is_fitted = False
        self._sole: Batch | None = None  # the batch, while fitted and if there is only one
        self.only_numpy = False  # whether all the weights are NumPy's
        self.configure(settings)

    @abstractmethod
    def members(self, call: Call) -> list[Member]:
        """The call's parameters, each with a holder that has checked its state."""

    def tidy(self, call: Call) -> Call:
        """A call that no kept plan took, with its gradients in forms that validation knows."""
        return call

    def counters_for(self, holders: Sequence[Holder]) -> Counters:
        return Counters(holders)

    def start_count(self, dispatcher: Dispatcher, steps_taken: int) -> None:
        dispatcher.set_steps_taken(steps_taken)

    def configure(self, settings: Settings, openmp: tuple[int, int, int] | None = None) -> None:
        """`openmp` is a host's runtime, whose threads steps are to run on."""
        self.settings, self._openmp = settings, openmp
        self._extras_key: tuple[Any, ...] = ()

    def unfit(self) -> None:
        """Have the state fitted again before the next step."""
        self._sole, self.is_fitted = None, False

    def follow_edits(self) -> None:
        groups, self.must_follow = self.groups, True
        if groups.must_read or not same_items(groups.entries, groups.seen):
            groups.read_edits(self.unfit)
        self.must_follow = groups.must_read or bool(groups.schedules)

    def follow_options(self) -> None:
        """Take in edits, and the schedules' rates for the next step."""
        self.follow_edits()
        for number, schedule in self.groups.schedules:
            rate = schedule(self.steps_taken(exact=False))
            self.groups.set_rate(number, validation.finite("the rate from lr", rate))

    def steps_taken(self, exact: bool = True) -> int:
        for batch in self.batches.values():
            return batch.dispatcher.steps_taken(exact)
        return 0

    def extras(self, grad_scale: Any, zero_grads: bool, total: Any = None) -> Extras:
        """The same object for as long as the values are the same, which plans rely on for speed."""
        if grad_scale is not None and type(grad_scale) is not float:
            grad_scale = validation.number("grad_scale", grad_scale)
        total = None if total is None else validation.number("squared_norm", total)
        if (key := (grad_scale, zero_grads, total, threads.limit)) != self._extras_key:
            self._extras = self.settings.extras(grad_scale, zero_grads, total, self._openmp)
            self._extras_key = key
            if not self.follows_one_run:
                self._extras = self._extras._replace(most_skips=0)
        return self._extras

    def step(self, call: Call, extras: Extras) -> StepInfo:
        groups = self.groups
        # All buckets of an open step get the options that it began with.
        if (self.must_follow or not same_items(groups.entries, groups.seen)) and not self.opener:
            self.follow_options()

        # The usual step: one batch, whose latest plan fits again.
        if (batch := self._sole) and (kept := batch.dispatcher.latest) and not kept.restage:
            own = call if batch.takes_calls_whole else batch.select(call)
            if own and kept.accepts(own, extras):
                if not self.only_numpy or extras.zero_grads or call[2]:
                    tell_autograd(call, extras.zero_grads)
                return batch.dispatcher.run(kept.plan, extras)

        call = self.tidy(call)
        plans, extras = self._plan(call, extras)
        tell_autograd(call, extras.zero_grads)
        with uninterrupted() if len(plans) > 1 else nullcontext():
            return self._run_all(plans, extras)

    def prepare(self, call: Call, extras: Extras) -> None:
        """Do all that `step` would, short of stepping."""
        self.follow_options()
        for ready in self._plan(self.tidy(call), extras)[0]:
            ready.plan.prepare()

    def measure(self, grads: Sequence[Any]) -> float:
        """The first pass of a step that spans several batches or ranks: a partial squared norm."""
        by_device: dict[Any, list[Any]] = {}
        for grad in filter(lambda grad: grad is not None, grads):
            by_device.setdefault(getattr(stored(grad), "device", None), []).append(grad)
        backend, most = self.settings.backend, self.settings.threads
        return sum(squared_norm(own, backend=backend, threads=most) for own in by_device.values())

    def _plan(self, call: Call, given: Extras) -> tuple[list[Ready], Extras]:
        """A plan for each batch, all of them validated before any runs."""
        for is_retry in (False, True):
            if is_retry or not self.is_fitted:
                self.fit(call)
            extras = given
            if len(self.batches) > 1 and extras.needs_norm and extras.squared_norm is None:
                extras = extras._replace(squared_norm=self.measure(call[1]))
            plans = [ready for x in self.batches.values() if (ready := x.plan(call, extras))]
            if len(plans) == len(self.batches):
                return plans, extras
        raise RuntimeError("the weights or their state changed while a step was being planned")

    def _run_all(self, plans: list[Ready], extras: Extras) -> Any:
        """A bad gradient in one batch does not leave the others a step behind."""
        info, errors = None, []
        for batch, ready in zip(self.batches.values(), plans, strict=True):
            try:
                info = batch.dispatcher.run(ready.plan, extras, ready)
            except NonFiniteGradientError as error:
                errors.append(error.detached())
        if errors:
            raise errors[0].detached()
        return info

    def fit(self, call: Call) -> None:
        """Make, adopt or convert each parameter's state. If one is refused, none has changed."""
        with uninterrupted():
            self.unfit()
            self.note_types(call[0])
            members = self.members(call)
            self.adopt(members, self.steps_taken() if self.owns_state else None)

    def note_types(self, weights: Sequence[Any]) -> None:
        self.only_numpy = all(type(source) is np.ndarray for source in weights)

    def adopt(
        self,
        members: list[Member],
        steps_taken: int | None,
        copy: Callable[[Array, Array], None] = assign,
    ) -> None:
        """Convert checked state, and make its batches. By default they count on from the parameter
        that has taken the most steps. Call it `uninterrupted`."""
        positions: dict[Memory, list[int]] = {}
        # In the order of their ids, which a checkpoint keeps, so that sums keep their bits.
        for position, member in sorted(enumerate(members), key=lambda item: item[1].id):
            positions.setdefault(memory_of(member.holder.weights), []).append(position)
        if steps_taken is None:
            steps_taken = max((member.holder.step for member in members), default=0)
        earlier, batches = self.batches, {}
        for memory, own in positions.items():
            chosen = [members[position] for position in own]
            for member in chosen:
                member.holder.convert(copy)
            counters = self.counters_for([member.holder for member in chosen])
            part = None if own == list(range(len(members))) else own
            batches[memory] = Batch(chosen, part, counters, self.settings, self.owns_state)
            self.start_count(batches[memory].dispatcher, steps_taken)
        self.batches, self.is_fitted = batches, True
        self._sole = next(iter(batches.values())) if len(batches) == 1 else None
        for memory, batch in earlier.items():
            batch.dispatcher.hand_over(batches[memory].dispatcher if memory in batches else None)

    def settle(self) -> None:
        """Raise any error that a step on a device has yet to report."""
        for batch in self.batches.values():
            if batch.dispatcher.ledger:
                batch.dispatcher.ledger.settle()


def tell_autograd(call: Call, zero_grads: bool) -> None:
    weights, grads, copies, _ = call
    for written in (weights, copies) if copies else (weights,):
        views.mark_written(compress(written, map(is_not, grads, repeat(None))))
    if zero_grads:
        views.mark_written(stored(grad) for grad in grads if not isinstance(grad, Outer))
