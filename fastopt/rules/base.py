"""What every rule has in common."""

import itertools
from contextlib import suppress
from dataclasses import dataclass, field, fields
from functools import cached_property, lru_cache
from typing import TYPE_CHECKING, Any, ClassVar, Literal, NamedTuple, Self

from fastopt import validation
from fastopt.state.declaration import State
from fastopt.state.layout import init_state
from fastopt.validation import Rate

from .options import BOUNDS, Bounds, checked, option, ranges_of

MAX_WINDOW = 1024
MAX_SLOTS = 8  # for the options that a fastopt_rule has no field for


class Reduction(NamedTuple):
    """A statistic that takes the place of the g² that a rule sees: the mean over the element's
    row; the sum over a window of this step and some earlier ones; or a matrix's running mean, as
    estimated from two factors: those of its rows and of its columns."""

    over: Literal["row", "window", "factors"]
    earlier_steps: int = 0


@lru_cache  # since a scheduler may edit a rule at every step
def _widened(states: tuple[State, ...], walks_rows: bool) -> tuple[State, ...]:
    def least_bytes(state: State) -> int:
        if state.per == "row" or state.initial == "weights":
            return 4
        # Rows would cut through int8's blocks, and its signed codes can only start from zero.
        return 2 if walks_rows or (state.signed and state.initial) else 1

    return tuple(x._replace(min_bytes=max(x.min_bytes, least_bytes(x))) for x in states)


@dataclass(frozen=True)
class Rule:
    """An update rule's hyperparameters.

    Every rule takes `lr` (a number, or a function from the steps taken so far to a rate),
    `maximize`, `weight_decay` and `bounds`. The decay λ adds λθ to the gradient, or under
    `decoupled_weight_decay` shrinks the weights: θ ← θ(1 − ηλ). `bounds=(low, high)` projects each
    new weight into that range, of which either end may be None.
    """

    lr: Rate = 1e-3
    maximize: bool = field(default=False, kw_only=True)
    decoupled_weight_decay: bool = field(default=False, kw_only=True)
    bounds: Bounds | None = option(None, BOUNDS, kw_only=True)

    if TYPE_CHECKING:
        # Each rule declares it, at the position that it has among torch's arguments.
        @property
        def weight_decay(self) -> float: ...

    kind: ClassVar[int | None] = None  # its position in csrc/rules/all.h, if it is there
    # The numbers that each parameter's clock carries from step to step, and their first values.
    carried: ClassVar[dict[str, float]] = {}
    # Whether its formula returns the new weight, and not what to subtract from the old one. Such
    # a formula is given the weight after any decoupled decay.
    returns_weight: ClassVar[bool] = False
    own_decay: ClassVar[Literal["l2", "decoupled", None]] = None  # one that its formula applies
    sums_tensor: ClassVar[bool] = False  # whether its formula takes norms over the whole tensor
    orthogonalises: ClassVar[bool] = False  # whether its step takes matrix products, as Muon's does
    needs_dense: ClassVar[str] = ""  # why it has no meaning on sparse rows, if it has none
    demo_lr: ClassVar[float] = 0.01  # a rate that suits the small network of `fastopt demo`

    def __post_init__(self) -> None:
        vars(self).update({x.name: checked(x, getattr(self, x.name), False) for x in fields(self)})

    def __setstate__(self, state: dict[str, Any]) -> None:
        # Only the fields: cached properties may be another version's.
        vars(self).update({x.name: state.get(x.name, x.default) for x in fields(self)})

    def edited(self, **values: Any) -> Self:
        """This rule with other values, which need only be ones that a step can run on."""
        merged = dict(self.hyperparameters)
        validation.known_options(self.name, values, merged)
        for name, value in values.items():
            if value is not merged[name]:
                merged[name] = checked(self.__dataclass_fields__[name], value, True)
        rule = object.__new__(type(self))  # without the constructor's stricter checks
        vars(rule).update(merged, hyperparameters=merged)
        return rule

    @classmethod
    def option_names(cls) -> list[str]:
        return [x.name for x in fields(cls)]

    @classmethod
    def examples(cls) -> list[Self]:
        """A rule for each variant that its own options can select, with the default first."""
        default, tried = cls(), {}
        for x in fields(cls):
            if x.name not in (*Rule.option_names(), "weight_decay"):
                others = (3,) if type(x.default) is int else (0.9,) if x.default == 0 else ()
                tried[x.name] = (x.default, *(ranges_of(x)[0].choices or others))
        found = {default.variant: default}
        for values in itertools.product(*map(dict.fromkeys, tried.values())):
            with suppress(ValueError):  # these values are out of range, or do not go together
                rule = cls(**dict(zip(tried, values, strict=True)))  # type: ignore[arg-type]
                found.setdefault(rule.variant, rule)
        return list(found.values())

    @property
    def name(self) -> str:
        return type(self).__name__

    @property
    def needs_whole_tensor(self) -> bool:
        """Whether a weight's step depends on all of its tensor, so that a shard is not enough."""
        return self.sums_tensor or self.orthogonalises

    @property
    def runs_in_c(self) -> bool:
        """Whether the C library has its kernels. Muon's passes over memory are SGD's."""
        return self.kind is not None or self.orthogonalises

    def for_shape(self, shape: tuple[int, ...]) -> Self:
        """The rule as it applies to one parameter, whose shape may decide its state."""
        return self

    def starting_at(self, rate: float) -> Self:
        """The rule with this rate written into any fresh state that starts as the rate. Such state
        is otherwise 0, which the kernels replace with the rate of its first step."""
        return self

    def _copy_with(self, **attributes: Any) -> Self:
        """A copy with other values for attributes that are not options."""
        twin = self.edited()
        vars(twin).update(attributes)
        return twin

    @property
    def averaging(self) -> tuple[str, float] | None:
        """If the rule keeps an average to evaluate: the state s and the share c for which that is
        θ + c(s − θ), once a step has been taken."""
        return None

    def declare_states(self) -> tuple[State, ...]:
        """Every array that the rule can keep, those that its options switch off included."""
        return ()

    @property
    def reductions(self) -> tuple[Reduction, ...]:
        """What the kernels work out before the update. State for a row needs that row's mean."""
        return ()

    @cached_property
    def declared_states(self) -> tuple[State, ...]:
        """The rule's declarations, widened where a narrow format could not hold the array."""
        return _widened(self.declare_states(), self.walks_rows)

    @cached_property
    def states(self) -> tuple[State, ...]:
        """The arrays in use, in the order that kernels receive them."""
        return tuple(state for state in self.declared_states if state.when is not False)

    @cached_property
    def walks_rows(self) -> bool:
        """Whether kernels take a parameter one whole row at a time."""
        return any(reduction.over == "row" for reduction in self.reductions)

    @cached_property
    def is_factored(self) -> bool:
        return Reduction("factors") in self.reductions

    @property
    def outer_decay(self) -> str | None:
        """The weight decay that kernels apply around the formula: "l2", "decoupled" or None."""
        kind = "decoupled" if self.decoupled_weight_decay else "l2"
        return kind if self.weight_decay and kind != self.own_decay else None

    @cached_property
    def history_length(self) -> int:
        """How many earlier steps' g² are kept."""
        return sum(reduction.earlier_steps for reduction in self.reductions)

    @cached_property
    def hyperparameters(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self.option_names()}

    @property
    def scalars(self) -> dict[str, Any]:
        """All but `bounds`, with a tuple's members apart under names such as "betas[0]"."""
        flat = {}
        for name, value in self.hyperparameters.items():
            if name == "bounds":
                continue
            if isinstance(value, tuple):
                flat.update({f"{name}[{i}]": x for i, x in enumerate(value)})
            else:
                flat[name] = value
        return flat

    @cached_property
    def switches(self) -> tuple[Any, ...]:
        """What decides the formula: its flags and choices, and which state is in use."""
        chosen = [x for x in self.hyperparameters.values() if type(x) in (bool, str)]
        return (*chosen, self.bounds is not None, *(state.name for state in self.states))

    @cached_property
    def variant(self) -> tuple[Any, ...]:
        """What decides the code that runs, as opposed to the numbers that it runs on."""
        return (type(self), self.reductions, self.weight_decay != 0, *self.switches)

    def init(
        self, param: Any, *, state_dtype: Any = None, master_weights: bool = True, ema: bool = False
    ) -> dict[str, Any]:
        """Fresh state for `fastopt.update`: a dict of arrays, laid out like `param`."""
        return init_state(self, param, state_dtype, master_weights, ema)


def require_rule(rule: Any) -> None:
    if not isinstance(rule, Rule):
        raise TypeError(f"rule must be one such as fastopt.rules.Adam(), not {rule!r}")
