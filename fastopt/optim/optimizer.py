"""An optimizer: a rule, its state, and the caller's weights."""

import os
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict
from typing import Any

from fastopt import validation
from fastopt.arrays import views
from fastopt.arrays.containers import parse_params
from fastopt.arrays.memory import memory_of
from fastopt.backends.spans import Extras
from fastopt.dispatch.dispatcher import Dispatcher, StepInfo
from fastopt.dispatch.plans import Call
from fastopt.rules import Rule
from fastopt.rules.base import require_rule
from fastopt.system import threads
from fastopt.system.interrupts import uninterrupted
from fastopt.validation import Rate

from . import snapshot
from .buckets import BucketedStep
from .groups import GroupOptions, ParamGroups
from .settings import OPTIONS, Settings
from .store import Store


class Optimizer:
    """Updates the caller's arrays in place.

        opt = fastopt.Optimizer(params, fastopt.rules.Adam(lr=1e-3), max_grad_norm=1.0)
        info = opt.step(grads)

    `params` is one array, a list or dict of arrays, or a list of groups as in torch. The options
    are those of `fastopt.settings.Settings`. Threads may share an optimizer: calls take turns.
    """

    # Setting an option as an attribute would do nothing, so it is an error.
    __slots__ = (
        "__weakref__", "_dispatcher", "_extras", "_extras_key", "_groups", "_lock",
        "_open_steps", "_rule", "_settings", "_store", "_structure",
    )  # fmt: skip

    def __init__(self, params: Any, rule: Rule, **options: Any) -> None:
        require_rule(rule)
        validation.known_options(type(self).__name__, options, OPTIONS)
        self._rule, self._settings = rule, Settings(**options)
        self._structure, groups = parse_params(params)
        self._groups = ParamGroups(groups, rule, self._settings)
        self._store = store = Store(self._groups, self._structure.labels)
        backend, check = self._settings.backend, self._settings.check
        self._dispatcher = Dispatcher(store.parameters, store.memory, backend, check)
        self._lock = threading.RLock()
        self._open_steps = 0  # of begin_step
        self._extras = Extras()
        self._extras_key: tuple[Any, ...] = ()

    def step(
        self, grads: Any, *, grad_scale: Any = None, zero_grads: bool = False, copy_to: Any = None
    ) -> StepInfo:
        """Take one step. `grads` and `copy_to` have the structure of the parameters.

        A gradient may be `Rows`, or None to leave its parameter alone. Gradients are divided by
        `grad_scale`, and zeroed in the same pass under `zero_grads`. `copy_to` receives the
        updated weights in any float type.
        """
        with self._lock:
            groups, store = self._groups, self._store
            if groups.schedules or groups.edited():
                self._refresh()
            if (grad_scale, zero_grads, threads.limit) != self._extras_key:
                self._extras = extras = self._settings.extras(grad_scale, zero_grads)
                self._extras_key = (extras.grad_scale, zero_grads, threads.limit)
            if copy_to is None and self._structure.single:  # a tenth of a small step's time
                return self._dispatcher.step(
                    (store.sources, [grads], []), store.states, self._extras
                )
            return self._dispatcher.step(self._call(grads, copy_to), store.states, self._extras)

    @contextmanager
    def begin_step(
        self, *, squared_norm: Any = None, grad_scale: Any = None, zero_grads: bool = False
    ) -> Iterator[BucketedStep]:
        """One step in several calls, to overlap it with the backward pass.

            with opt.begin_step(squared_norm=total) as step:
                step.update(some_grads)  # None for the parameters of other buckets

        Clipping by norm and skipping need `squared_norm`: `fastopt.squared_norm` summed over all
        buckets and shards. A bad gradient is raised at the end of the block.
        """

        def update(grads: Any, copy_to: Any, extras: Extras) -> StepInfo:
            with self._lock:
                return self._dispatcher.step(self._call(grads, copy_to), self._store.states, extras)

        with self._lock:
            self._refresh()
            extras = self._settings.extras(grad_scale, zero_grads, squared_norm)
            step = BucketedStep(update, self._structure, extras)
            self._open_steps += 1
        try:
            yield step
        finally:
            step.close()
            with self._lock:
                self._open_steps -= 1
        step.raise_if_bad()

    def prepare(
        self,
        grads: Any = None,
        *,
        grad_scale: Any = None,
        zero_grads: bool = False,
        copy_to: Any = None,
    ) -> None:
        """Compile, probe and touch all state now, so that the first step is as fast as the rest.

        Give it arguments like those that `step` will get, if they are other than dense gradients
        like the weights. It changes none of them.
        """
        with self._lock:
            self._refresh()
            if grads is None:
                grads = self._structure.unflatten([None] * self._structure.count)
            extras = self._settings.extras(grad_scale, zero_grads)
            self._store.commit()
            self._dispatcher.prepare(self._call(grads, copy_to), self._store.states, extras)

    def _call(self, grads: Any, copy_to: Any) -> Call:
        flatten = self._structure.flatten
        copies = [] if copy_to is None else flatten(copy_to, "copy_to")
        return self._store.sources, flatten(grads, "grads"), copies

    def _refresh(self) -> None:
        """Take in edits to `param_groups`, and the schedules' rates for the next step."""
        if self._open_steps:  # all buckets of a step get the same options
            return
        groups = self._groups
        if groups.edited():
            groups.apply_edits(self._refit)
        if groups.schedules:
            groups.follow_schedules(self._dispatcher.steps_expected)

    def _refit(self, options: list[GroupOptions]) -> None:
        forms = [
            [(x.rule.variant, x.storage) for x in each] for each in (options, self._groups.options)
        ]
        if forms[0] != forms[1]:
            self._dispatcher.forget_plan()
            self._store.refit(options)

    @property
    def backend(self) -> str:
        return self._dispatcher.backend

    @property
    def params(self) -> Any:
        """The caller's arrays, in the structure that gradients must have."""
        return self._structure.unflatten(self._store.sources)

    @property
    def param_groups(self) -> list[dict[str, Any]]:
        """Each group's options. Edits apply from the next step."""
        return self._groups.entries

    @property
    def steps_taken(self) -> int:
        return self._dispatcher.steps_taken

    @property
    def lr(self) -> float:
        """The first group's rate for the next step. Set it to a number or a schedule, for all."""
        with self._lock:
            self._refresh()
            return self._groups.groups[0].lr

    @lr.setter
    def lr(self, lr: Rate) -> None:
        with self._lock:
            self._groups.set_rate(validation.rate("lr", lr), now=not self._open_steps)

    @property
    def ema(self) -> Any:
        """The moving averages, with None for a group that keeps none; or None if none does."""
        with self._lock:
            self._refresh()
            averages = [state.get("ema") for state in self._store.states]
        if all(average is None for average in averages):
            return None
        return self._structure.unflatten(
            None if x is None else x.transpose(tuple(range(x.ndim))) for x in averages
        )

    @property
    def state_nbytes(self) -> int:
        """All memory held for state, low bits and averages."""
        with self._lock:
            self._refresh()
            return self._store.nbytes

    def read_master(self) -> Any:
        """The weights with their low bits, as new float32 (or float64) arrays on the host."""
        with self._lock:
            return self._structure.unflatten(
                map(self._store.read_master, range(self._structure.count))
            )

    def write_master(self, values: Any) -> None:
        """Set the weights and their low bits from wider values."""
        checked = []
        given = self._structure.flatten(values, "the master weights")
        for parameter, source in zip(self._store.parameters, given, strict=True):
            label = f"the master weights of {parameter.label}"
            array = views.readable_floats(source, label)
            views.require_shape(array, parameter.shape, label)
            checked.append(array)
        with self._lock, uninterrupted():
            for index, array in enumerate(checked):
                self._store.write_master(index, memory_of(array).take(array))

    def reset_rows(self, param: Any, indices: Any) -> None:
        """Give recycled rows fresh state. `param` is the array itself, or its key in `params`."""
        keys = self._structure.keys or range(self._structure.count)
        named = isinstance(param, str | int)
        for index, (key, source) in enumerate(zip(keys, self._store.sources, strict=True)):
            if source is param or (named and key == param):
                with self._lock, uninterrupted():
                    return self._store.reset_rows(index, indices)
        raise ValueError("param is not one of this optimizer's parameters")

    def state_dict(self, copy: bool = True) -> dict[str, Any]:
        """Everything but the weights, as plain values and NumPy arrays.

        With `copy=False` host arrays are found_views, which the next step changes.
        """
        with self._lock:
            self._dispatcher.settle()
            self._refresh()
            return snapshot.take(self, copy)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Take over a `state_dict`, hyperparameters included. A mismatch changes nothing."""
        with self._lock:
            restore = snapshot.validate(self, state)
            with uninterrupted():
                restore()

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the weights and the `state_dict` to one safetensors file, all or nothing."""
        from fastopt.checkpoint import contents as checkpoint

        with self._lock:
            checkpoint.save(self, path)

    def load(self, path: str | os.PathLike[str]) -> None:
        """Restore the weights and state that `save` wrote. A bad file changes nothing."""
        from fastopt.checkpoint import contents as checkpoint

        with self._lock:
            checkpoint.load(self, path)

    def __getstate__(self) -> tuple[Any, ...]:
        """A copy must not inherit raw pointers to this optimizer's arrays, so it is built anew."""
        state, keys = self.state_dict(copy=False), iter(self._structure.keys or ())
        groups = [
            {**entry, "params": {next(keys): x for x in entry["params"]}}
            if self._structure.keys
            else entry
            for entry in self.param_groups
        ]
        own = getattr(self, "__dict__", {})  # a subclass's
        return groups, self._structure, self._rule, asdict(self._settings), state, own

    def __setstate__(self, saved: tuple[Any, ...]) -> None:
        groups, structure, rule, options, state, own = saved
        Optimizer.__init__(self, groups, rule, **options)
        self._structure = structure
        getattr(self, "__dict__", {}).update(own)
        self.load_state_dict(state)

    def __repr__(self) -> str:
        return f"<{self._rule!r} on {self._structure.count} parameters, backend {self.backend!r}>"
