# Written by `make stubs` from the rules' declarations. Do not edit.
from collections.abc import Iterable
from typing import Any

from torch import Tensor

from fastopt.rules import Rule

from . import optimizer

__all__ = ['Optimizer', 'SGD', 'Adagrad', 'RMSprop', 'Adadelta', 'AdaDec', 'Adam', 'AdamW',
    'Adamax', 'NAdam', 'RAdam', 'Lion']

class Optimizer(optimizer.Optimizer):
    """Any rule, as a torch optimizer.

        opt = fastopt.torch.Optimizer(model.parameters(), fastopt.rules.Adam(), max_grad_norm=1.0)

    The options are those of `fastopt.Optimizer`, and `norm_group`: a process group in which every
    rank optimizes other parameters, and over which the norm is therefore summed.

    `last_step` is the `StepInfo` of the latest call of `step`, or None if that had nothing to do."""
    def __init__(
        self, params: Iterable[Tensor] | Iterable[dict[str, Any]] | Iterable[tuple[str, Tensor]],
        rule: Rule, *, foreach: bool | None = None, fused: bool | None = None,
        capturable: bool = False, differentiable: bool = False, norm_group: Any = None,
        backend: str = 'auto', threads: int | None = None, check: str = 'probe',
        on_nonfinite: str | None = None, max_grad_norm: float | None = None,
        max_grad_value: float | None = None, ema_decay: float | None = None,
        state_dtype: Any = None, master_weights: bool = True, seed: int = 0
    ) -> None: ...

class SGD(Optimizer):
    """Gradient descent, with optional momentum.

        m ← μm + (1 − dampening) g      θ ← θ − ηm      under nesterov, θ ← θ − η(g + μm)

    μ is `momentum`. The first step is undamped. Under `momentum_form="average"`, (1 − μ)g takes
    the place of each term in g, from the first step on.

    Polyak, 1964; Sutskever, Martens, Dahl and Hinton, 2013."""
    def __init__(
        self, params: Iterable[Tensor] | Iterable[dict[str, Any]] | Iterable[tuple[str, Tensor]],
        lr: float | Tensor = 0.001, momentum: float = 0, dampening: float = 0,
        weight_decay: float | Tensor = 0, nesterov: bool = False, *, maximize: bool = False,
        foreach: bool | None = None, differentiable: bool = False, fused: bool | None = None,
        decoupled_weight_decay: bool = False, momentum_form: str = 'sum', capturable: bool = False,
        norm_group: Any = None, backend: str = 'auto', threads: int | None = None,
        check: str = 'probe', on_nonfinite: str | None = None, max_grad_norm: float | None = None,
        max_grad_value: float | None = None, ema_decay: float | None = None,
        state_dtype: Any = None, master_weights: bool = True, seed: int = 0
    ) -> None: ...

class Adagrad(Optimizer):
    """Scales each step by the root of the sum of all squared gradients.

        s ← s + g²      θ ← θ − ηg / ((1 + (t − 1) lr_decay) (√s + ε))

    s starts at `initial_accumulator_value`. `rowwise` keeps one s for each index of the leading
    axis, and adds that row's mean g².

    Duchi, Hazan and Singer, 2011."""
    def __init__(
        self, params: Iterable[Tensor] | Iterable[dict[str, Any]] | Iterable[tuple[str, Tensor]],
        lr: float | Tensor = 0.01, lr_decay: float = 0, weight_decay: float = 0,
        initial_accumulator_value: float = 0, eps: float = 1e-10, foreach: bool | None = None, *,
        maximize: bool = False, differentiable: bool = False, fused: bool | None = None,
        decoupled_weight_decay: bool = False, eps_inside_sqrt: bool = False, rowwise: bool = False,
        capturable: bool = False, norm_group: Any = None, backend: str = 'auto',
        threads: int | None = None, check: str = 'probe', on_nonfinite: str | None = None,
        max_grad_norm: float | None = None, max_grad_value: float | None = None,
        ema_decay: float | None = None, state_dtype: Any = None, master_weights: bool = True,
        seed: int = 0
    ) -> None: ...

class RMSprop(Optimizer):
    """Scales each step by the root of a moving average of squared gradients.

        s ← αs + (1 − α)g²      θ ← θ − ηg / (√s + ε)

    `centered` subtracts the squared mean gradient from s. `momentum` acts on the scaled gradient.

    Tieleman and Hinton, 2012."""
    def __init__(
        self, params: Iterable[Tensor] | Iterable[dict[str, Any]] | Iterable[tuple[str, Tensor]],
        lr: float | Tensor = 0.01, alpha: float = 0.99, eps: float = 1e-08, weight_decay: float = 0,
        momentum: float = 0, centered: bool = False, capturable: bool = False,
        foreach: bool | None = None, maximize: bool = False, differentiable: bool = False, *,
        decoupled_weight_decay: bool = False, eps_inside_sqrt: bool = False,
        fused: bool | None = None, norm_group: Any = None, backend: str = 'auto',
        threads: int | None = None, check: str = 'probe', on_nonfinite: str | None = None,
        max_grad_norm: float | None = None, max_grad_value: float | None = None,
        ema_decay: float | None = None, state_dtype: Any = None, master_weights: bool = True,
        seed: int = 0
    ) -> None: ...

class Adadelta(Optimizer):
    """Scales each step by the ratio of recent steps to recent gradients.

        s ← ρs + (1 − ρ)g²      d = g √(u + ε) / √(s + ε)      u ← ρu + (1 − ρ)d²      θ ← θ − ηd

    Zeiler, 2012."""
    def __init__(
        self, params: Iterable[Tensor] | Iterable[dict[str, Any]] | Iterable[tuple[str, Tensor]],
        lr: float | Tensor = 1.0, rho: float = 0.9, eps: float = 1e-06, weight_decay: float = 0,
        foreach: bool | None = None, *, capturable: bool = False, maximize: bool = False,
        differentiable: bool = False, decoupled_weight_decay: bool = False,
        fused: bool | None = None, norm_group: Any = None, backend: str = 'auto',
        threads: int | None = None, check: str = 'probe', on_nonfinite: str | None = None,
        max_grad_norm: float | None = None, max_grad_value: float | None = None,
        ema_decay: float | None = None, state_dtype: Any = None, master_weights: bool = True,
        seed: int = 0
    ) -> None: ...

class AdaDec(Optimizer):
    """Adagrad that forgets. It is meant to run under a decaying schedule.

        G ← γG + (sum of g² over the last `window` steps)      θ ← θ − ηg / √(ε + G)

    A reconstruction of Senior, Heigold, Ranzato and Yang, 2013."""
    def __init__(
        self, params: Iterable[Tensor] | Iterable[dict[str, Any]] | Iterable[tuple[str, Tensor]],
        lr: float | Tensor = 0.01, gamma: float = 0.999, window: int = 1, eps: float = 1.0,
        weight_decay: float = 0.0, *, maximize: bool = False, decoupled_weight_decay: bool = False,
        foreach: bool | None = None, fused: bool | None = None, capturable: bool = False,
        differentiable: bool = False, norm_group: Any = None, backend: str = 'auto',
        threads: int | None = None, check: str = 'probe', on_nonfinite: str | None = None,
        max_grad_norm: float | None = None, max_grad_value: float | None = None,
        ema_decay: float | None = None, state_dtype: Any = None, master_weights: bool = True,
        seed: int = 0
    ) -> None: ...

class Adam(Optimizer):
    """Steps along the average gradient, scaled by the root of its average square.

        m ← β₁m + (1 − β₁)g      v ← β₂v + (1 − β₂)g²
        θ ← θ − η (m / (1 − β₁ᵗ)) / (√(v / (1 − β₂ᵗ)) + ε)

    `amsgrad` divides by the largest v so far.

    Kingma and Ba, 2015."""
    def __init__(
        self, params: Iterable[Tensor] | Iterable[dict[str, Any]] | Iterable[tuple[str, Tensor]],
        lr: float | Tensor = 0.001, betas: tuple[float | Tensor, float | Tensor] = (0.9, 0.999),
        eps: float = 1e-08, weight_decay: float = 0, amsgrad: bool = False, *,
        foreach: bool | None = None, maximize: bool = False, capturable: bool = False,
        differentiable: bool = False, fused: bool | None = None,
        decoupled_weight_decay: bool = False, eps_inside_sqrt: bool = False, norm_group: Any = None,
        backend: str = 'auto', threads: int | None = None, check: str = 'probe',
        on_nonfinite: str | None = None, max_grad_norm: float | None = None,
        max_grad_value: float | None = None, ema_decay: float | None = None,
        state_dtype: Any = None, master_weights: bool = True, seed: int = 0
    ) -> None: ...

class AdamW(Optimizer):
    """Adam with decoupled weight decay.

        m ← β₁m + (1 − β₁)g      v ← β₂v + (1 − β₂)g²
        θ ← θ(1 − ηλ) − η (m / (1 − β₁ᵗ)) / (√(v / (1 − β₂ᵗ)) + ε)

    λ is `weight_decay`. `amsgrad` divides by the largest v so far.

    Loshchilov and Hutter, 2019."""
    def __init__(
        self, params: Iterable[Tensor] | Iterable[dict[str, Any]] | Iterable[tuple[str, Tensor]],
        lr: float | Tensor = 0.001, betas: tuple[float | Tensor, float | Tensor] = (0.9, 0.999),
        eps: float = 1e-08, weight_decay: float = 0.01, amsgrad: bool = False, *,
        maximize: bool = False, foreach: bool | None = None, capturable: bool = False,
        differentiable: bool = False, fused: bool | None = None,
        decoupled_weight_decay: bool = True, eps_inside_sqrt: bool = False, norm_group: Any = None,
        backend: str = 'auto', threads: int | None = None, check: str = 'probe',
        on_nonfinite: str | None = None, max_grad_norm: float | None = None,
        max_grad_value: float | None = None, ema_decay: float | None = None,
        state_dtype: Any = None, master_weights: bool = True, seed: int = 0
    ) -> None: ...

class Adamax(Optimizer):
    """Adam under the infinity norm.

        m ← β₁m + (1 − β₁)g      u ← max(β₂u, |g| + ε)      θ ← θ − ηm / ((1 − β₁ᵗ)u)

    Kingma and Ba, 2015."""
    def __init__(
        self, params: Iterable[Tensor] | Iterable[dict[str, Any]] | Iterable[tuple[str, Tensor]],
        lr: float | Tensor = 0.002, betas: tuple[float, float] = (0.9, 0.999), eps: float = 1e-08,
        weight_decay: float = 0, foreach: bool | None = None, *, maximize: bool = False,
        differentiable: bool = False, capturable: bool = False,
        decoupled_weight_decay: bool = False, fused: bool | None = None, norm_group: Any = None,
        backend: str = 'auto', threads: int | None = None, check: str = 'probe',
        on_nonfinite: str | None = None, max_grad_norm: float | None = None,
        max_grad_value: float | None = None, ema_decay: float | None = None,
        state_dtype: Any = None, master_weights: bool = True, seed: int = 0
    ) -> None: ...

class NAdam(Optimizer):
    """Adam with Nesterov momentum on a schedule.

        m ← β₁m + (1 − β₁)g      v ← β₂v + (1 − β₂)g²
        μₜ = β₁(1 − 0.96^(tψ) / 2)      Πₜ = μ₁μ₂⋯μₜ
        θ ← θ − η (μₜ₊₁m / (1 − Πₜ₊₁) + (1 − μₜ)g / (1 − Πₜ)) / (√(v / (1 − β₂ᵗ)) + ε)

    ψ is `momentum_decay`.

    Dozat, 2016."""
    def __init__(
        self, params: Iterable[Tensor] | Iterable[dict[str, Any]] | Iterable[tuple[str, Tensor]],
        lr: float | Tensor = 0.002, betas: tuple[float, float] = (0.9, 0.999), eps: float = 1e-08,
        weight_decay: float = 0, momentum_decay: float = 0.004,
        decoupled_weight_decay: bool = False, *, foreach: bool | None = None,
        maximize: bool = False, capturable: bool = False, differentiable: bool = False,
        fused: bool | None = None, norm_group: Any = None, backend: str = 'auto',
        threads: int | None = None, check: str = 'probe', on_nonfinite: str | None = None,
        max_grad_norm: float | None = None, max_grad_value: float | None = None,
        ema_decay: float | None = None, state_dtype: Any = None, master_weights: bool = True,
        seed: int = 0
    ) -> None: ...

class RAdam(Optimizer):
    """Plain momentum until the variance of Adam's rate is bounded, then Adam, rectified for it.

        m ← β₁m + (1 − β₁)g      v ← β₂v + (1 − β₂)g²      m̂ = m / (1 − β₁ᵗ)
        ρ∞ = 2 / (1 − β₂) − 1      ρ = ρ∞ − 2tβ₂ᵗ / (1 − β₂ᵗ)
        r = √((ρ − 4)(ρ − 2)ρ∞ / ((ρ∞ − 4)(ρ∞ − 2)ρ))
        θ ← θ − ηm̂r √(1 − β₂ᵗ) / (√v + ε) if ρ > 5, else θ − ηm̂

    Liu et al., 2020."""
    def __init__(
        self, params: Iterable[Tensor] | Iterable[dict[str, Any]] | Iterable[tuple[str, Tensor]],
        lr: float | Tensor = 0.001, betas: tuple[float, float] = (0.9, 0.999), eps: float = 1e-08,
        weight_decay: float = 0, decoupled_weight_decay: bool = False, *,
        foreach: bool | None = None, maximize: bool = False, capturable: bool = False,
        differentiable: bool = False, fused: bool | None = None, norm_group: Any = None,
        backend: str = 'auto', threads: int | None = None, check: str = 'probe',
        on_nonfinite: str | None = None, max_grad_norm: float | None = None,
        max_grad_value: float | None = None, ema_decay: float | None = None,
        state_dtype: Any = None, master_weights: bool = True, seed: int = 0
    ) -> None: ...

class Lion(Optimizer):
    """Steps by the sign of a blend of momentum and gradient. Its weight decay is decoupled.

        θ ← θ − η sign(β₁m + (1 − β₁)g)      m ← β₂m + (1 − β₂)g

    Chen et al., 2023."""
    def __init__(
        self, params: Iterable[Tensor] | Iterable[dict[str, Any]] | Iterable[tuple[str, Tensor]],
        lr: float | Tensor = 0.0001, betas: tuple[float, float] = (0.9, 0.99),
        weight_decay: float = 0.0, *, maximize: bool = False, decoupled_weight_decay: bool = True,
        foreach: bool | None = None, fused: bool | None = None, capturable: bool = False,
        differentiable: bool = False, norm_group: Any = None, backend: str = 'auto',
        threads: int | None = None, check: str = 'probe', on_nonfinite: str | None = None,
        max_grad_norm: float | None = None, max_grad_value: float | None = None,
        ema_decay: float | None = None, state_dtype: Any = None, master_weights: bool = True,
        seed: int = 0
    ) -> None: ...
