"""Update rules: immutable hyperparameters, and the state that each rule keeps."""

from fastopt.state.declaration import State

from . import builtin
from .base import Rule
from .builtin import *  # noqa: F403
from .custom import Custom, custom
from .muon import Muon

BUILTIN: tuple[type[Rule], ...] = (*(getattr(builtin, name) for name in builtin.__all__), Muon)

__all__ = ["BUILTIN", "Custom", "Muon", "Rule", "State", "custom"]
__all__ += builtin.__all__
