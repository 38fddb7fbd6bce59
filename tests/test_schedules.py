import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from table import each, each_backend

import fastopt
from fastopt.schedules import Cosine, Exponential, Linear, Performance, Plateau, Power, Warmup

WORKED = {
    "linear": (Linear(1.0, 0.2, 4), [1.0, 0.8, 0.6, 0.4, 0.2, 0.2]),
    "exponential": (
        Exponential(0.04, 0.004, 4),
        [0.04, 0.02249365301, 0.01264911064, 0.00711311764, 0.004, 0.004],
    ),
    "power": (Power(1.0, 2), [1, 2 / 3, 1 / 2, 2 / 5]),
    "square-root": (Power(3.0, 1, power=0.5), [3, 3 / 2**0.5, 3**0.5, 1.5]),
    "cosine": (Cosine(1.0, 0.2, 3), [1.0, 0.8, 0.4, 0.2, 0.2]),
    "warmup": (Warmup(Linear(1.0, 0.0, 2), 4), [0.25, 0.5, 0.75, 1.0, 1.0, 0.5, 0.0, 0.0]),
    "warmup-to-number": (Warmup(0.2, 2), [0.1, 0.2, 0.2, 0.2]),
    "warmup-to-function": (Warmup(lambda k: 1 / (k + 1), 2), [0.5, 1, 1, 0.5]),
    "no-warmup": (Warmup(Linear(1.0, 0.0, 2), 0), [1.0, 0.5, 0.0]),
    "no-steps": (Cosine(1.0, 0.2, 0), [0.2, 0.2]),
}


@each("case", WORKED)
def test_worked_values(case):
    schedule, rates = case
    assert [schedule(k) for k in range(len(rates))] == pytest.approx(rates, rel=1e-9)


@each_backend
def test_each_group_steps_at_its_schedules_rate(backend):
    first, second = np.zeros(3), np.zeros(3)
    groups = [{"params": [first]}, {"params": [second], "lr": Power(1.0, 1)}]
    opt = fastopt.SGD(groups, lr=Linear(0.3, 0.1, 2), backend=backend)
    rates = [opt.step([np.ones(3), np.ones(3)]).lr for _ in range(4)]
    assert rates == pytest.approx([0.3, 0.2, 0.1, 0.1])
    assert (first[0], second[0]) == pytest.approx((-0.7, -25 / 12))


def test_a_skipped_step_does_not_advance_the_schedule():
    opt = fastopt.SGD(np.zeros(1), lr=Linear(1.0, 0.0, 4), on_nonfinite="skip")
    opt.step(np.array([np.nan]))
    assert opt.lr == 1.0


def observe_all(schedule, losses):
    """The rate of each epoch, and the verdict on it."""
    return [(schedule(0), *schedule.observe(loss)) for loss in losses]


def test_performance_worked_example():
    schedule = Performance(0.008)
    assert schedule.observe(2.0) == (True, False)
    assert observe_all(schedule, [1.5, 1.6, 1.4, 1.39, 1.389]) == [
        (0.008, True, False),
        (0.008, False, False),
        (0.004, True, False),
        (0.002, True, False),
        (0.001, True, True),
    ]


@pytest.mark.parametrize("loss", [2.0, math.nan, math.inf])
def test_performance_rejects_what_is_not_lower(loss):
    assert observe_all(Performance(1.0), [2.0, loss, loss])[1:] == [
        (1.0, False, False),
        (0.5, False, True),
    ]


def test_performance_takes_losses_at_and_below_zero():
    assert observe_all(Performance(1.0), [0.0, -1.0, -2.0, -2.001, -2.0011])[1:] == [
        (1.0, True, False),
        (1.0, True, False),
        (1.0, True, False),
        (0.5, True, True),
    ]


def test_performance_needs_a_finite_first_loss():
    with pytest.raises(ValueError, match="untrained model's validation loss is nan"):
        Performance(1.0).observe(math.nan)


@pytest.mark.parametrize("mode", ["min", "max"])
@pytest.mark.parametrize("threshold_mode", ["rel", "abs"])
@pytest.mark.parametrize(
    "options",
    [{}, {"patience": 0, "factor": 0.5}, {"patience": 2, "cooldown": 3, "min_lr": 1e-4}],
    ids=str,
)
def test_plateau_follows_torch(mode, threshold_mode, options):
    options = {"mode": mode, "threshold_mode": threshold_mode, "threshold": 0.05, **options}
    peer = torch.optim.SGD([torch.zeros(1)], lr=0.1)
    theirs, ours = (
        torch.optim.lr_scheduler.ReduceLROnPlateau(peer, **options),
        Plateau(0.1, **options),
    )
    losses = np.random.default_rng(0).normal(0, 0.2, 300).cumsum()
    losses[[0, 50]] = np.nan
    for loss in losses:
        theirs.step(loss)
        assert ours.observe(loss) == (True, False)
        assert ours(0) == peer.param_groups[0]["lr"]
    assert ours(0) < 0.1


def test_warmup_passes_losses_on():
    schedule = Warmup(Plateau(1.0, patience=0), 2)
    assert [schedule.observe(1.0).accept for _ in range(2)] == [True, True]
    assert schedule(5) == 0.1
    with pytest.raises(TypeError, match="observes no losses"):
        Warmup(0.1, 2).observe(1.0)


@pytest.mark.parametrize(
    ("kind", "arguments", "named"),
    [
        (Linear, (-1, 0, 1), "start"),
        (Linear, (1, math.nan, 1), "end"),
        (Linear, (1, 0, -1), "steps"),
        (Cosine, (math.inf, 0, 1), "start"),
        (Cosine, (1, 0, 2.5), "steps"),
        (Exponential, (0, 1, 1), "start"),
        (Exponential, (1, 0, 1), "end"),
        (Power, (1, 0), "scale"),
        (Power, (1, 1, -1), "power"),
        (Warmup, ("cosine", 1), "schedule"),
        (Plateau, (1, 1.0), "factor"),
        (Plateau, (1, 0.1, -1), "patience"),
        (Plateau, (1, 0.1, 1, 0, "relative"), "threshold_mode"),
        (Performance, (1, 2), "factor"),
        (Performance, (1, 0.5, math.nan), "start_improvement"),
    ],
)
def test_degenerate_arguments_are_refused_by_name(kind, arguments, named):
    with pytest.raises((TypeError, ValueError), match=f"^{named} must"):
        kind(*arguments)


def test_edits_are_checked_too():
    schedule = Plateau(0.1)
    with pytest.raises(TypeError, match="did you mean 'patience'"):
        schedule.patients = 3
    with pytest.raises(ValueError, match="rate must be"):
        schedule.rate = -1


rates = st.floats(0, 1e308, exclude_min=True)
counts = st.integers(0, 2**62)


@given(rates, rates, counts, counts)
def test_rates_stay_finite_and_between_their_ends(start, end, steps, k):
    for kind in (Linear, Exponential, Cosine):
        assert 0 <= Warmup(kind(start, end, steps), steps // 2)(k) <= max(start, end) * (1 + 1e-12)
    assert 0 <= Power(start, end, steps)(k) <= start


def test_a_warmup_into_a_ramp_of_no_steps_rises_to_its_start():
    schedule = Warmup(Cosine(0.1, 0, steps=0), 10)
    assert [schedule(k) for k in (0, 4, 9, 10)] == pytest.approx([0.01, 0.05, 0.1, 0])
