"""Outer products, masks and bags on a device, compared in full with the reference."""

import numpy as np
import pytest
from devices import SIMULATED, no_simulated_probe, on_device, random, upload  # noqa: F401
from table import FORMATS, PLAIN, VARIANTS, normal

import fastopt
from fastopt import Masked, NonFiniteGradientError, Outer, Rows
from fastopt.arrays.memory import on_host

pytestmark = on_device

ALIGNED, RAGGED = ((4, 72), (5, 27)) if SIMULATED else ((300, 1024), (301, 1021))
SOME = [("AdamW", "compact"), ("Adam-rowwise", "float64"), ("Adafactor", "bfloat16")]
PAIRS = SOME if SIMULATED else [*SOME, *((name, "float32") for name in PLAIN)]


def outer(shape, dtype=np.float32, seed=0):
    return Outer(random((2 + seed, shape[0]), dtype, seed), random((2 + seed, shape[1]), dtype, 9))


def masked(shape, dtype=np.float32, seed=0):
    return Masked(upload(np.arange(shape[0]) % 2 == seed % 2), random(shape, dtype, seed))


def bags(shape, dtype=np.float32, seed=0):
    weights = upload(normal(5, seed=seed))
    return Rows([3, seed, 3, 1, 3], random((3, shape[1]), dtype, seed), [0, 3, 3, 5], weights)


@pytest.mark.parametrize("shape", [ALIGNED, RAGGED])
@pytest.mark.parametrize(("name", "storage"), PAIRS)
def test_outer_products(name, storage, shape):
    weight_dtype, grad_dtype, options = FORMATS[storage]
    options = {**options, "check": "full", "max_grad_norm": 2.0}
    opt = fastopt.Optimizer(random(shape, weight_dtype), VARIANTS[name], **options)
    grad = outer(shape, grad_dtype)
    assert opt.step(grad, zero_grads=True).grad_norm > 2
    assert on_host(grad.left).all()
    assert on_host(grad.right).all()


@pytest.mark.parametrize("form", [masked, bags])
@pytest.mark.parametrize(("name", "storage"), [("Adam", "bfloat16"), ("Adam-rowwise", "float64")])
def test_masks_and_bags(form, name, storage):
    weight_dtype, grad_dtype, _ = FORMATS[storage]
    options = {"check": "full", "max_grad_norm": 2.0}
    opt = fastopt.Optimizer(random(RAGGED, weight_dtype), VARIANTS[name], **options)
    grad = form(RAGGED, grad_dtype)
    assert opt.step(grad, zero_grads=True).grad_norm > 2
    assert on_host(grad.values).any() == (form is masked)


@pytest.mark.parametrize("form", [outer, masked, bags])
def test_a_kept_plan_follows_them(form, monkeypatch):
    weights, expected = random(ALIGNED), normal(ALIGNED)
    ours, reference = fastopt.SGD(weights, lr=0.1), fastopt.SGD(expected, lr=0.1, backend="numpy")
    grads = [form(ALIGNED, seed=seed) for seed in range(3)]
    for grad in grads:
        arrays = (getattr(grad, name) for name in grad.__slots__)
        fields = {
            x: on_host(y) if hasattr(y, "shape") else y
            for x, y in zip(grad.__slots__, arrays, strict=True)
        }
        reference.step(plain := type(grad)(**fields))
    assert fastopt.squared_norm(grad) == pytest.approx(fastopt.squared_norm(plain), rel=1e-5)
    for grad in grads:
        ours.step(grad)
        monkeypatch.setattr(fastopt.dispatch.dispatcher, "ValidatedCall", None)
    np.testing.assert_allclose(on_host(weights), expected, atol=1e-5)


def test_strided_factors_for_transposed_weights():
    (rows, columns), weights = RAGGED, upload(np.zeros(RAGGED[::-1], np.float32)).transpose((1, 0))
    left, right = random((rows, 3)).transpose((1, 0)), random((3, columns), seed=1)
    opt = fastopt.SGD(weights, lr=1.0)
    for _ in range(2):
        opt.step(Outer(left, right))
    np.testing.assert_allclose(on_host(weights), -2 * on_host(left).T @ on_host(right), atol=1e-5)


def test_a_nan_in_a_factor_is_reported():
    left = normal(RAGGED[0])
    left[2] = np.nan
    weights = upload(np.zeros(RAGGED, np.float32))
    with pytest.raises(NonFiniteGradientError):
        _ = fastopt.SGD(weights).step(Outer(upload(left), random(RAGGED[1]))).step
    assert np.flatnonzero(~on_host(weights).any(axis=1)).tolist() == [2]


def test_factors_must_share_the_device_and_a_type():
    opt, (rows, columns) = fastopt.SGD(random(RAGGED)), RAGGED
    with pytest.raises(ValueError, match="is on the host"):
        opt.step(Outer(normal(rows), random(columns)))
    with pytest.raises(TypeError, match="need one type"):
        opt.step(Outer(random(rows, np.float16), random(columns)))


@pytest.mark.parametrize("form", [outer, bags])
def test_the_probe_passes(form):
    assert fastopt.SGD(random(RAGGED)).step(form(RAGGED)).step == 1
