"""AdaBelief (Zhuang et al., 2020) as a custom rule, timed beside the built-in Adam."""

import math
import time

import numpy as np

import fastopt
from fastopt.rules import State, custom


@custom(State("m", signed=True), State("s", signed=False))
def AdaBelief(w, g, m, s, t, lr=1e-3, beta1=0.9, beta2=0.999, eps=1e-16):
    m = beta1 * m + (1 - beta1) * g
    s = beta2 * s + (1 - beta2) * (g - m) ** 2 + eps
    m_hat = m / (1 - beta1**t)
    s_hat = s / (1 - beta2**t)
    return lr * m_hat / (math.sqrt(s_hat) + eps), m, s


def fit_a_line() -> None:
    rng = np.random.default_rng(0)
    inputs, truth = rng.standard_normal((256, 8)), rng.standard_normal(8)
    weights = np.zeros(8, np.float32)
    opt = fastopt.Optimizer(weights, AdaBelief(lr=0.05), max_grad_norm=1.0, check="full")
    for _ in range(300):
        opt.step(inputs.T @ (inputs @ (weights - truth)) / len(inputs))
    print(f"largest error after {opt.steps_taken} steps: {np.abs(weights - truth).max():.1e}")


def time_beside_adam(size: int = 1 << 20) -> None:
    grad = np.random.default_rng(1).standard_normal(size, np.float32)
    rules = AdaBelief(), fastopt.rules.Adam()
    optimizers = [fastopt.Optimizer(grad.copy(), rule, backend="numba") for rule in rules]
    seconds = np.zeros((200, len(rules)))
    for turn, index in np.ndindex(seconds.shape):
        start = time.perf_counter()
        optimizers[index].step(grad)
        seconds[turn, index] = time.perf_counter() - start
    own, builtin = np.median(seconds, axis=0) * 1e6
    print(f"{size:,} weights: AdaBelief {own:.0f} µs, Adam {builtin:.0f} µs ({own / builtin:.2f}x)")


if __name__ == "__main__":
    fit_a_line()
    time_beside_adam()
