"""Muon on any backend: that backend's SGD kernels, around an array library's matrix products."""

from .libraries import library_for
from .plan import MuonPlan
from .scratch import Scratch

__all__ = ["MuonPlan", "Scratch", "library_for"]
