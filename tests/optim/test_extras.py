"""Unscaling, clipping, averaging, copying and zeroing, and steps made of several calls."""

import math

import numpy as np
import pytest
import torch
from table import FLOATS, FORMATS, PLAIN, VARIANTS, bits, each, each_backend, normal

import fastopt

pytestmark = each_backend
SHAPES = [(300,), (7, 33), ()]


def arrays(seed, dtype=np.float32):
    return [normal(shape, dtype, seed + i) for i, shape in enumerate(SHAPES)]


def test_the_whole_step_follows_torch(backend):
    weights = arrays(0, np.float64)
    tensors = [torch.tensor(w, requires_grad=True) for w in weights]
    averages = [t.detach().clone() for t in tensors]
    theirs = torch.optim.Adam(tensors, lr=0.01, weight_decay=0.1, maximize=True)
    ours = fastopt.Adam(
        weights,
        0.01,
        weight_decay=0.1,
        maximize=True,
        max_grad_norm=5,
        max_grad_value=0.3,
        ema_decay=0.9,
        backend=backend,
    )
    for step in range(1, 6):
        grads = arrays(10 * step, np.float64)
        for tensor, grad in zip(tensors, grads, strict=True):
            tensor.grad = torch.tensor(grad)
        norm = torch.nn.utils.clip_grad_norm_(tensors, 5)
        torch.nn.utils.clip_grad_value_(tensors, 0.3)
        theirs.step()
        torch._foreach_lerp_(averages, [t.detach() for t in tensors], 0.1)
        scaled = [grad * 1000 for grad in grads]
        assert ours.step(scaled, grad_scale=1000) == (step, 0.01, pytest.approx(norm.item()), False)
        assert all(np.array_equal(s, g * 1000) for s, g in zip(scaled, grads, strict=True))
    for found, expected in zip(weights + ours.ema, tensors + averages, strict=True):
        np.testing.assert_allclose(found, expected.detach(), rtol=1e-10)


def step_with_every_extra(rule, storage, backend):
    weight_dtype, grad_dtype, options = storage
    extras = {"max_grad_norm": 3, "max_grad_value": 0.2, "ema_decay": 0.9}
    opt = fastopt.Optimizer(
        arrays(0, weight_dtype), rule, backend=backend, check="full", **options, **extras
    )
    for seed in (10, 20):
        grads, copies = arrays(seed, grad_dtype), arrays(30, grad_dtype)
        assert not opt.step(grads, grad_scale=3, zero_grads=True, copy_to=copies).skipped
        assert not any(grad.any() for grad in grads)


@each("rule", {**PLAIN, **{name: VARIANTS[name] for name in ("Adagrad-rowwise", "AdaDec-window")}})
def test_every_rule_takes_every_extra(rule, backend):
    step_with_every_extra(rule, FORMATS["float32"], backend)


@each("storage", FORMATS)
def test_every_format_takes_every_extra(storage, backend):
    step_with_every_extra(PLAIN["AdamW"], storage, backend)


@pytest.mark.parametrize("dtype", FLOATS)
def test_copy_to_rounds_to_nearest(dtype, backend):
    weights = normal(1000) * np.float32(10) ** np.linspace(-9, 6, 1000, dtype=np.float32)
    weights[:3] = np.inf, -np.inf, np.nan
    copy = np.zeros(1000, dtype)
    fastopt.SGD(weights, backend=backend).step(np.zeros(1000, np.float32), copy_to=copy)
    with np.errstate(over="ignore"):
        np.testing.assert_array_equal(copy.astype(float), weights.astype(dtype).astype(float))


@pytest.mark.parametrize(
    ("dtype", "size"),
    [
        (np.float32, 1e-30),
        (np.float32, 1e37),
        (np.float64, 1e-200),
        (np.float64, 1e200),
        (np.float16, 1e4),
    ],
)
def test_the_norm_is_right_for_any_finite_gradient(dtype, size, backend):
    grad = (normal(5000, np.float64) * size).astype(dtype)
    norm = math.hypot(*grad.astype(float))
    weights = np.zeros(5000, np.promote_types(dtype, np.float32))
    info = fastopt.SGD(weights, lr=1, max_grad_norm=1, backend=backend).step(grad)
    assert info.grad_norm == pytest.approx(norm, rel=1e-6, abs=0)
    assert math.hypot(*weights.astype(float)) == pytest.approx(min(norm, 1), rel=1e-5, abs=0)


def test_no_norm_is_measured_unless_needed(backend):
    assert fastopt.SGD(normal(9), backend=backend).step(normal(9)).grad_norm is None


def test_averages_start_from_the_weights_and_are_set_per_group(backend):
    kept, plain = np.ones(3, np.float16), np.ones(3, np.float16)
    groups = [{"params": {"a": kept}, "ema_decay": 0.75}, {"params": {"b": plain}}]
    opt = fastopt.SGD(groups, lr=1, backend=backend)
    opt.step({"a": np.ones(3, np.float16), "b": np.ones(3, np.float16)})
    assert opt.ema["b"] is None
    assert opt.ema["a"].dtype == np.float32
    assert opt.ema["a"].tolist() == [0.75] * 3


def test_squared_norm_takes_any_structure(backend):
    grads = {"a": np.full((2, 3), 2, np.float16).T, "b": None, "c": np.arange(6.0)[::2]}
    assert fastopt.squared_norm(grads, backend=backend) == pytest.approx(44)
    assert fastopt.squared_norm(grads["c"], backend=backend) == pytest.approx(20)
    assert fastopt.squared_norm([None], backend=backend) == 0
    rows = fastopt.Rows([5, 2, 5], np.array([[1.0, 0], [0, 3], [1, 0]]))
    assert fastopt.squared_norm([rows], backend=backend) == pytest.approx(13)


class TestBuckets:
    def test_give_the_result_of_one_step(self, backend):
        options = {"lr": lambda k: 0.1 / (k + 1), "max_grad_norm": 1, "backend": backend}
        whole, split = fastopt.NAdam(arrays(0), **options), fastopt.NAdam(arrays(0), **options)
        for seed in (10, 20, 30):
            a, b, c = grads = arrays(seed)
            info = whole.step(grads, grad_scale=2)
            buckets = [[None, b, c], [a, None, None]]
            total = sum(fastopt.squared_norm(bucket, backend=backend) for bucket in buckets)
            with split.begin_step(squared_norm=total, grad_scale=2) as step:
                for bucket in buckets:
                    step.update(bucket)
            assert step.info == (info.step, info.lr, pytest.approx(info.grad_norm), False)
        assert bits(split) == bits(whole)

    def test_all_get_the_rate_that_the_step_began_with(self, backend):
        weights, one = [np.zeros(1), np.zeros(1)], np.ones(1)
        opt = fastopt.SGD(weights, lr=lambda k: 1 / (k + 1), backend=backend)
        with opt.begin_step() as step:
            step.update([one, None])
            assert opt.lr == 1
            step.update([None, one])
        assert (weights[0], weights[1], opt.lr) == (-1, -1, 0.5)

    def test_all_skip_when_the_total_is_not_finite(self, backend):
        opt = fastopt.Adam(arrays(0), backend=backend)
        before = bits(opt)
        with opt.begin_step(squared_norm=math.inf, grad_scale=8) as step:
            step.update(arrays(1))
        assert step.info.skipped
        assert bits(opt) == before

    def test_a_bad_gradient_is_raised_after_the_other_buckets(self, backend):
        weights = [np.zeros(2, np.float32), np.zeros(2, np.float32)]
        opt = fastopt.SGD(weights, lr=1, backend=backend)
        with (
            pytest.raises(fastopt.NonFiniteGradientError, match=r"params\[0\]"),
            opt.begin_step() as step,
        ):
            step.update([np.float32([np.nan, 1]), None])
            step.update([None, np.float32([1, 1])])
        assert [w.tolist() for w in weights] == [[0, -1], [-1, -1]]
        assert opt.steps_taken == 1

    def test_misuse_is_refused(self, backend):
        opt = fastopt.SGD(arrays(0), max_grad_norm=1, backend=backend)
        with pytest.raises(ValueError, match="needs squared_norm"), opt.begin_step():
            pass
        with opt.begin_step(squared_norm=1) as step:
            step.update(arrays(1))
            with pytest.raises(ValueError, match="already updated"):
                step.update(arrays(1))
        with pytest.raises(RuntimeError, match="has ended"):
            step.update([None] * 3)
