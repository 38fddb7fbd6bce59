"""What cannot go with `step_in_backward`, and can be known before any weight has moved."""

import functools
import weakref
from typing import Any

import torch
import torch.distributed as dist
from torch.utils._pytree import tree_leaves

from .autograd import Ending
from .engine import TorchEngine, TorchGroups
from .graphs import CapturableEngine
from .offload import OffloadEngine

_scaled_passes: weakref.WeakSet[Ending] = weakref.WeakSet()


def needs_all_gradients(subject: str, advice: str = "") -> str:
    return (
        f"{subject} needs all gradients at once, but step_in_backward applies and frees them while "
        f"backward runs. {advice}StableAdamW clips each tensor's update by itself, and "
        "max_grad_value each element of a gradient."
    )


def require_supported(engine: TorchEngine, groups: TorchGroups) -> None:
    for options in (vars(engine.settings), *groups):
        if options.get("max_grad_norm") is not None:
            raise ValueError(needs_all_gradients("max_grad_norm"))
        if options.get("on_nonfinite") == "skip":
            raise ValueError(needs_all_gradients("on_nonfinite='skip'"))
    if isinstance(engine, CapturableEngine | OffloadEngine):
        option = "offload" if isinstance(engine, OffloadEngine) else "capturable"
        raise ValueError(f"step_in_backward cannot go with {option}=True")
    # A parameter does not show that DDP has it, nor that its gradient is yet to be all-reduced.
    if dist.is_available() and dist.is_initialized():
        raise ValueError(
            "step_in_backward is refused under torch.distributed (DDP, FSDP, ZeRO and DeepSpeed), "
            "where it could apply a gradient before the ranks have averaged it: use ordinary steps"
        )


def scaler_refusal() -> str:
    return needs_all_gradients("A GradScaler", "bfloat16 needs no scaler. ")


def require_unscaled() -> None:
    """Call it inside a backward pass."""
    if _scaled_passes:
        raise RuntimeError(scaler_refusal())


@functools.cache
def watch_scalers() -> None:
    """Wrap `GradScaler.scale`, so that a backward pass shows whether its loss was scaled.

    A scaler first meets its optimizer after backward, which is too late to refuse it.
    """
    scale = torch.amp.GradScaler.scale

    def note(grad: torch.Tensor) -> None:
        _scaled_passes.add(Ending(lambda: None))

    @functools.wraps(scale)
    def watched_scale(self: Any, outputs: Any) -> Any:
        scaled = scale(self, outputs)
        for loss in tree_leaves(scaled) if self.is_enabled() else ():
            if getattr(loss, "requires_grad", False):
                loss.register_hook(note)
        return scaled

    torch.amp.GradScaler.scale = watched_scale  # type: ignore[method-assign]
