"""Each rule's arithmetic, against torch.optim and against worked values."""

import inspect

import numpy as np
import pytest
import torch
from table import (
    FORMATS,
    STATEFUL,
    VARIANTS,
    each,
    each_backend,
    each_kernel_backend,
    normal,
    train,
)

import fastopt
from fastopt import rules

OURS_ONLY = {"momentum_form": "sum", "eps_inside_sqrt": False, "rowwise": False, "bounds": None}
OURS_ONLY |= {"relative_step": True, "scale_parameter": True, "eps_before_correction": False}
IN_TORCH = {
    name: rule
    for name, rule in VARIANTS.items()
    if hasattr(torch.optim, rule.name)
    and all(rule.hyperparameters.get(key, off) == off for key, off in OURS_ONLY.items())
}


@pytest.fixture
def float64_torch():
    """torch keeps NAdam's product in its default dtype."""
    torch.set_default_dtype(torch.float64)
    yield
    torch.set_default_dtype(torch.float32)


@each_backend
@each("rule", IN_TORCH)
def test_follows_torch_for_100_steps(rule, backend, float64_torch):
    weights = normal((3, 23), np.float64)
    tensor = torch.tensor(weights)
    taken = inspect.signature(getattr(torch.optim, rule.name)).parameters
    arguments = {k: v for k, v in rule.hyperparameters.items() if k in taken}
    theirs = getattr(torch.optim, rule.name)([tensor], **arguments)
    ours = fastopt.Optimizer(weights, rule, backend=backend)
    for step in range(100):
        grad = normal((3, 23), np.float64, seed=step + 1)
        tensor.grad = torch.tensor(grad)
        theirs.step()
        ours.step(grad)
    np.testing.assert_allclose(weights, tensor.numpy(), rtol=1e-10, atol=1e-10)
    state = ours.state_dict()["state"]["0"]
    for name, expected in theirs.state[tensor].items():
        np.testing.assert_allclose(state[name], expected.numpy(), rtol=1e-10, atol=1e-10)


@pytest.mark.parametrize(
    "name", [r.__name__ for r in rules.BUILTIN if hasattr(torch.optim, r.__name__)]
)
def test_defaults_and_argument_order_are_torchs(name):
    ours, theirs = (inspect.signature(getattr(m, name)).parameters for m in (fastopt, torch.optim))
    shared = [key for key in theirs if key in ours and key != "params"]
    assert {key: ours[key].default for key in shared} == {
        key: theirs[key].default for key in shared
    }
    positional = [key for key, p in ours.items() if p.kind is p.POSITIONAL_OR_KEYWORD]
    assert positional == list(theirs)[: len(positional)]


def run(rule, backend, grads, start=1.0, rates=None):
    weight, path = np.array([start], float), []
    opt = fastopt.Optimizer(weight, rule, backend=backend)
    for index, grad in enumerate(grads):
        if rates:
            opt.lr = rates[index]
        opt.step(np.array([grad], float))
        path.append(weight[0])
    return path


@each_backend
class TestWorkedValues:
    def test_adadec(self, backend):
        path = run(rules.AdaDec(gamma=0.5), backend, [1, 2], rates=[0.1, 0.05])
        assert path == pytest.approx([0.9292893219, 0.8866491786], abs=1e-10)

    def test_adadec_sums_its_window(self, backend):
        path = run(rules.AdaDec(lr=1, gamma=0, window=2, eps=0), backend, [3, 4, 3], start=0)
        assert np.diff([0, *path]) == pytest.approx([-1, -4 / 5, -3 / 5])

    def test_adadec_that_never_forgets_is_adagrad(self, backend):
        adagrad = rules.Adagrad(lr=0.01, eps=1, eps_inside_sqrt=True)
        assert run(rules.AdaDec(gamma=1), backend, [1, -2, 3]) == pytest.approx(
            run(adagrad, backend, [1, -2, 3])
        )

    def test_lion(self, backend):
        # The third direction is 0.9 m + 0.1 g = 0.9 * 0.0049 - 0.001 > 0, against its gradient.
        assert run(rules.Lion(lr=0.1), backend, [1, -0.5, -0.01]) == pytest.approx([0.9, 1.0, 0.9])

    def test_averaged_momentum(self, backend):
        rule = rules.SGD(lr=1, momentum=0.9, momentum_form="average")
        assert run(rule, backend, [1, 1]) == pytest.approx([0.9, 0.71])

    def test_eps_inside_the_root(self, backend):
        rule = rules.Adagrad(lr=1, eps=16, eps_inside_sqrt=True)
        assert run(rule, backend, [3]) == pytest.approx([1 - 3 / 5])

    def test_decoupled_decay_shrinks_the_weight(self, backend):
        rule = rules.RMSprop(lr=0.1, weight_decay=0.5, decoupled_weight_decay=True)
        assert run(rule, backend, [0], start=2) == pytest.approx([1.9])

    def test_lookahead_point_is_nesterovs_weight(self, backend):
        plain, nesterov = np.array([1.0, -2.0]), np.array([1.0, -2.0])
        ahead = fastopt.SGD(plain, lr=0.1, momentum=0.9, backend=backend)
        direct = fastopt.SGD(nesterov, lr=0.1, momentum=0.9, nesterov=True, backend=backend)
        for _ in range(20):
            ahead.step(ahead.lookahead() ** 3)
            direct.step(nesterov**3)
        np.testing.assert_allclose(ahead.lookahead(), nesterov, atol=1e-12)


@each_backend
class TestMisprintsAreNotBuilt:
    def test_adam_corrects_by_one_minus_beta_and_squares_the_gradient(self, backend):
        assert run(rules.Adam(lr=0.1, eps=0), backend, [-4, -4]) == pytest.approx([1.1, 1.2])

    def test_adadelta_scales_the_gradient_not_the_weight(self, backend):
        rule = rules.Adadelta(rho=0.5, eps=1)
        assert run(rule, backend, [4], start=100) == pytest.approx([100 - 4 / 3])

    @pytest.mark.parametrize(
        "rule", [rules.Adagrad(lr=1, eps=1), rules.RMSprop(lr=1, alpha=0, eps=1)]
    )
    def test_eps_is_in_the_divisor(self, rule, backend):
        assert run(rule, backend, [1]) == pytest.approx([0.5])

    def test_adagrads_rate_falls(self, backend):
        steps = -np.diff([1, *run(rules.Adagrad(lr=1), backend, [1, 1, 1])])
        assert steps == pytest.approx([1, 2**-0.5, 3**-0.5])

    def test_momentum_is_not_the_rate(self, backend):
        assert run(rules.SGD(lr=0.1, momentum=0.5), backend, [1, 1]) == pytest.approx([0.9, 0.75])


@each_kernel_backend
@each("rule", VARIANTS)
@pytest.mark.parametrize("storage", ["float32", "float64"])
def test_every_variant_matches_the_reference(rule, storage, backend):
    assert (
        train(rule, FORMATS[storage], (3, 211), steps=8, backend=backend, check="full").steps_taken
        == 8
    )


@each_backend
@each("rule", STATEFUL)
@each("storage", FORMATS)
def test_every_format_matches_the_reference(rule, storage, backend):
    assert train(rule, storage, (3, 211), backend=backend, check="full").steps_taken == 3


@each_backend
@pytest.mark.parametrize("rowwise", [False, True])
@pytest.mark.parametrize("kind", [fastopt.Adagrad, fastopt.Adam])
@pytest.mark.parametrize(("lr", "grad"), [(1e31, 0), (1e31, 1), (1e-30, 1e9)])
def test_an_extreme_rate_neither_overflows_nor_vanishes(lr, grad, kind, rowwise, backend):
    weights = np.zeros((2, 3), np.float32)
    opt = kind(weights, lr=lr, eps=0, rowwise=rowwise, backend=backend, check="full")
    opt.step(np.full_like(weights, grad))
    np.testing.assert_allclose(weights, -lr * np.sign(grad), rtol=1e-5)
