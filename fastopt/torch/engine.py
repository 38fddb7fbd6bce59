"""The engine under torch's conventions: options in `param_groups`, state in `optimizer.state`."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import chain, compress
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor

from fastopt.arrays.memory import HOST, assign, memory_of
from fastopt.dispatch.ledger import StepInfo
from fastopt.dispatch.plans import Call
from fastopt.optim.batch import Member
from fastopt.optim.engine import Engine
from fastopt.optim.groups import STORAGE_KEYS, GroupOptions, ParamGroups, parse_group
from fastopt.optim.settings import OPTIONS, Settings
from fastopt.rules import Rule
from fastopt.rules.builtin import SparseAdam
from fastopt.state.counters import Counters
from fastopt.state.holder import Holder
from fastopt.system.extension import grads_of, same_items, values_of
from fastopt.system.interrupts import uninterrupted

from . import openmp, sharding, tensors, wholes
from .state import DeviceCounters, TensorHolder, codes_key, new_state, starting_at

TorchGroups = list[dict[str, Any]]
TorchState = dict[Tensor, dict[str, Any]]

_WHOLE_OPTIONS = set(OPTIONS) - set(STORAGE_KEYS)
_params_of = itemgetter("params")


def labels_of(param_groups: TorchGroups) -> Iterator[str]:
    for number, group in enumerate(param_groups):
        if len(group.get("param_names", ())) == len(group["params"]):
            yield from group.get("param_names", ())
        else:
            yield from (f"parameter {i} of group {number}" for i in range(len(group["params"])))


def check_group(group: Mapping[str, Any], settings: Settings) -> None:
    """Other keys than ours are allowed: schedulers and callers keep their own in a group."""
    if group.get("differentiable"):
        raise ValueError("differentiable=True is not supported: autograd cannot see inside kernels")
    misplaced = [name for name in ("offload", "apply_lr_scale") if name in group]
    misplaced += [x for x in _WHOLE_OPTIONS.intersection(group) if group[x] != getattr(settings, x)]
    if misplaced:
        raise ValueError(f"{misplaced[0]} holds for the whole optimizer, and not for one group")
    if callable(group.get("lr")):
        raise TypeError("lr must be a number or a tensor: use torch.optim.lr_scheduler.LambdaLR")


class _OpenGroups(ParamGroups):
    def check_keys(self, number: int, entry: Mapping[str, Any]) -> None:
        check_group(entry, self.settings)


class TorchEngine(Engine):
    """Callers edit the groups and the state freely, so each step checks what is kept here.

    As in torch, a parameter is idle, and has no state, until its first gradient.
    """

    def __init__(
        self, rule: Rule, settings: Settings, partition: Any, all_groups: Callable[[], Any]
    ) -> None:
        """`partition` is a process group in which each rank has other parameters. `all_groups`
        then gives the groups of all ranks if it can, whose order numbers the parameters."""
        super().__init__(ParamGroups([], rule, settings), settings)
        self._given, self._partition, self._all_groups = settings, partition, all_groups
        self._lists: list[list[Tensor]] = []  # each group's parameters, as last seen
        self._norm: sharding.SharedNorm | None = None
        self._threads: tuple[Any, ...] = ()
        self._state_keys: list[Any] = []
        self.active: list[Tensor] = []
        self._idle: list[Tensor] = []
        # By parameter and name: arrays that are only a copy of the weights so far, with versions.
        self._unstarted: dict[tuple[Tensor, str], tuple[Tensor, int]] = {}
        self.applies_lr_scale = False
        self.is_under_deepspeed = False  # known from the first step on
        self.in_backward: Any = None  # the `BackwardStepper`, under `step_in_backward`
        self.accumulates = False  # inside `accumulating`

    def step_on(
        self, groups: TorchGroups, state: TorchState, scale: Any, found_inf: Any
    ) -> StepInfo | None:
        """A GradScaler gives `scale`, and vetoes the step if it has `found_inf`."""
        vetoed = bool(found_inf)
        if vetoed and self._partition is None:
            return None
        call, total = self.call(groups, state), None
        self.follow_threads()
        norm = self._norm = self._norm or self._shared_norm()
        if self._is_wrapped or norm.spans_ranks:
            self.follow_edits()
            call = self.tidy(call)
        if norm.spans_ranks:  # always, so that a bad gradient stops all ranks or none
            square = 1.0 if scale is None else float(scale) ** 2  # which may differ between ranks
            total = norm.total(self.active, call[1], lambda x: self.measure(x) / square, vetoed)
            if total is None:
                sharding.report_overflow()
                return None
            total *= square
        if not self.active:
            self.follow_edits()
            return None
        return self.step(call, self.extras(scale, False, total))

    def follow_threads(self) -> None:
        if (threads := (torch.get_num_threads(), openmp.runtime)) != self._threads:
            most = min(self._given.threads or threads[0], threads[0])
            policy = self._given.on_nonfinite or "raise"  # a GradScaler has looked already
            self.configure(replace(self._given, threads=most, on_nonfinite=policy), threads[1])
            self._threads = threads

    def fit(self, call: Call) -> None:
        copies = [
            ("ema", *(x.name for x in options.rule.states if x.initial == "weights"))
            for options in self.groups.options
        ]
        new = [
            (param, own, name)
            for param, own, number in zip(self.active, call[3], self._numbers, strict=True)
            for name in copies[number]
            if name not in own
        ]
        super().fit(call)
        for param, own, name in new:
            if name in own and not own[name].is_inference():  # which have no version
                self._unstarted[param, name] = own[name], own[name]._version

    def adopt(self, members: list[Member], steps_taken: int | None, copy: Any = assign) -> None:
        if self.in_backward and self.in_backward.tally:  # an earlier bucket has counted this step
            steps_taken = self.steps_taken()
        super().adopt(members, steps_taken, copy)
        if self._is_wrapped:
            params = {x.id: param for x, param in zip(members, self.active, strict=True)}
            for batch in self.batches.values():
                wholes.join_shards(batch.dispatcher, params)

    @torch.no_grad()
    def follow_weights(self, state: TorchState) -> None:
        """Until a step is applied an average follows the weights, which may yet be loaded."""
        for (param, name), (average, version) in list(self._unstarted.items()):
            own = state.get(param, {})
            is_untouched = own.get(name) is average and average._version == version
            if is_untouched and not own.get("step") and average.shape == param.shape:
                self._unstarted[param, name] = average.copy_(param), average._version
            else:
                del self._unstarted[param, name]

    def _shared_norm(self) -> sharding.SharedNorm:
        params, settings = list(chain(*self._lists)), self._given
        needs_norm = settings.max_grad_norm is not None or settings.on_nonfinite == "skip"
        deepspeed = sharding.deepspeed_caller()
        self.is_under_deepspeed = deepspeed is not None
        for options, own in zip(self.groups.options, self._lists, strict=True):
            sharding.refuse_flat_shards(options.rule, own, self.is_under_deepspeed)
        partition = sharding.partition_for(params, self._partition, needs_norm, deepspeed)
        return sharding.SharedNorm(params, partition)

    def options_of(self, group: Mapping[str, Any]) -> GroupOptions:
        return parse_group(group, self.groups.rule, self._given)

    def start_all(self, groups: TorchGroups, state: TorchState) -> None:
        """Give every parameter its state now, and not with its first gradient."""
        for param in chain.from_iterable(map(_params_of, groups)):
            if not state.get(param):
                state[param] = {"step": 0}
        self._lists = []  # so that the next call looks for active parameters again
        call = self.call(groups, state)
        self.follow_edits()
        self.fit(call)

    def start_switched_on(self, groups: TorchGroups, state: TorchState) -> None:
        """If an option has switched an array on, start it now, so that a state dict has it."""
        for group in groups:
            rule = self.options_of(group).rule
            for param in filter(state.get, group["params"]):
                own, states = state[param], rule.for_shape(param.shape).states
                needed = {x.name for x in states if not x.restarts_count}  # torch starts the others
                if needed - {key.removesuffix(codes_key("")) for key in own}:
                    call = self.call(groups, state)
                    self.follow_edits()
                    return self.fit(call)

    def resident(self, groups: TorchGroups, state: TorchState) -> tuple[TorchGroups, TorchState]:
        """The groups and the state, with the tensors that kernels update as their parameters."""
        return groups, state

    def beside_state(self, param: Tensor) -> Tensor:
        """The weights, or a copy of them if their state is kept on another device."""
        return param

    def install(self, groups: TorchGroups, state: TorchState, loaded: TorchState) -> None:
        """End a load. `loaded` is by resident parameter, and the others are the optimizer's."""
        state.update(loaded)

    def call(self, groups: TorchGroups, state: TorchState) -> Call:
        """The arrays of the `active` parameters."""
        if self._unstarted:
            self.follow_weights(state)
        lists = [list(x) if type(x) is not list else x for x in map(_params_of, groups)]
        is_same = same_items(lists, self._lists)
        if not is_same:
            self.groups = _OpenGroups(groups, self.groups.rule, self._given)
            self.groups.applies_lr_scale = self.applies_lr_scale
            self._norm = None
        self.groups.entries = groups
        # Hashing a tensor is a Python call, so the state is looked up by position.
        states = values_of([state], self._state_keys) if is_same else None
        if states is None or (self._idle and any(x is not None for x in grads_of(self._idle))):
            with uninterrupted():
                self._lists = list(map(list, lists))
                self._find_active(state)
            states = list(dict.values(state))
        if self._places is not None:
            states = [states[place] for place in self._places]
        weights = list(map(tensors.plain, self.active)) if self._is_wrapped else self.active
        return weights, grads_of(self.active), [], states

    def _find_active(self, state: TorchState) -> None:
        self.unfit()
        params = list(chain(*self._lists))
        self._is_active = [x.grad is not None or bool(state.get(x)) for x in params]
        self.active = list(compress(params, self._is_active))
        self._idle = [x for x, active in zip(params, self._is_active, strict=True) if not active]
        numbers = (number for number, own in enumerate(self._lists) for _ in own)
        self._numbers = list(compress(numbers, self._is_active))  # of each active one's group
        self._is_wrapped = any(map(tensors.is_wrapped, self.active))
        for param, number in zip(self.active, self._numbers, strict=True):
            state.setdefault(param, new_state(self.groups.entries[number]))
        by_param = {param: place for place, param in enumerate(dict.keys(state))}
        places = [by_param[param] for param in self.active]
        self._places = None if places == list(range(len(state))) else places
        self._state_keys = list(dict.keys(state))

    def tidy(self, call: Call) -> Call:
        # In torch, SGD's momentum goes on moving the rows that a sparse gradient leaves out.
        dense = [any(x.restarts_count for x in own.rule.states) for own in self.groups.options]
        if any(type(own.rule) is SparseAdam for own in self.groups.options):
            self._require_sparse_rows(call[1])
        grads = [
            tensors.gradient_of(param, grad, lazy_rows=not dense[number])
            for param, grad, number in zip(self.active, call[1], self._numbers, strict=True)
        ]
        return call[0], grads, *call[2:]

    def _require_sparse_rows(self, grads: Sequence[Any]) -> None:
        """Made dense, such a gradient would move the elements that torch's SparseAdam leaves."""
        labels = compress(labels_of(self.groups.entries), self._is_active)
        for grad, number, label in zip(grads, self._numbers, labels, strict=True):
            is_sparse = isinstance(grad, Tensor) and grad.is_sparse and grad.sparse_dim() > 1
            if is_sparse and type(self.groups.options[number].rule) is SparseAdam:
                raise ValueError(
                    f"SparseAdam updates whole rows, but the gradient of {label} is sparse in "
                    f"{grad.sparse_dim()} axes: flatten the parameter, or use to_sparse(1)"
                )

    def members(self, call: Call) -> list[Member]:
        numbered = chain.from_iterable(map(_params_of, self._all_groups() or self.groups.entries))
        ids = {param: number for number, param in enumerate(numbered)}
        labels, members = compress(labels_of(self.groups.entries), self._is_active), []
        for param, state, label, number in zip(
            self.active, call[3], labels, self._numbers, strict=True
        ):
            group, options = self.groups.groups[number], self.groups.options[number]
            holder = TensorHolder(param, state, label, starting_at(options, group.lr))
            holder.check(holder.read(state))
            members.append(Member(holder, group, ids[param], sharding.offset_of(param)))
        return members

    def counters_for(self, holders: Sequence[Holder]) -> Counters:
        on_host = memory_of(holders[0].weights) is HOST
        return super().counters_for(holders) if on_host else DeviceCounters(holders)
