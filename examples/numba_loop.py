"""A whole training loop in one numba.njit function, and what its optimizer step costs."""

import time

import numba
import numpy as np

import fastopt
import fastopt.jit


@numba.njit
def train(loan, weights, bias, inputs, labels, epochs):
    """Logistic regression, one example at a time. Returns the last epoch's accuracy."""
    weights_grad, bias_grad = np.empty_like(weights), np.empty_like(bias)
    for epoch in range(epochs):
        right = 0
        for i in range(len(labels)):
            score = bias[0]
            for j in range(len(weights)):
                score += inputs[i, j] * weights[j]
            right += (score > 0) == labels[i]
            bias_grad[0] = 1 / (1 + np.exp(-score)) - labels[i]
            for j in range(len(weights)):
                weights_grad[j] = bias_grad[0] * inputs[i, j]
            fastopt.jit.step(loan, (weights_grad, bias_grad), 0.02 / (1 + epoch))
    return right / len(labels)


@numba.njit
def only_step(loan, grads, steps):
    for _ in range(steps):
        fastopt.jit.step(loan, grads)


def nanoseconds_each(run, steps):
    run(1)
    start = time.perf_counter()
    run(steps)
    return (time.perf_counter() - start) / steps * 1e9


def main() -> None:
    rng = np.random.default_rng(0)
    inputs = rng.standard_normal((2000, 32), np.float32)
    labels = inputs @ rng.standard_normal(32) > 0.5
    weights, bias = np.zeros(32, np.float32), np.zeros(1, np.float32)
    opt = fastopt.Adam([weights, bias], backend="numba")
    with fastopt.jit.lend(opt) as loan:
        accuracy = train(loan, weights, bias, inputs, labels, 10)
    print(f"accuracy {accuracy:.3f} after {opt.steps_taken} steps")

    grads = inputs[0], inputs[1, :1]
    with fastopt.jit.lend(opt) as loan:
        compiled = nanoseconds_each(lambda steps: only_step(loan, grads, steps), 200_000)
    interpreted = nanoseconds_each(lambda steps: [opt.step(grads) for _ in range(steps)], 20_000)
    print(f"one step: {compiled:.0f} ns from compiled code, {interpreted:.0f} ns from Python")


if __name__ == "__main__":
    main()
