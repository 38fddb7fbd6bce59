"""Bad gradients never reach weights or state, and good ones never make bad weights."""

import contextlib

import numpy as np
import pytest
from table import FORMATS, PLAIN, STATEFUL, bits, each, each_backend, normal, train

import fastopt
from fastopt import NonFiniteGradientError, rules

pytestmark = each_backend
BAD = [0, 130, 298]


def spoiled(dtype=np.float32, values=(np.nan, np.inf, -np.inf)):
    grad = normal(299, dtype, seed=9)
    grad[BAD] = values
    return grad


@each("rule", {"SGD": PLAIN["SGD"], **{k: x for k, x in STATEFUL.items() if not x.sums_tensor}})
def test_bad_elements_stay_and_the_rest_move(rule, backend):
    opt, clean = (train(rule, FORMATS["float32"], 299, backend=backend) for _ in range(2))
    before = {"weights": opt.params.copy(), **opt.state_dict()["state"]["0"]}
    with pytest.raises(
        NonFiniteGradientError, match=r"gradient of params .* do not retry"
    ) as caught:
        opt.step(spoiled())
    assert caught.value.applied
    assert opt.steps_taken == 4
    clean.step(spoiled(values=0))
    after, wanted = ({"weights": x.params, **x.state_dict()["state"]["0"]} for x in (opt, clean))
    for name, array in wanted.items():
        if isinstance(array, np.ndarray):
            array[..., BAD] = before[name][..., BAD]
        np.testing.assert_array_equal(after[name], array)


@each("storage", FORMATS)
def test_the_guard_holds_in_every_format(storage, backend):
    opt = train(PLAIN["Adam"], storage, 299, backend=backend, check="full", max_grad_value=1)
    before = opt.read_master()
    with pytest.raises(NonFiniteGradientError):
        opt.step(spoiled(storage[1]))
    assert opt.read_master()[BAD].tolist() == before[BAD].tolist()
    opt.step(normal(299, storage[1]))
    assert np.isfinite(opt.read_master()).all()


@pytest.mark.parametrize(("dtype", "huge"), [(np.float32, 1e25), (np.float64, 1e200)])
def test_a_gradient_that_would_overflow_the_state_is_bad(dtype, huge, backend):
    weights = np.zeros(299, dtype)
    opt = fastopt.Adam(weights, backend=backend, check="full")
    with pytest.raises(NonFiniteGradientError):
        opt.step(spoiled(dtype, huge))
    assert np.flatnonzero(weights == 0).tolist() == BAD
    assert opt.step(spoiled(dtype, huge), grad_scale=1).skipped


def test_the_error_names_the_first_bad_parameter(backend):
    params = {name: normal(299) for name in "abc"}
    for options in ({}, {"max_grad_norm": 1}):
        with pytest.raises(NonFiniteGradientError) as caught:
            fastopt.SGD(params, backend=backend, **options).step(
                {"a": normal(299), "b": spoiled(), "c": spoiled()}
            )
        assert caught.value.parameter == "params['b']"


@pytest.mark.parametrize("zero_grads", [False, True])
def test_raising_after_a_norm_pass_only_zeroes_the_gradients(zero_grads, backend):
    opt = train(
        PLAIN["NAdam"], FORMATS["float32"], 299, backend=backend, max_grad_norm=1, check="full"
    )
    before, grad = bits(opt), spoiled()
    with pytest.raises(NonFiniteGradientError, match="not applied") as caught:
        opt.step(grad, zero_grads=zero_grads)
    assert not caught.value.applied
    assert bits(opt) == before
    assert grad.tobytes() == (np.zeros_like(grad) if zero_grads else spoiled()).tobytes()


@pytest.mark.parametrize("kind", ["dense", "strided", "rows"])
def test_one_nan_does_not_stay_in_an_accumulating_buffer(kind, backend):
    opt = fastopt.SGD(np.zeros((3, 2)), lr=1, max_grad_norm=10, backend=backend)
    buffer = np.zeros((3, 4))[:, ::2] if kind == "strided" else np.zeros((3, 2))
    grad = fastopt.Rows(np.array([2, 0, 1]), buffer) if kind == "rows" else buffer
    buffer[1, 1] = np.nan
    with pytest.raises(NonFiniteGradientError):
        opt.step(grad, zero_grads=True)
    buffer += 1
    assert opt.step(grad, zero_grads=True).step == 1
    assert (opt.params == -1).all()


def test_overflowed_steps_are_skipped_whole(backend):
    opt, clean = (fastopt.NAdam(normal(299), ema_decay=0.9, backend=backend) for _ in range(2))
    for step in range(1, 8):
        overflowed = step in (1, 5)
        grad = spoiled() if overflowed else normal(299, seed=step)
        if not overflowed:
            clean.step(grad, grad_scale=4)
        assert opt.step(grad, grad_scale=4, zero_grads=True).skipped == overflowed
        assert not grad.any()
        assert bits(opt) == bits(clean)


def test_raise_can_be_asked_for_with_a_scale(backend):
    with pytest.raises(NonFiniteGradientError):
        fastopt.SGD(normal(299), on_nonfinite="raise", backend=backend).step(
            spoiled(), grad_scale=2
        )


@pytest.mark.parametrize("ema_decay", [0, 0.5, 1])
def test_an_infinite_mask_is_no_bad_gradient(ema_decay, backend):
    weights = np.float32([-np.inf, 1])
    opt = fastopt.AdamW(weights, ema_decay=ema_decay, backend=backend, check="full")
    for _ in range(2):
        opt.step(np.float32([0, 1]))
    assert weights[0] == opt.ema[0] == -np.inf


@each("rule", PLAIN)
def test_no_rule_turns_an_infinite_mask_into_nan(rule, backend):
    weights = np.float32([[-np.inf, 1]])
    opt = fastopt.Optimizer(weights, rule, backend=backend, check="full")
    for _ in range(2):
        with contextlib.suppress(NonFiniteGradientError):
            opt.step(np.float32([[0, 1]]))
    assert weights[0, 0] == -np.inf and np.isfinite(weights[0, 1])


def test_l2_decay_makes_a_masks_gradient_bad(backend):
    weights = np.float32([-np.inf, 1])
    with pytest.raises(NonFiniteGradientError):
        fastopt.SGD(weights, 1, weight_decay=0.5, backend=backend, check="full").step([0, 0])
    assert weights.tolist() == [-np.inf, 0.5]


@each("rule", PLAIN)
def test_zero_gradients_move_nothing_even_with_no_eps(rule, backend):
    names = {"eps", "beta"} & rule.hyperparameters.keys()
    no_eps = {"eps": (0, 0)} if rule.name == "Adafactor" else dict.fromkeys(names, 0.0)
    for options in ({}, no_eps):
        weights = np.ones(5, np.float16)
        opt = fastopt.Optimizer(weights, type(rule)(weight_decay=0, **options), backend=backend)
        for _ in range(7):
            opt.step(np.zeros(5, np.float16))
        assert weights.tolist() == [1] * 5


def test_centered_variance_never_goes_negative(backend):
    weights, grad = normal(299), normal(299, seed=1)
    opt = fastopt.Optimizer(
        weights, rules.RMSprop(alpha=0.5, centered=True), backend=backend, check="full"
    )
    for _ in range(60):
        opt.step(grad)
    assert np.isfinite(weights).all()


@pytest.mark.parametrize("name", ["ASGD", "ScheduleFreeAdamW"])
def test_a_weight_that_the_first_step_holds_is_its_own_average(name, backend):
    weights = np.ones(2, np.float32)
    opt = getattr(fastopt, name)(weights, backend=backend)
    with pytest.raises(NonFiniteGradientError):
        opt.step(np.float32([np.nan, 1]))
    with opt.averaged():
        assert weights[0] == 1 > weights[1]
