"""Fast, verified gradient-descent update kernels."""

from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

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

if TYPE_CHECKING:
    from .history import History
    from .training import fit

__version__ = "0.1.0"
__all__ = [
    "SGD", "AdaDec", "Adadelta", "Adagrad", "Adam", "AdamW", "Adamax", "BackendUnavailableError",
    "History", "Lion", "NAdam", "NonFiniteGradientError", "Optimizer", "RAdam", "RMSprop", "Rows",
    "StepInfo", "VerificationError", "available_backends", "fit", "get_include", "rules",
    "schedules", "squared_norm", "update",
]  # fmt: skip


def get_include() -> str:
    """The folder that holds fastopt.h."""
    return str(Path(__file__).with_name("include"))


def __getattr__(name: str) -> Any:
    # These import torch, mpi4py, Numba and tqdm, which `import fastopt` must not.
    if name in ("fit", "History"):
        return getattr(import_module(".training", __name__), name)
    if name in ("torch", "mpi", "jit"):
        return import_module(f".{name}", __name__)
    raise AttributeError(f"module 'fastopt' has no attribute {name!r}")
