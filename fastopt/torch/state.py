"""`optimizer.state[param]`: the core's arrays as torch tensors, under torch's names.

int8 state goes by `<name>_codes`, so that torch's optimizers cannot mistake it for values.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from fastopt import validation
from fastopt.arrays import views
from fastopt.arrays.layout import is_flat_in, order_for
from fastopt.formats import int8
from fastopt.formats.dtypes import BLOCK, FLOAT32, INT8_CODES
from fastopt.formats.int8 import scale_name
from fastopt.optim.groups import GroupOptions
from fastopt.rules import SGD
from fastopt.state.declaration import State
from fastopt.state.layout import ArraySpec, state_layout, walking_order

from . import sharding, tensors


def _codes_key(name: str) -> str:
    return f"{name}_codes"


def unwrap(key: str, tensor: Tensor, spec: ArraySpec) -> Tensor:
    """A tensor of the state as the kernels see it."""
    local = tensors.plain(tensor)
    padded = isinstance(tensor, DTensor) and key.endswith(scale_name(""))
    return local.reshape(-1)[: spec.shape[0]] if padded else local


def exported(param: Tensor, state: dict[str, Any]) -> dict[str, Any]:
    """State for a state dict, where low bits are pairs of bytes: gloo and NCCL carry no int16."""
    if "low_bits" not in state or state["low_bits"].dtype != torch.int16:
        return state
    pairs = tensors.plain(state["low_bits"]).unsqueeze(-1).view(torch.uint8)
    if isinstance(param, DTensor):
        pairs = sharding.distribute_state(pairs, param, planes=0, by_row=False)
    return {**state, "low_bits": pairs}


def _scalar(value: float) -> Tensor:
    return torch.tensor(value, dtype=torch.float64, device="cpu")


class StateForm:
    """The state that one parameter needs, as it is now and under its group's present options."""

    def __init__(self, param: Tensor, label: str, options: GroupOptions) -> None:
        self._param, self._label, self._rule = param, label, options.rule
        self.weights = tensors.weights_of(param, label)
        self.order = walking_order(options.rule, self.weights)
        self.layout = state_layout(options.rule, self.weights, options.storage)
        self.keys = [
            _codes_key(name) if spec.dtype == INT8_CODES else name
            for name, spec in self.layout.items()
        ]

    def require_complete(self, saved: Mapping[str, Any]) -> None:
        """Refuse another rule's state. A momentum buffer may be absent: torch starts it late."""
        for name, *_ in self._rule.states:
            if name != "momentum_buffer" and name not in saved and _codes_key(name) not in saved:
                raise ValueError(
                    f"the saved state of {self._label} lacks {self._rule.name}'s {name}"
                )

    def conform(self, given: Mapping[str, Any], owned: Mapping[str, Any]) -> dict[str, Any]:
        """`given`, which is not changed, with tensors converted or started afresh as need be.

        Only tensors that are in `owned` are kept as they are, so optimizers never share one.
        """
        state = {key: value for key, value in given.items() if value is not None}
        self._conform_counters(state)
        for name in ("low_bits", "ema", "history"):
            if name not in self.layout:  # it would be stale by the time it was wanted again
                state.pop(name, None)
        saved_order = tuple(state.pop("block_order", self.order))
        for declared in self._rule.states:
            self._conform_coding(state, declared, saved_order)
        for (name, spec), key in zip(self.layout.items(), self.keys, strict=True):
            state[key] = self._conform_tensor(key, spec, state.get(key), owned.get(key))
            if key != name:
                state["block_order"] = self.order
        return state

    def _conform_counters(self, state: dict[str, Any]) -> None:
        # torch's SGD counts no steps, but has a buffer once it has taken one.
        started = "momentum_buffer" in state or _codes_key("momentum_buffer") in state
        step = state.get("step", float(started))
        if isinstance(self._rule, SGD) and self._rule.momentum and not started:
            step = 0  # whenever a buffer starts, its first step is undamped
        state["step"] = _scalar(validation.amount(f"the step of {self._label}", step))
        if self._rule.keeps_product:
            product = state.get("mu_product", 1.0)
            state["mu_product"] = _scalar(
                validation.fraction(f"mu_product of {self._label}", product)
            )

    def _conform_coding(self, state: dict[str, Any], declared: State, order: Any) -> None:
        """Decode or encode one array, unless it is coded as wanted already."""
        name, signed, _, initial, *_ = declared
        codes, scale, wanted = _codes_key(name), scale_name(name), self.layout[name]
        coded = wanted.dtype == INT8_CODES
        if codes in state:
            if scale not in state or sorted(order) != sorted(self.order):
                raise ValueError(f"{codes} of {self._label} lacks its {scale} or block_order")
            blocks = ArraySpec((-(-self.weights.size // BLOCK),), FLOAT32)
            self._require_same_shards(scale, state[scale], blocks)
            if coded and order == self.order:
                return
            values = int8.decode_shaped(
                self._checked(codes, state.pop(codes), wanted).to("cpu", torch.uint8).numpy(),
                self._checked(scale, state.pop(scale), blocks).to("cpu", torch.float32).numpy(),
                signed,
                order,
            )
            state[name] = torch.from_numpy(values)
        if coded and (name in state or initial):
            values = np.broadcast_to(initial, wanted.shape)
            if name in state:
                values = self._checked(name, state.pop(name), wanted).cpu().double().numpy()
            encoded = int8.encode_shaped(values, signed, self.order)
            state[codes], state[scale] = map(torch.from_numpy, encoded)

    def _require_same_shards(self, key: str, scales: Any, spec: ArraySpec) -> None:
        if isinstance(self._param, DTensor) and isinstance(scales, DTensor):
            own = self._wrap(key, torch.zeros(spec.shape, device=self._param.device))
            if (scales.shape, scales.placements) != (own.shape, own.placements):  # type: ignore[attr-defined]
                raise ValueError(f"the int8 state of {self._label} was saved under other shards")

    def _checked(self, key: str, value: Any, spec: ArraySpec) -> Tensor:
        label = f"{key} of {self._label}"
        if not isinstance(value, Tensor):
            raise TypeError(f"{label} must be a tensor, not {type(value).__name__}")
        tensor = unwrap(key, value.to_dense() if value.is_sparse else value, spec)
        if key == "low_bits" and tensor.shape == (*spec.shape, 2):
            pairs = torch.empty(tensor.numel() // 2, dtype=torch.int16, device=tensor.device)
            pairs.view(torch.uint8).copy_(tensor.reshape(-1))
            tensor = pairs.view(spec.shape)
        if tensor.shape != spec.shape:
            raise ValueError(f"{label} has shape {tuple(tensor.shape)}, but needs {spec.shape}")
        return tensor

    def _conform_tensor(self, key: str, spec: ArraySpec, value: Any, owned: Any) -> Tensor:
        given = None if value is None else self._checked(key, value, spec)
        if given is not None and value is owned and self._is_usable(key, value, given, spec):
            return value
        tensor = tensors.zeros(spec, self.order, self.weights, self._param.device)
        initial = next((x.initial for x in self._rule.states if x.name == key), 0)
        if given is not None:
            tensor.copy_(given)
        elif key == "ema":
            tensor.copy_(tensors.plain(self._param))
        elif initial:
            tensor.fill_(initial)
        return self._wrap(key, tensor)

    def _is_usable(self, key: str, value: Tensor, local: Tensor, spec: ArraySpec) -> bool:
        return (
            not value.is_sparse
            and isinstance(value, DTensor) == isinstance(self._param, DTensor)
            and (self._param.is_complex() or not value.is_complex())
            and (local.device, local.dtype) == (self._param.device, tensors.torch_dtype(spec.dtype))
            and is_flat_in(views.writable(local, key), order_for(local.ndim, self.order))
        )

    def _wrap(self, key: str, tensor: Tensor) -> Tensor:
        """As torch has it: complex for complex weights, and a DTensor for a DTensor."""
        param = self._param
        if key.endswith(scale_name("")):
            sharded = isinstance(param, DTensor)
            return sharding.distribute_scales(tensor, param) if sharded else tensor  # type: ignore[arg-type]
        by_row = self._rule.walks_rows and key not in ("low_bits", "ema")
        if param.is_complex() and not by_row and tensor.dtype in (torch.float32, torch.float64):
            tensor = torch.view_as_complex(tensor)
        if isinstance(param, DTensor):
            return sharding.distribute_state(tensor, param, int(key == "history"), by_row)
        return tensor
