"""Steps do not wait, so their results and errors come later."""

import itertools
import pickle
import sys
from contextlib import suppress

import numpy as np
import pytest
from devices import memory, no_simulated_probe, on_device, random, upload  # noqa: F401
from table import bits

import fastopt
from fastopt import NonFiniteGradientError

pytestmark = on_device


def ones():
    return upload(np.ones(3, np.float32))


def spoiled():
    return upload(np.float32([1, np.nan, 1]))


def sgd(names="", **options):
    zeros = {name: upload(np.zeros(3, np.float32)) for name in names or "a"}
    return fastopt.SGD(zeros if names else zeros["a"], **{"lr": 1, **options})


@pytest.fixture
def waits(monkeypatch):
    """The device seems never to finish unless it is waited for. Returns the list of those waits."""
    driver, found = memory().queue.driver, []
    wait = driver.wait
    monkeypatch.setattr(driver, "has_passed", lambda event: False)
    monkeypatch.setattr(driver, "wait", lambda event: (found.append(event), wait(event)))
    return found


@pytest.mark.parametrize(
    ("options", "arguments"),
    [
        ({}, {}),
        ({"max_grad_norm": 1}, {"grad_scale": 2}),
        ({"max_grad_norm": 1, "lr": lambda k: 1 / (k + 1)}, {}),
    ],
)
def test_a_step_does_not_wait(options, arguments, waits):
    opt = sgd(check="off", **options)
    infos = [opt.step(ones(), **arguments) for _ in range(3)]
    assert infos[0].lr == 1
    assert not waits
    assert [info.step for info in infos] == [1, 2, 3]
    assert waits


def test_a_schedule_counts_only_applied_steps(waits):
    opt = sgd(lr=lambda k: 10.0**k)
    infos = [opt.step(grad(), grad_scale=1) for grad in (ones, spoiled, ones, spoiled, ones)]
    assert [info.skipped for info in infos] == [False, True, False, True, False]
    assert np.asarray(opt.params).tolist() == [-111] * 3


def test_the_result_stands_for_a_step_info():
    info = sgd(max_grad_norm=9).step(upload(np.float32([3, 0, 4])))
    step, lr, norm, skipped = info
    assert info == (step, lr, norm, skipped) == (1, 1, 5, False)
    assert repr(info) == repr(pickle.loads(pickle.dumps(info))) == repr(fastopt.StepInfo(*info))


def test_reading_the_result_raises_once():
    opt = sgd("abc")
    info = opt.step({"a": ones(), "b": spoiled(), "c": spoiled()})
    with pytest.raises(
        NonFiniteGradientError, match=r"\['b'\] at step 1 .* do not retry"
    ) as caught:
        _ = info.step
    assert (caught.value.applied, caught.value.earlier) == (True, None)
    assert info.step == opt.state_dict()["step"] == 1
    assert np.asarray(opt.params["b"]).tolist() == [-1, 0, -1]


@pytest.mark.parametrize("options", [{}, {"max_grad_norm": 9}])
def test_a_later_step_raises_and_is_taken(options):
    opt = sgd("ab", **options)
    opt.step({"a": ones(), "b": spoiled()})
    memory().queue.wait()
    with pytest.raises(NonFiniteGradientError, match=r"earlier.*'b'.*step 1.*not repeat") as caught:
        opt.step({"a": ones(), "b": ones()})
    error = pickle.loads(pickle.dumps(caught.value))
    assert (error.applied, error.step, error.earlier.applied) == (True, 1, not options)
    taken = 1 if options else 2
    assert opt.steps_taken == opt.state_dict()["step"] == taken
    assert np.asarray(opt.params["a"]).tolist() == [-taken] * 3


def test_taking_the_state_raises_for_all_bad_steps_at_once(waits):
    opt = sgd(max_grad_norm=9, check="off")
    for grad in (ones, spoiled, spoiled):
        opt.step(grad())
    assert opt.steps_taken == 1
    with pytest.raises(NonFiniteGradientError, match=r"at step 2 .* not applied") as caught:
        opt.state_dict()
    assert "1 of the steps after it" in caught.value.__notes__[0]
    assert opt.state_dict()["step"] == 1


def test_an_error_that_nothing_read_becomes_a_warning():
    opt = sgd("ab")
    info = opt.step({"a": ones(), "b": spoiled()})
    del opt
    with pytest.warns(RuntimeWarning, match=r"nothing read this error.*'b'.* at step 1"):
        del info


@pytest.mark.filterwarnings("error")
def test_an_error_can_be_read_after_its_optimizer_is_gone():
    with pytest.raises(NonFiniteGradientError):
        _ = sgd().step(spoiled()).step


def test_a_compared_step_raises_at_once():
    with pytest.raises(NonFiniteGradientError, match="do not retry"):
        sgd(check="full").step(spoiled())


def test_a_skipped_or_refused_step_only_zeroes():
    opt = fastopt.NAdam(random(3), max_grad_norm=1, ema_decay=0.5)
    opt.step(ones())
    before, grad = bits(opt), spoiled()
    with pytest.raises(NonFiniteGradientError):
        _ = opt.step(grad, zero_grads=True).skipped
    assert not np.asarray(grad).any()
    grad = spoiled()
    assert opt.step(grad, grad_scale=2, zero_grads=True).skipped
    assert not np.asarray(grad).any()
    assert bits(opt) == before


def test_buckets_give_the_result_of_one_step():
    options = {"lr": lambda k: 0.1 / (k + 1), "max_grad_norm": 1}
    whole, split = (fastopt.NAdam([random(5), random(7)], **options) for _ in range(2))
    for seed in (1, 2):
        a, b = grads = [upload(np.arange(n, dtype=np.float32) * seed) for n in (5, 7)]
        info, buckets = whole.step(grads), [[None, b], [a, None]]
        with split.begin_step(squared_norm=sum(map(fastopt.squared_norm, buckets))) as step:
            for bucket in buckets:
                step.update(bucket)
        assert step.info == info
    assert bits(split) == bits(whole)


def test_a_bad_step_in_buckets_is_reported_once_by_name():
    opt = sgd("abc", max_grad_norm=1)
    with opt.begin_step(squared_norm=np.nan) as step:
        for name in "abc":
            step.update({**dict.fromkeys("abc"), name: spoiled() if name == "b" else ones()})
    with pytest.raises(NonFiniteGradientError, match=r"params\['b'\]"):
        opt.state_dict()
    assert opt.state_dict()["step"] == 0


def test_update_keeps_an_error_when_its_arrays_change():
    rule, weights = fastopt.rules.SGD(lr=1), upload(np.zeros(3, np.float32))
    fastopt.update(rule, weights, spoiled(), {}, step=4)
    memory().queue.wait()
    with pytest.raises(NonFiniteGradientError, match="at step 4"):
        fastopt.update(rule, weights, upload(np.ones(3)), {}, step=5)
    assert np.asarray(weights).tolist() == [-2, -1, -2]


def test_the_hundredth_dropped_step_in_a_row_is_reported():
    opt = sgd(check="off")
    for _ in range(99):
        info = opt.step(spoiled(), grad_scale=2)
    assert info.skipped
    with pytest.raises(NonFiniteGradientError, match="last 100 steps"):
        opt.step(spoiled(), grad_scale=2)
        opt.state_dict()


def test_the_average_starts_from_the_weights_of_the_first_step():
    opt = sgd(lr=0, ema_decay=0.999)
    opt.write_master(np.full(3, 5.0))
    opt.step(ones())
    assert opt.state_dict()["state"]["0"]["ema"].tolist() == [5] * 3


def test_ctrl_c_anywhere_in_a_block_leaves_the_queue_to_other_threads():
    queue = memory().queue
    for moment in itertools.count():
        events = itertools.count()

        def interrupt(frame, event, _, events=events, moment=moment):
            if event in ("call", "c_return") and next(events) == moment:
                raise KeyboardInterrupt

        with suppress(KeyboardInterrupt):
            try:
                sys.setprofile(interrupt)
                with queue.on():
                    pass
            finally:
                sys.setprofile(None)
        assert not queue._is_inside
        assert not queue._lock._is_owned()
        if next(events) <= moment:
            break
    assert moment > 5
