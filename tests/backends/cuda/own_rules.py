"""Users' rules for the CUDA tests."""

import math

from fastopt.rules import State, custom


@custom(State("m", signed=True), State("s", signed=False))
def AdaBelief(w, g, m, s, t, lr=1e-3, beta1=0.9, beta2=0.999, eps=1e-16):
    m = beta1 * m + (1 - beta1) * g
    s = beta2 * s + (1 - beta2) * (g - m) ** 2 + eps
    return lr * m / (1 - beta1**t) / (math.sqrt(s / (1 - beta2**t)) + eps), m, s


@custom(State("last", signed=True))
def Wary(w, g, last, lr=0.1):
    """It divides zero by zero on the elements that pad a ragged tail, which is no bad gradient."""
    damping = math.exp(-abs(last)) if g * last < 0 else 1.0
    return lr * damping * g / abs(g), g


OWN_RULES = {"AdaBelief": AdaBelief(), "Wary": Wary()}
