"""Arrays in a CUDA device's memory. Import this only once the cuda backend has loaded."""

from .array import DeviceArray
from .foreign import adopt
from .memory import DeviceMemory, current_memory

__all__ = ["DeviceArray", "DeviceMemory", "adopt", "current_memory"]
