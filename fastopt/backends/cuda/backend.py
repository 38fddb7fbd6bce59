"""What `backends.load("cuda")` gives. Importing it fails where there is no usable GPU."""

try:
    from .device.memory import DRIVER
except ModuleNotFoundError as error:
    raise ImportError("it needs numba-cuda: install fastopt's cuda extra") from error

try:
    DRIVER.start()
except RuntimeError as error:
    raise ImportError(f"no GPU is usable ({str(error).splitlines()[0]})") from error

from .device import adopt, current_memory
from .plan import Plan
from .threads import require_compiler

require_compiler()

__all__ = ["Plan", "adopt", "current_memory", "describe"]


def describe() -> str:
    return DRIVER.name_of(DRIVER.current_ordinal())
