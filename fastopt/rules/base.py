"""What every rule has in common."""

from collections.abc import Callable
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar, Self

from fastopt import validation
from fastopt.state.declaration import State
from fastopt.state.layout import init_state
from fastopt.validation import Rate

MAX_WINDOW = 1024


def _betas(name: str, value: Any) -> tuple[float, ...]:
    if not hasattr(value, "__len__") or len(value) != 2:
        raise TypeError(f"{name} must be a pair of numbers, not {value!r}")
    return tuple(validation.decay(f"{name}[{i}]", beta) for i, beta in enumerate(value))


# A hyperparameter means the same in every built-in rule that has it.
_CHECKS: dict[str, Callable[[str, Any], Any]] = {
    "lr": validation.rate,
    "betas": _betas,
    "window": lambda name, value: validation.integer(name, value, 1, MAX_WINDOW),
    "momentum_form": lambda name, value: validation.choice(name, value, ("sum", "average")),
    **dict.fromkeys(("momentum", "alpha", "rho"), validation.decay),
    **dict.fromkeys(("dampening", "gamma"), validation.fraction),
}


@dataclass(frozen=True)
class Rule:
    """An update rule's hyperparameters.

    Every rule takes `lr` (a number, or a function from the steps taken so far to a rate),
    `maximize` and `weight_decay`. The decay λ adds λθ to the gradient, or under
    `decoupled_weight_decay` shrinks the weights: θ ← θ(1 − ηλ).
    """

    lr: Rate = 1e-3
    maximize: bool = field(default=False, kw_only=True)
    decoupled_weight_decay: bool = field(default=False, kw_only=True)

    if TYPE_CHECKING:
        # Each rule declares it, at the position that it has among torch's arguments.
        weight_decay: float = field(default=0.0, kw_only=True)

    kind: ClassVar[int | None] = None  # enum fastopt_kind, for the rules that the C library has
    keeps_product: ClassVar[bool] = False  # whether it uses its clock's mu_product

    def __post_init__(self) -> None:
        for option in fields(self):
            checked = self._checked(option.name, getattr(self, option.name))
            object.__setattr__(self, option.name, checked)

    def _checked(self, name: str, value: Any) -> Any:
        is_flag = self.__dataclass_fields__[name].type is bool
        return _CHECKS.get(name, validation.flag if is_flag else validation.amount)(name, value)

    def edited(self, **values: Any) -> Self:
        """This rule with other values, as an edit between steps gives them."""
        return replace(self, **values)

    @classmethod
    def option_names(cls) -> list[str]:
        return [option.name for option in fields(cls)]

    @property
    def name(self) -> str:
        return type(self).__name__

    @property
    def declared_states(self) -> tuple[State, ...]:
        """Every array that the rule can keep, those that its options switch off included."""
        return ()

    @cached_property
    def states(self) -> tuple[State, ...]:
        """The arrays in use, in the order that kernels receive them."""
        return tuple(state for state in self.declared_states if state.when is not False)

    @property
    def walks_rows(self) -> bool:
        """Whether the g² that the rule sees is its row's mean, with one state per row."""
        return False

    @property
    def history_length(self) -> int:
        """How many earlier steps' g² are added to the one that the rule sees."""
        return 0

    @cached_property
    def hyperparameters(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self.option_names()}

    @cached_property
    def variant(self) -> tuple[Any, ...]:
        """What decides the code that runs, as opposed to the numbers that it runs on."""
        switches = [x for x in self.hyperparameters.values() if isinstance(x, bool | str)]
        names = [state.name for state in self.states]
        return (type(self), self.history_length, self.weight_decay != 0, *switches, *names)

    def init(
        self, param: Any, *, state_dtype: Any = None, master_weights: bool = True, ema: bool = False
    ) -> dict[str, Any]:
        """Fresh state for `fastopt.update`: a dict of arrays, laid out like `param`."""
        return init_state(self, param, state_dtype, master_weights, ema)


def require_rule(rule: Any) -> None:
    if not isinstance(rule, Rule):
        raise TypeError(f"rule must be one such as fastopt.rules.Adam(), not {rule!r}")
