"""The interface between the dispatcher and a backend."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence

from fastopt.arrays.memory import Array
from fastopt.arrays.overlap import Operand

from .spans import Extras, Outcome, Span

# Takes lists of a later call's arrays, in the order of the operands. Operands past the last list
# are as they were. If it returns True, the plan now stands for that call.
Rebind = Callable[..., bool]


class Plan(ABC):
    """A backend's way of running one list of validated spans.

    A plan that can be rebound is kept between steps, so it keeps no array of the caller's alive.
    """

    uninterruptible = False  # whether Ctrl-C cannot land in the middle of `step`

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

        None of the operands was copied to make the spans.
        """
        return None

    def prepare(self) -> None:
        """Compile, and start threads, now rather than in the first step."""
        return None
