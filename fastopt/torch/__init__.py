"""Drop-in replacements for torch.optim's optimizers. See docs/torch.md."""

from .optimizer import Optimizer
from .optimizers import (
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

__all__ = [
    "SGD", "AdaDec", "Adadelta", "Adagrad", "Adam", "AdamW", "Adamax", "Lion", "NAdam", "Optimizer",
    "RAdam", "RMSprop",
]  # fmt: skip
