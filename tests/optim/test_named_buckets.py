"""A bucket names only its own parameters."""

import numpy as np
import pytest
from table import STATEFUL, bfloat16, bits, each_backend, normal

import fastopt
from fastopt.dispatch import dispatcher


def model(seed=0):
    a, b, c = (normal((4, 3), seed=3 * seed + i) for i in range(3))
    return {"layers": [{"w": a}, {"w": b}], "head": c}


@each_backend
@pytest.mark.parametrize("name", ["AdamW", "LAMB"])
def test_buckets_by_name_or_by_branch_make_one_whole_step(backend, name):
    options = {"max_grad_norm": 1.0, "backend": backend}
    opt, whole = (fastopt.Optimizer(model(), STATEFUL[name], **options) for _ in range(2))
    copies = [model(9), model(9)]
    for seed in (1, 2, 3):
        grads = model(seed)
        total, (first, second) = fastopt.squared_norm(grads), grads["layers"]
        with opt.begin_step(squared_norm=total) as step:
            step.update({})
            step.update({"head": grads["head"]}, copy_to={"head": copies[0]["head"]})
            step.update({"layers/1/w": second["w"]}, copy_to=copies[0])
            step.update({"layers": {0: first}}, copy_to=copies[0])
        with whole.begin_step(squared_norm=total) as one:
            one.update(grads, copy_to=copies[1])
        assert step.info == one.info
    np.testing.assert_equal([opt.params, copies[0], copies[1]], [whole.params] * 3)
    np.testing.assert_equal(opt.state_dict(), whole.state_dict())


@pytest.mark.c_library
def test_a_bucket_is_validated_once_and_without_the_others(monkeypatch):
    sizes, validate = [], dispatcher.ValidatedCall
    monkeypatch.setattr(
        dispatcher, "ValidatedCall", lambda own, *x: sizes.append(len(own)) or validate(own, *x)
    )
    opt = fastopt.SGD([normal(3) for _ in range(100)], backend="c")
    for _ in range(3):
        with opt.begin_step() as step:
            for index in range(100):
                step.update({index: normal(3)})
    assert sizes == [1] * 100 and opt.steps_taken == 3


def test_buckets_follow_edits_loads_and_replacements():
    def build(names):
        return fastopt.SGD({name: normal(3, bfloat16) for name in names}, master_weights=False)

    opt, whole = build("ba"), build("ba")
    for change in (
        lambda x: None,
        lambda x: x.load_state_dict(build("ab").state_dict()),
        lambda x: x.param_groups[0].update(momentum=0.5),
        lambda x: x.replace("a", normal(500, bfloat16)),
    ):
        change(opt), change(whole)
        grads = {name: normal(x.shape, seed=1) for name, x in opt.params.items()}
        with opt.begin_step() as step:
            for name, grad in grads.items():
                step.update({name: grad})
        whole.step(grads)
        assert bits(opt) == bits(whole)


def test_buckets_of_different_types_refuse_a_huge_norm_together():
    opt = fastopt.SGD({"wide": np.zeros(1), "narrow": np.zeros(1, "f")}, on_nonfinite="skip")
    with opt.begin_step(squared_norm=2.0**140) as step:
        step.update({"wide": [2.0**70]})
        step.update({"narrow": [1.0]})
    assert opt.params == {"wide": 0, "narrow": 0} and step.info.skipped


def test_wrong_buckets_are_refused_and_a_bad_gradient_is_named():
    opt, good = fastopt.SGD(model()), normal((4, 3))
    with (
        pytest.raises(fastopt.NonFiniteGradientError, match=r"params\['head'\]"),
        opt.begin_step() as step,
    ):
        step.update({"layers/0/w": good})
        for bucket, message in [
            ({"head": good, "tail": good}, r"grads has unknown \['tail'\]"),
            ({"layers": {2: None}}, r"grads\['layers'\] has unknown \[2\]"),
            ({"layers": [{"w": good}, None]}, r"\[0\]\['w'\] was already updated"),
            ({"head": good.T}, "has shape"),
        ]:
            with pytest.raises(ValueError, match=message):
                step.update(bucket)
        step.update({"head": good * np.nan})
    assert np.array_equal(opt.params["head"], model()["head"]) and opt.steps_taken == 1


def test_a_bucket_of_all_parameters_may_copy_only_some():
    params, copy = {"a": np.zeros(3), "b": np.zeros(3)}, np.zeros(3, np.float32)
    with fastopt.SGD(params, lr=1.0).begin_step() as step:
        step.update({"a": np.ones(3), "b": np.ones(3)}, copy_to={"a": copy})
    assert copy.tolist() == params["b"].tolist() == [-1] * 3


def test_the_norm_takes_a_list_that_starts_with_a_scalar():
    assert fastopt.squared_norm({"layer": [np.float64(2), None, np.ones(3)]}) == 7
