"""Fast, verified gradient-descent update kernels."""

from importlib import import_module
from pathlib import Path
from typing import Any

from . import rules, schedules
from .backends import available_backends
from .dispatch import StepInfo
from .errors import BackendUnavailableError, NonFiniteGradientError, VerificationError
from .functional import update
from .norms import squared_norm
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
from .rows import Rows

__version__ = "0.1.0"
__all__ = [
    "SGD", "AdaDec", "Adadelta", "Adagrad", "Adam", "AdamW", "Adamax", "BackendUnavailableError",
    "Lion", "NAdam", "NonFiniteGradientError", "Optimizer", "RAdam", "RMSprop", "Rows", "StepInfo",
    "VerificationError", "available_backends", "get_include", "rules", "schedules", "squared_norm",
    "update",
]  # fmt: skip


def get_include() -> str:
    """The folder that holds fastopt.h."""
    return str(Path(__file__).with_name("include"))


def __getattr__(name: str) -> Any:
    # These import torch, mpi4py and Numba, which `import fastopt` must not.
    if name in ("torch", "mpi", "jit"):
        return import_module(f".{name}", __name__)
    raise AttributeError(f"module 'fastopt' has no attribute {name!r}")
