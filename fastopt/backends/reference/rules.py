"""Each rule as its paper or torch's documentation writes it.

The verifier runs these on numbers that carry their own error bounds, so they use only arithmetic
operators and NumPy's sqrt, minimum, maximum, where, sign and abs.
"""

import math
from dataclasses import dataclass, field
from functools import singledispatch
from typing import Any

import numpy as np

from fastopt import rules

_LARGEST_RATIO = 2.0**100  # of two norms


def clamp(x: Any, low: float, high: float) -> Any:
    return np.minimum(np.maximum(x, low), high)


@dataclass
class Step:
    """What a rule sees. It replaces entries of `state` and of `carried`."""

    weights: Any
    g: Any
    g2: Any  # g², or the rule's reduction of it
    state: dict[str, Any]
    t: Any
    lr: float
    carried: dict[str, Any]
    smallest: float  # the smallest number that the kernels' arithmetic and state both hold
    bounds: tuple[float, float] | None
    totals: np.ndarray  # the tensor's size, and the sums of the squares of what is `measured`
    measured: list[Any] = field(default_factory=list)

    def norm(self, value: Any) -> float:
        """Over the whole tensor. A first run, whose results are dropped, finds what to sum."""
        self.measured.append(value)
        return np.sqrt(self.totals[len(self.measured)])

    def rms(self, value: Any) -> float:
        return self.norm(value) / np.sqrt(self.totals[0])

    def factor(self, value: float) -> Any:
        """One that follows from norms. Kernels hold it in the arithmetic of their elements."""
        return 0 * self.weights + value

    def project(self, weights: Any) -> Any:
        return clamp(weights, *self.bounds) if self.bounds else weights

    def underflow(self, beta: float) -> Any:
        """The most that flushing to zero can have taken from a sum of squares that decays so."""
        t = np.asarray(self.t)
        return 2 * self.smallest * t / np.maximum(1, t * (1 - beta))

    def root(
        self, x: Any, eps: float, lost: Any, inside: bool = False, plus_eps: bool = True
    ) -> Any:
        """x gets back what it may have `lost`, unless eps is large enough to hide that."""
        eps, lost = max(eps, 0), float(np.asarray(lost))
        if inside:
            return np.sqrt(x + (eps + lost))
        return np.sqrt(x + lost * (eps < 2**24 * lost**0.5)) + eps * plus_eps

    def average(self, name: str, beta: float, sample: Any) -> Any:
        self.state[name] = beta * self.state[name] + (1 - beta) * sample
        return self.state[name]


@singledispatch
def descent(rule: rules.Rule, x: Step) -> Any:
    """Advance the state. Return what to subtract, or under `returns_weight` the new weights."""
    raise TypeError(f"{rule.name} has no reference")


@descent.register
def _sgd(rule: rules.SGD, x: Step) -> Any:
    mu = rule.momentum
    if mu == 0:
        return x.lr * x.g
    averaged = rule.momentum_form == "average"
    g = (1 - mu) * x.g if averaged else x.g
    push = (1 - rule.dampening) * g if x.t > 1 and not averaged else g
    m = x.state["momentum_buffer"] = mu * x.state["momentum_buffer"] + push
    return x.lr * (g + mu * m if rule.nesterov else m)


@descent.register
def _adagrad(rule: rules.Adagrad, x: Step) -> Any:
    s = x.state["sum"] = x.state["sum"] + x.g2
    lr = x.lr / (1 + (x.t - 1) * rule.lr_decay)
    return lr * x.g / x.root(s, rule.eps, x.underflow(1), rule.eps_inside_sqrt)


@descent.register
def _rmsprop(rule: rules.RMSprop, x: Step) -> Any:
    s = x.average("square_avg", rule.alpha, x.g2)
    if rule.centered:
        mean = x.average("grad_avg", rule.alpha, x.g)
        s = np.maximum(s - mean * mean, 0)
    direction = x.g / x.root(s, rule.eps, x.underflow(rule.alpha), rule.eps_inside_sqrt)
    if rule.momentum > 0:
        direction = rule.momentum * x.state["momentum_buffer"] + direction
        x.state["momentum_buffer"] = direction
    return x.lr * direction


@descent.register
def _adadelta(rule: rules.Adadelta, x: Step) -> Any:
    s = x.average("square_avg", rule.rho, x.g2)
    scale = x.root(x.state["acc_delta"], rule.eps, 0, True)
    d = x.g * scale / x.root(s, rule.eps, x.underflow(rule.rho), True)
    x.average("acc_delta", rule.rho, d * d)
    return x.lr * d


@descent.register
def _adadec(rule: rules.AdaDec, x: Step) -> Any:
    total = x.state["sum"] = rule.gamma * x.state["sum"] + x.g2
    return x.lr * x.g / x.root(total, rule.eps, x.underflow(rule.gamma) * rule.window, True)


@descent.register
def _adam(rule: rules.Adam, x: Step) -> Any:
    beta1, beta2 = rule.betas
    m = x.average("exp_avg", beta1, x.g)
    v = x.average("exp_avg_sq", beta2, x.g2)
    if rule.amsgrad:
        v = x.state["max_exp_avg_sq"] = np.maximum(x.state["max_exp_avg_sq"], v)
    m_hat = m / (1 - beta1**x.t)
    if rule.eps_before_correction:
        root = x.root(v, rule.eps, x.underflow(beta2), rule.eps_inside_sqrt)
        return x.lr * (1 - beta2**x.t) ** 0.5 * m_hat / root
    v_hat, lost = (value / (1 - beta2**x.t) for value in (v, x.underflow(beta2)))
    return x.lr * m_hat / x.root(v_hat, rule.eps, lost, rule.eps_inside_sqrt)


@descent.register
def _adamax(rule: rules.Adamax, x: Step) -> Any:
    beta1, beta2 = rule.betas
    m = x.average("exp_avg", beta1, x.g)
    u = np.maximum(beta2 * x.state["exp_inf"], abs(x.g) + max(rule.eps, x.smallest**0.5))
    x.state["exp_inf"] = u
    return x.lr * m / ((1 - beta1**x.t) * u)


@descent.register
def _nadam(rule: rules.NAdam, x: Step) -> Any:
    beta1, beta2 = rule.betas
    mu, mu_next = (beta1 * (1 - 0.96 ** (t * rule.momentum_decay) / 2) for t in (x.t, x.t + 1))
    x.carried["mu_product"] = product = x.carried["mu_product"] * mu
    m = x.average("exp_avg", beta1, x.g)
    v_hat = x.average("exp_avg_sq", beta2, x.g2) / (1 - beta2**x.t)
    m_hat = mu_next * m / (1 - product * mu_next) + (1 - mu) * x.g / (1 - product)
    return x.lr * m_hat / x.root(v_hat, rule.eps, x.underflow(beta2) / (1 - beta2**x.t))


@descent.register
def _radam(rule: rules.RAdam, x: Step) -> Any:
    beta1, beta2 = rule.betas
    m_hat = x.average("exp_avg", beta1, x.g) / (1 - beta1**x.t)
    v = x.average("exp_avg_sq", beta2, x.g2)
    rho_inf = 2 / (1 - beta2) - 1
    rho = rho_inf - 2 * x.t * beta2**x.t / (1 - beta2**x.t)
    if not rho > 5:
        return x.lr * m_hat
    rectifier = np.sqrt((rho - 4) * (rho - 2) * rho_inf / ((rho_inf - 4) * (rho_inf - 2) * rho))
    divisor = x.root(v, rule.eps, x.underflow(beta2))
    return x.lr * m_hat * rectifier * np.sqrt(1 - beta2**x.t) / divisor


@descent.register
def _lion(rule: rules.Lion, x: Step) -> Any:
    beta1, beta2 = rule.betas
    direction = np.sign(beta1 * x.state["exp_avg"] + (1 - beta1) * x.g)
    x.average("exp_avg", beta2, x.g)
    return x.lr * direction


def _moments(rule: Any, x: Step) -> tuple[Any, Any, Any]:
    """Adam's corrected m and v, and what underflow may have taken from the latter."""
    beta1, beta2 = rule.betas[:2]
    m_hat = x.average("exp_avg", beta1, x.g) / (1 - beta1**x.t)
    v_hat = x.average("exp_avg_sq", beta2, x.g2) / (1 - beta2**x.t)
    return m_hat, v_hat, x.underflow(beta2) / (1 - beta2**x.t)


def _own_decay(rule: rules.Rule) -> float:
    return 0.0 if rule.outer_decay else rule.weight_decay


def _warmed_up(steps: int, x: Step) -> float:
    return min(1.0, float(np.asarray(x.t)) / max(steps, 1))


@descent.register
def _ademamix(rule: rules.AdEMAMix, x: Step) -> Any:
    f, (beta1, _, beta3) = _warmed_up(rule.warmup_steps, x), rule.betas
    if f < 1:
        beta3 = np.exp(1 / ((1 - f) / np.log(beta1) + f / np.log(beta3)))
    m_hat, v_hat, lost = _moments(rule, x)
    slow = x.average("exp_avg_slow", beta3, x.g)
    return x.lr * (m_hat + f * rule.alpha * slow) / x.root(v_hat, rule.eps, lost)


@descent.register
def _asgd(rule: rules.ASGD, x: Step) -> Any:
    t, average = float(np.asarray(x.t)), x.state["ax"]
    eta, mu = x.carried["eta"] if t > 1 else x.lr, x.carried["mu"]
    weights = x.project(x.weights * (1 - rule.lambd * eta) - eta * x.g)
    x.state["ax"] = weights if mu == 1 else average + mu * (weights - average)
    x.carried["eta"] = x.lr / np.maximum(1, 1 + rule.lambd * x.lr * t) ** rule.alpha
    x.carried["mu"] = 1 / max(1, t - rule.t0)
    return weights


@descent.register
def _rprop(rule: rules.Rprop, x: Step) -> Any:
    shrink, grow = rule.etas
    trend, size = np.sign(x.g) * np.sign(x.state["prev"]), x.state["step_size"]
    size = np.where(np.abs(np.asarray(size)) < x.smallest, x.lr + 0 * size, size)  # not started
    size = size * np.where(trend > 0.5, grow, np.where(trend < -0.5, shrink, 1))
    x.state["step_size"] = size = clamp(size, *(max(end, x.smallest) for end in rule.step_sizes))
    x.state["prev"] = g = np.where(trend < -0.5, 0 * x.g, x.g)
    return size * np.sign(g)


@descent.register
def _ftrl(rule: rules.FTRL, x: Step) -> Any:
    lr, push = max(x.lr, 0), x.state["slope"] + x.g
    n = x.state["sum"] = x.state["sum"] + x.g2
    scale = x.root(n, rule.beta, x.underflow(1))
    # The soft threshold of y = θD − η(u + g), in a form that has a limit as η goes to 0.
    pull = x.weights * scale / max(lr, 2.0**-60) - push
    l1_slope = clamp(pull, -rule.l1, rule.l1)
    step = lr * ((push + l1_slope + rule.l2 * x.weights) / (scale + lr * rule.l2))
    weights = x.project(np.where(abs(pull) < rule.l1, 0, x.weights - step))
    x.state["slope"] = -l1_slope - rule.l2 * weights
    return weights


@descent.register
def _schedule_free(rule: rules.ScheduleFreeAdamW, x: Step) -> Any:
    (beta1, beta2), lr = rule.betas, x.lr * _warmed_up(rule.warmup_steps, x)
    lr_max = x.carried["lr_max"] = max(lr, x.carried["lr_max"])
    x.carried["weight_sum"] += lr_max * lr_max
    c = lr_max * lr_max / x.carried["weight_sum"] if x.carried["weight_sum"] > 0 else 0.0
    v_hat = x.average("exp_avg_sq", beta2, x.g2) / (1 - beta2**x.t)
    u = x.g / x.root(v_hat, rule.eps, x.underflow(beta2) / (1 - beta2**x.t))
    z = x.state["z"] if x.t > 1 else x.weights
    x.state["z"] = x.project(z - lr * (u + _own_decay(rule) * x.weights))
    return (1 - c) * x.weights + c * z + (1 - beta1 * (1 - c)) * (x.state["z"] - z)


@descent.register
def _lamb(rule: rules.LAMB, x: Step) -> Any:
    m_hat, v_hat, lost = _moments(rule, x)
    u = m_hat / x.root(v_hat, rule.eps, lost) + _own_decay(rule) * x.weights
    weight_norm, u_norm = x.norm(x.weights), x.norm(u)
    ratio = min(_LARGEST_RATIO, weight_norm / u_norm) if weight_norm and u_norm else 1
    return x.factor(x.lr * ratio) * u


@descent.register
def _lars(rule: rules.LARS, x: Step) -> Any:
    weight_norm, g_norm, decay, ratio = x.norm(x.weights), x.norm(x.g), _own_decay(rule), 1.0
    if weight_norm and g_norm:
        ratio = weight_norm / (g_norm + decay * weight_norm + rule.eps)
        ratio = rule.trust_coefficient * min(_LARGEST_RATIO, ratio)
    m = rule.momentum * x.state["momentum_buffer"] + x.factor(ratio) * (x.g + decay * x.weights)
    x.state["momentum_buffer"] = m
    return x.lr * m


@descent.register
def _stable_adamw(rule: rules.StableAdamW, x: Step) -> Any:
    m_hat, v_hat, lost = _moments(rule, x)
    divisor = x.root(v_hat, rule.eps, lost, plus_eps=False)
    lr = x.lr / max(1, x.rms(x.g / np.maximum(divisor, rule.eps)))
    return x.weights * (1 - lr * _own_decay(rule)) - lr * m_hat / x.root(v_hat, rule.eps, lost)


def factoring(rule: Any, t: float, smallest: float) -> tuple[float, float]:
    """Adafactor's β and ε₁."""
    own_epsilon = 2.0**-23 if smallest == 2.0**-126 else 2.0**-52
    eps = own_epsilon if rule.eps[0] is None else rule.eps[0]
    return 1 - t**rule.beta2_decay, max(eps, smallest)


@descent.register
def _adafactor(rule: rules.Adafactor, x: Step) -> Any:
    t = float(np.asarray(x.t))
    beta, eps = factoring(rule, t, x.smallest)
    v = x.g2 if rule.is_factored else x.average("variance", beta, x.g2)
    u = x.g / np.maximum(np.sqrt(v), max(eps, math.sqrt(x.underflow(beta))))
    scale, rate = max(rule.eps[1], x.rms(x.weights)), min(x.lr, t**-0.5)
    alpha = (scale if rule.scale_parameter else 1) * (rate if rule.relative_step else x.lr)
    return x.factor(alpha / max(1, x.rms(u) / rule.d)) * u
