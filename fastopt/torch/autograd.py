"""Follows a backward pass from inside its hooks."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fastopt import backends


def is_in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


class Ending:
    """Calls `on_end` when the backward pass that is running ends, unless the pass raises.

    Only the pass holds this object, so a weak reference to it dies with the pass either way. The
    exception is just after a reentrant checkpoint, when a hook in the graph holds it until the next
    node runs. `cancel` removes that hook.
    """

    def __init__(self, on_end: Callable[[], None]) -> None:
        self._on_end = on_end
        self._hook: Any = None
        self._queue()

    def cancel(self) -> None:
        if self._hook:
            self._hook.remove()

    def _queue(self, *_: Any) -> None:
        self.cancel()
        torch.autograd.Variable._execution_engine.queue_callback(self._arrive)

    def _arrive(self) -> None:
        # A reentrant checkpoint runs a pass of its own inside one node of the caller's pass.
        outer = torch._C._current_autograd_node()
        edges = outer.next_functions if outer else ()
        if following := next((node for node, _ in edges if node), None):
            self._hook = following.register_prehook(self._queue)
        else:
            self._on_end()


def _storage_users(tensor: Tensor) -> int:
    storage = tensor.untyped_storage()
    return torch._C._storage_Use_Count(storage._cdata)


_ALONE = _storage_users(torch.empty(1, device="cpu"))


def has_alias(param: Tensor) -> bool:
    """Whether another tensor shares its memory, as one that a graph has saved may."""
    return _storage_users(param) > _ALONE


class Streams:
    """The CUDA streams on which gradients have arrived. A step runs on the current one."""

    def __init__(self) -> None:
        self._seen: set[tuple[int, int]] = set()

    def note(self, device: int) -> None:
        self._seen.add((device, backends.load("cuda").torch_stream(device)))

    def wait_for_others(self) -> None:
        for device, stream in self._seen:
            if stream != backends.load("cuda").torch_stream(device):
                torch.cuda.synchronize(device)
