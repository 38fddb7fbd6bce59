"""The built-in rules. θ is a weight, g its gradient, η the rate and t the step, from 1."""

from dataclasses import dataclass, field
from typing import ClassVar

from fastopt.state.declaration import State
from fastopt.validation import Rate

from .base import Rule

_FIRST_MOMENT = State("exp_avg", signed=True)
_SECOND_MOMENT = State("exp_avg_sq", signed=False)


@dataclass(frozen=True)
class SGD(Rule):
    """Gradient descent, with optional momentum.

        m ← μm + (1 − dampening) g      θ ← θ − ηm      under nesterov, θ ← θ − η(g + μm)

    The first step is undamped. `momentum_form="average"` uses m ← μm + (1 − μ)g throughout.
    """

    momentum: float = 0.0
    dampening: float = 0.0
    weight_decay: float = 0.0
    nesterov: bool = False
    momentum_form: str = field(default="sum", kw_only=True)

    kind: ClassVar[int] = 0

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.nesterov and (self.momentum == 0 or self.dampening != 0):
            raise ValueError("nesterov needs momentum above 0, and no dampening")
        if self.momentum_form == "average" and self.dampening != 0:
            raise ValueError("momentum_form='average' sets its own dampening: leave dampening at 0")

    @property
    def declared_states(self) -> tuple[State, ...]:
        return (State("momentum_buffer", True, when=self.momentum != 0, restarts_count=True),)


@dataclass(frozen=True)
class Adagrad(Rule):
    """Adagrad (Duchi, Hazan and Singer, 2011).

        s ← s + g²      θ ← θ − ηg / (√s + ε)

    `rowwise` keeps one s for each index of the leading axis, and adds that row's mean g².
    """

    lr: Rate = 1e-2
    lr_decay: float = 0.0
    weight_decay: float = 0.0
    initial_accumulator_value: float = 0.0
    eps: float = 1e-10
    eps_inside_sqrt: bool = field(default=False, kw_only=True)
    rowwise: bool = field(default=False, kw_only=True)

    kind: ClassVar[int] = 1

    @property
    def declared_states(self) -> tuple[State, ...]:
        total = State("sum", signed=False, initial=self.initial_accumulator_value)
        return (total._replace(per="row", min_bytes=4) if self.rowwise else total,)

    @property
    def walks_rows(self) -> bool:
        return self.rowwise


@dataclass(frozen=True)
class RMSprop(Rule):
    """RMSprop (Tieleman and Hinton, 2012).

        s ← αs + (1 − α)g²      θ ← θ − ηg / (√s + ε)

    `centered` subtracts the squared mean gradient from s. `momentum` acts on the scaled gradient.
    """

    lr: Rate = 1e-2
    alpha: float = 0.99
    eps: float = 1e-8
    weight_decay: float = 0.0
    momentum: float = 0.0
    centered: bool = False
    eps_inside_sqrt: bool = field(default=False, kw_only=True)

    kind: ClassVar[int] = 2

    @property
    def declared_states(self) -> tuple[State, ...]:
        # The centered variance is a small difference of large numbers, which rounding would swamp.
        min_bytes = 4 if self.centered else 1
        return (
            State("square_avg", False, min_bytes),
            State("grad_avg", True, 4, when=self.centered),
            State("momentum_buffer", True, min_bytes, when=self.momentum != 0),
        )


@dataclass(frozen=True)
class Adadelta(Rule):
    """Adadelta (Zeiler, 2012).

    s ← ρs + (1 − ρ)g²      d = g √(u + ε) / √(s + ε)      u ← ρu + (1 − ρ)d²      θ ← θ − ηd
    """

    lr: Rate = 1.0
    rho: float = 0.9
    eps: float = 1e-6
    weight_decay: float = 0.0

    kind: ClassVar[int] = 3

    @property
    def declared_states(self) -> tuple[State, ...]:
        # Each step sets the size of the next, so int8's rounding errors would compound.
        return tuple(State(name, signed=False, min_bytes=2) for name in ("square_avg", "acc_delta"))


@dataclass(frozen=True)
class AdaDec(Rule):
    """A reconstruction of AdaDec (Senior, Heigold, Ranzato and Yang, 2013).

        G ← γG + (sum of g² over the last `window` steps)      θ ← θ − ηg / √(ε + G)

    It is meant to run under a decaying schedule.
    """

    lr: Rate = 1e-2
    gamma: float = 0.999
    window: int = 1
    eps: float = 1.0
    weight_decay: float = 0.0

    kind: ClassVar[int] = 4

    @property
    def declared_states(self) -> tuple[State, ...]:
        return (State("sum", signed=False),)

    @property
    def history_length(self) -> int:
        return self.window - 1


@dataclass(frozen=True)
class _TwoMoments(Rule):
    betas: tuple[float, float] = (0.9, 0.999)
    eps: float = 1e-8
    weight_decay: float = 0.0

    @property
    def declared_states(self) -> tuple[State, ...]:
        return (_FIRST_MOMENT, _SECOND_MOMENT)


@dataclass(frozen=True)
class Adam(_TwoMoments):
    """Adam (Kingma and Ba, 2015).

        m ← β₁m + (1 − β₁)g      v ← β₂v + (1 − β₂)g²
        θ ← θ − η (m / (1 − β₁ᵗ)) / (√(v / (1 − β₂ᵗ)) + ε)

    `amsgrad` divides by the largest v so far.
    """

    amsgrad: bool = False
    eps_inside_sqrt: bool = field(default=False, kw_only=True)

    kind: ClassVar[int] = 5

    @property
    def declared_states(self) -> tuple[State, ...]:
        return (*super().declared_states, State("max_exp_avg_sq", False, when=self.amsgrad))


@dataclass(frozen=True)
class AdamW(Adam):
    """Adam with decoupled weight decay (Loshchilov and Hutter, 2019)."""

    weight_decay: float = 1e-2
    decoupled_weight_decay: bool = field(default=True, kw_only=True)

    kind: ClassVar[int] = 6


@dataclass(frozen=True)
class Adamax(_TwoMoments):
    """Adam under the infinity norm (Kingma and Ba, 2015).

    m ← β₁m + (1 − β₁)g      u ← max(β₂u, |g| + ε)      θ ← θ − ηm / ((1 − β₁ᵗ)u)
    """

    lr: Rate = 2e-3

    kind: ClassVar[int] = 7

    @property
    def declared_states(self) -> tuple[State, ...]:
        return (_FIRST_MOMENT, State("exp_inf", signed=False))


@dataclass(frozen=True)
class NAdam(_TwoMoments):
    """Adam with Nesterov momentum on the schedule μₜ = β₁(1 − 0.96^(tψ) / 2) (Dozat, 2016).

    ψ is `momentum_decay`.
    """

    lr: Rate = 2e-3
    momentum_decay: float = 4e-3

    kind: ClassVar[int] = 8
    keeps_product: ClassVar[bool] = True


@dataclass(frozen=True)
class RAdam(_TwoMoments):
    """Rectified Adam (Liu et al., 2020): plain momentum until the variance of Adam's rate is
    bounded, then Adam with a correction for that variance."""

    kind: ClassVar[int] = 9


@dataclass(frozen=True)
class Lion(Rule):
    """Lion (Chen et al., 2023).

    θ ← θ − η sign(β₁m + (1 − β₁)g)      m ← β₂m + (1 − β₂)g
    """

    lr: Rate = 1e-4
    betas: tuple[float, float] = (0.9, 0.99)
    weight_decay: float = 0.0
    decoupled_weight_decay: bool = field(default=True, kw_only=True)

    kind: ClassVar[int] = 10

    @property
    def declared_states(self) -> tuple[State, ...]:
        return (_FIRST_MOMENT,)


BUILTIN: tuple[type[Rule], ...] = (
    SGD, Adagrad, RMSprop, Adadelta, AdaDec, Adam, AdamW, Adamax, NAdam, RAdam, Lion,
)  # fmt: skip
