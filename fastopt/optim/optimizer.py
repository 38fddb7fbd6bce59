"""`Optimizer`: the front that keeps options in `param_groups`, and its state to itself."""

import os
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from dataclasses import asdict
from functools import partial
from typing import TYPE_CHECKING, Any, Literal, overload

import numpy as np

from fastopt import rules, validation
from fastopt.arrays import views
from fastopt.arrays.containers import parse_params
from fastopt.dispatch.ledger import StepInfo
from fastopt.rules.base import Rule
from fastopt.state.placed import Allocate
from fastopt.system.interrupts import uninterrupted

from . import snapshot
from .allocating import AllocatingEngine
from .buckets import BucketedStep
from .entries import new_entry
from .front import OwningFront
from .groups import group_defaults
from .owned import OwningEngine
from .settings import Settings
from .values import (
    put_averages,
    put_back_weights,
    read_master,
    read_state,
    reset_rows,
    write_master,
)

if TYPE_CHECKING:
    from concurrent.futures import Future


class Optimizer(OwningFront):
    """Updates the caller's arrays in place.

        opt = fastopt.Optimizer(params, fastopt.rules.Adam(lr=1e-3), max_grad_norm=1.0)
        info = opt.step(grads)

    `params` is one array, lists and dicts of arrays to any depth, or a list of groups as in torch.
    docs/reference.md describes the options. Threads may share an optimizer: calls take turns.
    """

    __slots__ = ()
    __module__ = "fastopt"

    def __init__(
        self,
        params: Any,
        rule: Rule,
        *,
        allocate: Allocate | None = None,
        given: Any = None,
        **options: Any,
    ) -> None:
        settings = Settings.for_rule(rule, options, type(self).__name__, "allocate")
        structure, groups = parse_params(params)
        defaults = group_defaults(rule, settings, given or {})
        entries = [new_entry(group, rule, settings, defaults) for group in groups]
        if allocate is None:
            self.engine = OwningEngine(structure, entries, rule, settings)
        else:
            self.engine = AllocatingEngine(structure, entries, rule, settings, allocate)
        self.engine.defaults = defaults

    def step(
        self, grads: Any, *, grad_scale: Any = None, zero_grads: bool = False, copy_to: Any = None
    ) -> StepInfo:
        """Take one step. `grads` and `copy_to` have the structure of the parameters.

        A gradient may be `Rows`, `Masked`, `Outer` or a SciPy sparse matrix; or None, to leave its
        parameter alone. Gradients are divided by `grad_scale`, and zeroed in the same pass under
        `zero_grads`. `copy_to` receives the updated weights in any float type.
        """
        engine = self.engine
        with engine.lock:
            if engine.in_step or engine.is_held:
                engine.wait_for_step()
            try:
                engine.in_step, extras = True, engine.extras(grad_scale, zero_grads)
                if copy_to is None and engine.structure.single:  # a tenth of a small step's time
                    return engine.step((engine.sources, [grads], [], []), extras)
                return engine.step(engine.call(grads, copy_to, zero_grads), extras)
            finally:
                engine.in_step = False

    @contextmanager
    def begin_step(
        self, *, squared_norm: Any = None, grad_scale: Any = None, zero_grads: bool = False
    ) -> Iterator[BucketedStep]:
        """One step in several calls, to overlap it with the backward pass.

            with opt.begin_step(squared_norm=total) as step:
                step.update({"w": grad})  # a bucket names only its own parameters

        Clipping by norm and skipping need `squared_norm`: `fastopt.squared_norm` summed over all
        buckets and shards. A bad gradient is raised at the end of the block.
        """
        with self.engine.open_step(prepare=self.engine.follow_options):
            step = BucketedStep(self.engine, grad_scale, zero_grads, squared_norm)
            try:
                yield step
            finally:
                step.is_open = False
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
        with self._refreshed(changes=True) as engine:
            if grads is None:
                grads = engine.structure.unflatten([None] * engine.structure.count)
            engine.commit()
            call = engine.call(grads, copy_to, zero_grads)
            engine.prepare(call, engine.extras(grad_scale, zero_grads))

    @property
    def params(self) -> Any:
        """The caller's arrays, in the structure that gradients must have."""
        return self.engine.structure.unflatten(self.engine.sources)

    @property
    def ema(self) -> Any:
        """The moving averages, with None for a group that keeps none; or None if none does."""
        with self._refreshed() as engine:
            engine.expose_state()
            averages = [state.get("ema") for state in engine.states]
        if all(average is None for average in averages):
            return None
        return engine.structure.unflatten(
            None if x is None else x.transpose(tuple(range(x.ndim))) for x in averages
        )

    def averaged(self) -> AbstractContextManager[None]:
        """A block in which the weights hold their averages. Afterwards they have their old bits.

            with opt.averaged():
                validate()

        The average is the moving one in a group with `ema_decay`, and else the rule's own.
        """
        engine = self.engine
        return engine.averaging(partial(put_averages, engine), partial(put_back_weights, engine))

    def read_master(self) -> Any:
        """The weights with their low bits, as new float32 (or float64) arrays on the host."""
        with self._refreshed() as engine:
            return engine.structure.unflatten(read_master(engine))

    def write_master(self, values: Any) -> None:
        """Set the weights and their low bits from wider values."""
        with self._refreshed(changes=True) as engine:
            masters, given = [], engine.structure.flatten(values, "the master weights")
            for weights, source, name in zip(
                engine.weights(), given, engine.structure.labels, strict=True
            ):
                label = f"the master weights of {name}"
                masters.append(views.readable_floats(source, label))
                views.require_shape(masters[-1], weights.shape, label)
            with uninterrupted():
                write_master(engine, masters)

    def lookahead(self) -> Any:
        """SGD's look-ahead point θ − ημm, as new host arrays: take the next gradient there."""
        if not any(isinstance(x.rule, rules.SGD) for x in self.engine.groups.options):
            raise TypeError("lookahead needs a fastopt.SGD, or a group with that rule")
        with self._refreshed() as engine:
            if not (engine.in_step or engine.opener):
                engine.follow_options()
            points = read_master(engine)
            for index, weights in enumerate(engine.weights()):
                point, group = points[index], engine.parameters[index].group
                if isinstance(group.rule, rules.SGD) and group.rule.momentum:
                    buffer = read_state(engine, index, "momentum_buffer").astype(point.dtype)
                    point -= group.lr * group.rule.momentum * buffer
                points[index] = np.asarray(point, weights.dtype)
            return engine.structure.unflatten(points)

    def reset_rows(self, param: Any, indices: Any) -> None:
        """Give recycled rows fresh state. `param` is the array itself, or its key in `params`."""
        with self._refreshed(changes=True) as engine, uninterrupted():
            reset_rows(engine, engine.index_of(param), indices)

    def replace(self, old: Any, new: Any, rows: Any = None) -> None:
        """Train `new` in the place of `old`, from which it may differ in its number of rows.

            opt.replace(points, points[kept], rows=kept)

        `new[i]` goes on with the state of `old[rows[i]]`, or with fresh state where that is -1.
        With no `rows`, the leading rows go on and the rest are fresh. `old` is the array itself, or
        its key in `params`. The values in `new` are the caller's to fill in, before this call.
        """
        with self.engine.exclusive(), uninterrupted():
            self.engine.replace(self.engine.index_of(old), new, rows)

    def add_param_group(self, group: Mapping[str, Any]) -> None:
        """Train more parameters, with fresh state. Their gradients follow those of the others."""
        with self.engine.exclusive(), uninterrupted():
            self.engine.add_group(group)

    def state_dict(self, copy: bool = True) -> dict[str, Any]:
        """Everything but the weights, as plain values and NumPy arrays.

        With `copy=False` host arrays are views, which the next step changes.
        """
        with self.engine.exclusive(changes=False):
            return snapshot.take(self.engine, copy)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Take over a `state_dict`, hyperparameters included. A mismatch changes nothing."""
        with self.engine.exclusive():
            snapshot.validate(self.engine, state)()

    @overload
    def save(self, path: str | os.PathLike[str], *, wait: Literal[True] = True) -> None: ...
    @overload
    def save(self, path: str | os.PathLike[str], *, wait: Literal[False]) -> "Future[None]": ...
    def save(self, path: str | os.PathLike[str], *, wait: bool = True) -> "Future[None] | None":
        """Write the weights and the `state_dict` to one safetensors file, all or nothing.

        With `wait=False` it only copies them, and returns the `Future` of the rest.
        """
        from . import files  # here, since safetensors would slow `import fastopt`

        if not validation.flag("wait", wait):
            return files.save_in_background(self.engine, path)
        files.save(self.engine, path)
        return None

    def load(self, path: str | os.PathLike[str]) -> None:
        """Restore the weights and state that `save` wrote. A bad file changes nothing."""
        from . import files

        files.load(self.engine, path)

    def __getstate__(self) -> tuple[Any, ...]:
        """A copy must not inherit raw pointers to this optimizer's arrays, so it is built anew."""
        engine, state = self.engine, self.state_dict(copy=False)
        for group in state["param_groups"]:
            group["lr"] = None  # a schedule goes as itself, and may be incomplete until the end
        parts = engine.structure, list(map(dict, engine.groups.entries)), engine.groups.rule
        subclass_fields = getattr(self, "__dict__", {})
        return parts, asdict(engine.settings), state, subclass_fields, engine.defaults

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return self.engine.deepcopy(self, memo)

    def __setstate__(self, saved: tuple[Any, ...]) -> None:
        (structure, entries, rule), options, state, subclass_fields, defaults = saved
        self.engine = OwningEngine(structure, entries, rule, Settings(**options))
        self.engine.defaults = dict(defaults)
        getattr(self, "__dict__", {}).update(subclass_fields)
        given = list(map(dict, entries))
        self.load_state_dict(state)
        for entry, own in zip(entries, given, strict=True):
            entry.update(own)  # arrays among them stay attached to whoever edits them

    def __repr__(self) -> str:
        rule, count = self.engine.groups.rule, self.engine.structure.count
        return f"<{rule!r} on {count} parameters, backend {self.backend!r}>"
