"""A group may have a rule of its own."""

import copy
import json
import pickle

import numpy as np
import pytest
from table import STATEFUL, bits, each, each_backend, normal

import fastopt
from fastopt import rules
from fastopt.rules import State, custom


@custom(State("m", signed=True))
def Signum(w, g, m, lr=1e-3, beta=0.9):
    m = beta * m + (1 - beta) * g
    return lr * np.sign(m), m


def arrays(seed=0):
    return {"matrix": normal((5, 7), seed=seed), "other": normal((3, 4), seed=seed + 50)}


def mixed(rule, **options):
    first, second = ({name: array} for name, array in arrays().items())
    groups = [{"params": first}, {"params": second, "rule": rule}]
    return fastopt.SGD(groups, lr=0.5, momentum=0.8, **options)


def run(opt, steps):
    for step in steps:
        opt.step(arrays(step + 1))
    return opt


@each_backend
def test_each_group_moves_as_under_its_own_optimizer_with_one_clip(backend):
    opt, apart = mixed("LAMB", max_grad_norm=1.0, backend=backend), arrays()
    shared = {"max_grad_norm": 1.0, "backend": backend}
    alone = {
        "matrix": fastopt.SGD(apart["matrix"], lr=0.5, momentum=0.8, **shared),
        "other": fastopt.LAMB(apart["other"], **shared),
    }
    for grads in map(arrays, range(1, 4)):
        norm = opt.step(grads).grad_norm
        for name, own in alone.items():
            with own.begin_step(squared_norm=norm**2) as step:
                step.update(grads[name])
    for name, array in apart.items():
        np.testing.assert_allclose(opt.params[name], array, atol=1e-6)


def test_a_group_inherits_only_what_is_not_about_the_other_rule():
    options = {"weight_decay": 0.3, "maximize": True, "bounds": (-9, 9), "ema_decay": 0.5}
    group = mixed("RMSprop", **options, state_dtype="bfloat16").param_groups[1]
    expected = rules.RMSprop(maximize=True, bounds=(-9, 9)).hyperparameters
    expected |= {"rule": "RMSprop", "ema_decay": 0.5, "state_dtype": "bfloat16"}
    assert {key: value for key, value in group.items() if key != "params"} == expected
    assert mixed("SGD").param_groups[1]["momentum"] == 0.8
    assert mixed(rules.SGD(lr=0.25)).param_groups[1]["momentum"] == 0
    assert mixed(rules.Adam(bounds=(0, 1)), **options).param_groups[1]["bounds"] == (0, 1)


@each("rule", {**STATEFUL, "Muon": rules.Muon()})
def test_any_rule_in_a_group_resumes_with_its_bounds(rule, tmp_path):
    opt = run(mixed(rule, bounds=(-0.5, None)), range(2))
    opt.save(tmp_path / "run")
    assert json.loads(json.dumps(opt.state_dict()["param_groups"]))[1]["rule"] == rule.name
    loaded = mixed(rule)
    loaded.load(tmp_path / "run")
    for resumed in (loaded, pickle.loads(pickle.dumps(opt)), copy.deepcopy(opt), opt):
        assert bits(run(resumed, range(2, 4))) == bits(loaded)
    assert loaded.params["other"].min() >= -0.5


def test_wrong_rules_are_refused(tmp_path):
    with pytest.raises(ValueError, match="rule must be one of 'SGD'"):
        mixed("Adum")
    with pytest.raises(TypeError, match="a name or a rule"):
        mixed(rules.Adam)
    with pytest.raises(TypeError, match="a group of Adam has no option 'momentum'"):
        fastopt.SGD([{"params": np.ones(3), "rule": "Adam", "momentum": 0.9}])
    opt = mixed("Adam")
    opt.save(tmp_path / "run")
    with pytest.raises(ValueError, match="saved rule of group 1 is 'Adam'"):
        mixed("RAdam").load(tmp_path / "run")
    opt.param_groups[1]["rule"] = "Lion"
    with pytest.raises(ValueError, match="cannot change from Adam to Lion"):
        run(opt, [0])


def test_lookahead_moves_only_the_groups_under_sgd():
    opt = run(mixed("LARS"), range(2))
    points = opt.lookahead()
    assert np.array_equal(points["other"], opt.params["other"])
    assert not np.array_equal(points["matrix"], opt.params["matrix"])


def test_fit_resumes_a_mix_and_follows_a_changed_option(tmp_path):
    def fit(opt, epochs, path=None):
        def loss_and_grads(x):
            return 1.0, {name: array * x.mean() for name, array in opt.params.items()}

        fastopt.fit(opt, loss_and_grads, np.arange(4.0), epochs=epochs, checkpoint=path)
        return opt

    fit(mixed("ScheduleFreeAdamW"), 2, tmp_path / "run")
    resumed = fit(mixed("ScheduleFreeAdamW"), 4, tmp_path / "run")
    assert bits(resumed) == bits(fit(mixed("ScheduleFreeAdamW"), 4))
    changed = fit(mixed(rules.ScheduleFreeAdamW(eps=0.5)), 5, tmp_path / "run")
    assert changed.param_groups[1]["eps"] == 0.5


@pytest.mark.slow
def test_a_mix_with_a_rule_of_ones_own_runs_on_numba_and_can_be_lent(tmp_path):
    opt = run(mixed(Signum(lr=0.1)), range(2))
    assert opt.backend == "numba"
    opt.save(tmp_path / "run")
    lent = mixed(Signum())
    lent.load(tmp_path / "run")
    with fastopt.jit.lend(lent) as loan:
        fastopt.jit.step(loan, tuple(arrays(3).values()))
    assert bits(lent) == bits(run(opt, [2]))


@each("rule", {**STATEFUL, "Muon": rules.Muon()})
def test_reset_rows_start_afresh_under_every_rule(rule):
    opt = fastopt.Optimizer(normal((6, 4)), rule)
    for step in range(3):
        opt.step(normal((6, 4), seed=step + 1))
    before = opt.state_dict()["state"]["0"]
    opt.reset_rows(0, [1])
    fresh = rule.init(opt.params) | {"ax": opt.params}
    for name, array in opt.state_dict()["state"]["0"].items():
        if name == "row_var":
            np.testing.assert_allclose(array[1], before[name].mean(axis=0), rtol=1e-6)
        elif name == "col_var":
            assert np.array_equal(array, before[name])
        elif np.ndim(array):
            axis = int(name == "history")
            assert np.array_equal(array.take(1, axis), fresh[name].take(1, axis))
            assert np.array_equal(np.delete(array, 1, axis), np.delete(before[name], 1, axis))
