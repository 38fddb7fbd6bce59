"""The built-in rules' formulas, for the CPU and CUDA. They are traced like a rule of one's own.

Each takes a weight, its gradient and the rule's declared state, with None for an array that is
switched off. By name it takes any of `o`, the rule's options; `t`, the step number; `mu_product`;
and `g2`, which is g² or the rule's reduction of it. It returns what to subtract from the weight (or
under `returns_weight` the new weight), the new state, and under `keeps_product` the new product.

The generator moves whatever is the same for every element out of the loop.
"""

from collections.abc import Callable
from math import sqrt
from typing import Any

import numpy as np

from fastopt import rules
from fastopt.rules.terms import smallest_normal

from .primitives import F, Real

FORMULAS: dict[type, Any] = {}  # by the rule's class. Its subclasses share it.


def formula(rule: type[rules.Rule]) -> Callable[[F], F]:
    return lambda function: FORMULAS.setdefault(rule, function)


def underflow(beta: Real, t: Real) -> Real:
    """The most that flushing to zero can have taken from a sum of squares that decays by beta."""
    return 2 * smallest_normal(t) * (t / max(1, t * (1 - beta)))


def root(x: Real, eps: Real, lost: Real, inside: bool = False) -> Real:
    """x gets back what it may have `lost`, unless eps is large enough to hide that."""
    eps = max(0, eps)
    if inside:
        return sqrt(x + (eps + lost))
    return sqrt(x + (lost if eps * eps < 2.0**48 * lost else 0)) + eps


def blend(beta: Real, average: Real, sample: Real) -> Real:
    return beta * average + (1 - beta) * sample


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
    v_hat, lost = (x / (1 - beta2**t) for x in (top if o.amsgrad else v, underflow(beta2, t)))
    return o.lr / (1 - beta1**t) * (m / root(v_hat, o.eps, lost, o.eps_inside_sqrt)), m, v, top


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
    v_hat, lost = (x / (1 - beta2**t) for x in (v, underflow(beta2, t)))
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
