"""Each rule as its paper or torch's documentation writes it.

The verifier runs these on numbers that carry their own error bounds, so they use only arithmetic
operators and NumPy's sqrt, maximum, sign and abs.
"""

from dataclasses import dataclass
from functools import singledispatch
from typing import Any

import numpy as np

from fastopt import rules


@dataclass
class Step:
    """What a rule sees. It replaces entries of `state`, and `mu_product` if it keeps one."""

    weights: Any
    g: Any
    g2: Any  # g², or the rule's reduction of it
    state: dict[str, Any]
    t: Any
    lr: float
    mu_product: Any
    smallest: float  # the smallest number that the kernels' arithmetic and state both hold

    def underflow(self, beta: float) -> Any:
        """The most that flushing to zero can have taken from a sum of squares that decays so."""
        t = np.asarray(self.t)
        return 2 * self.smallest * t / max(1, t * (1 - beta))

    def root(self, x: Any, eps: float, lost: Any, inside: bool = False) -> Any:
        """x gets back what it may have `lost`, unless eps is large enough to hide that."""
        eps, lost = max(eps, 0), float(np.asarray(lost))
        if inside:
            return np.sqrt(x + (eps + lost))
        return np.sqrt(x + lost * (eps < 2**24 * lost**0.5)) + eps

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
    x.mu_product = product = x.mu_product * mu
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
