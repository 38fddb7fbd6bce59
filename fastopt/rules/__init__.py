"""Update rules: immutable hyperparameters, and the state that each rule keeps."""

from fastopt.state.declaration import State

from . import builtin
from .base import Rule
from .builtin import *  # noqa: F403
from .custom import Custom, custom

BUILTIN: tuple[type[Rule], ...] = tuple(getattr(builtin, name) for name in builtin.__all__)

__all__ = ["BUILTIN", "Custom", "Rule", "State", "custom"]
__all__ += builtin.__all__
