# Written by `make stubs` from the rules' declarations. Do not edit.
from collections.abc import Iterable
from typing import Any

from torch import Tensor

from fastopt.rules import Rule

from . import optimizer

__all__ = ['Optimizer', 'SGD', 'Adagrad', 'RMSprop', 'Adadelta', 'AdaDec', 'Adam', 'AdamW',
    'Adamax', 'NAdam', 'RAdam', 'Lion', 'AdEMAMix', 'ASGD', 'Rprop', 'FTRL', 'ScheduleFreeAdamW',
    'LAMB', 'LARS', 'StableAdamW', 'Adafactor', 'Muon', 'SparseAdam']

class Optimizer(optimizer.Optimizer):
    """Any rule, as a torch optimizer.

        opt = fastopt.torch.Optimizer(model.parameters(), fastopt.rules.Adam(), max_grad_norm=1.0)

    The options are those of `fastopt.Optimizer`, and these:

    - `norm_group`: a process group in which every rank optimizes other parameters, and over which
      the norm is therefore summed.
    - `capturable`: whether a CUDA graph may capture a step.
    - `offload`: whether the state of CUDA parameters is kept, and stepped, on the host.
    - `apply_lr_scale`: whether a step multiplies each group's rate by its `lr_scale`.

    `last_step` is the `StepInfo` of the latest call of `step`, or None if that had nothing to do."""
    def __init__(
        self, params: Iterable[Tensor] | Iterable[dict[str, Any]] | Iterable[tuple[str, Tensor]],
        rule: Rule, *, foreach: bool | None = None, fused: bool | None = None,
        capturable: bool = False, differentiable: bool = False, norm_group: Any = None,
        offload: bool = False, apply_lr_scale: bool = False, backend: str = 'auto',
        threads: int | None = None, check: str = 'probe', on_nonfinite: str | None = None,
        max_grad_norm: float | None = None, max_grad_value: float | None = None,
        ema_decay: float | None = None, state_dtype: Any = None, master_weights: bool = True,
        seed: int = 0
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
        decoupled_weight_decay: bool = False,
        bounds: tuple[float | None, float | None] | None = None, momentum_form: str = 'sum',
        capturable: bool = False, norm_group: Any = None, offload: bool = False,
        apply_lr_scale: bool = False, backend: str = 'auto', threads: int | None = None,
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
        decoupled_weight_decay: bool = False,
        bounds: tuple[float | None, float | None] | None = None, eps_inside_sqrt: bool = False,
        rowwise: bool = False, capturable: bool = False, norm_group: Any = None,
        offload: bool = False, apply_lr_scale: bool = False, backend: str = 'auto',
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
        decoupled_weight_decay: bool = False,
        bounds: tuple[float | None, float | None] | None = None, eps_inside_sqrt: bool = False,
        fused: bool | None = None, norm_group: Any = None, offload: bool = False,
        apply_lr_scale: bool = False, backend: str = 'auto', threads: int | None = None,
        check: str = 'probe', on_nonfinite: str | None = None, max_grad_norm: float | None = None,
        max_grad_value: float | None = None, ema_decay: float | None = None,
        state_dtype: Any = None, master_weights: bool = True, seed: int = 0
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
        bounds: tuple[float | None, float | None] | None = None, fused: bool | None = None,
        norm_group: Any = None, offload: bool = False, apply_lr_scale: bool = False,
        backend: str = 'auto', threads: int | None = None, check: str = 'probe',
        on_nonfinite: str | None = None, max_grad_norm: float | None = None,
        max_grad_value: float | None = None, ema_decay: float | None = None,
        state_dtype: Any = None, master_weights: bool = True, seed: int = 0
    ) -> None: ...

class AdaDec(Optimizer):
    """Adagrad that forgets. It is meant to run under a decaying schedule.

        G ← γG + (sum of g² over the last `window` steps)      θ ← θ − ηg / √(ε + G)

    A reconstruction of Senior, Heigold, Ranzato and Yang, 2013."""
    def __init__(
        self, params: Iterable[Tensor] | Iterable[dict[str, Any]] | Iterable[tuple[str, Tensor]],
        lr: float | Tensor = 0.01, gamma: float = 0.999, window: int = 1, eps: float = 1.0,
        weight_decay: float = 0.0, *, maximize: bool = False, decoupled_weight_decay: bool = False,
        bounds: tuple[float | None, float | None] | None = None, foreach: bool | None = None,
        fused: bool | None = None, capturable: bool = False, differentiable: bool = False,
        norm_group: Any = None, offload: bool = False, apply_lr_scale: bool = False,
        backend: str = 'auto', threads: int | None = None, check: str = 'probe',
        on_nonfinite: str | None = None, max_grad_norm: float | None = None,
        max_grad_value: float | None = None, ema_decay: float | None = None,
        state_dtype: Any = None, master_weights: bool = True, seed: int = 0
    ) -> None: ...

class Adam(Optimizer):
    """Steps along the average gradient, scaled by the root of its average square.

        m ← β₁m + (1 − β₁)g      v ← β₂v + (1 − β₂)g²
        θ ← θ − η (m / (1 − β₁ᵗ)) / (√(v / (1 − β₂ᵗ)) + ε)

    `amsgrad` divides by the largest v so far. `rowwise` keeps one v for each index of the leading
    axis, and feeds it that row's mean g². `eps_before_correction` divides by
    (√v + ε) / √(1 − β₂ᵗ), as Keras and torch's SparseAdam do.

    Kingma and Ba, 2015."""
    def __init__(
        self, params: Iterable[Tensor] | Iterable[dict[str, Any]] | Iterable[tuple[str, Tensor]],
        lr: float | Tensor = 0.001, betas: tuple[float | Tensor, float | Tensor] = (0.9, 0.999),
        eps: float = 1e-08, weight_decay: float = 0, amsgrad: bool = False, *,
        foreach: bool | None = None, maximize: bool = False, capturable: bool = False,
        differentiable: bool = False, fused: bool | None = None,
        decoupled_weight_decay: bool = False,
        bounds: tuple[float | None, float | None] | None = None, eps_inside_sqrt: bool = False,
        rowwise: bool = False, eps_before_correction: bool = False, norm_group: Any = None,
        offload: bool = False, apply_lr_scale: bool = False, backend: str = 'auto',
        threads: int | None = None, check: str = 'probe', on_nonfinite: str | None = None,
        max_grad_norm: float | None = None, max_grad_value: float | None = None,
        ema_decay: float | None = None, state_dtype: Any = None, master_weights: bool = True,
        seed: int = 0
    ) -> None: ...

class AdamW(Optimizer):
    """Adam with decoupled weight decay.

        m ← β₁m + (1 − β₁)g      v ← β₂v + (1 − β₂)g²
        θ ← θ(1 − ηλ) − η (m / (1 − β₁ᵗ)) / (√(v / (1 − β₂ᵗ)) + ε)

    λ is `weight_decay`. `amsgrad` and `rowwise` are as in Adam.

    Loshchilov and Hutter, 2019."""
    def __init__(
        self, params: Iterable[Tensor] | Iterable[dict[str, Any]] | Iterable[tuple[str, Tensor]],
        lr: float | Tensor = 0.001, betas: tuple[float | Tensor, float | Tensor] = (0.9, 0.999),
        eps: float = 1e-08, weight_decay: float = 0.01, amsgrad: bool = False, *,
        maximize: bool = False, foreach: bool | None = None, capturable: bool = False,
        differentiable: bool = False, fused: bool | None = None,
        decoupled_weight_decay: bool = True,
        bounds: tuple[float | None, float | None] | None = None, eps_inside_sqrt: bool = False,
        rowwise: bool = False, eps_before_correction: bool = False, norm_group: Any = None,
        offload: bool = False, apply_lr_scale: bool = False, backend: str = 'auto',
        threads: int | None = None, check: str = 'probe', on_nonfinite: str | None = None,
        max_grad_norm: float | None = None, max_grad_value: float | None = None,
        ema_decay: float | None = None, state_dtype: Any = None, master_weights: bool = True,
        seed: int = 0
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
        decoupled_weight_decay: bool = False,
        bounds: tuple[float | None, float | None] | None = None, fused: bool | None = None,
        norm_group: Any = None, offload: bool = False, apply_lr_scale: bool = False,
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
        bounds: tuple[float | None, float | None] | None = None, fused: bool | None = None,
        norm_group: Any = None, offload: bool = False, apply_lr_scale: bool = False,
        backend: str = 'auto', threads: int | None = None, check: str = 'probe',
        on_nonfinite: str | None = None, max_grad_norm: float | None = None,
        max_grad_value: float | None = None, ema_decay: float | None = None,
        state_dtype: Any = None, master_weights: bool = True, seed: int = 0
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
        differentiable: bool = False, bounds: tuple[float | None, float | None] | None = None,
        fused: bool | None = None, norm_group: Any = None, offload: bool = False,
        apply_lr_scale: bool = False, backend: str = 'auto', threads: int | None = None,
        check: str = 'probe', on_nonfinite: str | None = None, max_grad_norm: float | None = None,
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
        bounds: tuple[float | None, float | None] | None = None, foreach: bool | None = None,
        fused: bool | None = None, capturable: bool = False, differentiable: bool = False,
        norm_group: Any = None, offload: bool = False, apply_lr_scale: bool = False,
        backend: str = 'auto', threads: int | None = None, check: str = 'probe',
        on_nonfinite: str | None = None, max_grad_norm: float | None = None,
        max_grad_value: float | None = None, ema_decay: float | None = None,
        state_dtype: Any = None, master_weights: bool = True, seed: int = 0
    ) -> None: ...

class AdEMAMix(Optimizer):
    """Adam plus a slow average of the gradient, for long runs. Its weight decay is decoupled.

        m ← β₁m + (1 − β₁)g      v ← β₂v + (1 − β₂)g²      q ← β₃q + (1 − β₃)g
        θ ← θ(1 − ηλ) − η (m / (1 − β₁ᵗ) + αq) / (√(v / (1 − β₂ᵗ)) + ε)

    Over `warmup_steps`, α rises from 0, and the slow average's half-life from that of m.

    Pagliardini, Ablin and Grangier, 2024."""
    def __init__(
        self, params: Iterable[Tensor] | Iterable[dict[str, Any]] | Iterable[tuple[str, Tensor]],
        lr: float | Tensor = 0.001, betas: tuple[float, float, float] = (0.9, 0.999, 0.9999),
        alpha: float = 5.0, eps: float = 1e-08, weight_decay: float = 0.0, warmup_steps: int = 0, *,
        maximize: bool = False, decoupled_weight_decay: bool = True,
        bounds: tuple[float | None, float | None] | None = None, foreach: bool | None = None,
        fused: bool | None = None, capturable: bool = False, differentiable: bool = False,
        norm_group: Any = None, offload: bool = False, apply_lr_scale: bool = False,
        backend: str = 'auto', threads: int | None = None, check: str = 'probe',
        on_nonfinite: str | None = None, max_grad_norm: float | None = None,
        max_grad_value: float | None = None, ema_decay: float | None = None,
        state_dtype: Any = None, master_weights: bool = True, seed: int = 0
    ) -> None: ...

class ASGD(Optimizer):
    """Gradient descent at a falling rate, with an average of the weights from step t₀ on.

        θ ← θ(1 − lambd ηₜ) − ηₜg      a ← a + μₜ(θ − a)
        ηₜ₊₁ = η / (1 + lambd ηt)^α      μₜ₊₁ = 1 / max(1, t − t₀)      η₁ = η      μ₁ = 1

    `averaged()` puts a in the weights.

    Polyak and Juditsky, 1992."""
    def __init__(
        self, params: Iterable[Tensor] | Iterable[dict[str, Any]] | Iterable[tuple[str, Tensor]],
        lr: float | Tensor = 0.01, lambd: float = 0.0001, alpha: float = 0.75,
        t0: float = 1000000.0, weight_decay: float = 0, foreach: bool | None = None,
        maximize: bool = False, differentiable: bool = False, capturable: bool = False, *,
        decoupled_weight_decay: bool = False,
        bounds: tuple[float | None, float | None] | None = None, fused: bool | None = None,
        norm_group: Any = None, offload: bool = False, apply_lr_scale: bool = False,
        backend: str = 'auto', threads: int | None = None, check: str = 'probe',
        on_nonfinite: str | None = None, max_grad_norm: float | None = None,
        max_grad_value: float | None = None, ema_decay: float | None = None,
        state_dtype: Any = None, master_weights: bool = True, seed: int = 0
    ) -> None: ...

class Rprop(Optimizer):
    """Steps by each gradient's sign, for full-batch training.

        θ ← θ − s sign(g)

    s starts at η and stays within `step_sizes`. It grows by etas[1] while g keeps its sign. When g
    turns, s shrinks by etas[0] and the weight rests for that step.

    Riedmiller and Braun, 1993."""
    def __init__(
        self, params: Iterable[Tensor] | Iterable[dict[str, Any]] | Iterable[tuple[str, Tensor]],
        lr: float | Tensor = 0.01, etas: tuple[float, float] = (0.5, 1.2),
        step_sizes: tuple[float, float] = (1e-06, 50), *, capturable: bool = False,
        foreach: bool | None = None, maximize: bool = False, differentiable: bool = False,
        decoupled_weight_decay: bool = False,
        bounds: tuple[float | None, float | None] | None = None, weight_decay: float = 0.0,
        fused: bool | None = None, norm_group: Any = None, offload: bool = False,
        apply_lr_scale: bool = False, backend: str = 'auto', threads: int | None = None,
        check: str = 'probe', on_nonfinite: str | None = None, max_grad_norm: float | None = None,
        max_grad_value: float | None = None, ema_decay: float | None = None,
        state_dtype: Any = None, master_weights: bool = True, seed: int = 0
    ) -> None: ...

class FTRL(Optimizer):
    """Adagrad with exact L1 and L2 penalties, which leave many weights at zero.

        n ← n + g²      D = β + √n      y = θD − η(u + g)
        θ ← sign(y) max(|y| − ηλ₁, 0) / (D + ηλ₂)      u ← −clip(y / η, ±λ₁) − λ₂θ

    From zero weights at a constant rate this is FTRL-Proximal, whose z is u − θD / η. Unlike that,
    it keeps starting weights and follows any schedule.

    McMahan et al., 2013."""
    def __init__(
        self, params: Iterable[Tensor] | Iterable[dict[str, Any]] | Iterable[tuple[str, Tensor]],
        lr: float | Tensor = 0.1, beta: float = 1.0, l1: float = 0.0, l2: float = 0.0, *,
        maximize: bool = False, decoupled_weight_decay: bool = False,
        bounds: tuple[float | None, float | None] | None = None, weight_decay: float = 0.0,
        foreach: bool | None = None, fused: bool | None = None, capturable: bool = False,
        differentiable: bool = False, norm_group: Any = None, offload: bool = False,
        apply_lr_scale: bool = False, backend: str = 'auto', threads: int | None = None,
        check: str = 'probe', on_nonfinite: str | None = None, max_grad_norm: float | None = None,
        max_grad_value: float | None = None, ema_decay: float | None = None,
        state_dtype: Any = None, master_weights: bool = True, seed: int = 0
    ) -> None: ...

class ScheduleFreeAdamW(Optimizer):
    """Averages its iterates z in the place of a decaying schedule.

        v ← β₂v + (1 − β₂)g²      u = g / (√(v / (1 − β₂ᵗ)) + ε) + λθ      η′ = η min(1, t / warmup)
        θ ← (1 − c)θ + cz − η′(1 − β₁(1 − c))u      z ← z − η′u

    c is this step's share of the sum of (largest η′ so far)². Gradients are taken at θ, but the
    weights to evaluate are (θ − (1 − β₁)z) / β₁, which `averaged()` puts in place.

    Defazio et al., 2024."""
    def __init__(
        self, params: Iterable[Tensor] | Iterable[dict[str, Any]] | Iterable[tuple[str, Tensor]],
        lr: float | Tensor = 0.0025, betas: tuple[float, float] = (0.9, 0.999), eps: float = 1e-08,
        weight_decay: float = 0.0, warmup_steps: int = 0, *, maximize: bool = False,
        decoupled_weight_decay: bool = True,
        bounds: tuple[float | None, float | None] | None = None, foreach: bool | None = None,
        fused: bool | None = None, capturable: bool = False, differentiable: bool = False,
        norm_group: Any = None, offload: bool = False, apply_lr_scale: bool = False,
        backend: str = 'auto', threads: int | None = None, check: str = 'probe',
        on_nonfinite: str | None = None, max_grad_norm: float | None = None,
        max_grad_value: float | None = None, ema_decay: float | None = None,
        state_dtype: Any = None, master_weights: bool = True, seed: int = 0
    ) -> None: ...

class LAMB(Optimizer):
    """Adam's direction, at a length that follows each tensor's own. It is for large batches.

        u = m̂ / (√v̂ + ε) + λθ      θ ← θ − η (‖θ‖ / ‖u‖) u

    m̂ and v̂ are Adam's corrected moments. The ratio is 1 if either norm is 0.

    You et al., 2020."""
    def __init__(
        self, params: Iterable[Tensor] | Iterable[dict[str, Any]] | Iterable[tuple[str, Tensor]],
        lr: float | Tensor = 0.001, betas: tuple[float, float] = (0.9, 0.999), eps: float = 1e-06,
        weight_decay: float = 0.0, *, maximize: bool = False, decoupled_weight_decay: bool = True,
        bounds: tuple[float | None, float | None] | None = None, foreach: bool | None = None,
        fused: bool | None = None, capturable: bool = False, differentiable: bool = False,
        norm_group: Any = None, offload: bool = False, apply_lr_scale: bool = False,
        backend: str = 'auto', threads: int | None = None, check: str = 'probe',
        on_nonfinite: str | None = None, max_grad_norm: float | None = None,
        max_grad_value: float | None = None, ema_decay: float | None = None,
        state_dtype: Any = None, master_weights: bool = True, seed: int = 0
    ) -> None: ...

class LARS(Optimizer):
    """Momentum on a gradient that is scaled to each tensor's length. It is for large batches.

        ρ = τ‖θ‖ / (‖g‖ + λ‖θ‖ + ε)      m ← μm + ρ(g + λθ)      θ ← θ − ηm

    τ is `trust_coefficient` and μ is `momentum`. ρ is 1 if either norm is 0.

    You, Gitman and Ginsburg, 2017."""
    def __init__(
        self, params: Iterable[Tensor] | Iterable[dict[str, Any]] | Iterable[tuple[str, Tensor]],
        lr: float | Tensor = 1.0, momentum: float = 0.9, weight_decay: float = 0.0,
        trust_coefficient: float = 0.001, eps: float = 1e-08, *, maximize: bool = False,
        decoupled_weight_decay: bool = False,
        bounds: tuple[float | None, float | None] | None = None, foreach: bool | None = None,
        fused: bool | None = None, capturable: bool = False, differentiable: bool = False,
        norm_group: Any = None, offload: bool = False, apply_lr_scale: bool = False,
        backend: str = 'auto', threads: int | None = None, check: str = 'probe',
        on_nonfinite: str | None = None, max_grad_norm: float | None = None,
        max_grad_value: float | None = None, ema_decay: float | None = None,
        state_dtype: Any = None, master_weights: bool = True, seed: int = 0
    ) -> None: ...

class StableAdamW(Optimizer):
    """AdamW that slows down while a tensor's v is out of date. It takes the place of clipping.

        η′ = η / max(1, √mean(g² / max(v̂, ε²)))      θ ← θ(1 − η′λ) − η′m̂ / (√v̂ + ε)

    m̂ and v̂ are Adam's corrected moments.

    Wortsman et al., 2023."""
    def __init__(
        self, params: Iterable[Tensor] | Iterable[dict[str, Any]] | Iterable[tuple[str, Tensor]],
        lr: float | Tensor = 0.001, betas: tuple[float, float] = (0.9, 0.99), eps: float = 1e-06,
        weight_decay: float = 0.01, *, maximize: bool = False, decoupled_weight_decay: bool = True,
        bounds: tuple[float | None, float | None] | None = None, foreach: bool | None = None,
        fused: bool | None = None, capturable: bool = False, differentiable: bool = False,
        norm_group: Any = None, offload: bool = False, apply_lr_scale: bool = False,
        backend: str = 'auto', threads: int | None = None, check: str = 'probe',
        on_nonfinite: str | None = None, max_grad_norm: float | None = None,
        max_grad_value: float | None = None, ema_decay: float | None = None,
        state_dtype: Any = None, master_weights: bool = True, seed: int = 0
    ) -> None: ...

class Adafactor(Optimizer):
    """Keeps a matrix's second moment as one number for each row and one for each column.

        β = 1 − t^beta2_decay      R ← βR + (1 − β) rowmean(g²)      C ← βC + (1 − β) colmean(g²)
        U = g / max(√(RC / max(mean R, ε₁)), ε₁)      α = max(ε₂, rms θ) min(η, 1 / √t)
        θ ← θ(1 − ηλ) − αU / max(1, rms(U) / d)

    Matrices are the last two axes, and a vector keeps a plain average of g². ε₁ = None is the
    arithmetic's own epsilon. `scale_parameter=False` drops α's first factor, and
    `relative_step=False` makes its second η.

    Shazeer and Stern, 2018."""
    def __init__(
        self, params: Iterable[Tensor] | Iterable[dict[str, Any]] | Iterable[tuple[str, Tensor]],
        lr: float | Tensor = 0.01, beta2_decay: float = -0.8,
        eps: tuple[float | None, float] = (None, 0.001), d: float = 1.0, weight_decay: float = 0.0,
        *, foreach: bool | None = None, maximize: bool = False, decoupled_weight_decay: bool = True,
        bounds: tuple[float | None, float | None] | None = None, relative_step: bool = True,
        scale_parameter: bool = True, fused: bool | None = None, capturable: bool = False,
        differentiable: bool = False, norm_group: Any = None, offload: bool = False,
        apply_lr_scale: bool = False, backend: str = 'auto', threads: int | None = None,
        check: str = 'probe', on_nonfinite: str | None = None, max_grad_norm: float | None = None,
        max_grad_value: float | None = None, ema_decay: float | None = None,
        state_dtype: Any = None, master_weights: bool = True, seed: int = 0
    ) -> None: ...

class Muon(Optimizer):
    """Momentum with its singular values pushed towards 1. It is for the matrices of hidden layers.

        m ← μm + (1 − μ)g      U = (1 − μ)g + μm under nesterov, else m      X = U / max(‖U‖, ε)
        `ns_steps` times:  A = XXᵀ      X ← aX + (bA + cA²)X
        θ ← θ(1 − ηλ) − ηsX

    `ns_coefficients` is (a, b, c), or one such triple for each step. s is √max(1, rows / columns),
    or 0.2 √max(rows, columns) under `adjust_lr_fn="match_rms_adamw"`. The axes after the first
    count as one. Other parameters go in a group such as `{"params": others, "rule": "AdamW"}`.

    Jordan et al., 2024; Liu et al., 2025."""
    def __init__(
        self, params: Iterable[Tensor] | Iterable[dict[str, Any]] | Iterable[tuple[str, Tensor]],
        lr: float | Tensor = 0.001, weight_decay: float = 0.1, momentum: float = 0.95,
        nesterov: bool = True,
        ns_coefficients: tuple[float, float, float] = (3.4445, -4.775, 2.0315), eps: float = 1e-07,
        ns_steps: int = 5, adjust_lr_fn: str | None = None, *, maximize: bool = False,
        decoupled_weight_decay: bool = True,
        bounds: tuple[float | None, float | None] | None = None, foreach: bool | None = None,
        fused: bool | None = None, capturable: bool = False, differentiable: bool = False,
        norm_group: Any = None, offload: bool = False, apply_lr_scale: bool = False,
        backend: str = 'auto', threads: int | None = None, check: str = 'probe',
        on_nonfinite: str | None = None, max_grad_norm: float | None = None,
        max_grad_value: float | None = None, ema_decay: float | None = None,
        state_dtype: Any = None, master_weights: bool = True, seed: int = 0
    ) -> None: ...

class SparseAdam(Optimizer):
    """Adam as torch has it for sparse gradients. Only the rows that a gradient names are updated.

        m ← β₁m + (1 − β₁)g      v ← β₂v + (1 − β₂)g²
        θ ← θ − η (m / (1 − β₁ᵗ)) √(1 − β₂ᵗ) / (√v + ε)

    It is Adam under `eps_before_correction`, with the arguments of its namesake in torch.optim."""
    def __init__(
        self, params: Iterable[Tensor] | Iterable[dict[str, Any]] | Iterable[tuple[str, Tensor]],
        lr: float | Tensor = 0.001, betas: tuple[float, float] = (0.9, 0.999), eps: float = 1e-08,
        maximize: bool = False, *, decoupled_weight_decay: bool = False,
        bounds: tuple[float | None, float | None] | None = None, weight_decay: float = 0.0,
        amsgrad: bool = False, eps_inside_sqrt: bool = False, rowwise: bool = False,
        eps_before_correction: bool = True, foreach: bool | None = None, fused: bool | None = None,
        capturable: bool = False, differentiable: bool = False, norm_group: Any = None,
        offload: bool = False, apply_lr_scale: bool = False, backend: str = 'auto',
        threads: int | None = None, check: str = 'probe', on_nonfinite: str | None = None,
        max_grad_norm: float | None = None, max_grad_value: float | None = None,
        ema_decay: float | None = None, state_dtype: Any = None, master_weights: bool = True,
        seed: int = 0
    ) -> None: ...
