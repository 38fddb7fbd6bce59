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

    The first step is undamped. `momentum_form="average"` uses m ← μm + (1 − μ)g throughout."""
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
    """Adagrad (Duchi, Hazan and Singer, 2011).

        s ← s + g²      θ ← θ − ηg / (√s + ε)

    `rowwise` keeps one s for each index of the leading axis, and adds that row's mean g²."""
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
    """RMSprop (Tieleman and Hinton, 2012).

        s ← αs + (1 − α)g²      θ ← θ − ηg / (√s + ε)

    `centered` subtracts the squared mean gradient from s. `momentum` acts on the scaled gradient."""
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
    """Adadelta (Zeiler, 2012).

    s ← ρs + (1 − ρ)g²      d = g √(u + ε) / √(s + ε)      u ← ρu + (1 − ρ)d²      θ ← θ − ηd"""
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
    """A reconstruction of AdaDec (Senior, Heigold, Ranzato and Yang, 2013).

        G ← γG + (sum of g² over the last `window` steps)      θ ← θ − ηg / √(ε + G)

    It is meant to run under a decaying schedule."""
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
    """Adam (Kingma and Ba, 2015).

        m ← β₁m + (1 − β₁)g      v ← β₂v + (1 − β₂)g²
        θ ← θ − η (m / (1 − β₁ᵗ)) / (√(v / (1 − β₂ᵗ)) + ε)

    `amsgrad` divides by the largest v so far."""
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
    """Adam with decoupled weight decay (Loshchilov and Hutter, 2019)."""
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
    """Adam under the infinity norm (Kingma and Ba, 2015).

    m ← β₁m + (1 − β₁)g      u ← max(β₂u, |g| + ε)      θ ← θ − ηm / ((1 − β₁ᵗ)u)"""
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
    """Adam with Nesterov momentum on the schedule μₜ = β₁(1 − 0.96^(tψ) / 2) (Dozat, 2016).

    ψ is `momentum_decay`."""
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
    """Rectified Adam (Liu et al., 2020): plain momentum until the variance of Adam's rate is
    bounded, then Adam with a correction for that variance."""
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
    """Lion (Chen et al., 2023).

    θ ← θ − η sign(β₁m + (1 − β₁)g)      m ← β₂m + (1 − β₂)g"""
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
