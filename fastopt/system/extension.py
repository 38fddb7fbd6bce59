"""The C glue (csrc/python/glue.c), or None after an install with no compiler.

The glue only recognises what Python has accepted before. Without it, Python looks at every step.
"""

from importlib import import_module
from typing import Any

try:
    glue: Any = import_module("fastopt._glue")
except ImportError:
    glue = None
