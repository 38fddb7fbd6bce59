"""A data-parallel optimizer in which each rank keeps the state of its own share of the weights."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import asdict
from functools import partial
from itertools import islice
from typing import Any

import numpy as np
from mpi4py import MPI

from fastopt.arrays import views
from fastopt.arrays.containers import parse_params
from fastopt.dispatch.ledger import StepInfo
from fastopt.errors import NonFiniteGradientError
from fastopt.optim.entries import new_entry
from fastopt.optim.front import OwningFront
from fastopt.optim.groups import group_defaults, parse_group
from fastopt.optim.owned import OwningEngine
from fastopt.optim.settings import Settings
from fastopt.optim.values import put_averages, put_back_weights, read_master
from fastopt.rules.base import Rule
from fastopt.system.atomic import FilePath
from fastopt.system.interrupts import uninterrupted

from . import checkpoint
from .agreement import on_all_ranks, require_equal
from .partition import Partition

_LOCAL_OPTIONS = ("backend", "threads", "check")  # machines may differ in these


class Sharded(OwningFront):
    """Every rank has all the weights and its own gradients, but only 1/N of the state.

        opt = fastopt.mpi.Sharded(params, fastopt.rules.AdamW(lr=1e-3), MPI.COMM_WORLD)
        info = opt.step(grads)

    `params` and the options are those of `fastopt.Optimizer`. All ranks start from rank 0's
    weights. All ranks must call each method, and an error on one is raised on all.
    """

    __slots__ = ("_comm", "_partition")

    def __init__(self, params: Any, rule: Rule, comm: MPI.Intracomm, **options: Any) -> None:
        if not isinstance(comm, MPI.Intracomm) or comm == MPI.COMM_NULL:
            raise TypeError(f"comm must be a communicator such as MPI.COMM_WORLD, not {comm!r}")
        self._comm = comm
        require_equal(on_all_ranks(comm, lambda: self._build(params, rule, options)))
        self.engine.sources = self._partition.broadcast_weights()

    def _build(self, params: Any, rule: Rule, options: dict[str, Any]) -> dict[str, Any]:
        """Build an engine for this rank's pieces. Returns what the ranks must agree on."""
        settings = Settings.for_rule(rule, options, "Sharded")
        structure, groups = parse_params(params)
        defaults = group_defaults(rule, settings, {})
        entries = [new_entry(group, rule, settings, defaults) for group in groups]
        sources, rules = [], []
        for entry in entries:
            sources += entry["params"]
            rules += [parse_group(entry, rule, settings).rule] * len(entry["params"])
        self._partition = partition = Partition(self._comm, sources, structure.labels, rules)

        pieces = iter(partition.present_pieces())
        for entry in entries:
            entry["params"] = tuple(islice(pieces, len(entry["params"])))
        offsets = [own.start for own in partition.own]
        self.engine = OwningEngine(structure, entries, rule, settings, offsets)
        return {
            "the rule": rule.name,
            "the sizes of the groups": [len(entry["params"]) for entry in entries],
            **{
                f"parameter {index}": (structure.names[index], dtype.name, shape)
                for index, (shape, dtype) in enumerate(partition.forms)
            },
            **{name: x for name, x in asdict(settings).items() if name not in _LOCAL_OPTIONS},
            **self._hyperparameters(),
        }

    def _hyperparameters(self) -> dict[str, Any]:
        """Of the next step."""
        self.engine.follow_options()
        groups, shared = self.engine.groups, dict[str, Any]()
        for number, (options, group) in enumerate(zip(groups.options, groups.groups, strict=True)):
            values = {"rule": options.rule.name, **options.values(), "lr": group.lr}
            shared |= {f"{name} of group {number}": value for name, value in values.items()}
        return shared

    def step(self, grads: Any, *, grad_scale: Any = None, zero_grads: bool = False) -> StepInfo:
        """Take one step on the mean of the ranks' gradients.

        A gradient that is None on some ranks counts as zero there. None on all leaves its
        parameter alone. The norm is always taken, so one bad gradient stops the whole step.
        """
        comm, partition, engine = self._comm, self._partition, self.engine
        weights: list[np.ndarray] = []
        sources: list[Any] = []
        own: list[Any] = []

        def check() -> tuple[dict[str, Any], list[bool]]:
            scale = engine.extras(grad_scale, zero_grads).grad_scale
            weights.extend(partition.weights())
            sources.extend(engine.structure.flatten(grads, "grads", written=zero_grads))
            own.extend(partition.gradients(sources, zero_grads))
            shared = {"grad_scale": scale, **self._hyperparameters()}
            if not engine.is_fitted:  # so that an edit which is refused stops all ranks here
                engine.sources = partition.present_pieces()
                engine.refresh()
            return shared, [grad is not None for grad in own]

        def update() -> Any:
            try:
                return engine.step(
                    (engine.sources, means, [], []), engine.extras(grad_scale, False, total)
                )
            except NonFiniteGradientError as error:
                return error.detached()

        with engine.exclusive():
            shared, present = zip(*on_all_ranks(comm, check), strict=True)
            require_equal(shared)
            means = [
                mean if any(on_ranks) else None
                for mean, *on_ranks in zip(partition.scatter_mean(own), *present, strict=True)
            ]
            total = sum(on_all_ranks(comm, lambda: engine.measure(means)))
            with uninterrupted(), partition.editing(weights) as engine.sources:
                outcomes = on_all_ranks(comm, update)

            if zero_grads:
                views.mark_written(sources)
                for grad in filter(lambda grad: grad is not None, own):
                    grad.fill(0)

        # Only a rank whose share holds the bad element knows its parameter.
        if errors := [x for x in outcomes if isinstance(x, NonFiniteGradientError)]:
            raise min(errors, key=lambda error: error.parameter is None).detached()
        return outcomes[0]

    @contextmanager
    def _agreed(self, changes: bool = False) -> Iterator[OwningEngine]:
        """The engine, on the weights as they are now, once all ranks agree on its options."""

        def look() -> dict[str, Any]:
            self.engine.sources = self._partition.present_pieces()
            self.engine.refresh()
            return self._hyperparameters()

        with self.engine.exclusive(changes):
            require_equal(on_all_ranks(self._comm, look))
            yield self.engine

    def save(self, path: FilePath) -> None:
        """Write weights and state to a folder that all ranks can reach, all or nothing."""
        with self._agreed() as engine:
            checkpoint.save(self._comm, engine, self._partition, path)

    def load(self, path: FilePath) -> None:
        """Restore what `save` wrote, under any number of ranks. A bad folder changes nothing."""
        with self._agreed(changes=True) as engine:
            checkpoint.load(self._comm, engine, self._partition, path)

    def averaged(self) -> AbstractContextManager[None]:
        """A block in which the weights hold their averages, as in `fastopt.Optimizer`. All ranks
        must enter it. Each leaves it by itself, so that an exception on one needs no other."""
        kept: list[tuple[np.ndarray, np.ndarray]] = []

        def enter() -> None:
            with self._agreed() as engine:
                weights = self._partition.weights()
                on_all_ranks(self._comm, lambda: kept.extend((x, x.copy("K")) for x in weights))
                with self._partition.editing(weights) as engine.sources:
                    on_all_ranks(self._comm, partial(put_averages, engine))

        def leave() -> None:
            put_back_weights(self.engine)  # for the low bits
            views.mark_written(self._partition.sources)
            while kept:
                np.copyto(*kept.pop())

        return self.engine.averaging(enter, leave)

    def read_master(self) -> Any:
        """The whole weights with their low bits, as new float32 (or float64) arrays."""
        with self._agreed() as engine:
            return engine.structure.unflatten(self._partition.assemble(read_master(engine)))

    def read_ema(self) -> Any:
        """The whole moving averages as new arrays, with None for a group that keeps none."""
        with self._agreed() as engine:
            averages = [state.get("ema") for state in engine.states]
            return engine.structure.unflatten(self._partition.assemble(averages))

    @property
    def params(self) -> Any:
        return self.engine.structure.unflatten(self._partition.sources)
