"""`add_param_group` and `lr_scale`."""

import copy

import numpy as np
import pytest
from table import bits, normal

import fastopt
from fastopt.schedules import Linear


def test_an_added_group_starts_afresh_and_the_others_go_on(tmp_path):
    opt = fastopt.Adam({"a": normal(5)}, lr=0.1, ema_decay=0.5)
    first, second = copy.deepcopy(opt), fastopt.NAdam(normal(3), ema_decay=0.5)
    for each in (opt, first):
        each.step({"a": normal(5, seed=1)})
    opt.add_param_group({"params": {"b": [normal(3)]}, "rule": "NAdam"})
    assert opt.step({"a": normal(5, seed=2), "b": [normal(3, seed=2)]}).step == 2
    first.step({"a": normal(5, seed=2)})
    second.step(normal(3, seed=2))
    np.testing.assert_equal(opt.ema, {**first.ema, "b": [second.ema]})
    opt.save(tmp_path / "run")
    groups = [{"params": {"a": normal(5)}}, {"params": {"b/0": normal(3)}, "rule": "NAdam"}]
    resumed = fastopt.Adam(groups)
    resumed.load(tmp_path / "run")
    assert bits(resumed)[1:] == bits(opt)[1:] == bits(copy.deepcopy(opt))[1:]


def test_one_array_becomes_a_list_and_a_new_group_gets_the_present_rate():
    opt = fastopt.SGD(np.zeros(1), lr=5.0)
    opt.lr = Linear(1.0, 0.0, 2)
    opt.step([1])
    opt = copy.deepcopy(opt)
    opt.add_param_group({"params": np.zeros(1), "lr_scale": 4})
    opt.step([[1], [1]])
    assert opt.params == [-1.5, -2]


@pytest.mark.parametrize(
    ("group", "error", "message"),
    [
        (np.ones(2), TypeError, "key 'params'"),
        ({"params": [np.ones(2)]}, TypeError, "has a name"),
        ({"params": {"a": np.ones(2)}}, ValueError, "'a' twice"),
        ({"params": {"b": np.ones(2, int)}}, TypeError, r"params\['b'\] must be float"),
        ({"params": {"b": np.ones(2)}, "lr": -1}, ValueError, "lr must be"),
        ({"params": {"b": np.ones(2)}, "lr_scale": -1}, ValueError, "lr_scale must be"),
        ({"params": {"b": np.ones(2)}, "beta": 1}, TypeError, "no option 'beta'"),
        ({"params": {"b": np.ones(2)}, "rule": "Muon"}, ValueError, "Muon"),
        (None, ValueError, "share memory"),
    ],
)
def test_a_refused_group_changes_nothing(group, error, message):
    opt = fastopt.Adam({"a": np.ones(2)})
    with pytest.raises(error, match=message):
        opt.add_param_group({"params": {"b": opt.params["a"]}} if group is None else group)
    assert len(opt.param_groups) == 1 and opt.step({"a": np.ones(2)}).step == 1


def scaled(**options):
    groups = [{"params": np.zeros(1), "lr_scale": 0.5}, {"params": np.zeros(1)}]
    return fastopt.SGD(groups, **options)


def test_lr_scale_follows_rates_schedules_and_edits():
    opt, moved = scaled(lr=Linear(4.0, 0.0, 2)), []
    for edit in (None, None, ("lr", 1.0), ("lr", 3.0), ("lr_scale", np.array(2.0))):
        opt.param_groups[0].update([edit] if edit else [])
        moved.append((opt.lr, opt.step([[1], [1]]).lr))
    assert moved == [(4, 2), (2, 1), (1, 0.5), (3, 1.5), (3, 6)]
    assert opt.params == [-11, -6]


def test_lr_scale_is_saved_and_so_is_its_absence(tmp_path):
    opt, plain = scaled(lr=1.0), scaled(lr=1.0)
    del plain.param_groups[0]["lr_scale"]
    without = plain.state_dict()
    opt.save(tmp_path / "run")
    plain.load(tmp_path / "run")
    opt.load_state_dict(without)
    assert (plain.step([[1], [1]]).lr, opt.step([[1], [1]]).lr) == (0.5, 1)


def test_lr_scale_ties_a_named_rule_to_the_optimizers_rate():
    opt = fastopt.Lion([{"params": np.zeros(1), "rule": "SGD", "lr_scale": 0.25}], lr=2.0)
    assert opt.step([[1]]).lr == 0.5


@pytest.mark.slow
def test_lr_scale_multiplies_the_rate_of_a_compiled_step():
    opt = scaled(check="off")
    with fastopt.jit.lend(opt) as loan:
        fastopt.jit.step(loan, (np.ones(1), np.ones(1)), 4.0)
    assert opt.params == [-2, -4]
