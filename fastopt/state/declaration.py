"""How a rule declares its state."""

from typing import Literal, NamedTuple, Protocol


class State(NamedTuple):
    """One array of a rule's state."""

    name: str
    signed: bool  # unsigned state is never negative, and gets a wider range in int8
    min_bytes: int = 1  # 2 keeps it out of int8, and 4 keeps it wide
    initial: float | Literal["weights"] = 0.0  # its value before the first step
    per: Literal["element", "row"] = "element"  # one value for each of these
    # For an array that an option switches on and off: whether it is on. While off it keeps its
    # values, as in torch, but kernels do not see it.
    when: bool | None = None
    # The rule treats this array's first step specially, so starting it restarts the step count.
    restarts_count: bool = False
    # A row that joins a run late starts from the other rows' mean, since the rule would soon take
    # `initial` for a long average, and make steps that are far too large.
    joins_at_mean: bool = False


class Stateful(Protocol):
    """What this package needs to know of a rule. `fastopt.rules.Rule` describes each member."""

    @property
    def name(self) -> str: ...
    @property
    def declared_states(self) -> tuple[State, ...]: ...
    @property
    def states(self) -> tuple[State, ...]: ...
    @property
    def history_length(self) -> int: ...
    @property
    def walks_rows(self) -> bool: ...
    @property
    def is_factored(self) -> bool: ...
    @property
    def carried(self) -> dict[str, float]: ...
    @property
    def averaging(self) -> tuple[str, float] | None: ...
    def for_shape(self, shape: tuple[int, ...]) -> "Stateful": ...
