"""Stochastic rounding lets slow changes add up, whenever they come."""

import numpy as np
import pytest
from table import BACKENDS, each_backend, each_kernel_backend, normal

import fastopt
from fastopt import rules
from fastopt.formats import rounding
from fastopt.formats.dtypes import BFLOAT16
from fastopt.optim.values import read_state

each_wide = pytest.mark.parametrize("dtype", [np.float32, np.float64])

# Those that resonate with turns of √2, the golden ratio, √3 and √7; powers of two; and others.
PERIODS = [169, 985, 5741, 610, 987, 1597, 780, 2911, 765, 1, 2, 3, 64, 1024, 65536, 1000]
TOUCHES = 900


def averaged(ema, weights, decay, steps, backend):
    """The average of weights that stand still."""
    rule, zeros = rules.SGD(lr=0), np.zeros_like(weights)
    opt = fastopt.Optimizer(ema.copy(), rule, ema_decay=decay, backend=backend)
    opt.step(zeros)
    opt.params[...] = weights
    for _ in range(steps):
        opt.step(zeros)
    return opt.ema


@each_kernel_backend
def test_a_slow_average_reaches_the_weights(backend):
    ema = averaged(np.ones(150, "f"), np.full(150, 1.0005, "f"), 0.9999, 100_000, backend)
    np.testing.assert_allclose(ema, 1.0005, rtol=3e-7)


@each_backend
@each_wide
def test_moves_below_the_last_place_add_up_at_the_right_rate(dtype, backend):
    start = np.repeat(dtype([1, -1, 1.5, 2 - 2**-16, -(2**-40), 3e20]), 2)
    place = np.spacing(start)
    gap = np.resize([300, -300], start.size) * place  # so that the first move is 0.3 places
    ema = averaged(start, (start + gap).astype(dtype), 0.999, 1000, backend)
    np.testing.assert_allclose((ema - start) / gap, 1 - 0.999**1000, atol=5 / 300)


@each_backend
@each_wide
def test_an_average_with_nowhere_to_go_keeps_its_bits(dtype, backend):
    values = np.append(normal(140, dtype), dtype([0, 1, -1, 2, -0.5, 1e-30, np.finfo(dtype).min]))
    others = normal(values.size, dtype, seed=1)
    assert (averaged(values, values, 0.9, 200, backend) == values).all()
    assert (averaged(values, others, 1, 200, backend) == values).all()
    for steps in (1, 2, 3):
        assert (averaged(values, others, 0, steps, backend) == others).all()


@each_backend
@each_wide
def test_an_average_that_a_float_holds_is_exact(dtype, backend):
    for steps in range(1, 9):
        ema = averaged(dtype([1, -2, 0]), dtype([0, 0, 1]), 0.75, steps, backend)
        assert ema.tolist() == [0.75**steps, -2 * 0.75**steps, 1 - 0.75**steps]


@pytest.mark.skipif(not {"c", "numba"} <= set(BACKENDS), reason="needs both")
@each_wide
def test_numba_rounds_the_average_as_c_does(dtype):
    arguments = normal(299, dtype), normal(299, dtype, seed=1), 0.999, 50
    assert averaged(*arguments, "c").tobytes() == averaged(*arguments, "numba").tobytes()


@each_backend
@pytest.mark.parametrize("period", PERIODS)
def test_a_row_touched_at_any_period_sums_as_in_float32(period, backend):
    weights, rule = np.zeros((2, 8), np.float32), rules.Adagrad()
    state = rule.init(weights, state_dtype="bfloat16")
    rows = fastopt.Rows(np.array([1]), np.ones((1, 8), np.float32))
    for touch in range(1, TOUCHES + 1):
        fastopt.update(rule, weights, rows, state, step=touch * period, backend=backend)
    np.testing.assert_allclose(state["sum"][1].astype(float), TOUCHES, rtol=0.15)


@each_kernel_backend
@pytest.mark.parametrize(("state_dtype", "touches"), [("bfloat16", TOUCHES), ("int8", 30)])
@pytest.mark.parametrize("period", [29, 32, 70])
def test_a_dense_gradient_that_is_zero_in_between_does_too(period, state_dtype, touches, backend):
    weights = [np.zeros(16, np.float32) for _ in range(8)]
    opt = fastopt.Adagrad(weights, state_dtype=state_dtype, backend=backend)
    zeros, ones = [np.zeros(16, np.float32)] * 8, [np.ones(16, np.float32)] * 8
    for step in range(touches * period):
        opt.step(zeros if step % period else ones)
    errors = np.array([read_state(opt.engine, i, "sum") for i in range(8)]) / touches - 1
    assert np.sqrt(np.mean(errors**2)) < (0.06 if state_dtype == "bfloat16" else 0.2)


def test_no_period_is_worse_than_independent_noise():
    """Slots differ only in where they start. Independent noise leaves errors of 4.2%."""
    periods = np.array([*range(1, 1100), *PERIODS, *2 ** np.arange(11, 22)])
    keys = [int(key) for key in np.random.default_rng(0).integers(2**32, size=8)]
    offsets = np.arange(4)[:, None, None] / 4
    sums = np.zeros((4, len(keys), periods.size))
    for touch in range(1, TOUCHES + 1):
        noise = np.array([rounding.stratified(key, touch * periods) for key in keys]) / 2**32
        sums = rounding.round_to(BFLOAT16, sums + 1, (noise + offsets) % 1)
    spread = np.sqrt(np.mean((sums / TOUCHES - 1) ** 2, axis=(0, 1)))
    assert spread.mean() < 0.045
    assert spread.max() < 0.08
    assert spread[0] < 0.01  # consecutive steps are stratified
