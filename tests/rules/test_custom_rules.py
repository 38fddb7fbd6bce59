"""Custom rules."""

import math
import pickle
import re
import sys
from math import sqrt

import numba
import numpy as np
import pytest
from commands import ROOT, run
from table import FORMATS, bits, each, normal, train

import fastopt
from fastopt import Rows, rules
from fastopt.backends.numba import generator
from fastopt.rules import State, custom

M, V = State("m", signed=True), State("v", signed=False)
each_backend = pytest.mark.parametrize("backend", ["numpy", "numba"])


@custom(M, V)
def MyAdam(w, g, m, v, t, lr=1e-3, betas=(0.9, 0.999), eps=1e-8, corrected=True):
    beta1, beta2 = betas
    m = beta1 * m + (1 - beta1) * g
    v *= beta2
    v += (1 - beta2) * g**2
    if not corrected:
        return lr * m / (np.sqrt(v) + eps), m, v
    return lr * (m / (1 - beta1**t)) / (math.sqrt(v / (1 - beta2**t)) + eps), m, v


@custom()
def SignSGD(w, g, lr=0.01):
    return lr * np.sign(g)


@custom(State("last", signed=True), State("size", signed=False, initial=0.01))
def Rprop(w, g, last, size, lr=1.0, shrink=0.5, grow=1.2):
    if g * last > 0:
        size = min(size * grow, 50)
    elif g * last < 0:
        size, g = max(size * shrink, 1e-6), 0.0
    return lr * size * ((g > 0) - (g < 0)), g, size


def softened(x):
    return x / sqrt(1 + x * x)


@numba.njit
def clamped(x, bound):
    return max(-bound, min(x, bound))


@custom(M)
def WithHelpers(w, g, m, t, lr=0.1, period=2, form="soft"):
    m = m / 2 + g if t % period else g
    step = softened(m) if form == "soft" else clamped(m, 0.5)
    return lr * step * float(m * g >= 0 and abs(w) < 2), m


@custom(V)
def Elementary(w, g, v, t, lr=0.1, power=0.3):
    v = 0.9 * v + abs(g) ** 1.5 + math.log1p(math.exp(-abs(w))) + math.log(2 + g * g, 3)
    rate = lr * (1 + math.cos(math.pi * min(t / 10, 1))) / math.ceil(t / 2)
    angle = math.atan2(g, v) + math.tanh(g) + np.clip(g, -1, 1) + math.copysign(0.1, g)
    return rate * angle * v**-power * np.where(v > 1, v**-0.25, np.maximum(v, 0.5)), v


@custom(M, V, State("a", True), State("b", False))
def FourStates(w, g, m, v, a, b, lr=0.1):
    return lr * (m - a) / (1 + v + b), g, g * g, m, 0.25


@custom(M, V)
def Centered(w, g, m, v, lr=0.01):
    """The operand of its root is within rounding of zero, on either side."""
    return lr * g * math.sqrt(g * g * 1.1 - g * 1.1 * g + 1e-12 * v), m, v


OWN = {
    "MyAdam": MyAdam(weight_decay=0.1, maximize=True),
    "MyAdam-uncorrected": MyAdam(corrected=False),
    "SignSGD": SignSGD(),
    "Rprop": Rprop(),
    "WithHelpers": WithHelpers(),
    "WithHelpers-hard": WithHelpers(form="hard", period=3),
    "Elementary": Elementary(),
    "FourStates": FourStates(),
}


@each("rule", OWN)
@pytest.mark.parametrize("storage", ["float32", "float64"])
def test_the_kernel_matches_the_function_run_by_python(rule, storage):
    checked = train(rule, FORMATS[storage], (3, 1211), steps=6, check="full")
    plain = train(rule, FORMATS[storage], (3, 1211), steps=6, backend="numpy")
    assert checked.backend == "numba"
    np.testing.assert_allclose(checked.params, plain.params, atol=1e-5)


@each_backend
def test_it_follows_the_built_in_rule_that_it_copies(backend):
    options = {"lr": 0.01, "betas": (0.8, 0.9), "weight_decay": 0.1, "decoupled_weight_decay": True}
    own, builtin = (
        train(rule(**options), FORMATS["float64"], 99, steps=30, backend=backend)
        for rule in (MyAdam, rules.Adam)
    )
    np.testing.assert_allclose(own.params, builtin.params, rtol=1e-12)


@each("storage", FORMATS)
@each("rule", {name: OWN[name] for name in ("MyAdam", "Rprop")})
def test_formats_and_extras_apply(rule, storage):
    extras = {"max_grad_norm": 5.0, "max_grad_value": 0.3, "ema_decay": 0.9}
    assert train(rule, storage, (3, 211), check="full", **extras).steps_taken == 3


@each_backend
def test_rows_move_and_the_others_stay(backend):
    weights, values = np.zeros((5, 3), np.float32), normal((3, 3))
    fastopt.Optimizer(weights, SignSGD(lr=1), backend=backend).step(Rows([3, 1, 3], values))
    expected = np.zeros_like(weights)
    expected[[1, 3]] = -np.sign([values[1], values[0] + values[2]])
    np.testing.assert_array_equal(weights, expected)


@each_backend
def test_the_guard_holds_even_where_the_function_hides_a_bad_gradient(backend):
    weights = np.zeros(3, np.float32)
    with pytest.raises(fastopt.NonFiniteGradientError):
        fastopt.Optimizer(weights, SignSGD(lr=1), backend=backend).step([np.inf, 2, np.nan])
    assert weights.tolist() == [0, -1, 0]


@pytest.mark.parametrize("scale", [0, 1e-30, 1e-12, 1e12])
@each("rule", {**OWN, "Centered": Centered()})
def test_extreme_gradients_raise_no_false_alarm(rule, scale):
    opt = fastopt.Optimizer(normal(999), rule, check="full")
    for step in range(3):
        try:
            opt.step(normal(999, seed=step) * np.float32(scale))
        except fastopt.NonFiniteGradientError:
            assert rule.name == "Centered"
    assert opt.steps_taken == 3


def test_a_branch_within_rounding_of_its_threshold_raises_no_false_alarm():
    rule = custom()(lambda w, g, lr=1.0: lr if g * 3 > 0.3 else -lr)()
    grad = np.float32(0.1) + np.arange(-4, 5, dtype=np.float32) * np.spacing(np.float32(0.1))
    weights = np.zeros(9, np.float32)
    fastopt.Optimizer(weights, rule, check="full").step(grad)
    assert (weights[0], weights[-1]) == (1, -1)


@pytest.mark.parametrize("operation", [np.sqrt, np.greater])
def test_a_kernel_that_differs_from_its_function_is_caught(operation, monkeypatch):
    wrong = {np.sqrt: "sqrt({}) * like(g, 1.001)", np.greater: "{} < {}"}
    monkeypatch.setitem(generator._SPELLINGS, operation, wrong[operation])
    rule = custom(V)(lambda w, g, v, lr=0.1: (lr * g / sqrt(v + 1), max(v / 4, g * g)))()
    with pytest.raises(fastopt.VerificationError):
        fastopt.Optimizer(normal(9), rule).step(normal(9))


def test_edits_of_groups_apply_from_the_next_step():
    def trained(backend):
        opt = train(MyAdam(), FORMATS["float64"], 9, backend=backend)
        for edit in ({"betas": (0.1, 0.2), "eps": 0.5}, {"lr": 0.3}, {"corrected": False}):
            opt.param_groups[0].update(edit)
            opt.step(normal(9, np.float64))
        return opt.params

    np.testing.assert_allclose(trained("numba"), trained("numpy"), rtol=1e-12)


def test_update_takes_it():
    weights, rule = normal(50), Rprop()
    state = rule.init(weights)
    for step in (1, 2, 3):
        fastopt.update(rule, weights, normal(50, seed=step), state, step=step)
    assert weights.tobytes() == train(rule, FORMATS["float32"], 50).params.tobytes()


def test_compiled_code_steps_it():
    ours, theirs = (fastopt.Optimizer(normal((4, 2)), MyAdam()) for _ in range(2))
    with fastopt.jit.lend(ours) as loan:
        fastopt.jit.step(loan, normal((4, 2)))
    theirs.step(normal((4, 2)))
    assert bits(ours) == bits(theirs)


@pytest.mark.parametrize("way", ["state_dict", "file", "pickle"])
def test_a_run_resumes_bit_for_bit(way, tmp_path):
    opt = train(MyAdam(betas=(0.5, 0.6)), FORMATS["compact"], 300)
    resumed = fastopt.Optimizer(opt.params.copy(), MyAdam(), **FORMATS["compact"][2])
    if way == "state_dict":
        resumed.load_state_dict(opt.state_dict())
    elif way == "file":
        opt.save(tmp_path / "run")
        resumed.load(tmp_path / "run")
    else:
        resumed = pickle.loads(pickle.dumps(opt))
    for each_one in (opt, resumed):
        each_one.step(normal(300))
    assert bits(opt) == bits(resumed)


def test_state_that_int8_cannot_start_is_kept_wider():
    rule = custom(State("m", True, initial=-1), V)(lambda w, g, m, v, lr=1.0: (lr * m, m, v))()
    weights = np.zeros(3, np.float32)
    fastopt.update(rule, weights, normal(3), rule.init(weights, state_dtype="int8"), step=1)
    assert weights.tolist() == [1, 1, 1]


def never_ends(w, g, lr=0.1):
    while abs(g) > 1:
        g = g / 2
    return g


@pytest.mark.parametrize(
    ("states", "function", "error", "message"),
    [
        ([M], lambda w, g, v, lr=1: (g, v), TypeError, r"\(w, g, m, t, lr"),
        ([], lambda w, g: g, TypeError, "lr"),
        ([M], lambda w, g, m, lr=1: g, TypeError, "must return the step, m"),
        ([], lambda w, g, lr=1: None, TypeError, "None is not a number"),
        ([], lambda w, g, lr, eps: g, TypeError, "needs a default"),
        ([], lambda w, g, lr=1, weight_decay=0: g, ValueError, "weight_decay"),
        ([], lambda w, g, lr=1, name="": g, ValueError, "cannot be called 'name'"),
        ([], lambda w, g, lr=1, many=(1,) * 9: g, ValueError, "8 numbers"),
        ([], lambda w, g, lr=1: math.gamma(g), TypeError, "plain number"),
        ([], lambda w, g, lr=1: np.arcsinh(g), TypeError, "no arcsinh"),
        ([], lambda w, g, lr=1: math.hypot(g, w, 1), TypeError, "plain form"),
        ([], never_ends, TypeError, "a loop on its values"),
        ([State("ema", True)], lambda w, g, ema, lr=1: (g, ema), ValueError, "another use"),
        (["m"], lambda w, g, m, lr=1: (g, m), TypeError, "State"),
        ([M] * 5, lambda: 0, ValueError, "4 state arrays"),
    ],
)
def test_a_function_that_cannot_be_a_rule_is_refused_at_once(states, function, error, message):
    with pytest.raises(error, match=message):
        custom(*states)(function)


@pytest.mark.parametrize(
    "options",
    [{"lr": -1}, {"eps": math.nan}, {"betas": (1, math.inf)}, {"betas": 0.9}, {"corrected": 1}],
)
def test_bad_options_are_named(options):
    with pytest.raises((TypeError, ValueError), match=next(iter(options))):
        MyAdam(**options)


def test_the_c_backend_refuses_it():
    with pytest.raises(ValueError, match="only the built-in rules"):
        fastopt.Optimizer(normal(3), MyAdam(), backend="c")


def test_the_example_learns_and_times_itself():
    output = run(sys.executable, ROOT / "examples/adabelief.py")
    assert float(re.search(r"after 300 steps: (\S+)", output)[1]) < 1e-3
    assert re.search(r"AdaBelief \d+ µs, Adam \d+ µs", output)


@custom(returns="weight")
def Floored(w, g, lr=1.0, beta=3.0):
    return max(w - lr * beta * g, 1e-8)


@pytest.mark.parametrize("backend", ["numpy", "numba"])
def test_a_returned_weight_is_stored_exactly(backend):
    weights = abs(normal(99))
    fastopt.Optimizer(weights, Floored(), backend=backend, check="full").step(weights.copy())
    assert (weights == np.float32(1e-8)).all()


def test_a_returned_weight_has_had_its_decoupled_decay():
    weights, rule = np.ones(3), Floored(0.5, 1, weight_decay=0.4, decoupled_weight_decay=True)
    fastopt.Optimizer(weights, rule).step(np.ones(3))
    assert weights == pytest.approx(0.3)


def test_an_options_name_does_not_limit_its_range():
    assert (Floored(beta=-7).beta, MyAdam(betas=(2, -1)).betas) == (-7, (2, -1))


def test_an_unknown_kind_of_result_is_refused():
    with pytest.raises(ValueError, match="returns must be one of 'step', 'weight'"):
        custom(returns="weights")
