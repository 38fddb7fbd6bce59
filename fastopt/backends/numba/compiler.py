"""Compiles kernels to C functions, and keeps them on disk for the next process.

Numba's cache sees neither edits to callees in other files nor its own settings, and processes that
race on one index can file a kernel under another's key. So each kernel has an index of its own,
whose name says everything that its code depends on.
"""

import hashlib
import pickle
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from types import FunctionType
from typing import Any

import llvmlite
from numba import config, types
from numba.core.caching import FunctionCache
from numba.core.ccallback import CFunc
from numba.core.registry import cpu_target

from fastopt.backends.spans import CLOCK

_PACKAGE = Path(__file__).parents[2]
_SOURCES = "backends/**/*.py", "formats/*.py", "rules/*.py"
_SETTINGS = "OPT", "LOOP_VECTORIZE", "SLP_VECTORIZE", "BOUNDSCHECK"
TRIPLE, PROCESSOR, FEATURES = cpu_target.target_context.codegen().magic_tuple()


def digest(*facts: Any) -> str:
    """Of the sources that kernels are made from, and whatever else their code depends on."""
    texts = [path.read_bytes() for pattern in _SOURCES for path in sorted(_PACKAGE.glob(pattern))]
    return hashlib.sha256(repr((texts, CLOCK, llvmlite.__version__, facts)).encode()).hexdigest()


DIGEST = digest(TRIPLE, PROCESSOR, FEATURES, [getattr(config, x) for x in _SETTINGS])[:16]

# By name. Holding them also keeps their code mapped.
compiled: dict[str, Any] = {}


class _Cache(FunctionCache):
    def _index_key(self, sig: Any, codegen: Any) -> Any:
        return ()  # Numba's key pickles the closure, which differs between equal processes

    def load_overload(self, sig: Any, target_context: Any) -> Any:
        try:
            return super().load_overload(sig, target_context)
        except (OSError, EOFError, pickle.UnpicklingError):  # a damaged file costs a compilation
            with suppress(OSError):
                self.flush()
            return None

    def save_overload(self, sig: Any, data: Any) -> None:
        with suppress(OSError, EOFError, pickle.UnpicklingError):  # and so does a full disk
            super().save_overload(sig, data)


def kernel(function: Callable[..., int], *variant: Any) -> Any:
    """A cfunc from int64 arguments to an int64. `variant` tells `function`'s closures apart."""
    name = "_".join(map(str, (function.__name__, *variant)))
    if name not in compiled:
        code = function.__code__
        named = FunctionType(code, function.__globals__, closure=function.__closure__)
        named.__qualname__ = f"{name}_{DIGEST}"
        signature = (types.int64,) * code.co_argcount, types.int64
        result: Any = CFunc(named, signature, {}, {"error_model": "numpy", "_nrt": False})
        with suppress(RuntimeError):  # no folder is writable
            result._cache = _Cache(named)
        result.compile()
        compiled.setdefault(name, result)
    return compiled[name]
