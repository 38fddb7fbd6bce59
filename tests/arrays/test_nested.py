"""Containers within containers."""

import pickle
from collections import namedtuple

import numpy as np
import pytest
from table import normal

import fastopt

Head = namedtuple("Head", "w b")
NAMES = ["layers/0/w", "layers/0/b", "layers/2/w", "head/0", "head/1", "scale"]


def arrays(seed):
    return [normal((2, 3), seed=10 * seed + i) for i in range(6)]


def tree(a, b, c, d, e, f):
    return {"layers": [{"w": a, "b": b}, (), {"w": c}], "head": Head(d, e), "scale": f}


def test_a_tree_steps_as_its_leaves_do_under_their_paths(tmp_path):
    leaves, flat = arrays(0), fastopt.Adam(dict(zip(NAMES, arrays(0), strict=True)))
    opt = fastopt.Adam(tree(*leaves))
    opt.step(dict(reversed(tree(*arrays(1)).items())))
    flat.step(dict(zip(NAMES, arrays(1), strict=True)))
    np.testing.assert_equal(opt.params, tree(*flat.params.values()))
    assert type(opt.params["head"]) is Head and opt.params["head"].b is leaves[4]
    np.testing.assert_equal(pickle.loads(pickle.dumps(opt)).read_master(), opt.params)
    opt.save(tmp_path / "run")
    flat.load(tmp_path / "run")
    assert fastopt.squared_norm(tree(*leaves)) == fastopt.squared_norm(leaves)


def test_none_stands_for_a_branch_and_a_list_for_an_array():
    opt = fastopt.SGD([{"w": np.zeros(2)}, {"w": np.zeros(2), "b": np.zeros(2)}], lr=1.0)
    opt.step([{"w": [1, 2]}, None])
    np.testing.assert_equal(opt.params, [{"w": [-1, -2]}, {"w": [0, 0], "b": [0, 0]}])
    assert fastopt.squared_norm([{"w": [1, 2]}, None, [[3]]]) == 14


def test_groups_merge_into_one_tree():
    weights = {"layers": [{"w": np.zeros(1)} for _ in range(2)]}
    biases = {"layers": [{"b": np.zeros(1)} for _ in range(2)]}
    opt = fastopt.SGD([{"params": weights}, {"params": biases, "lr": 2.0}], lr=1.0)
    opt.step({"layers": [{"w": [1], "b": [1]}, {"w": [3], "b": [3]}]})
    assert opt.params == {"layers": [{"w": -1, "b": -2}, {"w": -3, "b": -6}]}


def test_update_takes_a_tree():
    rule, leaves, opt = fastopt.rules.Adam(), arrays(0), fastopt.Adam(arrays(0))
    fastopt.update(rule, tree(*leaves), tree(*arrays(1)), tree(*map(rule.init, leaves)), step=1)
    opt.step(arrays(1))
    np.testing.assert_equal(leaves, opt.params)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"layers": [None]}, ValueError, r"grads\['layers'\] has 1 entries"),
        ({"layers": [{"w": None}, (), None]}, ValueError, r"grads\['layers'\]\[0\] lacks \['b'\]"),
        ({"layers": [[], (), None]}, TypeError, r"\[0\] must be a dict"),
        ({"head": np.ones(2)}, TypeError, r"grads\['head'\] must be a list"),
        ({"head": (None, np.ones(1))}, ValueError, r"params\['head'\]\[1\] has shape"),
    ],
)
def test_gradients_of_another_structure_are_refused_by_path(change, error, message):
    opt = fastopt.Adam(tree(*arrays(0)))
    with pytest.raises(error, match=message):
        opt.step(tree(*arrays(1)) | change)
    np.testing.assert_equal(opt.params, tree(*arrays(0)))


def test_paths_that_give_one_name_are_refused():
    with pytest.raises(ValueError, match="'a/b' twice"):
        fastopt.Adam({"a": {"b": np.ones(1)}, "a/b": np.ones(1)})
    with pytest.raises(ValueError, match="'a' twice"):
        fastopt.Adam([{"params": {"a": np.ones(1)}}, {"params": {"a": [np.ones(1)]}}])
