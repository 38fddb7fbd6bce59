"""Fast, verified gradient-descent update kernels."""

from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

from . import rules, schedules
from .arrays.gradients import Masked, Outer, Rows
from .backends import available_backends
from .dispatch.ledger import StepInfo
from .dispatch.norms import squared_norm
from .errors import BackendUnavailableError, NonFiniteGradientError, VerificationError
from .optim import classes
from .optim.classes import *  # noqa: F403  (Optimizer, and a class for each rule)
from .optim.functional import update

if TYPE_CHECKING:
    from .state.folder import mapped
    from .training.history import History
    from .training.loop import fit

__version__ = "0.1.0"
__all__ = [
    "BackendUnavailableError", "History", "Masked", "NonFiniteGradientError", "Outer", "Rows",
    "StepInfo", "VerificationError", "available_backends", "fit", "get_include", "mapped", "rules",
    "schedules", "squared_norm", "update",
]  # fmt: skip
__all__ += classes.__all__


def get_include() -> str:
    """The folder that holds fastopt.h."""
    return str(Path(__file__).with_name("include"))


def __getattr__(name: str) -> Any:
    # These import torch, mpi4py, Numba, tqdm and hashlib, which `import fastopt` must not.
    if name == "mapped":
        return import_module(".state.folder", __name__).mapped
    if name in ("fit", "History"):
        return getattr(import_module(".training.loop", __name__), name)
    if name in ("torch", "mpi", "jit"):
        return import_module(f".{name}", __name__)
    raise AttributeError(f"module 'fastopt' has no attribute {name!r}")
