"""`optimizer.state[param]`: the engine's arrays as torch tensors, under torch's names.

int8 state goes by `<name>_codes`, so that torch's optimizers cannot mistake it for values.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from fastopt.arrays import views
from fastopt.arrays.memory import Array
from fastopt.formats.dtypes import INT8_CODES
from fastopt.formats.int8 import block_count, scale_name
from fastopt.optim.groups import GroupOptions
from fastopt.rules import Rule
from fastopt.state.counters import CLOCK, STEP, Counters, clock_of, place_of
from fastopt.state.holder import Holder
from fastopt.state.layout import FACTORS, FROM_WEIGHTS, ArraySpec

from . import sharding, tensors

_COUNTER_DTYPES = (torch.float32, torch.float64)


def codes_key(name: str) -> str:
    return f"{name}_codes"


class _Int8State(dict[str, Any]):
    def __missing__(self, key: str) -> Any:
        if codes_key(key) not in self:
            raise KeyError(key)
        raise KeyError(
            f"{key} is kept as int8 codes, which cannot be sliced or edited in place. Assign a "
            "tensor of values to it, read portable_state_dict(), or use another state_dtype"
        )


def new_state(group: Mapping[str, Any]) -> dict[str, Any]:
    return _Int8State() if group.get("state_dtype") == "int8" else {}


def starting_at(options: GroupOptions, rate: float) -> GroupOptions:
    """For a holder that may make fresh state. torch takes Rprop's `step_size` and ASGD's `eta` at
    face value, so they must hold the rate even before a step has written them."""
    return options._replace(rule=options.rule.starting_at(rate))


def refuse_complex(param: Tensor, rule: Rule) -> None:
    """Complex weights pass for real ones with one more axis, which would make other matrices."""
    if param.is_complex() and (rule.orthogonalises or rule.for_shape((1, 1)).is_factored):
        raise TypeError(f"{rule.name} cannot take {param.dtype} parameters")


class TensorHolder(Holder):
    def __init__(self, param: Tensor, state: dict[str, Any], label: str, options: GroupOptions):
        refuse_complex(param, options.rule)
        sharding.require_usable_cuts(param, options.rule.for_shape(param.shape), label)
        super().__init__(
            state, tensors.weights_of(param, label), label, options.rule, options.storage
        )
        self._param, self._blocks = param, block_count(self.weights.size)
        self.counter_keys = ("step", *self.rule.carried)
        self._tensors: dict[str, Tensor] = {}  # by name: as found, and then as made
        self._our_keys = {"block_order", "history", *FACTORS, *FROM_WEIGHTS}
        for name, *_ in self.rule.declared_states:
            self._our_keys |= {name, codes_key(name), scale_name(name)}

    def read(self, state: Mapping[str, Any]) -> dict[str, Any]:
        """What `check` takes, from a dict under torch's names."""
        given = {key: value for key, value in state.items() if value is not None}
        found = {key: given[key] for key in self.counter_keys if key in given}
        if "block_order" in given:
            found["block_order"] = tensors.unpacked_order(given.pop("block_order"), len(self.order))
        for key in self._our_keys.intersection(given):
            name = key.removesuffix(codes_key(""))
            if name == key or name not in given:  # values beside codes are the caller's edit
                found[name] = views.readable(
                    self._local(name, key, given[key]), self._label_of(key)
                )
        return found

    def foreign_items(self, state: Mapping[str, Any]) -> dict[str, Any]:
        return {key: value for key, value in state.items() if key not in self._our_keys}

    def _label_of(self, key: str) -> str:
        return f"{key} of {self.label}"

    def _local(self, name: str, key: str, value: Any) -> Tensor:
        if not isinstance(value, Tensor):
            raise TypeError(f"{self._label_of(key)} must be a tensor, not {type(value).__name__}")
        if name.endswith(scale_name("")) and isinstance(value, DTensor):
            sharding.require_same_shards(value, self._param, self._label_of(key))
        local = _unwrap(name, self._blocks, value.to_dense() if value.is_sparse else value)
        if name == "low_bits":
            local = tensors.low_bits_from(local, self.weights.shape, self._label_of(key))
        elif key != name:  # torch's own loading casts codes to the weights' dtype, which is exact
            local = local.to(torch.uint8)
        elif not local.is_floating_point():
            local = local.double()
        self._tensors[name] = value
        return local.detach()  # which keeps these values if `allocate` rebinds the tensor

    def may_start(self, name: str) -> bool:
        """torch's state dicts lack our own arrays, and a buffer that has not started."""
        late = [state.name for state in self.rule.states if state.restarts_count]
        return not self.loading or name in (*FROM_WEIGHTS, *late, *map(scale_name, late))

    def keeps(self, name: str, recoded: bool) -> bool:
        """A load shares no tensor with another optimizer. A step uses the caller's in place."""
        tensor, param = self._tensors[name], self._param
        if self.loading and tensor is not self.state.get(self.key_of(name)):
            return False
        local = None if tensor.is_sparse else tensors.plain(tensor)
        is_shared = local is not None and local.is_cpu and local.is_shared()
        if (
            local is not None
            and local.dtype == tensors.torch_dtype(self.layout[name].dtype)
            and self.fits(name)
            and not recoded
            and isinstance(tensor, DTensor) == isinstance(param, DTensor)
        ):
            return is_shared or tensor._is_view() or self.is_flat(name)
        if is_shared:
            raise ValueError(
                f"{self._label_of(name)} is in shared memory, so it must be updated in place: "
                f"for that it must be {self.layout[name].dtype} on {param.device}"
            )
        return False

    def allocate(self, name: str, spec: ArraySpec) -> Array:
        """As torch has it: complex for complex weights, and a DTensor for a DTensor."""
        param, is_scale = self._param, name.endswith(scale_name(""))
        tensor = tensors.zeros(spec, self.order, self.weights, param)
        per_row = any(x.name == name and x.per == "row" for x in self.rule.declared_states)
        if param.is_complex() and not (per_row or is_scale) and spec.dtype.itemsize > 2:
            tensor = torch.view_as_complex(tensor)
        if isinstance(param, DTensor) and is_scale:
            tensor = sharding.distribute_scales(tensor, param)
        elif isinstance(param, DTensor) and name in FACTORS:
            tensor = sharding.distribute_factor(tensor, param, name)
        elif isinstance(param, DTensor):
            tensor = sharding.distribute_state(tensor, param, int(name == "history"), per_row)
        old = None if self.loading else self.state.get(self.key_of(name))
        if (
            type(old) is type(tensor) is Tensor
            and old.device == tensor.device
            and not old.is_sparse
        ):
            old.data, tensor = tensor, old  # so that the caller's reference stays the state
        self._tensors[name] = tensor
        return views.writable(_unwrap(name, self._blocks, tensor), name)

    def store(self) -> None:
        new: dict[str, Any] = {self.key_of(name): self._tensors[name] for name in self.arrays}
        if any(spec.dtype == INT8_CODES for spec in self.layout.values()):
            new["block_order"] = tensors.packed_order(self.order)
        for key, value in {"step": self.step, **self.carried}.items():
            count: Any = None if self.loading else self.state.get(key)
            is_usable = type(count) is Tensor and count.dtype in _COUNTER_DTYPES and not count.ndim
            if not (is_usable and count.device in (tensors.CPU, self._param.device)):
                count = torch.tensor(value, dtype=torch.float64, device=tensors.CPU)
            elif count.item() != value:
                count.fill_(value)
            new = {key: count, **new}
        if self.loading:  # the live dict was only looked at
            self.state = {}
        for key in self._our_keys - new.keys():
            self.state.pop(key, None)
        self.state.update(new)

    def key_of(self, name: str) -> str:
        return codes_key(name) if self.layout[name].dtype == INT8_CODES else name

    def unwrapper(self, name: str) -> Callable[[Any], Any] | None:
        is_wrapped = tensors.is_wrapped(self._tensors[name])
        return partial(_unwrap, name, self._blocks) if is_wrapped else None


def _unwrap(name: str, blocks: int, value: Any) -> Any:
    """A tensor of the state as the kernels see it. The scales of a shard are padded."""
    if isinstance(value, DTensor) and name.endswith(scale_name("")):
        return tensors.plain(value).reshape(-1)[:blocks]
    return tensors.plain(value) if isinstance(value, Tensor) else value


def _holds_counters(counts: Tensor | None, holders: Sequence[Any], like: Tensor) -> bool:
    """Whether each holder's counters are views of its row of `counts`."""
    form = like.shape, like.stride(), like.device, torch.float64
    if counts is None or (counts.shape, counts.stride(), counts.device, counts.dtype) != form:
        return False
    return all(
        holder.state[key].data_ptr() == own[place_of(holder, key) - STEP].data_ptr()
        for holder, own in zip(holders, counts, strict=True)
        for key in holder.counter_keys
    )


class DeviceCounters(Counters):
    """On a GPU the counts become views of one tensor there, so that the host need not wait."""

    def __init__(self, holders: Sequence[Any]) -> None:
        device = f"cuda:{holders[0].weights.memory.ordinal}"
        words = torch.zeros(len(holders), CLOCK.itemsize // 8, dtype=torch.int64, device=device)
        self.clocks = views.writable(words.view(-1), "the clocks").view(CLOCK)
        counts = holders[0].state["step"]._base
        if not _holds_counters(counts, holders, words):  # if it does, a CUDA graph may count there
            values = [(step, *carried) for step, carried in map(clock_of, holders)]
            counts = torch.tensor(values, dtype=torch.float64, device=device)
            for holder, own in zip(holders, counts, strict=True):
                for key in holder.counter_keys:
                    holder.state[key] = own[place_of(holder, key) - STEP]
        self._pairs = [(counts[:, 0], words[:, 0])]
        if any(holder.carried for holder in holders):
            self._pairs.append((counts[:, 1:], words.view(torch.float64)[:, 1:]))
        self._addresses = [
            x.state[key].data_ptr() for x in holders for key in x.state if key in x.counter_keys
        ]

    def load(self, scalars: list[Any]) -> bool:
        try:
            return list(map(Tensor.data_ptr, scalars)) == self._addresses
        except TypeError:
            return False

    def around[T](self, step: Callable[[], T]) -> T:
        for counts, field in self._pairs:
            field.copy_(counts)
        result = step()
        for counts, field in self._pairs:
            counts.copy_(field)
        return result
