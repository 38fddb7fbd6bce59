"""Keeps a gradient hook on each of an optimizer's parameters, as those come and go."""

import weakref
from collections.abc import Callable, Iterable
from itertools import chain
from typing import Any

from torch import Tensor
from torch.nn.parameter import is_lazy

from fastopt.system.extension import same_items

from .engine import TorchGroups

_all_hooks: weakref.WeakSet["GradientHooks"] = weakref.WeakSet()


class GradientHooks:
    """A parameter may have the hook of only one optimizer, since that frees its gradient."""

    def __init__(self) -> None:
        self.params: list[Tensor] = []  # less those of a lazy module, until they have a size
        self._lists: list[list[Tensor]] = []  # each group's parameters, as last seen
        self._handles: dict[int, Any] = {}  # by parameter's id
        _all_hooks.add(self)

    def follow(self, groups: TorchGroups, on_gradient: Callable[[Tensor], None]) -> None:
        """Hook the parameters that are new in `groups`, and unhook those that have left."""
        lists = [list(group["params"]) for group in groups]
        if same_items(lists, self._lists):
            return
        params = {id(param): param for param in chain(*lists)}
        if any(x is not self and not params.keys().isdisjoint(x._handles) for x in _all_hooks):
            raise ValueError(
                "another optimizer applies and frees the gradients of some of these parameters "
                "during backward: remove the handle that its step_in_backward returned"
            )
        for key in self._handles.keys() - params.keys():
            self._handles.pop(key).remove()
        self.params = [param for param in params.values() if not is_lazy(param)]
        for param in self.params:
            if not self.covers(param) and _can_have_gradient(param):
                self._handles[id(param)] = _register(param, on_gradient)
        self._lists = lists if len(self.params) == len(params) else []  # look at lazy ones again

    def reattach(self, params: Iterable[Tensor]) -> None:
        """`torch.utils.swap_tensors`, which may convert a module, leaves a parameter's hooks listed
        but never called. Setting that list again tells autograd of them."""
        for param in filter(self.covers, params):
            param._post_accumulate_grad_hooks = param._post_accumulate_grad_hooks

    def covers(self, param: Tensor) -> bool:
        return id(param) in self._handles

    def runs_last(self, param: Tensor) -> bool:
        """Whether the caller's own hooks on this parameter all run before ours."""
        return next(reversed(param._post_accumulate_grad_hooks)) == self._handles[id(param)].id

    def remove(self) -> None:
        while self._handles:
            self._handles.popitem()[1].remove()


def _can_have_gradient(param: Tensor) -> bool:
    is_real_or_complex = param.is_floating_point() or param.is_complex()
    return is_real_or_complex and param.is_leaf and not param.is_inference()


def _register(param: Tensor, hook: Callable[[Tensor], None]) -> Any:
    """torch refuses a hook on a frozen parameter, but that may be trained later."""
    requires_grad = param.requires_grad
    handle = param.requires_grad_().register_post_accumulate_grad_hook(hook)
    param.requires_grad_(requires_grad)
    return handle
