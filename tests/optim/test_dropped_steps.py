"""A run whose steps are all dropped says so."""

import numpy as np
import pytest
from table import each_backend

import fastopt

GOOD, BAD = [np.ones(3), np.ones(2)], [np.ones(3), np.full(2, np.nan)]


def whole(opt, grads):
    return opt.step(grads, grad_scale=4.0)


def in_buckets(opt, grads):
    with opt.begin_step(squared_norm=fastopt.squared_norm(grads), grad_scale=4.0) as step:
        step.update([grads[0], None])
        step.update([None, grads[1]])
    return step.info


@each_backend
@pytest.mark.parametrize("step", [whole, in_buckets])
def test_the_hundredth_dropped_step_in_a_row_raises(backend, step):
    opt = fastopt.Adam([np.zeros(3), np.zeros(2)], backend=backend)
    for _ in range(2):
        assert not step(opt, GOOD).skipped
        assert all(step(opt, BAD).skipped for _ in range(99))
    with pytest.raises(fastopt.NonFiniteGradientError, match="last 100 steps were all dropped"):
        step(opt, BAD)
    assert step(opt, GOOD).step == 3


def test_edits_between_dropped_steps_do_not_restart_the_count():
    opt = fastopt.Adam([np.zeros(3), np.zeros(2)])
    with pytest.raises(fastopt.NonFiniteGradientError, match="last 100 steps"):
        for number in range(100):
            opt.param_groups[0]["amsgrad"] = number % 20 < 10
            whole(opt, BAD)


@each_backend
def test_skipping_that_was_asked_for_has_no_limit(backend):
    opt = fastopt.Adam([np.zeros(3), np.zeros(2)], backend=backend, on_nonfinite="skip")
    assert all(whole(opt, BAD).skipped for _ in range(150))


def test_update_does_not_take_many_tensors_for_many_steps():
    rule = fastopt.rules.SGD()
    for weights in np.zeros((150, 2)):
        assert fastopt.update(rule, weights, BAD[1], {}, step=1, grad_scale=4.0).skipped
