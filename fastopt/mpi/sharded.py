"""A data-parallel optimizer in which each rank keeps the state of its own share of the weights."""

import threading
from dataclasses import asdict
from functools import partial
from itertools import islice
from typing import Any

import numpy as np
from mpi4py import MPI

from fastopt import validation
from fastopt.arrays.containers import parse_params
from fastopt.dispatch.dispatcher import StepInfo
from fastopt.dispatch.norms import squared_norm
from fastopt.errors import NonFiniteGradientError
from fastopt.optim.groups import ParamGroups
from fastopt.optim.optimizer import Optimizer
from fastopt.optim.settings import OPTIONS, Settings
from fastopt.rules import Rule
from fastopt.rules.base import require_rule
from fastopt.system.atomic import FilePath
from fastopt.validation import Rate

from . import checkpoint
from .agreement import on_all_ranks, require_equal
from .partition import Partition

_LOCAL_OPTIONS = ("backend", "threads", "check")  # machines may differ in these


class Sharded:
    """Every rank has all the weights and its own gradients, but only 1/N of the state.

        opt = fastopt.mpi.Sharded(params, fastopt.rules.AdamW(lr=1e-3), MPI.COMM_WORLD)
        info = opt.step(grads)

    `params` and the options are those of `fastopt.Optimizer`. All ranks start from rank 0's
    weights. All ranks must call each method, and an error on one is raised on all.
    """

    __slots__ = ("_comm", "_local", "_lock", "_partition", "_structure")

    def __init__(self, params: Any, rule: Rule, comm: MPI.Intracomm, **options: Any) -> None:
        if not isinstance(comm, MPI.Intracomm) or comm == MPI.COMM_NULL:
            raise TypeError(f"comm must be a communicator such as MPI.COMM_WORLD, not {comm!r}")
        self._comm, self._lock = comm, threading.RLock()
        require_equal(on_all_ranks(comm, lambda: self._build(params, rule, options)))
        pieces = self._partition.broadcast_weights()
        for piece, state in zip(pieces, self._local._store.states, strict=True):
            if "ema" in state:
                state["ema"][...] = piece

    def _build(self, params: Any, rule: Rule, options: dict[str, Any]) -> dict[str, Any]:
        """Build an optimizer for this rank's pieces. Returns what the ranks must agree on."""
        require_rule(rule)
        validation.known_options("Sharded", options, OPTIONS)
        settings = Settings(**options)
        structure, groups = parse_params(params)
        self._structure = structure
        chosen = ParamGroups(groups, rule, settings).options
        sizes = [len(group["params"]) for group in groups]
        self._partition = partition = Partition(
            self._comm,
            [source for group in groups for source in group["params"]],
            structure.labels,
            [x.rule.walks_rows for x, size in zip(chosen, sizes, strict=True) for _ in range(size)],
        )

        pieces = partition.pieces([array.ravel() for array in partition.weights()])
        named = zip(structure.names, pieces, strict=True)
        local_groups = [{**x, "params": dict(islice(named, len(x["params"])))} for x in groups]
        self._local = Optimizer(local_groups, rule, **options)
        for index, parameter in enumerate(self._local._store.parameters):
            parameter.label, parameter.offset = structure.labels[index], partition.own[index].start
        return {
            "the rule": rule.name,
            "the sizes of the groups": sizes,
            **{
                f"parameter {index}": (structure.names[index], dtype.name, shape)
                for index, (shape, dtype) in enumerate(partition.forms)
            },
            **{name: x for name, x in asdict(settings).items() if name not in _LOCAL_OPTIONS},
            **self._hyperparameters(),
        }

    def _hyperparameters(self) -> dict[str, Any]:
        """Of the next step."""
        self._local._refresh()
        groups = self._local._groups
        return {
            f"{name} of group {number}": group.lr if name == "lr" else value
            for number, (entry, group) in enumerate(zip(groups.entries, groups.groups, strict=True))
            for name, value in entry.items()
            if name not in ("params", "name")
        }

    def step(self, grads: Any, *, grad_scale: Any = None, zero_grads: bool = False) -> StepInfo:
        """Take one step on the mean of the ranks' gradients.

        A gradient that is None on some ranks counts as zero there. None on all leaves its
        parameter alone. The norm is always taken, so one bad gradient stops the whole step.
        """
        comm, partition, local = self._comm, self._partition, self._local
        weights: list[np.ndarray] = []
        own: list[np.ndarray | None] = []

        def check() -> tuple[dict[str, Any], list[bool]]:
            extras = local._settings.extras(grad_scale, zero_grads)
            weights.extend(partition.weights())
            own.extend(partition.gradients(self._structure.flatten(grads, "grads"), zero_grads))
            shared = {"grad_scale": extras.grad_scale, **self._hyperparameters()}
            return shared, [grad is not None for grad in own]

        with self._lock:
            shared, present = zip(*on_all_ranks(comm, check), strict=True)
            require_equal(shared)
            means = [
                mean if any(on_ranks) else None
                for mean, *on_ranks in zip(partition.scatter_mean(own), *present, strict=True)
            ]
            measure = partial(squared_norm, backend=local.backend, threads=local._settings.threads)
            total = sum(on_all_ranks(comm, lambda: measure(means)))
            with partition.editing(weights) as pieces:
                local._store.sources = pieces
                outcomes = on_all_ranks(comm, lambda: self._update(means, total, grad_scale))

        # Only a rank whose share holds the bad element knows its parameter.
        errors = [x for x in outcomes if isinstance(x, NonFiniteGradientError)]
        if zero_grads and all(error.applied for error in errors):
            for grad in own:
                if grad is not None:
                    grad.fill(0)
        if errors:
            raise min(errors, key=lambda error: error.parameter is None)
        return outcomes[0]

    def _update(self, means: list[Any], total: float, grad_scale: Any) -> Any:
        try:
            with self._local.begin_step(squared_norm=total, grad_scale=grad_scale) as step:
                step.update(self._local._structure.unflatten(means))
        except NonFiniteGradientError as error:
            return error
        return step.info

    def save(self, path: FilePath) -> None:
        """Write weights and state to a folder that all ranks can reach, all or nothing."""
        with self._lock:
            self._look_at_weights()
            checkpoint.save(self._comm, self._local, self._partition, path)

    def load(self, path: FilePath) -> None:
        """Restore what `save` wrote, under any number of ranks. A bad folder changes nothing."""
        with self._lock:
            self._look_at_weights()
            checkpoint.load(self._comm, self._local, self._partition, path)

    def read_master(self) -> Any:
        """The whole weights with their low bits, as new float32 (or float64) arrays."""
        with self._lock:
            self._look_at_weights()
            return self._assemble(list(self._local.read_master().values()))

    def read_ema(self) -> Any:
        """The whole moving averages as new arrays, with None for a group that keeps none."""
        with self._lock:
            self._look_at_weights()
            return self._assemble([state.get("ema") for state in self._local._store.states])

    def _assemble(self, pieces: list[Any]) -> Any:
        return self._structure.unflatten(self._partition.assemble(pieces))

    def _look_at_weights(self) -> None:
        def look() -> dict[str, Any]:
            flat = [array.ravel() for array in self._partition.weights()]
            self._local._store.sources = self._partition.pieces(flat)
            return self._hyperparameters()

        require_equal(on_all_ranks(self._comm, look))

    @property
    def params(self) -> Any:
        return self._structure.unflatten(self._partition.sources)

    @property
    def param_groups(self) -> list[dict[str, Any]]:
        """Each group's options, with this rank's pieces. Edit them alike on all ranks."""
        return self._local.param_groups

    @property
    def lr(self) -> float:
        return self._local.lr

    @lr.setter
    def lr(self, lr: Rate) -> None:
        self._local.lr = lr

    @property
    def backend(self) -> str:
        return self._local.backend

    @property
    def steps_taken(self) -> int:
        return self._local.steps_taken

    @property
    def state_nbytes(self) -> int:
        """On this rank."""
        return self._local.state_nbytes
