"""Drop-in replacements for torch.optim's optimizers. See docs/torch.md."""

from .classes import (
    SGD,
    AdaDec,
    Adadelta,
    Adagrad,
    Adam,
    Adamax,
    AdamW,
    Lion,
    NAdam,
    RAdam,
    RMSprop,
)
from .optimizer import Optimizer

__all__ = [
    "SGD", "AdaDec", "Adadelta", "Adagrad", "Adam", "AdamW", "Adamax", "Lion", "NAdam", "Optimizer",
    "RAdam", "RMSprop",
]  # fmt: skip
