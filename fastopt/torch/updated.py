"""Catches uses of a parameter that come too late, because backward has updated it already.

Autograd checks only the tensors that it saved. So from its update until `step`, a parameter is
marked: it belongs to a subclass that raises if a recomputation reads its weights, or if gradient
clipping looks for its gradient.
"""

import functools
import math
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

from torch import Tensor
from torch.utils._pytree import tree_leaves

from .autograd import is_in_backward
from .refusals import needs_all_gradients, scaler_refusal

_READ_NUMBERS = {"item", "tolist", "__bool__", "__float__", "__int__"}
NEEDED_AGAIN = (
    "step_in_backward has updated {} already, but this backward pass uses it again. A weight that "
    "a checkpoint shares with other parts of the model needs use_reentrant=False, and a checkpoint "
    "must not use it detached. A second backward must wait for step."
)


class _Updated:
    __slots__ = ()

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        params: list[Any] = [x for x in tree_leaves((args, kwargs)) if isinstance(x, _Updated)]
        with unmarked(params):
            result = function(*args, **kwargs or {})
        if is_in_backward() and _reads_values(function, result):
            raise RuntimeError(NEEDED_AGAIN.format(f"a weight of shape {tuple(params[0].shape)}"))
        return result

    @property
    def grad(self: Any) -> Tensor | None:
        _refuse_clipping_and_scaling(sys._getframe(1))
        with unmarked([self]):
            return self.grad

    @grad.setter
    def grad(self: Any, grad: Tensor | None) -> None:
        with unmarked([self]):
            self.grad = grad

    @grad.deleter
    def grad(self: Any) -> None:
        self.grad = None

    def __deepcopy__(self: Any, memo: dict[int, Any]) -> Any:
        with unmarked([self]):
            return self.__deepcopy__(memo)

    def __reduce_ex__(self: Any, protocol: Any) -> Any:
        with unmarked([self]):
            return self.__reduce_ex__(protocol)


def _reads_values(function: Callable[..., Any], result: Any) -> bool:
    """Whether a call read the weights, and not just their shape, dtype or the like."""
    is_number = getattr(function, "__name__", None) in _READ_NUMBERS
    return is_number or any(isinstance(x, Tensor) for x in tree_leaves(result))


def _refuse_clipping_and_scaling(caller: FrameType) -> None:
    if caller.f_globals.get("__name__") == "torch.amp.grad_scaler":
        raise RuntimeError(f"{scaler_refusal()} This step has applied scaled gradients.")
    while caller.f_code.co_name in ("<listcomp>", "<genexpr>") and caller.f_back:
        caller = caller.f_back
    # By name, since Accelerate has its own function. With no bound, trainers only log the norm.
    name = caller.f_code.co_name.lstrip("_")
    if name.startswith("clip_grad") and caller.f_locals.get("max_norm") != math.inf:
        advice = (
            "It would clip nothing, and this step has been applied unclipped. Turn it off: "
            "max_grad_norm=0 in transformers, gradient_clip_val=None in Lightning. "
        )
        raise RuntimeError(needs_all_gradients("Gradient clipping", advice))


@functools.cache
def _marked_type(kind: type) -> type:
    return type(kind.__name__, (_Updated, kind), {"__slots__": (), "unmarked_type": kind})


def mark(params: Iterable[Tensor]) -> None:
    for param in params:
        if not isinstance(param, _Updated):
            param.__class__ = _marked_type(type(param))


def unmark(params: Iterable[Any]) -> None:
    for param in params:
        param.__class__ = getattr(type(param), "unmarked_type", type(param))


@contextmanager
def unmarked(params: list[Any]) -> Iterator[None]:
    unmark(params)
    try:
        yield
    finally:
        mark(params)
