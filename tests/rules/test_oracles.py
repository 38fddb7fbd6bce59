"""The rules that torch.optim lacks, each against the library that defines it."""

import jax
import numpy as np
import optax
import pytest
import torch
from table import each, each_backend, normal
from timm.optim import Lars

import fastopt
from fastopt import rules

pytestmark = each_backend
SHAPES = [(5, 37), (2, 3, 4), (1, 9), (19,), ()]
STEPS = 40


def start():
    """The last starts at zero, as biases do."""
    return [normal(shape, np.float64, i) for i, shape in enumerate(SHAPES)] + [np.zeros(6)]


def gradients():
    """Their size jumps, which is when the rules differ from Adam. The first is all zero."""
    for step in range(STEPS):
        size = 0 if step == 0 else 30 if step % 13 == 12 else 0.1
        yield [size * normal(x.shape, np.float64, 99 * step + i) for i, x in enumerate(start())]


def ours(rule, backend):
    opt = fastopt.Optimizer(start(), rule, backend=backend)
    for grads in gradients():
        opt.step(list(map(np.asarray, grads)))
    return opt


def in_torch(make):
    params = [torch.nn.Parameter(torch.tensor(x)) for x in start()]
    opt = make(params)
    getattr(opt, "train", lambda: None)()
    for grads in gradients():
        for param, grad in zip(params, grads, strict=True):
            param.grad = torch.tensor(grad)
        opt.step()
    return opt, [param.detach().numpy() for param in params]


def in_optax(transform):
    with jax.enable_x64():
        params = list(map(jax.numpy.asarray, start()))
        state, update = transform.init(params), jax.jit(transform.update)
        for grads in gradients():
            changes, state = update(grads, state, params)
            params = optax.apply_updates(params, changes)
        return list(map(np.asarray, params))


def assert_close(found, wanted, tolerance=1e-10):
    for own, other in zip(found, wanted, strict=True):
        np.testing.assert_allclose(own, other, rtol=tolerance, atol=tolerance)


@each("options", {"plain": {}, "other": {"betas": (0.8, 0.9), "eps": 1e-2, "weight_decay": 0.1}})
def test_lamb_follows_optax(options, backend):
    rule = rules.LAMB(0.01, **options)
    wanted = in_optax(optax.lamb(rule.lr, *rule.betas, rule.eps, weight_decay=rule.weight_decay))
    assert_close(ours(rule, backend).params, wanted)


@pytest.mark.parametrize("warmup", [0, 25])
def test_ademamix_follows_optax(warmup, backend):
    rule = rules.AdEMAMix(0.01, (0.8, 0.9, 0.99), 3, weight_decay=0.1, warmup_steps=warmup)

    def share(count):
        return jax.numpy.minimum(1, (count + 1.0).astype(float) / max(warmup, 1))

    def beta3(count):
        return jax.numpy.exp(1 / ((1 - share(count)) / np.log(0.8) + share(count) / np.log(0.99)))

    transform = optax.contrib.ademamix(
        0.01, 0.8, 0.9, beta3, lambda count: 3 * share(count), weight_decay=0.1
    )
    assert_close(ours(rule, backend).params, in_optax(transform))


@pytest.mark.parametrize(("momentum", "weight_decay"), [(0.9, 0), (0.5, 0.1), (0, 0.1)])
def test_lars_follows_timm(momentum, weight_decay, backend):
    options = {"lr": 0.5, "momentum": momentum, "weight_decay": weight_decay, "eps": 1e-3}
    _, wanted = in_torch(lambda x: Lars(x, trust_coeff=0.02, always_adapt=True, **options))
    assert_close(ours(rules.LARS(trust_coefficient=0.02, **options), backend).params, wanted)


@each("options", {"plain": {}, "other": {"betas": (0.5, 0.999), "eps": 0.1, "weight_decay": 0.2}})
def test_stable_adamw_follows_optimi(options, backend):
    from optimi import StableAdamW

    _, wanted = in_torch(lambda x: StableAdamW(x, 0.01, foreach=False, **options))
    assert_close(ours(rules.StableAdamW(0.01, **options), backend).params, wanted)


@each(
    "options", {"plain": {}, "other": {"betas": (0.5, 0.9), "weight_decay": 0.1, "warmup_steps": 9}}
)
def test_schedule_free_follows_its_authors_library(options, backend):
    from schedulefree import AdamWScheduleFree

    theirs, wanted = in_torch(lambda x: AdamWScheduleFree(x, 0.05, foreach=False, **options))
    opt = ours(rules.ScheduleFreeAdamW(0.05, **options), backend)
    assert_close(opt.params, wanted)
    theirs.eval()
    with opt.averaged():
        assert_close(opt.params, wanted)


@pytest.mark.parametrize("weight_decay", [0, 0.1])
def test_adafactor_with_no_scaling_follows_transformers(weight_decay, backend):
    from transformers.optimization import Adafactor

    options = {"relative_step": False, "scale_parameter": False, "weight_decay": weight_decay}
    _, wanted = in_torch(lambda x: Adafactor(x, lr=0.01, **options))
    rule = rules.Adafactor(0.01, eps=(1e-30, 1e-3), **options)
    assert_close(ours(rule, backend).params, wanted)


@pytest.mark.parametrize("size", [1, 1e-4, 1e-8])
def test_adafactor_follows_torch_where_its_floors_act(size, backend):
    """In float32, with rows and columns of very different sizes, and a row that has no gradient."""
    weights = normal((130, 70))
    scales = size * np.outer(np.geomspace(1, 1e-4, 130), np.geomspace(1, 1e-3, 70))
    scales[3] = 0
    tensor = torch.tensor(weights)
    opt, theirs = (
        fastopt.Adafactor(weights, d=1.5, backend=backend),
        torch.optim.Adafactor([tensor], d=1.5),
    )
    for step in range(10):
        grad = (scales * normal(weights.shape, seed=step + 1)).astype(np.float32)
        tensor.grad = torch.tensor(grad)
        theirs.step()
        opt.step(grad)
    np.testing.assert_allclose(weights, tensor, atol=1e-5)


@pytest.mark.parametrize(("l1", "l2"), [(0, 0), (0.5, 0), (0.5, 2)])
def test_ftrl_follows_the_published_algorithm(l1, l2, backend):
    weights, wanted, n, z = np.zeros((4, 200))
    opt = fastopt.FTRL(weights, lr=0.3, beta=0.7, l1=l1, l2=l2, backend=backend)
    for step in range(STEPS):
        g = 0.2 * normal(200, np.float64, step)
        z += g - wanted * (np.sqrt(n + g * g) - np.sqrt(n)) / 0.3
        n += g * g
        wanted = -np.sign(z) * np.maximum(abs(z) - l1, 0) / ((0.7 + np.sqrt(n)) / 0.3 + l2)
        opt.step(g)
        np.testing.assert_allclose(weights, wanted, atol=1e-12)
        np.testing.assert_array_equal(weights == 0, wanted == 0)
    assert (weights == 0).any() == (l1 > 0)


def test_ftrl_with_no_penalty_is_adagrad_from_any_start_under_any_schedule(backend):
    def rate(step):
        return (0.0, 0.3, 1e-9, 0.0, 0.05)[step % 5]

    assert_close(*(ours(x, backend).params for x in (rules.FTRL(rate), rules.Adagrad(rate, eps=1))))


def test_ftrl_at_a_rate_of_zero_moves_nothing(backend):
    assert_close(ours(rules.FTRL(0, l1=0.5, l2=1), backend).params, start(), tolerance=0)


def test_rowwise_adam_is_fbgemms_partial_rowwise_adam(backend):
    """By its formula, since FBGEMM runs that rule only on a GPU."""
    table, rng = normal((30, 8), np.float64), np.random.default_rng(0)
    wanted, m, v = table.copy(), np.zeros((30, 8)), np.zeros((30, 1))
    opt = fastopt.AdamW(table, 0.01, weight_decay=0.1, rowwise=True, backend=backend)
    for t in range(1, STEPS):
        rows, g = rng.permutation(30)[:7], normal((7, 8), np.float64, t)
        m[rows] = 0.9 * m[rows] + 0.1 * g
        v[rows] = 0.999 * v[rows] + 0.001 * np.mean(g * g, axis=1, keepdims=True)
        step = m[rows] / (1 - 0.9**t) / (np.sqrt(v[rows] / (1 - 0.999**t)) + 1e-8)
        wanted[rows] -= 0.01 * (step + 0.1 * wanted[rows])
        opt.step(fastopt.Rows(rows, g))
    assert_close([table], [wanted])
