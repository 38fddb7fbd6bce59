"""Steps from inside numba.njit code."""

import re
import sys

import numba
import numpy as np
import pytest
from commands import ROOT, run
from table import FORMATS, PLAIN, STATEFUL, bits, each, normal

import fastopt
from fastopt import jit


@numba.njit
def repeat(loan, grads, steps=1, lr=None):
    for _ in range(steps):
        info = fastopt.jit.step(loan, grads, lr)
    return info


def twins(shapes, rule, dtype=np.float32, **options):
    return [
        fastopt.Optimizer([normal(s, dtype) for s in shapes], rule, backend="numba", **options)
        for _ in range(2)
    ]


def assert_same_steps(optimizers, compiled_grads, grads):
    with jit.lend(optimizers[0]) as loan:
        info = repeat(loan, compiled_grads, 3)
    assert info == [optimizers[1].step(grads) for _ in range(3)][-1]
    assert bits(optimizers[0]) == bits(optimizers[1])


@each("rule", {**PLAIN, **STATEFUL})
def test_every_rule_steps_as_it_does_from_python(rule):
    grad = normal((5, 67), seed=1)
    assert_same_steps(twins([(5, 67)], rule), grad, [grad])


@each("storage", FORMATS)
@pytest.mark.parametrize("grad_dtype", [np.float32, np.float64])
def test_formats_and_extras_apply(storage, grad_dtype):
    dtype, _, options = storage
    extras = {"max_grad_norm": 5.0, "max_grad_value": 0.01, "ema_decay": 0.9, **options}
    grad = normal((200, 300), grad_dtype, seed=1)
    assert_same_steps(twins([(200, 300)], PLAIN["AdamW"], dtype, **extras), grad, [grad])


def test_dense_sparse_and_absent_gradients_mix():
    optimizers = twins([(4, 3), (9, 2), 5, ()], PLAIN["Adam"])
    dense, values, rows = normal((4, 3), np.float64), normal((3, 2)), np.array([7, 7, 1])
    compiled = dense, jit.Rows(rows, values), None, normal(())
    assert_same_steps(optimizers, compiled, [dense, fastopt.Rows(rows, values), None, normal(())])


def test_a_parameter_may_be_sparse_and_then_dense():
    ours, theirs = twins([(9, 2)], PLAIN["Adam"])
    rows, values, dense = np.array([7, 7, 1]), normal((3, 2)), normal((9, 2))
    with jit.lend(ours) as loan:
        jit.step(loan, jit.Rows(rows, values))
        repeat(loan, dense, 1)
    theirs.step([fastopt.Rows(rows, values)])
    theirs.step([dense])
    assert bits(ours) == bits(theirs)


def test_gradients_may_come_in_a_list():
    grads = [normal(3), normal(40)]
    assert_same_steps(twins([3, 40], PLAIN["Lion"]), numba.typed.List(grads), grads)


def test_weights_in_fortran_order_take_gradients_in_that_order():
    weights, grad = np.zeros((3, 4), np.float32, order="F"), normal((3, 4))
    with jit.lend(fastopt.SGD(weights, lr=1)) as loan:
        with pytest.raises(ValueError, match="same order as the weights"):
            repeat(loan, grad, 1)
        jit.step(loan, np.asfortranarray(grad))
    np.testing.assert_array_equal(weights, -grad)


def test_a_rate_holds_for_one_step_and_stands_in_for_a_schedule():
    weights, grad = np.zeros((1, 1), np.float32), np.ones((1, 1), np.float32)
    opt = fastopt.SGD(weights, lr=1)
    with jit.lend(opt) as loan:
        assert (repeat(loan, grad, 1, 0.5).lr, repeat(loan, grad, 1).lr) == (0.5, 1)
        with pytest.raises(ValueError, match="lr must be finite"):
            repeat(loan, grad, 1, np.nan)
        assert repeat(loan, grad, 1, -4e-21).lr == -4e-21
    opt.lr = lambda steps: 4.0
    with jit.lend(opt) as loan:
        with pytest.raises(ValueError, match="schedule"):
            repeat(loan, grad, 1)
        repeat(loan, grad, 1, 2.0)
    assert (opt.step(grad).step, weights.item()) == (5, -7.5)


def test_a_bad_gradient_is_named_or_skipped():
    grads = normal(3), np.array([1, np.nan], np.float32)
    opt = fastopt.SGD({"a": normal(3), "b": np.zeros(2, np.float32)}, lr=1)
    with jit.lend(opt) as loan, pytest.raises(fastopt.NonFiniteGradientError) as caught:
        repeat(loan, grads, 1)
    assert (caught.value.parameter, caught.value.applied) == ("params['b']", True)
    assert opt.params["b"].tolist() == [-1, 0]
    skipping = twins([3, 2], PLAIN["Adam"], on_nonfinite="skip")[0]
    with jit.lend(skipping) as loan:
        assert repeat(loan, grads, 1).skipped and skipping.steps_taken == 0


@pytest.mark.parametrize(
    ("grads", "error", "message"),
    [
        (lambda w: normal((2, 4)), ValueError, "wrong shape"),
        (lambda w: normal(8), ValueError, "wrong shape"),
        (lambda w: w, ValueError, "shares memory"),
        (lambda w: (normal(3), normal(3)), ValueError, "one gradient for each"),
        (lambda w: jit.Rows(np.array([4]), normal((1, 2))), IndexError, "outside the table"),
        (lambda w: jit.Rows(np.array([-1]), normal((1, 2))), IndexError, "outside the table"),
        (lambda w: jit.Rows(np.array([1, 2]), normal((1, 2))), ValueError, "wrong shape"),
        (lambda w: np.ones((4, 2), int), numba.TypingError, "float32 or float64"),
    ],
)
def test_a_refused_step_changes_nothing(grads, error, message):
    opt = fastopt.Adam(normal((4, 2)))
    before = bits(opt)
    with jit.lend(opt) as loan, pytest.raises(error, match=message):
        jit.step(loan, grads(opt.params))
    assert bits(opt) == before


def test_rows_are_refused_with_int8_state():
    opt = fastopt.Adam(normal((4, 2)), state_dtype="int8")
    with jit.lend(opt) as loan, pytest.raises(ValueError, match="cannot be Rows"):
        jit.step(loan, jit.Rows(np.array([1]), normal((1, 2))))


@pytest.mark.parametrize(
    "change",
    [lambda opt: setattr(opt, "lr", 0.5), lambda opt: opt.load_state_dict(opt.state_dict())],
)
def test_a_change_that_a_loan_could_not_follow_is_reported(change):
    opt = fastopt.SGD(np.zeros(3), lr=1.0)
    with pytest.raises(RuntimeError, match="between loans"), fastopt.jit.lend(opt):
        change(opt)


def test_a_loan_ends_with_its_block():
    with jit.lend(fastopt.Adam(normal((4, 2)))) as loan:
        pass
    with pytest.raises(RuntimeError, match="has ended"):
        jit.step(loan, normal((4, 2)))


@pytest.mark.parametrize(
    ("opt", "message"),
    [
        (fastopt.Adam(normal(8)[::2]), "contiguous"),
        (fastopt.Adam(normal(8), check="full"), "needs the interpreter"),
    ],
)
def test_what_cannot_be_lent_is_refused(opt, message):
    with pytest.raises(ValueError, match=message), jit.lend(opt):
        pass


def test_a_cached_caller_is_right_in_the_next_process(tmp_path):
    (tmp_path / "train.py").write_text("""
import numba, numpy as np, fastopt

@numba.njit(cache=True)
def train(loan, weights):
    fastopt.jit.step(loan, weights / 2)

weights = np.ones(3, np.float32)
with fastopt.jit.lend(fastopt.SGD(weights, lr=1)) as loan:
    train(loan, weights)
print(weights[0], len(train.stats.cache_hits))
""")
    outputs = [run(sys.executable, "-W", "error", tmp_path / "train.py") for _ in range(2)]
    assert outputs == ["0.5 0\n", "0.5 1\n"]


def test_the_example_learns_and_times_its_step():
    output = run(sys.executable, ROOT / "examples/numba_loop.py")
    assert float(re.search(r"accuracy (\S+) after 20000 steps", output)[1]) > 0.98
    assert re.search(r"\d+ ns from compiled code", output)
