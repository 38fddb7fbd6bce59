"""The CUDA backend: loops and reductions around the scalar code that the CPU's kernels use.

It is not called `cuda` because numba-cuda's import hook takes over any name with "numba.cuda" in it.
"""

try:
    from ....device.memory import DRIVER
except ModuleNotFoundError as error:
    raise ImportError("it needs numba-cuda: pip install 'fastopt[cuda]'") from error

try:
    DRIVER.start()
except RuntimeError as error:
    raise ImportError(f"no GPU is usable ({str(error).splitlines()[0]})") from error

from .plan import Plan
from .threads import require_compiler

require_compiler()

__all__ = ["Plan", "describe"]


def describe() -> str:
    return DRIVER.name_of(DRIVER.current_ordinal())
