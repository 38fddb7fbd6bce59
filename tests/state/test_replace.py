"""`replace`: rows take their state with them."""

import numpy as np
import pytest
import torch
from table import FORMATS, STATEFUL, bits, each, normal, train

import fastopt
from fastopt import rules
from fastopt.optim.values import read_state
from fastopt.state import rows as state_rows

SHAPE, ROWS = (5, 40), np.array([4, -1, 0, 0, 2, -1, 1])
KEPT = ROWS >= 0


def arrays_of(opt):
    return {key: x for key, x in opt.state_dict()["state"]["0"].items() if hasattr(x, "dtype")}


def replaced(opt, rows=ROWS):
    new = opt.params[rows]
    new[rows < 0] = 0.25
    opt.replace(opt.params, new, rows=rows)
    assert opt.params is new
    return opt


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    monkeypatch.setattr(state_rows, "_PIECE_ELEMENTS", 120)


@pytest.mark.parametrize("storage", ["float32", "bfloat16", "bfloat16-state"])
@each("rule", {**STATEFUL, "Muon": rules.Muon()})
def test_rows_keep_their_state_and_new_ones_start_as_reset_ones(rule, storage, tmp_path):
    opt = train(rule, FORMATS[storage], SHAPE, ema_decay=0.5)
    before = arrays_of(opt)
    after = arrays_of(replaced(opt))
    for name in after.keys() - {"col_var"}:
        axis = int(name == "history")
        assert np.array_equal(after[name].compress(KEPT, axis), before[name].take(ROWS[KEPT], axis))
    opt.save(tmp_path / "run")
    resumed = train(rule, FORMATS[storage], opt.params.shape, 0)
    resumed.load(tmp_path / "run")
    if "row_var" not in after:
        resumed.reset_rows(0, np.flatnonzero(~KEPT))
    for each_one in (opt, resumed):
        assert each_one.step(normal(opt.params.shape, seed=9)).step == 4
    assert bits(resumed) == bits(opt)


def test_int8_state_is_coded_anew_in_the_new_layout():
    opt = train(rules.Adam(), FORMATS["compact"], SHAPE)
    before = [read_state(opt.engine, 0, name) for name in ("exp_avg", "exp_avg_sq")]
    opt.replace(0, np.asfortranarray(opt.params[ROWS]), ROWS)
    for name, old in zip(("exp_avg", "exp_avg_sq"), before, strict=True):
        expected = np.where(KEPT[:, None], old[ROWS], 0)
        found = read_state(opt.engine, 0, name)
        np.testing.assert_allclose(found, expected, rtol=1 / 8, atol=np.abs(old).max() * 2**-15)


def test_agrees_with_surgery_on_torchs_adam():
    opt = train(rules.Adam(lr=0.1), FORMATS["float64"], SHAPE)
    state = {key: torch.tensor(x[ROWS] * KEPT[:, None]) for key, x in arrays_of(opt).items()}
    tensor = torch.tensor(replaced(opt).params)
    theirs = torch.optim.Adam([tensor], lr=0.1)
    theirs.state[tensor] = {"step": torch.tensor(3.0), **state}
    tensor.grad = torch.tensor(normal(tensor.shape, np.float64, seed=9))
    theirs.step()
    opt.step(tensor.grad)
    np.testing.assert_allclose(opt.params, tensor, rtol=1e-10)


@pytest.mark.parametrize(
    ("rule", "shape", "largest"),
    [
        (rules.Adam(lr=1.0), (50, 4), 6.6),
        (rules.Adafactor(1.0, relative_step=False, scale_parameter=False, d=99), (50, 4), 1.01),
        (rules.Adafactor(1.0, relative_step=False, scale_parameter=False, d=99), (50,), 1.01),
        (rules.ScheduleFreeAdamW(lr=1.0), (50, 4), 3.2),
    ],
)
def test_a_late_rows_steps_are_of_a_sensible_size(rule, shape, largest):
    opt = fastopt.Optimizer(np.zeros(shape), rule)
    for _ in range(3000):
        opt.step(np.ones(shape))
    opt.replace(0, np.full((51, *shape[1:]), 1000.0))
    for _ in range(30):
        before = opt.params[-1].copy()
        opt.step(np.ones_like(opt.params))
        assert 0.1 < np.max(before - opt.params[-1]) < largest


@pytest.mark.parametrize("count", [0, 3, 5, 8])
def test_without_rows_the_leading_ones_go_on_even_after_a_resize_in_place(count):
    opt = fastopt.SGD(np.zeros((5, 2)), momentum=0.5)
    opt.step(normal((5, 2)))
    opt.param_groups[0]["momentum"] = 0.0
    opt.params.resize((count, 2), refcheck=False)
    opt.replace(opt.params, opt.params)
    expected = np.vstack([normal((5, 2)), np.zeros((3, 2))])[:count]
    assert np.array_equal(arrays_of(opt)["momentum_buffer"], expected)
    assert opt.step(np.ones((count, 2))).step == 2


def test_until_a_step_the_average_follows_the_replacement():
    opt = fastopt.Adam([np.ones(3)], ema_decay=0.5)
    assert (opt.ema[0] == 1).all()
    opt.replace(np.int64(0), new := np.zeros(4))
    new[...] = 7
    assert (opt.ema[0] == 7).all()


def test_the_other_parameters_state_stays_where_it_is():
    opt = fastopt.Adam({"a": {"b": normal(4)}, "c": normal(4)})
    opt.step({"a": {"b": normal(4)}, "c": normal(4)})
    before = opt.state_dict(copy=False)["state"]["c"]["exp_avg"]
    opt.replace("a/b", new := normal(6))
    assert np.shares_memory(opt.state_dict(copy=False)["state"]["c"]["exp_avg"], before)
    assert opt.param_groups[0]["params"][0] is opt.params["a"]["b"] is new


@pytest.mark.parametrize(
    ("old", "new", "rows", "error", "message"),
    [
        ("c", normal((2, 2)), None, ValueError, "'c' is not one of"),
        (normal((3, 2)), normal((2, 2)), None, ValueError, "not one of"),
        ("a", normal((2, 3)), None, ValueError, "more than its number of rows"),
        ("a", normal(2), None, ValueError, "more than its number of rows"),
        ("a", np.ones((2, 2)), None, TypeError, "is float64, but needs float32"),
        ("a", [[1.0, 2.0]], None, TypeError, "updated in place"),
        ("a", normal((2, 2)), [0], ValueError, r"rows has shape \(1,\)"),
        ("a", normal((2, 2)), [0, 3], ValueError, "rows holds 3"),
        ("a", normal((2, 2)), [-2, 0], ValueError, "rows holds -2"),
        ("a", normal((1, 2)), np.array([2**64 - 1], np.uint64), ValueError, "rows holds 1844"),
        ("a", normal((2, 2)), [True, False], TypeError, "flatnonzero"),
        ("a", normal((2, 2)), [0.0, 1.0], TypeError, "integers"),
        ("a", "b", None, ValueError, "share memory"),
    ],
)
def test_a_refused_replacement_changes_nothing(old, new, rows, error, message):
    opt, grads = (fastopt.Adam({"a": normal((3, 2)), "b": normal((3, 2))}), {"b": None})
    opt.step(grads := grads | {"a": normal((3, 2))})
    before = bits(opt)
    with pytest.raises(error, match=message):
        opt.replace(old, opt.params[new] if isinstance(new, str) else new, rows)
    assert bits(opt) == before and opt.step(grads).step == 2


@pytest.mark.parametrize(
    ("rule", "edit"),
    [(rules.Adagrad(rowwise=True), {"rowwise": False}), (rules.AdaDec(window=2), {"window": 4})],
)
def test_an_edit_that_a_step_would_refuse_is_refused(rule, edit):
    opt = fastopt.Optimizer(np.ones((4, 3)), rule)
    opt.step(np.ones((4, 3)))
    before = dict(opt.param_groups[0])
    opt.param_groups[0].update(edit)
    with pytest.raises(ValueError, match="shape"):
        opt.replace(0, np.ones((3, 3)))
    opt.param_groups[0].update(before)
    assert opt.step(np.ones((4, 3))).step == 2


def test_a_parameter_is_found_by_position_and_by_name_whatever_is_nested_beside_it():
    opt = fastopt.Adam([np.ones(2)])
    opt.replace("0", np.ones(3))
    opt.add_param_group({"params": [{"w": np.ones(2)}]})
    opt.replace(0, np.ones(4))
    assert opt.params[0].shape == (4,)
