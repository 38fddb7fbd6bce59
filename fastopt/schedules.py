"""Learning-rate schedules."""

from typing import Any

from .validation import Rate


def describe(lr: Rate) -> Any:
    """A rate as plain values. A user's own function is not saved."""
    return None if callable(lr) else lr


def rebuild(saved: Any, current: Rate) -> Rate:
    """The rate that `describe` described. It changes nothing."""
    return current if saved is None else saved


def adopt(current: Rate, rebuilt: Rate) -> Rate:
    """The rate to use from now on."""
    return rebuilt
