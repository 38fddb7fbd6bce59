"""What `Optimizer` and `Sharded` have in common."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from fastopt import validation
from fastopt.validation import Rate

from .groups import is_mutable
from .owned import OwningEngine


class OwningFront:
    # Setting an option as an attribute would do nothing, so it is an error.
    __slots__ = ("__weakref__", "engine")
    engine: OwningEngine  # for fastopt's own modules

    @contextmanager
    def _refreshed(self, changes: bool = False) -> Iterator[OwningEngine]:
        """The thread that has a step open may look, since it knows how far that has come."""
        is_own = not changes and self.engine.opener == threading.get_ident()
        with self.engine.lock if is_own else self.engine.exclusive(changes):
            self.engine.refresh()
            yield self.engine

    @property
    def backend(self) -> str:
        return self.engine.dispatcher.backend

    @property
    def param_groups(self) -> list[dict[str, Any]]:
        """Each group's options. Edits apply from the next step."""
        return self.engine.groups.entries

    @property
    def steps_taken(self) -> int:
        with self.engine.lock:
            return self.engine.steps_taken()

    @property
    def lr(self) -> float:
        """The first group's rate for the next step, before its `lr_scale`. Set it to a number or
        a schedule, for all groups."""
        with self.engine.lock:
            if not (self.engine.in_step or self.engine.opener):
                self.engine.follow_options()
            return self.engine.groups.unscaled[0]

    @lr.setter
    def lr(self, lr: Rate) -> None:
        if not callable(lr):
            value = validation.finite("lr", lr)
            lr = lr if type(lr) is not float and is_mutable(lr) else value
        with self.engine.lock:
            for entry in (*self.engine.groups.entries, self.engine.defaults):
                entry["lr"] = lr

    @property
    def state_nbytes(self) -> int:
        """All memory that this process holds for state, low bits and averages."""
        with self._refreshed() as engine:
            return sum(array.nbytes for state in engine.states for array in state.values())
