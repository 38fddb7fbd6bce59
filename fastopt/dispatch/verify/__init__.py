"""Checks of a backend's results against the NumPy reference."""

from .compare import Check
from .probe import probe

__all__ = ["Check", "probe"]
