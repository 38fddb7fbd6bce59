"""The built-in rules. θ is a weight, g its gradient, η the rate and t the step, from 1."""

import math
import sys
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, ClassVar, Self

from fastopt import validation
from fastopt.state.declaration import State
from fastopt.validation import Rate

from .base import MAX_WINDOW, Reduction, Rule
from .options import (
    AMOUNT,
    ANY_NUMBER,
    DECAY,
    FIRST_BETA,
    FRACTION,
    PENALTY,
    SECOND_BETA,
    STEP_COUNT,
    Range,
    always,
    integer,
    one_of,
    option,
    within,
)

# The one list of rules. Exports, optimizer classes, `fastopt check`, the demo and the tests follow.
__all__ = [  # noqa: RUF022
    "SGD", "Adagrad", "RMSprop", "Adadelta", "AdaDec", "Adam", "AdamW", "Adamax", "NAdam", "RAdam",
    "Lion", "AdEMAMix", "ASGD", "Rprop", "FTRL", "ScheduleFreeAdamW", "LAMB", "LARS", "StableAdamW",
    "Adafactor",
]  # fmt: skip

_FIRST_MOMENT = State("exp_avg", signed=True)
_NORMS = "its step depends on norms over the whole tensor"
_AVERAGE = "its average would have to move every row"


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

    `amsgrad` divides by the largest v so far. `rowwise` keeps one v for each index of the leading
    axis, and feeds it that row's mean g². `eps_before_correction` divides by
    (√v + ε) / √(1 − β₂ᵗ), as Keras and torch's SparseAdam do.

    Kingma and Ba, 2015.
    """

    amsgrad: bool = False
    eps_inside_sqrt: bool = field(default=False, kw_only=True)
    rowwise: bool = field(default=False, kw_only=True)
    eps_before_correction: bool = field(default=False, kw_only=True)

    kind = 5

    def declare_states(self) -> tuple[State, ...]:
        v = State("exp_avg_sq", False, per="row" if self.rowwise else "element")
        return _FIRST_MOMENT, v, v._replace(name="max_exp_avg_sq", when=self.amsgrad)

    @property
    def reductions(self) -> tuple[Reduction, ...]:
        return (Reduction("row"),) if self.rowwise else ()


@dataclass(frozen=True)
class AdamW(Adam):
    """Adam with decoupled weight decay.

        m ← β₁m + (1 − β₁)g      v ← β₂v + (1 − β₂)g²
        θ ← θ(1 − ηλ) − η (m / (1 − β₁ᵗ)) / (√(v / (1 − β₂ᵗ)) + ε)

    λ is `weight_decay`. `amsgrad` and `rowwise` are as in Adam.

    Loshchilov and Hutter, 2019.
    """

    weight_decay: float = 1e-2
    decoupled_weight_decay: bool = field(default=True, kw_only=True)

    kind = 6


@dataclass(frozen=True)
class SparseAdam(Adam):
    """Adam as torch has it for sparse gradients. Only the rows that a gradient names are updated.

        m ← β₁m + (1 − β₁)g      v ← β₂v + (1 − β₂)g²
        θ ← θ − η (m / (1 − β₁ᵗ)) √(1 − β₂ᵗ) / (√v + ε)

    It is Adam under `eps_before_correction`, with the arguments of its namesake in torch.optim.
    """

    weight_decay: float = field(default=0.0, kw_only=True)
    amsgrad: bool = field(default=False, kw_only=True)
    eps_before_correction: bool = field(default=True, kw_only=True)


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
    carried: ClassVar = {"mu_product": 1.0}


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


@dataclass(frozen=True)
class AdEMAMix(Rule):
    """Adam plus a slow average of the gradient, for long runs. Its weight decay is decoupled.

        m ← β₁m + (1 − β₁)g      v ← β₂v + (1 − β₂)g²      q ← β₃q + (1 − β₃)g
        θ ← θ(1 − ηλ) − η (m / (1 − β₁ᵗ) + αq) / (√(v / (1 − β₂ᵗ)) + ε)

    Over `warmup_steps`, α rises from 0, and the slow average's half-life from that of m.

    Pagliardini, Ablin and Grangier, 2024.
    """

    betas: tuple[float, float, float] = option((0.9, 0.999, 0.9999), *[SECOND_BETA] * 3)
    alpha: float = 5.0
    eps: float = 1e-8
    weight_decay: float = 0.0
    warmup_steps: int = option(0, STEP_COUNT)
    decoupled_weight_decay: bool = field(default=True, kw_only=True)

    kind = 11
    demo_lr = 0.02

    def declare_states(self) -> tuple[State, ...]:
        # The slow average gathers the rounding errors of thousands of steps.
        return _FIRST_MOMENT, State("exp_avg_sq", False), State("exp_avg_slow", True, min_bytes=2)


@dataclass(frozen=True)
class ASGD(Rule):
    """Gradient descent at a falling rate, with an average of the weights from step t₀ on.

        θ ← θ(1 − lambd ηₜ) − ηₜg      a ← a + μₜ(θ − a)
        ηₜ₊₁ = η / (1 + lambd ηt)^α      μₜ₊₁ = 1 / max(1, t − t₀)      η₁ = η      μ₁ = 1

    `averaged()` puts a in the weights.

    Polyak and Juditsky, 1992.
    """

    lr: Rate = 1e-2
    lambd: float = 1e-4
    alpha: float = option(0.75, ANY_NUMBER)
    t0: float = option(1e6, ANY_NUMBER)
    weight_decay: float = 0.0

    kind = 12
    carried: ClassVar = {"eta": 0.0, "mu": 1.0}
    returns_weight = True
    needs_dense = _AVERAGE
    demo_lr = 0.5

    def starting_at(self, rate: float) -> Self:
        return self._copy_with(carried={**self.carried, "eta": rate})

    def declare_states(self) -> tuple[State, ...]:
        return (State("ax", signed=True, initial="weights"),)

    @property
    def averaging(self) -> tuple[str, float]:
        return "ax", 1.0


@dataclass(frozen=True)
class Rprop(Rule):
    """Steps by each gradient's sign, for full-batch training.

        θ ← θ − s sign(g)

    s starts at η and stays within `step_sizes`. It grows by etas[1] while g keeps its sign. When g
    turns, s shrinks by etas[0] and the weight rests for that step.

    Riedmiller and Braun, 1993.
    """

    lr: Rate = 1e-2
    etas: tuple[float, float] = option((0.5, 1.2), AMOUNT, AMOUNT)
    step_sizes: tuple[float, float] = option((1e-6, 50.0), AMOUNT, AMOUNT)
    weight_decay: float = field(default=0.0, kw_only=True)

    kind = 13
    demo_lr = 0.1
    _first_size = 0.0

    def __post_init__(self) -> None:
        super().__post_init__()
        if not 0 < self.etas[0] < 1 < self.etas[1]:
            raise ValueError(f"etas must have 0 < etas[0] < 1 < etas[1], not {self.etas}")
        if self.step_sizes[0] > self.step_sizes[1]:
            raise ValueError(f"step_sizes must have the smallest first, not {self.step_sizes}")

    def starting_at(self, rate: float) -> Self:
        return self._copy_with(_first_size=max(rate, 0.0))

    def declare_states(self) -> tuple[State, ...]:
        return State("prev", True), State("step_size", False, initial=self._first_size)


@dataclass(frozen=True)
class FTRL(Rule):
    """Adagrad with exact L1 and L2 penalties, which leave many weights at zero.

        n ← n + g²      D = β + √n      y = θD − η(u + g)
        θ ← sign(y) max(|y| − ηλ₁, 0) / (D + ηλ₂)      u ← −clip(y / η, ±λ₁) − λ₂θ

    From zero weights at a constant rate this is FTRL-Proximal, whose z is u − θD / η. Unlike that,
    it keeps starting weights and follows any schedule.

    McMahan et al., 2013.
    """

    lr: Rate = 0.1
    beta: float = 1.0
    l1: float = option(0.0, PENALTY)
    l2: float = option(0.0, PENALTY)
    weight_decay: float = field(default=0.0, kw_only=True)

    kind = 14
    returns_weight = True
    demo_lr = 1.0

    def declare_states(self) -> tuple[State, ...]:
        return State("sum", signed=False), State("slope", signed=True)


@dataclass(frozen=True)
class ScheduleFreeAdamW(Rule):
    """Averages its iterates z in the place of a decaying schedule.

        v ← β₂v + (1 − β₂)g²      u = g / (√(v / (1 − β₂ᵗ)) + ε) + λθ      η′ = η min(1, t / warmup)
        θ ← (1 − c)θ + cz − η′(1 − β₁(1 − c))u      z ← z − η′u

    c is this step's share of the sum of (largest η′ so far)². Gradients are taken at θ, but the
    weights to evaluate are (θ − (1 − β₁)z) / β₁, which `averaged()` puts in place.

    Defazio et al., 2024.
    """

    lr: Rate = 2.5e-3
    betas: tuple[float, float] = option(
        (0.9, 0.999), within(sys.float_info.min, 1 - 2**-53, "in (0, 1)"), SECOND_BETA
    )
    eps: float = 1e-8
    weight_decay: float = 0.0
    warmup_steps: int = option(0, STEP_COUNT)
    decoupled_weight_decay: bool = field(default=True, kw_only=True)

    kind = 15
    carried: ClassVar = {"lr_max": 0.0, "weight_sum": 0.0}
    returns_weight = True
    own_decay = "decoupled"
    needs_dense = _AVERAGE
    demo_lr = 0.05

    def declare_states(self) -> tuple[State, ...]:
        return State("z", signed=True, initial="weights"), State("exp_avg_sq", signed=False)

    @property
    def averaging(self) -> tuple[str, float]:
        return "z", 1 - 1 / self.betas[0]


@dataclass(frozen=True)
class LAMB(_TwoMoments):
    """Adam's direction, at a length that follows each tensor's own. It is for large batches.

        u = m̂ / (√v̂ + ε) + λθ      θ ← θ − η (‖θ‖ / ‖u‖) u

    m̂ and v̂ are Adam's corrected moments. The ratio is 1 if either norm is 0.

    You et al., 2020.
    """

    eps: float = 1e-6
    decoupled_weight_decay: bool = field(default=True, kw_only=True)

    kind = 16
    own_decay = "decoupled"
    sums_tensor = True
    needs_dense = _NORMS


@dataclass(frozen=True)
class LARS(Rule):
    """Momentum on a gradient that is scaled to each tensor's length. It is for large batches.

        ρ = τ‖θ‖ / (‖g‖ + λ‖θ‖ + ε)      m ← μm + ρ(g + λθ)      θ ← θ − ηm

    τ is `trust_coefficient` and μ is `momentum`. ρ is 1 if either norm is 0.

    You, Gitman and Ginsburg, 2017.
    """

    lr: Rate = 1.0
    momentum: float = 0.9
    weight_decay: float = 0.0
    trust_coefficient: float = 1e-3
    eps: float = 1e-8

    kind = 17
    own_decay = "l2"
    sums_tensor = True
    needs_dense = _NORMS
    demo_lr = 2.0

    def declare_states(self) -> tuple[State, ...]:
        return (State("momentum_buffer", signed=True),)


@dataclass(frozen=True)
class StableAdamW(_TwoMoments):
    """AdamW that slows down while a tensor's v is out of date. It takes the place of clipping.

        η′ = η / max(1, √mean(g² / max(v̂, ε²)))      θ ← θ(1 − η′λ) − η′m̂ / (√v̂ + ε)

    m̂ and v̂ are Adam's corrected moments.

    Wortsman et al., 2023.
    """

    betas: tuple[float, float] = option((0.9, 0.99), FIRST_BETA, SECOND_BETA)
    eps: float = 1e-6
    weight_decay: float = 1e-2
    decoupled_weight_decay: bool = field(default=True, kw_only=True)

    kind = 18
    returns_weight = True
    own_decay = "decoupled"
    sums_tensor = True
    needs_dense = _NORMS


def _amount_or_none(name: str, value: Any) -> float | None:
    return None if value is None else validation.amount(name, value)


@dataclass(frozen=True)
class Adafactor(Rule):
    """Keeps a matrix's second moment as one number for each row and one for each column.

        β = 1 − t^beta2_decay      R ← βR + (1 − β) rowmean(g²)      C ← βC + (1 − β) colmean(g²)
        U = g / max(√(RC / max(mean R, ε₁)), ε₁)      α = max(ε₂, rms θ) min(η, 1 / √t)
        θ ← θ(1 − ηλ) − αU / max(1, rms(U) / d)

    Matrices are the last two axes, and a vector keeps a plain average of g². ε₁ = None is the
    arithmetic's own epsilon. `scale_parameter=False` drops α's first factor, and
    `relative_step=False` makes its second η.

    Shazeer and Stern, 2018.
    """

    lr: Rate = 1e-2
    beta2_decay: float = option(-0.8, within(-math.inf, 0, "0 or below"))
    eps: tuple[float | None, float] = option((None, 1e-3), always(_amount_or_none), AMOUNT)
    d: float = option(1.0, within(1, math.inf, "at least 1"))
    weight_decay: float = 0.0
    relative_step: bool = field(default=True, kw_only=True)
    scale_parameter: bool = field(default=True, kw_only=True)
    decoupled_weight_decay: bool = field(default=True, kw_only=True)

    kind = 19
    sums_tensor = True
    needs_dense = _NORMS
    demo_lr = 0.03
    _on_matrices = False

    def for_shape(self, shape: tuple[int, ...]) -> Self:
        return self._for_matrices if len(shape) > 1 else self

    @cached_property
    def _for_matrices(self) -> Self:
        return self._copy_with(_on_matrices=True)

    def declare_states(self) -> tuple[State, ...]:
        return (State("variance", False, 4, when=not self._on_matrices, joins_at_mean=True),)

    @property
    def reductions(self) -> tuple[Reduction, ...]:
        return (Reduction("factors"),) if self._on_matrices else ()
