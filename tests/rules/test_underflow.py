"""Squares that flush to zero never lengthen a step."""

from dataclasses import replace
from functools import cache

import numpy as np
import pytest
from table import each, each_backend

import fastopt
from fastopt import rules

DIVIDING = {
    **{
        f"{kind.__name__}-{beta}": kind(betas=(0.9, beta))
        for kind in (rules.Adam, rules.NAdam, rules.RAdam, rules.Adamax)
        for beta in (0.5, 0.999, 0.999999)
    },
    **{f"RMSprop-{alpha}": rules.RMSprop(alpha=alpha) for alpha in (0, 0.99, 0.99999)},
    "Adam-amsgrad": rules.Adam(amsgrad=True),
    "Adam-inside": rules.Adam(eps_inside_sqrt=True),
    "RMSprop-centered": rules.RMSprop(centered=True, momentum=0.9),
    "Adagrad": rules.Adagrad(),
    "Adagrad-rowwise": rules.Adagrad(rowwise=True),
    "Adam-rowwise": rules.Adam(rowwise=True),
    "AdEMAMix": rules.AdEMAMix(),
    "ScheduleFreeAdamW": rules.ScheduleFreeAdamW(),
    "Adadelta": rules.Adadelta(rho=0.999),
    "AdaDec": rules.AdaDec(window=3),
}


def travel(rule, grad, **options):
    """After 60 steps on a steady gradient, and 40 on none."""
    weights = np.zeros_like(grad)
    opt = fastopt.Optimizer(weights, rule, **options)
    for step in range(100):
        opt.step(grad * (step < 60))
    return -weights.astype(float)


GRADIENTS = np.geomspace(1e-6, 1e8, 57)[:, None]


@cache
def travel_at_an_ordinary_size(rule):
    return travel(rule, GRADIENTS, backend="numpy")


@each_backend
def test_adam_goes_no_further_than_torchs(backend):
    weights = np.zeros(1, np.float32)
    opt = fastopt.Adam(weights, lr=1, eps=1e-30, backend=backend, check="full")
    for _ in range(100):
        opt.step(np.float32([3e-18]))
    assert -100 <= weights[0] < -30


@each_backend
@each("rule", DIVIDING)
@pytest.mark.parametrize(
    ("dtype", "state_dtype"), [(np.float32, None), (np.float64, None), (np.float64, "bfloat16")]
)
@pytest.mark.parametrize("eps", [1e-11, 30])
def test_a_tiny_gradient_goes_no_further_than_in_exact_arithmetic(
    rule, dtype, state_dtype, eps, backend
):
    """The truth is the same run at an ordinary size, since the rules do not depend on scale."""
    unit = 2.0**-511 if dtype == np.float64 and not state_dtype else 2.0**-63
    is_inside = isinstance(rule, rules.Adadelta | rules.AdaDec) or rule.hyperparameters.get(
        "eps_inside_sqrt"
    )
    eps = max(eps, 2) if is_inside else eps  # which a float must still hold
    wanted = travel_at_an_ordinary_size(replace(rule, lr=1, eps=eps))
    small = replace(rule, lr=1, eps=eps * unit ** (2 if is_inside else 1))
    found = travel(
        small, (GRADIENTS * unit).astype(dtype), backend=backend, state_dtype=state_dtype
    )
    if isinstance(rule, rules.Adadelta):  # whose steps are in the gradient's units
        found /= unit
    rounding = 0.05 if state_dtype else 1e-3
    assert (found <= wanted * (1 + rounding)).all()
    # The first two start with steps of g's size, and Adamax's divisor may decay to its floor.
    if not isinstance(rule, rules.RAdam | rules.Adadelta | rules.Adamax):
        assert found[-1] == pytest.approx(wanted[-1], rel=rounding)
