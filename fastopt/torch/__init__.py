"""Drop-in replacements for torch.optim's optimizers. See docs/torch.md."""

from . import classes
from .classes import *  # noqa: F403  (Optimizer, and a class for each rule)

__all__ = []
__all__ += classes.__all__
