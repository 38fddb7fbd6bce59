"""The built-in rules. θ is a weight, g its gradient, η the rate and t the step, from 1."""

from dataclasses import dataclass, field

from fastopt import validation
from fastopt.state.declaration import State
from fastopt.validation import Rate

from .base import MAX_WINDOW, Reduction, Rule
from .options import (
    ANY_NUMBER,
    DECAY,
    FIRST_BETA,
    FRACTION,
    SECOND_BETA,
    Range,
    integer,
    one_of,
    option,
)

# The one list of rules. Exports, optimizer classes, `fastopt check`, the demo and the tests follow.
__all__ = [  # noqa: RUF022
    "SGD", "Adagrad", "RMSprop", "Adadelta", "AdaDec", "Adam", "AdamW", "Adamax", "NAdam", "RAdam",
    "Lion",
]  # fmt: skip

_FIRST_MOMENT = State("exp_avg", signed=True)


@dataclass(frozen=True)
class SGD(Rule):
    """Gradient descent, with optional momentum.

        m ← μm + (1 − dampening) g      θ ← θ − ηm      under nesterov, θ ← θ − η(g + μm)

    μ is `momentum`. The first step is undamped. Under `momentum_form="average"`, (1 − μ)g takes
    the place of each term in g, from the first step on.

    Polyak, 1964; Sutskever, Martens, Dahl and Hinton, 2013.
    """

    momentum: float = 0.0
    dampening: float = option(0.0, ANY_NUMBER)
    weight_decay: float = 0.0
    nesterov: bool = False
    momentum_form: str = option("sum", one_of("sum", "average"), kw_only=True)

    kind = 0
    demo_lr = 0.1

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.nesterov and (self.momentum == 0 or self.dampening != 0):
            raise ValueError("nesterov needs momentum above 0, and no dampening")
        if self.momentum_form == "average" and self.dampening != 0:
            raise ValueError("momentum_form='average' sets its own dampening: leave dampening at 0")

    def declare_states(self) -> tuple[State, ...]:
        return (State("momentum_buffer", True, when=self.momentum != 0, restarts_count=True),)


@dataclass(frozen=True)
class Adagrad(Rule):
    """Scales each step by the root of the sum of all squared gradients.

        s ← s + g²      θ ← θ − ηg / ((1 + (t − 1) lr_decay) (√s + ε))

    s starts at `initial_accumulator_value`. `rowwise` keeps one s for each index of the leading
    axis, and adds that row's mean g².

    Duchi, Hazan and Singer, 2011.
    """

    lr: Rate = 1e-2
    lr_decay: float = 0.0
    weight_decay: float = 0.0
    initial_accumulator_value: float = 0.0
    eps: float = 1e-10
    eps_inside_sqrt: bool = field(default=False, kw_only=True)
    rowwise: bool = field(default=False, kw_only=True)

    kind = 1
    demo_lr = 0.2

    def declare_states(self) -> tuple[State, ...]:
        initial = max(self.initial_accumulator_value, 0.0)
        return (State("sum", False, initial=initial, per="row" if self.rowwise else "element"),)

    @property
    def reductions(self) -> tuple[Reduction, ...]:
        return (Reduction("row"),) if self.rowwise else ()


@dataclass(frozen=True)
class RMSprop(Rule):
    """Scales each step by the root of a moving average of squared gradients.

        s ← αs + (1 − α)g²      θ ← θ − ηg / (√s + ε)

    `centered` subtracts the squared mean gradient from s. `momentum` acts on the scaled gradient.

    Tieleman and Hinton, 2012.
    """

    lr: Rate = 1e-2
    alpha: float = option(0.99, FRACTION)
    eps: float = 1e-8
    weight_decay: float = 0.0
    momentum: float = 0.0
    centered: bool = False
    eps_inside_sqrt: bool = field(default=False, kw_only=True)

    kind = 2

    def declare_states(self) -> tuple[State, ...]:
        # The centered variance is a small difference of large numbers, which rounding would swamp.
        min_bytes = 4 if self.centered else 1
        return (
            State("square_avg", False, min_bytes),
            State("grad_avg", True, 4, when=self.centered),
            State("momentum_buffer", True, min_bytes, when=self.momentum > 0),  # as in torch
        )


@dataclass(frozen=True)
class Adadelta(Rule):
    """Scales each step by the ratio of recent steps to recent gradients.

        s ← ρs + (1 − ρ)g²      d = g √(u + ε) / √(s + ε)      u ← ρu + (1 − ρ)d²      θ ← θ − ηd

    Zeiler, 2012.
    """

    lr: Rate = 1.0
    rho: float = option(0.9, FRACTION)
    eps: float = 1e-6
    weight_decay: float = 0.0

    kind = 3
    demo_lr = 3.0

    def declare_states(self) -> tuple[State, ...]:
        # Each step sets the size of the next, so int8's rounding errors would compound.
        return tuple(State(name, signed=False, min_bytes=2) for name in ("square_avg", "acc_delta"))


@dataclass(frozen=True)
class AdaDec(Rule):
    """Adagrad that forgets. It is meant to run under a decaying schedule.

        G ← γG + (sum of g² over the last `window` steps)      θ ← θ − ηg / √(ε + G)

    A reconstruction of Senior, Heigold, Ranzato and Yang, 2013.
    """

    lr: Rate = 1e-2
    gamma: float = option(0.999, Range(validation.fraction, validation.amount))
    window: int = option(1, integer(1, MAX_WINDOW))
    eps: float = 1.0
    weight_decay: float = 0.0

    kind = 4
    demo_lr = 1.0

    def declare_states(self) -> tuple[State, ...]:
        return (State("sum", signed=False),)

    @property
    def reductions(self) -> tuple[Reduction, ...]:
        return (Reduction("window", self.window - 1),) if self.window > 1 else ()


@dataclass(frozen=True)
class _TwoMoments(Rule):
    betas: tuple[float, float] = option((0.9, 0.999), FIRST_BETA, SECOND_BETA)
    eps: float = 1e-8
    weight_decay: float = 0.0

    demo_lr = 0.02

    def declare_states(self) -> tuple[State, ...]:
        return (_FIRST_MOMENT, State("exp_avg_sq", signed=False))


@dataclass(frozen=True)
class Adam(_TwoMoments):
    """Steps along the average gradient, scaled by the root of its average square.

        m ← β₁m + (1 − β₁)g      v ← β₂v + (1 − β₂)g²
        θ ← θ − η (m / (1 − β₁ᵗ)) / (√(v / (1 − β₂ᵗ)) + ε)

    `amsgrad` divides by the largest v so far.

    Kingma and Ba, 2015.
    """

    amsgrad: bool = False
    eps_inside_sqrt: bool = field(default=False, kw_only=True)

    kind = 5

    def declare_states(self) -> tuple[State, ...]:
        return (*super().declare_states(), State("max_exp_avg_sq", False, when=self.amsgrad))


@dataclass(frozen=True)
class AdamW(Adam):
    """Adam with decoupled weight decay.

        m ← β₁m + (1 − β₁)g      v ← β₂v + (1 − β₂)g²
        θ ← θ(1 − ηλ) − η (m / (1 − β₁ᵗ)) / (√(v / (1 − β₂ᵗ)) + ε)

    λ is `weight_decay`. `amsgrad` divides by the largest v so far.

    Loshchilov and Hutter, 2019.
    """

    weight_decay: float = 1e-2
    decoupled_weight_decay: bool = field(default=True, kw_only=True)

    kind = 6


@dataclass(frozen=True)
class Adamax(_TwoMoments):
    """Adam under the infinity norm.

        m ← β₁m + (1 − β₁)g      u ← max(β₂u, |g| + ε)      θ ← θ − ηm / ((1 − β₁ᵗ)u)

    Kingma and Ba, 2015.
    """

    lr: Rate = 2e-3
    betas: tuple[float, float] = option((0.9, 0.999), FIRST_BETA, DECAY)

    kind = 7
    demo_lr = 0.03

    def declare_states(self) -> tuple[State, ...]:
        return (_FIRST_MOMENT, State("exp_inf", signed=False))


@dataclass(frozen=True)
class NAdam(_TwoMoments):
    """Adam with Nesterov momentum on a schedule.

        m ← β₁m + (1 − β₁)g      v ← β₂v + (1 − β₂)g²
        μₜ = β₁(1 − 0.96^(tψ) / 2)      Πₜ = μ₁μ₂⋯μₜ
        θ ← θ − η (μₜ₊₁m / (1 − Πₜ₊₁) + (1 − μₜ)g / (1 − Πₜ)) / (√(v / (1 − β₂ᵗ)) + ε)

    ψ is `momentum_decay`.

    Dozat, 2016.
    """

    lr: Rate = 2e-3
    momentum_decay: float = 4e-3

    kind = 8
    keeps_product = True


@dataclass(frozen=True)
class RAdam(_TwoMoments):
    """Plain momentum until the variance of Adam's rate is bounded, then Adam, rectified for it.

        m ← β₁m + (1 − β₁)g      v ← β₂v + (1 − β₂)g²      m̂ = m / (1 − β₁ᵗ)
        ρ∞ = 2 / (1 − β₂) − 1      ρ = ρ∞ − 2tβ₂ᵗ / (1 − β₂ᵗ)
        r = √((ρ − 4)(ρ − 2)ρ∞ / ((ρ∞ − 4)(ρ∞ − 2)ρ))
        θ ← θ − ηm̂r √(1 − β₂ᵗ) / (√v + ε) if ρ > 5, else θ − ηm̂

    Liu et al., 2020.
    """

    kind = 9
    demo_lr = 0.05


@dataclass(frozen=True)
class Lion(Rule):
    """Steps by the sign of a blend of momentum and gradient. Its weight decay is decoupled.

        θ ← θ − η sign(β₁m + (1 − β₁)g)      m ← β₂m + (1 − β₂)g

    Chen et al., 2023.
    """

    lr: Rate = 1e-4
    betas: tuple[float, float] = option((0.9, 0.99), DECAY, DECAY)
    weight_decay: float = 0.0
    decoupled_weight_decay: bool = field(default=True, kw_only=True)

    kind = 10
    demo_lr = 0.005

    def declare_states(self) -> tuple[State, ...]:
        return (_FIRST_MOMENT,)
