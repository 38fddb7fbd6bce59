"""Finds backends by name. Each is a module with a `Plan` class and a `describe()` function, whose
import raises ImportError where it cannot run."""

import os
from functools import cache
from importlib import import_module
from types import ModuleType

from fastopt import validation
from fastopt.arrays import views
from fastopt.arrays.memory import HOST, Memory
from fastopt.errors import BackendUnavailableError

_MODULES = {"c": ".c", "numba": ".numba.cpu", "cuda": ".cuda.backend", "numpy": ".reference.plan"}
NAMES = tuple(_MODULES)


@cache
def _import(name: str) -> ModuleType | str:
    try:
        return import_module(_MODULES[name], __name__)
    except ImportError as error:
        return str(error)


def load(name: str) -> ModuleType:
    module = _import(name)
    if isinstance(module, str):
        raise BackendUnavailableError(f"the {name} backend is unavailable: {module}")
    return module


views.adopt_device_array = lambda source: load("cuda").adopt(source)


def why_unavailable(name: str) -> str | None:
    module = _import(name)
    return module if isinstance(module, str) else None


def describe(name: str) -> str:
    module = _import(name)
    return f"unavailable: {module}" if isinstance(module, str) else module.describe()


def available_backends() -> list[str]:
    """The names of the backends that can run here."""
    return [name for name in NAMES if why_unavailable(name) is None]


def choose(requested: str, memory: Memory, in_c_library: bool = True) -> str:
    """The backend for arrays in `memory`. FASTOPT_BACKEND stands in for "auto" on the host."""
    if requested == "auto" and memory is not HOST:
        requested = "cuda"
    elif requested == "auto":
        preferred = os.environ.get("FASTOPT_BACKEND") or "auto"
        requested = validation.choice("FASTOPT_BACKEND", preferred, ("auto", *NAMES))
        if requested in ("auto", "cuda"):
            requested = "c" if in_c_library and why_unavailable("c") is None else "numba"
    load(requested)
    if (requested == "cuda") != (memory is not HOST):
        raise ValueError(f"the {requested} backend cannot update arrays on {memory}")
    if requested == "c" and not in_c_library:
        raise ValueError("the c backend has only the built-in rules: use backend='numba'")
    return requested
