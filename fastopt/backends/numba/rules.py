"""The built-in rules' formulas, for the CPU and CUDA. They are traced like a custom rule.

Each takes a weight, its gradient and the rule's declared state, with None for an array that is
switched off. It returns what to subtract from the weight (under `returns_weight`, the new weight),
the new state, and the numbers that the rule has `carried`. By name it takes any of those, and of:

o, t, size       the rule's options, the step number, and the tensor's number of elements
g2               g², or the rule's reduction of it
project(w)       the nearest weight within the bounds, for state that depends on the new weight
norm(x)          the 2-norm of x over the tensor, of at most two values that depend on no norm
factored(β, ε)   1/√ of a matrix's running mean g², from factors whose mean counts as at least ε

The generator moves whatever is the same for every element out of the loop.
"""

from collections.abc import Callable
from math import exp, log, sqrt
from typing import Any

import numpy as np

from fastopt import rules
from fastopt.rules.terms import smallest_normal

from .primitives import Real

FORMULAS: dict[type, Any] = {}  # by the rule's class. Its subclasses share it.


def formula[F: Callable[..., Any]](rule: type[rules.Rule]) -> Callable[[F], F]:
    return lambda function: FORMULAS.setdefault(rule, function)


def underflow(beta: Real, t: Real) -> Real:
    """The most that flushing to zero can have taken from a sum of squares that decays by beta."""
    return 2 * smallest_normal(t) * (t / max(1, t * (1 - beta)))


def restored(x: Real, eps: Real, lost: Real) -> Real:
    """x gets back what it may have `lost`, unless eps is large enough to hide that."""
    return x + (lost if eps * eps < 2.0**48 * lost else 0)


def root(x: Real, eps: Real, lost: Real, inside: bool = False) -> Real:
    eps = max(0, eps)
    return sqrt(x + (eps + lost)) if inside else sqrt(restored(x, eps, lost)) + eps


def blend(beta: Real, average: Real, sample: Real) -> Real:
    return beta * average + (1 - beta) * sample


def corrected(v: Real, beta: Real, t: Real) -> tuple[Real, Real]:
    """An average of squares without its bias towards zero, and what it may have lost."""
    return v / (1 - beta**t), underflow(beta, t) / (1 - beta**t)


def trust_ratio(above: Real, below: Real) -> Real:
    """Of two norms. A tensor whose gradient has stopped would otherwise take it past float32."""
    return min(2.0**100, above / below)


def own_decoupled_decay(o: rules.Rule) -> Real:
    return o.weight_decay if o.decoupled_weight_decay else 0


@formula(rules.SGD)
def sgd(w: Real, g: Real, m: Real, *, t: Real, o: rules.SGD) -> Any:
    if m is None:
        return o.lr * g, m
    if o.momentum_form == "average":
        m, g = blend(o.momentum, m, g), (1 - o.momentum) * g
    else:
        m = o.momentum * m + (1 - o.dampening if t > 1 else 1) * g
    return o.lr * (o.momentum * m + g if o.nesterov else m), m


@formula(rules.Adagrad)
def adagrad(w: Real, g: Real, s: Real, *, g2: Real, t: Real, o: rules.Adagrad) -> Any:
    s, lr = s + g2, o.lr / (1 + (t - 1) * o.lr_decay)
    return lr * (g / root(s, o.eps, underflow(1, t), o.eps_inside_sqrt)), s


@formula(rules.RMSprop)
def rmsprop(
    w: Real, g: Real, s: Real, mean: Real, m: Real, *, g2: Real, t: Real, o: rules.RMSprop
) -> Any:
    variance = s = blend(o.alpha, s, g2)
    if o.centered:
        mean = blend(o.alpha, mean, g)
        variance = max(0, s - mean * mean)
    direction = g / root(variance, o.eps, underflow(o.alpha, t), o.eps_inside_sqrt)
    if m is not None:
        direction = m = o.momentum * m + direction
    return o.lr * direction, s, mean, m


@formula(rules.Adadelta)
def adadelta(w: Real, g: Real, s: Real, u: Real, *, g2: Real, t: Real, o: rules.Adadelta) -> Any:
    s = blend(o.rho, s, g2)
    d = g / root(s, o.eps, underflow(o.rho, t), inside=True) * root(u, o.eps, 0, inside=True)
    return o.lr * d, s, blend(o.rho, u, d * d)


@formula(rules.AdaDec)
def adadec(w: Real, g: Real, s: Real, *, g2: Real, t: Real, o: rules.AdaDec) -> Any:
    s = o.gamma * s + g2
    return o.lr * (g / root(s, o.eps, underflow(o.gamma, t) * o.window, inside=True)), s


@formula(rules.Adam)
def adam(w: Real, g: Real, m: Real, v: Real, top: Real, *, g2: Real, t: Real, o: rules.Adam) -> Any:
    beta1, beta2 = o.betas
    m, v = blend(beta1, m, g), blend(beta2, v, g2)
    if o.amsgrad:
        top = max(top, v)
    rate, second = o.lr / (1 - beta1**t), top if o.amsgrad else v
    if o.eps_before_correction:
        rate, lost = rate * sqrt(1 - beta2**t), underflow(beta2, t)
    else:
        second, lost = corrected(second, beta2, t)
    return rate * (m / root(second, o.eps, lost, o.eps_inside_sqrt)), m, v, top


@formula(rules.Adamax)
def adamax(w: Real, g: Real, m: Real, u: Real, *, t: Real, o: rules.Adamax) -> Any:
    beta1, beta2 = o.betas
    m, u = blend(beta1, m, g), max(abs(g) + max(sqrt(smallest_normal(t)), o.eps), beta2 * u)
    return o.lr / (1 - beta1**t) * (m / u), m, u


@formula(rules.NAdam)
def nadam(
    w: Real, g: Real, m: Real, v: Real, *, g2: Real, t: Real, mu_product: Real, o: rules.NAdam
) -> Any:
    beta1, beta2 = o.betas
    mu, mu_next = (beta1 * (1 - 0.5 * 0.96 ** (x * o.momentum_decay)) for x in (t, t + 1))
    m, v, product = blend(beta1, m, g), blend(beta2, v, g2), mu_product * mu
    m_hat = mu_next / (1 - product * mu_next) * m + (1 - mu) / (1 - product) * g
    v_hat, lost = corrected(v, beta2, t)
    return o.lr * (m_hat / root(v_hat, o.eps, lost)), m, v, product


@formula(rules.RAdam)
def radam(w: Real, g: Real, m: Real, v: Real, *, g2: Real, t: Real, o: rules.RAdam) -> Any:
    beta1, beta2 = o.betas
    m, v = blend(beta1, m, g), blend(beta2, v, g2)
    step_size, v_bias, limit = o.lr / (1 - beta1**t), 1 - beta2**t, 2 / (1 - beta2) - 1
    rho = limit - 2 * t * beta2**t / v_bias
    if rho > 5:
        r = sqrt(v_bias * (rho - 4) * (rho - 2) * limit / ((limit - 4) * (limit - 2) * rho))
        return step_size * r * (m / root(v, o.eps, underflow(beta2, t))), m, v
    return step_size * m, m, v


@formula(rules.Lion)
def lion(w: Real, g: Real, m: Real, *, o: rules.Lion) -> Any:
    beta1, beta2 = o.betas
    return o.lr * np.sign(blend(beta1, m, g)), blend(beta2, m, g)


@formula(rules.AdEMAMix)
def ademamix(
    w: Real, g: Real, m: Real, v: Real, slow: Real, *, g2: Real, t: Real, o: rules.AdEMAMix
) -> Any:
    (beta1, beta2, beta3), f = o.betas, min(1, t / max(1, o.warmup_steps))
    if f < 1:
        beta3 = exp(1 / ((1 - f) / log(beta1) + f / log(beta3)))
    m, v, slow = blend(beta1, m, g), blend(beta2, v, g2), blend(beta3, slow, g)
    v_hat, lost = corrected(v, beta2, t)
    mixed = m / (1 - beta1**t) + f * o.alpha * slow
    return o.lr * (mixed / root(v_hat, o.eps, lost)), m, v, slow


@formula(rules.ASGD)
def asgd(w: Real, g: Real, ax: Real, *, t: Real, eta: Real, mu: Real, project: Any, o: Any) -> Any:
    eta = eta if t > 1 else o.lr
    w = project((1 - o.lambd * eta) * w - eta * g)
    ax = w if mu == 1 else ax + mu * (w - ax)
    return w, ax, o.lr / max(1, 1 + o.lambd * o.lr * t) ** o.alpha, 1 / max(1, t - o.t0)


@formula(rules.Rprop)
def rprop(w: Real, g: Real, previous: Real, size: Real, *, t: Real, o: Any) -> Any:
    shrink, grow = o.etas
    smallest, largest = (max(smallest_normal(t), x) for x in o.step_sizes)
    trend = np.sign(g) * previous  # a product of two gradients could underflow
    size = np.where(size == 0, o.lr, size) * np.where(
        trend > 0, grow, np.where(trend < 0, shrink, 1)
    )
    size, g = min(max(size, smallest), largest), np.where(trend < 0, g - g, g)
    return size * np.sign(g), g, size


@formula(rules.FTRL)
def ftrl(w: Real, g: Real, n: Real, slope: Real, *, g2: Real, t: Real, project: Any, o: Any) -> Any:
    n, lr, push = n + g2, max(0, o.lr), slope + g
    scale = root(n, o.beta, underflow(1, t))
    pull = w * scale / max(2.0**-60, lr) - push
    l1_slope = min(max(pull, -o.l1), o.l1)
    moved = w - lr * ((push + l1_slope + o.l2 * w) / (scale + lr * o.l2))
    w = project(np.where(abs(pull) < o.l1, 0, moved))
    return w, n, -l1_slope - o.l2 * w


@formula(rules.ScheduleFreeAdamW)
def schedule_free(
    w: Real, g: Real, z: Real, v: Real, *,
    g2: Real, t: Real, lr_max: Real, weight_sum: Real, project: Any, o: Any,
) -> Any:  # fmt: skip
    (beta1, beta2), lr = o.betas, o.lr * min(1, t / max(1, o.warmup_steps))
    lr_max = max(lr_max, lr)
    weight_sum = weight_sum + lr_max * lr_max
    c = lr_max * lr_max / weight_sum if weight_sum > 0 else 0
    z, v = z if t > 1 else w, blend(beta2, v, g2)
    v_hat, lost = corrected(v, beta2, t)
    moved = project(z - lr * (g / root(v_hat, o.eps, lost) + own_decoupled_decay(o) * w))
    return w + (c * (z - w) + (1 - beta1 * (1 - c)) * (moved - z)), moved, v, lr_max, weight_sum


@formula(rules.LAMB)
def lamb(w: Real, g: Real, m: Real, v: Real, *, g2: Real, t: Real, norm: Any, o: rules.LAMB) -> Any:
    beta1, beta2 = o.betas
    m, v = blend(beta1, m, g), blend(beta2, v, g2)
    v_hat, lost = corrected(v, beta2, t)
    u = m / root(v_hat, o.eps, lost) / (1 - beta1**t) + own_decoupled_decay(o) * w
    w_norm, u_norm = norm(w), norm(u)
    return o.lr * np.where(min(w_norm, u_norm) > 0, trust_ratio(w_norm, u_norm), 1) * u, m, v


@formula(rules.LARS)
def lars(w: Real, g: Real, m: Real, *, norm: Any, o: rules.LARS) -> Any:
    w_norm, g_norm, decay = norm(w), norm(g), 0 if o.decoupled_weight_decay else o.weight_decay
    ratio = o.trust_coefficient * trust_ratio(w_norm, g_norm + decay * w_norm + o.eps)
    m = o.momentum * m + np.where(min(w_norm, g_norm) > 0, ratio, 1) * (g + decay * w)
    return o.lr * m, m


@formula(rules.StableAdamW)
def stable_adamw(
    w: Real, g: Real, m: Real, v: Real, *,
    g2: Real, t: Real, norm: Any, size: Real, o: Any,
) -> Any:  # fmt: skip
    (beta1, beta2), eps = o.betas, max(0, o.eps)
    m, v = blend(beta1, m, g), blend(beta2, v, g2)
    v_hat, lost = corrected(v, beta2, t)
    scale = sqrt(restored(v_hat, eps, lost))
    lr = o.lr / max(1, norm(g / max(scale, eps)) / sqrt(size))
    step = lr / (1 - beta1**t) * (m / (scale + eps))
    return w * (1 - lr * own_decoupled_decay(o)) - step, m, v


@formula(rules.Adafactor)
def adafactor(
    w: Real, g: Real, v: Real, *, g2: Real, t: Real, norm: Any, factored: Any, size: Real, o: Any
) -> Any:
    beta, tiny = 1 - t**o.beta2_decay, smallest_normal(t)
    own_epsilon = np.where(tiny == 2.0**-126, 2.0**-23, 2.0**-52)
    eps: Real = max(tiny, np.where(o.eps[0] < 0, own_epsilon, o.eps[0]))
    inverse_rms = factored(beta, eps) if v is None else 1 / sqrt(v := blend(beta, v, g2))
    u = g * min(inverse_rms, 1 / max(eps, sqrt(underflow(beta, t))))
    w_rms, u_rms = norm(w) / sqrt(size), norm(u) / sqrt(size)
    rate = min(o.lr, 1 / sqrt(t)) if o.relative_step else o.lr
    alpha = max(o.eps[1], w_rms) * rate if o.scale_parameter else rate
    return alpha / max(1, u_rms / o.d) * u, v
