"""`offload=True`: parameters on a GPU, stepped by the host's kernels on twins that stay there.

A step goes in buckets of whole tensors. While the host updates one, the gradients of later ones
come down and the weights of earlier ones go up.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from fastopt.arrays.overlap import Operand, refuse_overlap
from fastopt.backends.spans import Extras
from fastopt.dispatch.plans import Call
from fastopt.optim.settings import Settings
from fastopt.optim.tally import Tally
from fastopt.rules import Rule
from fastopt.system.interrupts import uninterrupted

from . import sharding, tensors
from .engine import TorchEngine, TorchGroups, TorchState, labels_of
from .link import HostBuffer, Link
from .state import new_state

FEWEST_BUCKETS, LEAST_BUCKET_BYTES = 8, 4 << 20


def is_remote(param: Tensor) -> bool:
    return param.is_cuda


def _form(param: Tensor) -> tuple[Any, ...]:
    return param.shape, param.stride(), param.dtype, param.device


class _Twin:
    """A parameter's weights and gradient on the host."""

    def __init__(self, param: Tensor, label: str) -> None:
        if isinstance(param, DTensor) or sharding.is_under_fsdp1(param):
            raise ValueError(f"{label} is sharded, so in the place of offload=True use FSDP's own")
        tensors.weights_of(param, label)  # which refuses what no step could update
        self.param, self._label, self.form = param, label, _form(param)
        self._weights = HostBuffer(param, param.dtype)
        self._grad: HostBuffer | None = None
        self.host: Any = self._weights.tensor
        self.host.grad_dtype = None  # any
        self.fingerprint: int | None = None  # of the device's weights, when the host's were equal

    def operand(self) -> Operand:
        return Operand(0, "weights", self._label, tensors.weights_of(self.param, self._label), True)

    def prepare(self, link: Link) -> None:
        """Give the host a gradient like the device's. A dense one is filled during the step."""
        link.pin(self._weights)
        grad = self.param.grad
        if grad is None or grad.is_sparse:
            self.host.grad = None if grad is None else grad.detach().cpu()
            return
        if self._grad is None or self._grad.tensor.dtype != grad.dtype:
            self._grad = HostBuffer(self.param, grad.dtype)
            link.pin(self._grad)
        self.host.grad = self._grad.tensor


def buckets_of(sizes: dict[int, int]) -> list[list[int]]:
    """The keys of `sizes`, in buckets that grow towards the middle. The host is idle while the
    first comes down and the last goes up, but every bucket costs it time."""
    rising, total = sorted(sizes, key=sizes.__getitem__), sum(sizes.values())
    buckets: list[list[int]] = [[]]
    before = filled = 0  # bytes in the earlier buckets, and in this one
    for key in rising[::2] + rising[1::2][::-1]:
        after = total - before - filled - sizes[key]
        most = max(min(before, after, total // FEWEST_BUCKETS), LEAST_BUCKET_BYTES)
        if filled and filled + sizes[key] > most:
            buckets, before, filled = [*buckets, []], before + filled, 0
        buckets[-1].append(key)
        filled += sizes[key]
    return buckets


def _with_twins(groups: Any, twins: dict[Tensor, _Twin]) -> Any:
    return groups and [
        {**group, "params": [twins[x].host if x in twins else x for x in group["params"]]}
        for group in groups
    ]


class OffloadEngine(TorchEngine):
    """Its base class sees only the twins. Parameters that are on the host anyway have none."""

    def __init__(
        self, rule: Rule, settings: Settings, partition: Any, all_groups: Callable[[], Any]
    ) -> None:
        twins: dict[Tensor, _Twin] = {}
        super().__init__(rule, settings, partition, lambda: _with_twins(all_groups(), twins))
        self._twins = twins  # by parameter
        self._in_use: dict[int, _Twin] = {}  # those with a gradient or state, by their host's id
        self._params: list[Tensor] = []
        self._link: Any = None
        self._device: torch.device | None = None

    def resident(self, groups: TorchGroups, state: TorchState) -> tuple[TorchGroups, TorchState]:
        twins, params = {}, [param for group in groups for param in group["params"]]
        for param, label in zip(params, labels_of(groups), strict=True):
            if is_remote(param):
                twin = self._twins.get(param)
                is_known = twin is not None and twin.form == _form(param)
                twins[param] = twin if twin and is_known else _Twin(param, label)
        if len(devices := {param.device for param in twins}) > 1:
            raise ValueError(f"offload=True takes the parameters of one GPU, not {len(devices)}")
        if devices and self._device not in devices:
            self._link, self._device = Link(*devices), next(iter(devices))
        self._twins.clear()
        self._twins.update(twins)
        on_host = {twins[x].host if x in twins else x: own for x, own in state.items()}
        return _with_twins(groups, twins), on_host

    def beside_state(self, param: Tensor) -> Tensor:
        return param.detach().to(tensors.CPU, copy=True) if is_remote(param) else param

    def install(self, groups: TorchGroups, state: TorchState, loaded: TorchState) -> None:
        params = {twin.host: param for param, twin in self._twins.items()}
        state.update({params.get(key, key): own for key, own in loaded.items()})

    def call(self, groups: TorchGroups, state: TorchState) -> Call:
        self._params = [param for group in groups for param in group["params"]]
        for group in groups:
            for param in group["params"]:
                if param.grad is not None and param not in state:
                    state[param] = new_state(group)
        on_host, self._in_use = self.resident(groups, state), {}
        for param, twin in self._twins.items():
            if param.grad is not None or state.get(param):
                twin.prepare(self._link)
                self._in_use[id(twin.host)] = twin
            else:
                twin.host.grad = None
        if self._in_use:
            self._follow_device(list(self._in_use.values()))
        return super().call(*on_host)

    def _follow_device(self, twins: list[_Twin]) -> None:
        """Fetch the weights that the host has never seen, or that someone else has written."""
        found = self._link.fingerprints([twin.param for twin in twins])
        if stale := [twin for twin, x in zip(twins, found, strict=True) if twin.fingerprint != x]:
            refuse_overlap(twin.operand() for twin in twins)  # which their twins would hide
            with self._link.open():
                self._link.download([twin.host for twin in stale], [twin.param for twin in stale])
        for twin, fingerprint in zip(twins, found, strict=True):
            twin.fingerprint = fingerprint

    def measure(self, grads: Sequence[Any]) -> float:
        """Where the gradients arose, so that the first bucket need not wait for the last's."""
        return super().measure([tensors.gradient_of(x, x.grad, True) for x in self._params])

    def step(self, call: Call, extras: Extras) -> Any:
        twins = {
            place: twin
            for place, host in enumerate(self.active)
            if (twin := self._in_use.get(id(host))) and host.grad is not None
        }
        if not twins:
            return super().step(call, extras)
        if extras.needs_norm and extras.squared_norm is None:
            extras = extras._replace(squared_norm=self.measure(call[1]))
        tally = Tally(extras)
        with uninterrupted():
            for twin in twins.values():
                twin.fingerprint = None  # so that if this step fails, the device's weights hold
            with self._link.open():
                self._step_in_buckets(call, tally, twins)
            found = self._link.fingerprints([twin.param for twin in twins.values()])
            for twin, fingerprint in zip(twins.values(), found, strict=True):
                twin.fingerprint = fingerprint
        tally.raise_if_bad()
        return tally.info

    def _step_in_buckets(self, call: Call, tally: Tally, twins: dict[int, _Twin]) -> None:
        """`twins` are by their place in the call."""
        link, (weights, grads, *rest) = self._link, call
        buckets = buckets_of({i: x.nbytes for i, x in enumerate(weights) if grads[i] is not None})
        moved = [[twins[i] for i in bucket if i in twins] for bucket in buckets]
        arrivals = []
        for own in moved:
            dense = [twin for twin in own if not twin.host.grad.is_sparse]
            targets, sources = [x.host.grad for x in dense], [x.param.grad for x in dense]
            arrivals.append(link.download(targets, sources))
        for bucket, own, wait in zip(buckets, moved, arrivals, strict=True):
            present: list[Any] = [None] * len(grads)
            for place in bucket:
                present[place] = grads[place]
            wait()
            tally.run(super().step, (weights, present, *rest))
            link.upload([twin.param for twin in own], [twin.host for twin in own])
