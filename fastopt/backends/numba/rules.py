"""The built-in rules, for the CPU and CUDA alike. Each has two functions.

`prepare(r, t, product, tiny)` works out step t's constants in float64, once per parameter. r is
the group's RULE record, `product` the clock's, and `tiny` the arithmetic's smallest normal number.

`update(k, w, g, g2, state)` gets those constants, one weight, its gradient, g² (or the window's or
the row's statistic of it) and its state. It returns what to subtract from w, and the new state.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from fastopt import rules

from . import custom
from .primitives import Real, like, maximum, scalar, select, sqrt

Reals = tuple[Real, ...]
Update = tuple[Real, Reals]


@scalar
def unchanged_product(r: Any, t: float, product: float) -> float:
    return product


class ScalarRule(NamedTuple):
    prepare: Callable[[Any, float, float, float], Reals]
    update: Callable[[Reals, Real, Real, Real, Reals], Update]
    product_after: Callable[[Any, float, float], float] = unchanged_product


@scalar
def epsilons(eps: float, inside_root: bool, tiny: float) -> tuple[float, float]:
    """What to add under a root and beside it. Neither falls below what squaring loses to
    underflow, so that a zero gradient gives a zero step even when eps is 0."""
    return (maximum(eps, tiny), 0.0) if inside_root else (0.0, maximum(eps, sqrt(tiny)))


@scalar
def prepare_sgd(r: Any, t: float, product: float, tiny: float) -> Reals:
    dampening = r["momentum"] if r["averaged_momentum"] else r["dampening"] if t > 1 else 0.0
    return r["lr"], r["momentum"], 1 - dampening


@scalar
def sgd(k: Reals, w: Real, g: Real, g2: Real, state: Reals) -> Update:
    return k[0] * g, state


@scalar
def momentum(k: Reals, w: Real, g: Real, g2: Real, state: Reals) -> Update:
    lr, mu, push = k
    m = mu * state[0] + push * g
    return lr * m, (m,)


@scalar
def nesterov(k: Reals, w: Real, g: Real, g2: Real, state: Reals) -> Update:
    lr, mu, push = k
    m = mu * state[0] + push * g
    return lr * (mu * m + push * g), (m,)


@scalar
def prepare_adagrad(r: Any, t: float, product: float, tiny: float) -> Reals:
    inside, outside = epsilons(r["eps"], r["eps_inside_sqrt"], tiny)
    return r["lr"] / (1 + (t - 1) * r["lr_decay"]), inside, outside


@scalar
def adagrad(k: Reals, w: Real, g: Real, g2: Real, state: Reals) -> Update:
    lr, inside, outside = k
    s = state[0] + g2
    return lr * (g / (sqrt(s + inside) + outside)), (s,)


@scalar
def prepare_rmsprop(r: Any, t: float, product: float, tiny: float) -> Reals:
    inside, outside = epsilons(r["eps"], r["eps_inside_sqrt"], tiny)
    return r["lr"], r["momentum"], r["alpha"], 1 - r["alpha"], inside, outside


@scalar
def rmsprop(k: Reals, w: Real, g: Real, g2: Real, state: Reals) -> Update:
    lr, _, alpha, rest, inside, outside = k
    s = alpha * state[0] + rest * g2
    return lr * (g / (sqrt(s + inside) + outside)), (s,)


@scalar
def centered_rmsprop(k: Reals, w: Real, g: Real, g2: Real, state: Reals) -> Update:
    lr, _, alpha, rest, inside, outside = k
    s = alpha * state[0] + rest * g2
    mean = alpha * state[1] + rest * g
    return lr * (g / (sqrt(maximum(s - mean * mean, 0) + inside) + outside)), (s, mean)


def _with_momentum(scaled: Callable[..., Update]) -> Callable[..., Update]:
    """RMSprop's momentum acts on the scaled gradient: its step at a rate of 1."""

    def update(k: Reals, w: Real, g: Real, g2: Real, state: Reals) -> Update:
        direction, averages = scaled((like(g, 1),) + k[1:], w, g, g2, state)  # noqa: RUF005
        m = k[1] * state[-1] + direction
        return k[0] * m, averages + (m,)  # noqa: RUF005

    update.__name__ = update.__qualname__ = f"{scaled.__name__}_with_momentum"
    return scalar(update)


rmsprop_with_momentum = _with_momentum(rmsprop)
centered_rmsprop_with_momentum = _with_momentum(centered_rmsprop)


@scalar
def prepare_adadelta(r: Any, t: float, product: float, tiny: float) -> Reals:
    return r["lr"], r["rho"], 1 - r["rho"], maximum(r["eps"], tiny)


@scalar
def adadelta(k: Reals, w: Real, g: Real, g2: Real, state: Reals) -> Update:
    lr, rho, rest, eps = k
    s = rho * state[0] + rest * g2
    d = g / sqrt(s + eps) * sqrt(state[1] + eps)
    u = rho * state[1] + rest * (d * d)
    return lr * d, (s, u)


@scalar
def prepare_adadec(r: Any, t: float, product: float, tiny: float) -> Reals:
    return r["lr"], r["gamma"], maximum(r["eps"], tiny)


@scalar
def adadec(k: Reals, w: Real, g: Real, g2: Real, state: Reals) -> Update:
    lr, gamma, eps = k
    total = gamma * state[0] + g2
    return lr * (g / sqrt(eps + total)), (total,)


@scalar
def decays(r: Any) -> Reals:
    return r["beta1"], 1 - r["beta1"], r["beta2"], 1 - r["beta2"]


@scalar
def moments(k: Reals, g: Real, g2: Real, state: Reals) -> Reals:
    """The two moving averages of Adam and its kin, whose constants start with `decays`."""
    beta1, rest1, beta2, rest2 = k[:4]
    return beta1 * state[0] + rest1 * g, beta2 * state[1] + rest2 * g2


@scalar
def prepare_adam(r: Any, t: float, product: float, tiny: float) -> Reals:
    corrections = r["lr"] / (1 - r["beta1"] ** t), 1 / (1 - r["beta2"] ** t)
    return decays(r) + corrections + epsilons(r["eps"], r["eps_inside_sqrt"], tiny)


@scalar
def adam(k: Reals, w: Real, g: Real, g2: Real, state: Reals) -> Update:
    step_size, correction, inside, outside = k[4:]
    m, v = moments(k, g, g2, state)
    return step_size * (m / (sqrt(v * correction + inside) + outside)), (m, v)


@scalar
def amsgrad(k: Reals, w: Real, g: Real, g2: Real, state: Reals) -> Update:
    step_size, correction, inside, outside = k[4:]
    m, v = moments(k, g, g2, state)
    largest = maximum(v, state[2])
    return step_size * (m / (sqrt(largest * correction + inside) + outside)), (m, v, largest)


@scalar
def adamax(k: Reals, w: Real, g: Real, g2: Real, state: Reals) -> Update:
    beta1, rest1, beta2, _, step_size, _, _, eps = k
    m = beta1 * state[0] + rest1 * g
    u = maximum(beta2 * state[1], abs(g) + eps)
    return step_size * (m / u), (m, u)


@scalar
def nadam_momentum(r: Any, t: float) -> float:
    return r["beta1"] * (1 - 0.5 * 0.96 ** (t * r["momentum_decay"]))


@scalar
def nadam_product(r: Any, t: float, product: float) -> float:
    return (product if t > 1 else 1.0) * nadam_momentum(r, t)


@scalar
def prepare_nadam(r: Any, t: float, product: float, tiny: float) -> Reals:
    mu, mu_next = nadam_momentum(r, t), nadam_momentum(r, t + 1)
    product = nadam_product(r, t, product)
    ahead = mu_next / (1 - product * mu_next), (1 - mu) / (1 - product)
    scales = r["lr"], 1 / (1 - r["beta2"] ** t), epsilons(r["eps"], False, tiny)[1]
    return decays(r) + ahead + scales


@scalar
def nadam(k: Reals, w: Real, g: Real, g2: Real, state: Reals) -> Update:
    m_share, g_share, lr, correction, eps = k[4:]
    m, v = moments(k, g, g2, state)
    return lr * ((m_share * m + g_share * g) / (sqrt(v * correction) + eps)), (m, v)


@scalar
def prepare_radam(r: Any, t: float, product: float, tiny: float) -> Reals:
    bias, limit = 1 - r["beta2"] ** t, 2 / (1 - r["beta2"]) - 1
    rho = limit - 2 * t * r["beta2"] ** t / bias
    step_size = r["lr"] / (1 - r["beta1"] ** t)
    if rho > 5:
        step_size *= sqrt(bias * (rho - 4) * (rho - 2) * limit / ((limit - 4) * (limit - 2) * rho))
    own = step_size, epsilons(r["eps"], False, tiny)[1], 1.0 if rho > 5 else 0.0
    return decays(r) + own


@scalar
def radam(k: Reals, w: Real, g: Real, g2: Real, state: Reals) -> Update:
    step_size, eps, adaptive = k[4:]
    m, v = moments(k, g, g2, state)
    return step_size * select(adaptive != like(g, 0), m / (sqrt(v) + eps), m), (m, v)


@scalar
def sign(x: Real) -> Real:
    return select(x > like(x, 0), like(x, 1), select(x < like(x, 0), like(x, -1), 0))


@scalar
def prepare_lion(r: Any, t: float, product: float, tiny: float) -> Reals:
    own = (r["lr"],)
    return decays(r) + own


@scalar
def lion(k: Reals, w: Real, g: Real, g2: Real, state: Reals) -> Update:
    beta1, rest1, beta2, rest2, lr = k
    m = state[0]
    return lr * sign(beta1 * m + rest1 * g), (beta2 * m + rest2 * g,)


def scalar_rule(rule: rules.Rule) -> ScalarRule:
    """The functions for a rule under its present options."""
    match rule:
        case rules.SGD():
            update = nesterov if rule.nesterov else momentum if rule.momentum else sgd
            return ScalarRule(prepare_sgd, update)
        case rules.Adagrad():
            return ScalarRule(prepare_adagrad, adagrad)
        case rules.RMSprop(centered=True):
            update = centered_rmsprop_with_momentum if rule.momentum else centered_rmsprop
            return ScalarRule(prepare_rmsprop, update)
        case rules.RMSprop():
            return ScalarRule(prepare_rmsprop, rmsprop_with_momentum if rule.momentum else rmsprop)
        case rules.Adadelta():
            return ScalarRule(prepare_adadelta, adadelta)
        case rules.AdaDec():
            return ScalarRule(prepare_adadec, adadec)
        case rules.Adam():
            return ScalarRule(prepare_adam, amsgrad if rule.amsgrad else adam)
        case rules.Adamax():
            return ScalarRule(prepare_adam, adamax)
        case rules.NAdam():
            return ScalarRule(prepare_nadam, nadam, nadam_product)
        case rules.RAdam():
            return ScalarRule(prepare_radam, radam)
        case rules.Lion():
            return ScalarRule(prepare_lion, lion)
        case rules.Custom():
            return ScalarRule(*custom.functions_of(rule))
    raise TypeError(f"{rule.name} has no Numba kernel: define it with fastopt.rules.custom")
