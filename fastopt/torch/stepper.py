"""Takes steps on what `param_groups` and `state` hold at that moment.

Callers edit both freely, so everything here is a cache that each step checks against them.
"""

import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import chain
from operator import is_
from typing import Any

import torch
from torch import Tensor

from fastopt import validation
from fastopt.arrays.gradients import Rows
from fastopt.backends.spans import Extras
from fastopt.dispatch.dispatcher import StepInfo
from fastopt.dispatch.norms import squared_norm
from fastopt.errors import NonFiniteGradientError
from fastopt.optim.groups import GroupOptions, ParamGroups
from fastopt.optim.settings import OPTIONS, Settings
from fastopt.rules import SGD, Rule
from fastopt.system import threads

from . import openmp, tensors
from .batch import Batch, Member, TorchState
from .sharding import SharedNorm

TorchGroups = Sequence[Mapping[str, Any]]
_WHOLE_OPTIONS = set(OPTIONS) - {"ema_decay", "state_dtype"}


def labels_of(param_groups: TorchGroups) -> Iterator[str]:
    for number, group in enumerate(param_groups):
        if "param_names" in group:
            yield from group["param_names"]
        else:
            yield from (f"parameter {i} of group {number}" for i in range(len(group["params"])))


def group_keys(rule: Rule) -> list[str]:
    """The keys of a group that fastopt reads. Schedulers and callers keep others there too."""
    return [*rule.hyperparameters, "ema_decay", "state_dtype"]


def refuse_whole_options(group: Mapping[str, Any], settings: Settings) -> None:
    for name in _WHOLE_OPTIONS.intersection(group):
        if group[name] != getattr(settings, name):
            raise ValueError(f"{name} holds for the whole optimizer, and not for one group")


def parse_groups(param_groups: TorchGroups, rule: Rule, settings: Settings) -> ParamGroups:
    keys = group_keys(rule)
    entries = [{key: group[key] for key in keys if key in group} for group in param_groups]
    groups = ParamGroups([{**entry, "params": ()} for entry in entries], rule, settings)
    if groups.schedules:
        raise TypeError("lr must be a number or a tensor: use torch.optim.lr_scheduler.LambdaLR")
    return groups


class Stepper:
    def __init__(
        self, rule: Rule, settings: Settings, partition: Any, ids: Callable[[], TorchGroups | None]
    ) -> None:
        """`ids` gives the groups whose order numbers the parameters, if not the optimizer's own."""
        self._rule, self._settings, self._partition, self._ids = rule, settings, partition, ids
        self._keys = group_keys(rule)
        self._params: list[Tensor] = []
        self._sizes = [-1]  # of the groups; none have been seen yet
        self._batches: dict[torch.device, Batch] = {}
        self._idle: list[int] = []  # positions of parameters that have never had a gradient
        self._fitted = False
        self._extras = Extras()
        self._extras_key: tuple[Any, ...] = ()
        self.lock = threading.RLock()

    def step(
        self, param_groups: TorchGroups, state: TorchState, grad_scale: float | None
    ) -> StepInfo | None:
        self._follow(param_groups)
        grads = self._gradients(param_groups)
        extras = self._extras_for(grads, grad_scale)
        steps = self._bind(grads, state, extras) if self._fitted else None
        if steps is None:
            self._fit(param_groups, state)
            if len(self._batches) > 1 and extras.squared_norm is None:
                extras = self._extras_for(grads, grad_scale)
            steps = self._bind(grads, state, extras)
        assert steps is not None
        try:
            return _run_all(steps)
        finally:
            updated = [p for p, grad in zip(self._params, grads, strict=True) if grad is not None]
            torch.autograd.graph.increment_version(updated)

    def settle(self) -> None:
        """Raise any error that a step on a device has yet to report."""
        for batch in self._batches.values():
            batch.dispatcher.settle()

    def _follow(self, param_groups: TorchGroups) -> None:
        """Take in edits to the groups."""
        lists = [group["params"] for group in param_groups]
        sizes = list(map(len, lists))
        if sizes != self._sizes or not all(map(is_, chain(*lists), self._params)):
            params = list(chain(*lists))
            self._groups = parse_groups(param_groups, self._rule, self._settings)
            self._norm = SharedNorm(params, self._partition)
            self._params, self._sizes, self._fitted = params, sizes, False
            self._wrapped = any(map(tensors.is_wrapped, params))
        groups = self._groups
        for entry, group in zip(groups.entries, param_groups, strict=True):
            refuse_whole_options(group, self._settings)
            for key in self._keys:
                if key in group:
                    entry[key] = group[key]
            if type(entry["lr"]) is not float:
                entry["lr"] = validation.number("lr", entry["lr"])
        if groups.entries != groups.seen:
            groups.apply_edits(self._notice)

    def _notice(self, options: list[GroupOptions]) -> None:
        for new, old in zip(options, self._groups.options, strict=True):
            if (new.rule.variant, new.storage) != (old.rule.variant, old.storage):
                self._fitted = False

    def _gradients(self, param_groups: TorchGroups) -> list[Any]:
        grads: list[Any] = []
        for group, (rule, _, _) in zip(param_groups, self._groups.options, strict=True):
            # In torch, SGD's momentum goes on moving the rows that a sparse gradient leaves out.
            lazy_rows = not (isinstance(rule, SGD) and rule.momentum)
            if self._wrapped:
                grads += [tensors.gradient_of(param, lazy_rows) for param in group["params"]]
            else:
                grads += tensors.gradients_of(group["params"], lazy_rows)
        return grads

    def _extras_for(self, grads: list[Any], grad_scale: float | None) -> Extras:
        key = (grad_scale, torch.get_num_threads(), threads.limit, openmp.runtime)
        if key != self._extras_key:
            extras = self._settings.extras(grad_scale, False)
            self._extras_key, self._extras = key, extras._replace(
                skip_nonfinite=self._settings.on_nonfinite == "skip",  # a GradScaler has looked
                threads=min(extras.threads, torch.get_num_threads()),
                openmp=openmp.runtime,
            )  # fmt: skip
        extras = self._extras
        # Ranks always share the norm, so that a bad gradient stops all of them or none.
        if self._norm.spans_ranks or (len(self._batches) > 1 and extras.needs_norm):
            total = self._norm.total(grads, lambda chosen: self._measure(grads, chosen))
            return extras._replace(squared_norm=total)
        return extras

    def _measure(self, grads: list[Any], positions: list[int]) -> float:
        by_device: dict[torch.device, list[Tensor | Rows]] = {}
        for position in positions:
            by_device.setdefault(self._params[position].device, []).append(grads[position])
        backend, threads = self._settings.backend, self._extras.threads
        return sum(
            squared_norm(own, backend=backend, threads=threads) for own in by_device.values()
        )

    def _bind(
        self, grads: list[Any], state: TorchState, extras: Extras
    ) -> list[Callable[[], StepInfo]] | None:
        if self._idle and any(grads[position] is not None for position in self._idle):
            return None
        steps, several = [], len(self._batches) > 1
        for batch in self._batches.values():
            step = batch.bind(grads, state, extras, validate_now=several)
            if step is None:
                return None
            steps.append(step)
        return steps

    @torch.no_grad()
    def _fit(self, param_groups: TorchGroups, state: TorchState) -> None:
        """As in torch, a parameter gets its state with its first gradient."""
        self._fitted, self._idle = False, []
        numbered = (param for group in self._ids() or param_groups for param in group["params"])
        ids = {param: number for number, param in enumerate(numbered)}
        numbers = [number for number, size in enumerate(self._sizes) for _ in range(size)]
        members: dict[torch.device, list[Member]] = {}
        for position, (param, label) in enumerate(
            zip(self._params, labels_of(param_groups), strict=True)
        ):
            if param.grad is None and not state.get(param):
                self._idle.append(position)
            else:
                group = self._groups.groups[numbers[position]]
                options = self._groups.options[numbers[position]]
                member = Member(position, param, label, ids[param], group, options)
                members.setdefault(param.device, []).append(member)

        batches = {device: Batch(own, state, self._settings) for device, own in members.items()}
        earlier, self._batches, self._fitted = self._batches, batches, True
        for device, batch in earlier.items():
            if device in batches:
                batches[device].dispatcher.succeed(batch.dispatcher)
            else:
                batch.dispatcher.settle()


def _run_all(steps: list[Callable[[], StepInfo]]) -> StepInfo | None:
    """A bad gradient on one device does not leave the others a step behind."""
    info, errors = None, []
    for step in steps:
        try:
            info = step()
        except NonFiniteGradientError as error:
            errors.append(error)
    if errors:
        raise errors[0]
    return info
