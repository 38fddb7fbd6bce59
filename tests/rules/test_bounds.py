"""`bounds` projects each new weight, in the same pass."""

import pickle

import numpy as np
import pytest
from table import FORMATS, PLAIN, each, each_backend, normal, train

import fastopt
from fastopt import rules


@pytest.mark.parametrize("backend", ["numpy", "c"])
@each("rule", PLAIN)
def test_every_rule_stays_within_them(rule, backend):
    rule = rule.edited(bounds=(-0.25, 0.5))
    weights = train(rule, FORMATS["float32"], (3, 50), backend=backend, check="full").params
    assert -0.25 <= weights.min() < -0.2 and 0.45 < weights.max() <= 0.5


@each_backend
@each("rule", {name: PLAIN[name] for name in ("Adam", "FTRL")})
def test_a_step_is_the_free_step_and_then_a_clip(rule, backend):
    bounded = train(rule.edited(bounds=(0, None)), FORMATS["float32"], 99, 1, backend=backend)
    free = train(rule, FORMATS["float32"], 99, 1, backend=backend)
    assert np.array_equal(bounded.params, np.maximum(free.params, 0))


@each_backend
@each("storage", {name: x for name, x in FORMATS.items() if "state" not in name})
@pytest.mark.parametrize("bounds", [(1e-8, 0.1), (-0.3, -1e-30)])
def test_rounding_never_crosses_them(storage, bounds, backend):
    rule = rules.SGD(lr=1, bounds=bounds)
    weights = train(rule, storage, 500, backend=backend, check="full").params.astype(float)
    assert bounds[0] <= weights.min() < bounds[0] + 2e-3
    assert bounds[1] - 2e-3 < weights.max() <= bounds[1]


@each_backend
@pytest.mark.parametrize("name", ["ASGD", "ScheduleFreeAdamW"])
def test_a_rules_own_average_is_of_projected_weights(name, backend):
    weights = np.zeros(9, np.float32)
    opt = getattr(fastopt, name)(weights, lr=0.5, bounds=(-1, 1), backend=backend, check="full")
    for _ in range(30):
        opt.step(np.ones(9, np.float32))
    state = opt.state_dict()["state"]["0"]
    assert (state[PLAIN[name].averaging[0]] == -1).all()


@each_backend
def test_they_hide_no_bad_gradient(backend):
    weights = np.float32([5, 5, 5])
    with pytest.raises(fastopt.NonFiniteGradientError):
        fastopt.SGD(weights, bounds=(0, 1), backend=backend).step(np.float32([np.inf, np.nan, 1]))
    assert weights.tolist() == [5, 5, 1]


@each_backend
def test_each_group_has_its_own_and_they_can_be_edited(backend):
    first, second, grads = np.zeros(2), np.zeros((3, 1)), [np.ones(2), fastopt.Rows([1], [[1.0]])]
    groups = [{"params": [first], "bounds": (-0.5, np.inf)}, {"params": [second]}]
    opt = fastopt.SGD(groups, lr=1, backend=backend)
    opt.step(grads)
    assert (first[0], second[1, 0]) == (-0.5, -1)
    opt.param_groups[0]["bounds"], opt.param_groups[1]["bounds"] = [-0.75, 0], (-1.5, -1)
    opt = pickle.loads(pickle.dumps(opt))
    opt.step(grads)
    assert (opt.params[0][0], opt.params[1].ravel().tolist()) == (-0.75, [0, -1.5, 0])


@pytest.mark.parametrize("bounds", [0.0, (1,), (1, 0), (1, 1), (np.nan, 1), ("0", 1)])
def test_bad_ones_are_named(bounds):
    with pytest.raises((TypeError, ValueError), match="bounds"):
        fastopt.Adam(normal(3), bounds=bounds)
