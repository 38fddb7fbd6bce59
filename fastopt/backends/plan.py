"""The interface between the dispatcher and a backend."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from fastopt.arrays.memory import Array
from fastopt.arrays.overlap import Operand

from .spans import Extras, Outcome, Span

# Takes lists of a later call's arrays, in the order of the operands. Operands past the last list
# are as they were. If it returns True, the plan now points at that call's arrays.
Rebind = Callable[..., bool]


@dataclass(slots=True)
class PendingOutcome:
    """Unpacks like an `Outcome`, which waits for the device."""

    is_ready: Callable[[], bool]
    get: Callable[[], Outcome]  # waits if need be

    def __iter__(self) -> Iterator[Any]:
        return iter(self.get())


class Plan(ABC):
    """A backend's way of running one list of validated spans.

    A plan that can be rebound is kept between steps, so it keeps no array of the caller's alive.
    """

    # A step as one call that runs no Python, so that no signal handler sees half of it. Backends
    # that have one set it by the end of the first step, and turn its status into an `outcome`.
    native: Callable[[], int] | None = None
    outcome: Callable[[int], Outcome]
    sums: list[Array | None]  # those of its spans

    @abstractmethod
    def __init__(self, spans: Sequence[Span], counter: Array) -> None:
        """`counter` is one int64, in the spans' memory, that counts applied steps."""

    def configure(self, extras: Extras) -> None:
        """Called before the first step, and whenever the extras change."""
        self.extras = extras

    @abstractmethod
    def step(self) -> Outcome:
        """Do what fastopt_step does, under the groups' present hyperparameters."""

    @abstractmethod
    def squared_norm(self) -> float:
        """Do what fastopt_squared_norm does. Only the spans' gradients are meaningful."""

    def remember(self, spans: Sequence[Span], operands: Sequence[Operand]) -> Rebind | None:
        """A fast check that a later call has arrays like these, if the backend has one.

        The operands are the spans' own arrays, and so the copies of any that were staged.
        """
        return None

    def watch(self, positions: Collection[int]) -> dict[int, Array]:
        """A dict in which steps will leave these spans' orthogonalised directions, for a check."""
        return {}

    def prepare(self) -> None:
        """Compile, and start threads, now rather than in the first step."""
        return None
