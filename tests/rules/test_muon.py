"""Muon, against torch's and against the textbook iteration in float64."""

import copy
import gc
import sys
import tracemalloc
import weakref

import numpy as np
import pytest
import torch
from table import BACKENDS, FORMATS, bfloat16, bits, each, each_backend, normal
from torch_cases import parameters

import fastopt
import fastopt.torch
from fastopt import rules
from fastopt.backends.muon import iteration, libraries, plan, stages

QUINTIC = (3.4445, -4.775, 2.0315)
PER_STEP = [(4.1, -6.9, 2.9), (3.9, -6.3, 2.6), (2.9, -3.1, 1.2)]
SHAPES = [(16, 16), (16, 16), (8, 40), (40, 8), (1, 9), (9, 1), (4, 3, 2, 2), (0, 3), (3, 0)]
OPTIONS = {
    "defaults": {},
    "plain-momentum": {"nesterov": False, "momentum": 0.8, "weight_decay": 0.0},
    "no-momentum": {"momentum": 0.0, "adjust_lr_fn": "match_rms_adamw"},
    "more-steps": {"ns_steps": 7, "ns_coefficients": (2.0, -1.5, 0.5), "adjust_lr_fn": "original"},
    "large-eps": {"eps": 10.0},
}
KERNELS = "c" if "c" in BACKENDS else BACKENDS[0]


def arrays(shapes=SHAPES, dtype=np.float32, seed=0):
    return [normal(shape, dtype, 100 * seed + i) for i, shape in enumerate(shapes)]


def by_singular_values(rule, u):
    """The iteration acts on each singular value alone. This takes none of its products."""
    left, s, right = np.linalg.svd(u.reshape(len(u), -1), full_matrices=False)
    s = s / max(np.linalg.norm(s), rule.eps)
    for a, b, c in rule.triples:
        s = a * s + b * s**3 + c * s**5
    return (left * s @ right).reshape(u.shape)


def expected(rule, weights, grads):
    m, mu, rows, columns = 0, rule.momentum, len(weights), weights[0].size
    matches = rule.adjust_lr_fn == "match_rms_adamw"
    scale = 0.2 * max(rows, columns) ** 0.5 if matches else max(1, rows / columns) ** 0.5
    for grad in grads:
        m = mu * m + (1 - mu) * grad.astype(float)
        x = by_singular_values(rule, (1 - mu) * grad + mu * m if rule.nesterov else m)
        weights = weights * (1 - rule.lr * rule.weight_decay) - rule.lr * scale * x
    return weights


def set_grads(step, *optimizers):
    for opt in optimizers:
        for i, param in enumerate(opt.param_groups[0]["params"]):
            param.grad = torch.from_numpy(normal(param.shape, seed=100 * step + i))


def step_all(steps, *optimizers):
    for step in steps:
        set_grads(step + 1, *optimizers)
        for opt in optimizers:
            opt.step()


def assert_moved_alike(ours, theirs, start):
    groups = (opt.param_groups[0]["params"] for opt in (ours, theirs))
    for own, other, first in zip(*groups, start, strict=True):
        assert (own - other).norm() < 0.02 * (other - first).norm()


@pytest.fixture(params=["float32", "bfloat16"])
def precision(request, monkeypatch):
    """Of torch's products, whatever this processor has."""
    monkeypatch.setattr(libraries.Torch, "has_bfloat16", lambda _: request.param == "bfloat16")
    return request.param


@each_backend
@each("options", {**OPTIONS, "per-step": {"ns_steps": 3, "ns_coefficients": PER_STEP}})
def test_float64_follows_the_formula(backend, options):
    rule, weights = rules.Muon(lr=0.1, **options), arrays(dtype=float)
    grads = [arrays(dtype=float, seed=step) for step in (1, 2, 3)]
    opt = fastopt.Optimizer(weights, rule, backend=backend)
    for own in grads:
        opt.step(own)
    for found, start, *own in zip(weights, arrays(dtype=float), *grads, strict=True):
        if start.size:
            np.testing.assert_allclose(found, expected(rule, start, own), rtol=0, atol=1e-11)
    assert {state["step"] for state in opt.state_dict()["state"].values()} == {3}


@each("options", OPTIONS)
def test_follows_torch(options, precision):
    shapes = [(64, 64), (64, 64), (56, 90), (90, 56)]
    ours, theirs = (
        front.Muon(parameters(shapes=shapes), lr=0.02, **{"weight_decay": 0.01, **options})
        for front in (fastopt.torch, torch.optim)
    )
    step_all(range(4), ours, theirs)
    assert_moved_alike(ours, theirs, parameters(shapes=shapes))


def test_state_dicts_pass_to_and_from_torch():
    shapes = [(48, 48), (24, 100)]
    for fronts in ((fastopt.torch, torch.optim), (torch.optim, fastopt.torch)):
        first = fronts[0].Muon(parameters(shapes=shapes), lr=0.02, momentum=0.9, weight_decay=0)
        step_all(range(3), first)
        start = copy.deepcopy(first.param_groups[0]["params"])
        second = fronts[1].Muon(copy.deepcopy(start))
        second.load_state_dict(copy.deepcopy(first.state_dict()))
        step_all(range(3, 6), first, second)
        assert_moved_alike(first, second, start)


def low_rank(rows, columns, rank, noise):
    product = normal((rows, rank), seed=1) @ normal((rank, columns), seed=2)
    return product + noise * normal((rows, columns), seed=3)


HARD = {
    "full-rank": normal((96, 200)),
    "rank-1": low_rank(96, 200, 1, 0),
    "nearly-rank-2": low_rank(96, 200, 2, 1e-3),
    "repeated-rows": np.repeat(low_rank(8, 200, 2, 1e-2), 12, axis=0),
    "constant": np.full((96, 200), 0.3, np.float32),
    "uneven-rows": normal((96, 200)) * np.logspace(0, -4, 96, dtype=np.float32)[:, None],
}


@each("grad", HARD)
@pytest.mark.parametrize("ns_steps", [5, 9])
def test_the_gram_form_is_stable_on_hard_gradients(grad, ns_steps, precision, monkeypatch):
    monkeypatch.setattr(iteration, "BAND", 32)  # so that these small matrices take every shortcut
    monkeypatch.setattr(iteration, "NARROW_GRAM_FROM", 0)
    grad = grad if ns_steps == 5 else grad.T.copy()
    rule, weights = rules.Muon(lr=1.0, ns_steps=ns_steps), torch.zeros(grad.shape)
    fastopt.Optimizer(weights, rule, check="full").step(torch.from_numpy(grad))
    wanted = expected(rule, np.zeros(grad.shape), [grad])
    largest = 1.5 if precision == "bfloat16" else 1.21  # the exact iteration reaches 1.203
    assert np.linalg.norm(weights, 2) < largest * max(1, len(grad) / len(grad.T)) ** 0.5
    if (precision, ns_steps) == ("float32", 5):  # 9 steps raise the gradient's own rounding to 1%
        assert np.linalg.norm(weights.numpy() - wanted) < 0.01 * np.linalg.norm(wanted)


@pytest.mark.parametrize("order", [(0, 2, 3, 1), (3, 2, 1, 0), (2, 0, 3, 1)], ids=str)
@pytest.mark.parametrize("wrap", [np.asarray, torch.from_numpy], ids=["numpy", "torch"])
def test_the_order_in_memory_does_not_matter(order, wrap):
    start, grad = arrays([(6, 3, 2, 4)] * 2, float)
    weights = [start.transpose(order).copy().transpose(np.argsort(order)) for _ in range(2)]
    fastopt.Muon(list(map(wrap, weights)), lr=0.1, check="full").step([wrap(grad)] * 2)
    np.testing.assert_allclose(weights[1], expected(rules.Muon(0.1), start, [grad]), atol=1e-11)


@pytest.mark.parametrize(
    ("backend", "storage"),  # Numba compiles each format's kernels, which SGD's tests cover
    [(x, name) for x in BACKENDS for name in FORMATS if x != "numba" or name == "compact"],
)
def test_every_format_passes_a_full_check_with_every_extra(backend, storage):
    weight_dtype, grad_dtype, options = FORMATS[storage]
    shapes, rule = [(9, 31), (9, 31), (5, 4)], rules.Muon(0.1, maximize=True, bounds=(-1, 1.5))
    weights, copies = arrays(shapes, weight_dtype), arrays(shapes, bfloat16)
    limits = {"max_grad_norm": 9.0, "max_grad_value": 0.3, "ema_decay": 0.9}
    opt = fastopt.Optimizer(weights, rule, backend=backend, check="full", **options, **limits)
    for step in (1, 2):
        grads = arrays(shapes, grad_dtype, step)
        norm = np.linalg.norm(np.concatenate([grad.astype(float).ravel() for grad in grads]))
        info = opt.step(grads, grad_scale=2.0, zero_grads=True, copy_to=copies)
        assert info == (step, 0.1, pytest.approx(norm / 2), False)
        assert not any(grad.any() for grad in grads) and copies[0].min() == -1


@pytest.mark.parametrize("check", ["probe", "sample", "full"])
@pytest.mark.parametrize("fault", ["one step fewer", "rate", "momentum"])
def test_each_check_finds_a_fault(check, fault, monkeypatch):
    monkeypatch.setattr(sys.modules["fastopt.dispatch.verify.probe"], "_passed", set())
    if check != "probe":
        monkeypatch.setattr("fastopt.dispatch.dispatcher.probe", lambda *arguments: None)
    runs_of, momentum_rule = iteration.runs_of, stages.momentum_rule
    target, name, wrong = {
        "one step fewer": (iteration, "runs_of", lambda steps, gain: runs_of(steps[1:], gain)),
        "rate": (stages, "rate_factor", lambda *_: 1.01),
        "momentum": (stages, "momentum_rule", lambda x: momentum_rule(x.edited(momentum=0.94))),
    }[fault]
    monkeypatch.setattr(target, name, wrong)
    with pytest.raises(fastopt.VerificationError, match="Muon on the"):
        fastopt.Muon(normal((8, 20)), lr=0.1, backend=KERNELS, check=check).step(normal((8, 20)))


@each_backend
@pytest.mark.parametrize("bad", [np.nan, np.inf, 1e30])
def test_a_matrix_with_a_bad_gradient_stays_put_and_the_rest_move(backend, bad):
    shapes = [(4, 6)] * 3
    opt, clean = (
        fastopt.Muon(arrays(shapes), backend=backend, check="full", on_nonfinite="raise")
        for _ in range(2)
    )
    for own in (opt, clean):
        own.step(arrays(shapes, seed=1))
    grads = arrays(shapes, seed=2)
    clean.step([grads[0], None, grads[2]])
    grads[1][2, 3] = bad
    with pytest.raises(fastopt.NonFiniteGradientError, match=r"params\[1\] .* was applied"):
        opt.step(grads)
    weights, state, steps = bits(clean)
    assert bits(opt) == (weights, {**state, ("1", "step"): 2}, steps)


@each_backend
@pytest.mark.parametrize("options", [{}, {"max_grad_norm": 1.0}], ids=str)
def test_a_dropped_step_changes_nothing(backend, options):
    opt = fastopt.Muon(arrays(), backend=backend, ema_decay=0.5, on_nonfinite="skip", **options)
    opt.step(arrays(seed=1))
    before, grads = bits(opt), arrays(seed=2)
    grads[3][0, 0] = np.nan
    assert opt.step(grads, zero_grads=True).skipped
    assert bits(opt) == before and not any(grad.any() for grad in grads)


@pytest.mark.parametrize("side", [3, 40])
def test_torchs_products_keep_nothing_of_a_bad_step(side, precision):
    opt, clean = (fastopt.torch.Muon(parameters(shapes=[(side, side)] * 2)) for _ in range(2))
    for param in opt.param_groups[0]["params"]:
        param.grad = torch.full_like(param, torch.nan)
    with pytest.raises(fastopt.NonFiniteGradientError):
        opt.step()
    step_all(range(1), opt, clean)
    assert all(map(torch.equal, *(x.param_groups[0]["params"] for x in (opt, clean))))


def test_fit_trains_a_matrix():
    points, wanted, weights = normal((64, 4)), normal((4, 4), seed=1), np.zeros((4, 4), np.float32)

    def loss_and_grad(x):
        error = x @ (weights - wanted)
        return float(np.mean(error**2)), x.T @ error

    opt = fastopt.Muon(
        weights, lr=fastopt.schedules.Cosine(0.3, 0, 80), weight_decay=0, momentum=0.5
    )
    history = fastopt.fit(opt, loss_and_grad, (points,), epochs=40, batch_size=32, progress=False)
    assert history.loss[-1] < history.loss[0] / 1000


@pytest.mark.parametrize("eps", [1e-7, 0.0])
@pytest.mark.parametrize("size", [0.0, 1e-30])
def test_a_vanishing_gradient_leaves_only_the_decay(eps, size):
    weights = np.ones((3, 5), np.float32)
    opt = fastopt.Muon(weights, lr=0.5, weight_decay=1.0, eps=eps, check="full")
    opt.step(np.full((3, 5), size, np.float32))
    assert (weights == 0.5).all()


def test_a_decay_that_cancels_the_weights_raises_no_false_alarm():
    weights = normal((5, 3))
    fastopt.Muon(weights, lr=10.0, weight_decay=0.1, check="full").step(0 * weights)
    assert np.abs(weights).max() < 1e-15


def test_kept_plans_follow_new_arrays_absent_gradients_and_edits(monkeypatch):
    monkeypatch.setattr(plan, "HOST_STACK", 1)  # a round for each matrix
    kept, fresh = (
        fastopt.Muon(arrays(), lr=0.1, max_grad_norm=5.0, ema_decay=0.9, check=check)
        for check in ("probe", "full")
    )
    edits = {2: {"lr": 0.3}, 3: {"momentum": 0.5}, 5: {"ns_steps": 2}, 6: {"ema_decay": 0.5}}
    for step in range(8):
        grads = arrays(seed=step)
        grads[step % 3] = None if step % 2 else grads[step % 3]
        for opt in (kept, fresh):
            opt.param_groups[0].update(edits.get(step, {}))
            opt.step(grads)
        assert bits(kept) == bits(fresh)


@each_backend
@pytest.mark.parametrize("check", ["probe", "full"])
def test_other_rules_share_its_clip_and_its_step(backend, check):
    shapes = [(6, 4), (5,), (6, 4), (7, 3), (3, 9)]
    kinds = [rules.Muon(0.1), rules.AdamW(), rules.Muon(0.2), rules.Adagrad(), rules.LAMB()]
    weights = arrays(shapes)
    groups = [{"params": [x], "rule": rule} for x, rule in zip(weights, kinds, strict=True)]
    opt = fastopt.Muon(groups, max_grad_norm=1.0, backend=backend, check=check)
    apart = [
        fastopt.Optimizer(x, rule, max_grad_norm=1.0, backend=backend)
        for x, rule in zip(arrays(shapes), kinds, strict=True)
    ]
    for step in (1, 2, 3):
        grads = arrays(shapes, seed=step)
        grads[3] = fastopt.Rows([step, 0], grads[3][:2])
        total = fastopt.squared_norm(grads)
        info = opt.step(grads)
        assert (info.step, info.grad_norm) == (step, pytest.approx(total**0.5))
        for own, grad in zip(apart, grads, strict=True):
            with own.begin_step(squared_norm=total) as open_step:
                open_step.update(grad)
    for found, own in zip(weights, apart, strict=True):
        np.testing.assert_allclose(found, own.params, atol=1e-5)


def test_a_kept_plan_holds_no_gradient():
    opt, grads = fastopt.Muon(arrays()), arrays(seed=1)
    opt.step(grads)
    alive = list(map(weakref.ref, grads))
    del grads
    gc.collect()
    assert not any(ref() is not None for ref in alive)


def test_scratch_does_not_grow_with_the_model():
    shapes = [(8, 2**14)] * 40
    weights, grads = [np.ones(x, np.float32) for x in shapes], arrays(shapes[:1]) * 40
    opt = fastopt.Muon(weights, max_grad_norm=1.0, threads=1, check="off")
    tracemalloc.start()
    opt.step(grads)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < sum(x.nbytes for x in weights) / 5


def test_update_and_buckets_take_the_same_steps():
    rule, options = rules.Muon(lr=0.1), {"max_grad_norm": 3.0}
    whole, bucketed = (fastopt.Optimizer(arrays(), rule, **options) for _ in range(2))
    weights = arrays()
    state = list(map(rule.init, weights))
    for step in (1, 2, 3):
        grads = arrays(seed=step)
        whole.step(grads)
        fastopt.update(rule, weights, grads, state, step=step, **options)
        with bucketed.begin_step(squared_norm=fastopt.squared_norm(grads)) as open_step:
            for parity in (0, 1):
                open_step.update([x if i % 2 == parity else None for i, x in enumerate(grads)])
    for wanted, *found in zip(whole.params, bucketed.params, weights, strict=True):
        np.testing.assert_allclose(found, [wanted] * 2, atol=1e-5)


def test_a_checkpoint_resumes_with_the_same_rounding_noise(tmp_path):
    options = {"state_dtype": "int8", "master_weights": False, "lr": 0.1}
    opt = fastopt.Muon(arrays(dtype=bfloat16), ns_steps=3, ns_coefficients=PER_STEP, **options)
    for step in (1, 2):
        opt.step(arrays(seed=step))
    opt.save(tmp_path / "muon.safetensors")
    resumed = fastopt.Muon(arrays(dtype=bfloat16, seed=9), **options)
    resumed.load(tmp_path / "muon.safetensors")
    for own in (opt, resumed):
        own.step(arrays(seed=3))
    assert bits(resumed) == bits(opt)


def test_steps_too_small_for_16_bit_weights_add_up():
    weights, grad = np.ones((16, 16), bfloat16), np.zeros((16, 16), np.float32)
    rule = rules.Muon(lr=2e-4, weight_decay=1.0)
    opt = fastopt.Optimizer(weights, rule, master_weights=False)
    for _ in range(200):
        opt.step(grad)
    assert weights.astype(float).mean() == pytest.approx((1 - 2e-4) ** 200, abs=0.004)


def test_autocast_changes_nothing():
    plain, wrapped = (fastopt.torch.Muon(parameters(shapes=SHAPES)) for _ in range(2))
    step_all(range(3), plain)
    with torch.autocast("cpu"):
        step_all(range(3), wrapped)
    torch.testing.assert_close(
        *(x.param_groups[0]["params"] for x in (plain, wrapped)), rtol=0, atol=0
    )


class Rows:
    """Some rows of a matrix, whose other rows' U is known beforehand."""

    def __init__(self, u, rows):
        self.u, self.rows, self.shape = u, rows, u.shape

    def gather(self, part):
        whole = self.u.copy()
        whole[self.rows] = part
        return whole

    def part_of(self, whole):
        return whole[self.rows]


@each_backend
@pytest.mark.parametrize("rows", [slice(2, 5), slice(0, 0)], ids=["some", "none"])
def test_a_shard_moves_as_its_part_of_the_whole(backend, rows):
    rule, (start, grad) = rules.Muon(lr=0.1, momentum=0.0), arrays([(12, 2, 2)] * 2, float)
    shard = start[rows].copy()
    opt = fastopt.Optimizer(shard, rule, backend=backend, check="full")
    opt.engine.refresh()
    opt.engine.dispatcher.wholes = {0: Rows(grad, rows)}
    opt.step(grad[rows])
    np.testing.assert_allclose(shard, expected(rule, start, [grad])[rows], atol=1e-11)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"ns_coefficients": (1.0, 2.0)}, "ns_coefficients must be 3 numbers"),
        ({"ns_coefficients": [QUINTIC, (1, np.nan, 1)]}, r"ns_coefficients\[1\]\[1\] must be fin"),
        ({"ns_coefficients": PER_STEP}, "has 3 triples, but ns_steps is 5"),
        ({"ns_steps": 100}, "ns_steps"),
        ({"momentum": 1.5}, "momentum"),
        ({"adjust_lr_fn": "spectral"}, "adjust_lr_fn .*match_rms_adamw"),
        ({"decoupled_weight_decay": False}, "always decoupled"),
    ],
)
def test_bad_options_are_refused_at_the_start_and_as_edits(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        rules.Muon(**options)
    with pytest.raises((TypeError, ValueError), match=message):
        rules.Muon().edited(**options)


def test_what_is_no_dense_real_matrix_is_refused():
    for front, wrap in ((fastopt, np.asarray), (fastopt.torch, torch.from_numpy)):
        with pytest.raises(ValueError, match=r'shape \(3,\).*{"params": others, "rule": "AdamW"}'):
            front.Muon([wrap(normal((3, 3))), wrap(normal(3))])
        with pytest.raises(TypeError, match="complex64"):
            front.Muon([wrap(normal((3, 3), np.complex64))])
    opt = fastopt.Muon(normal((3, 3)))
    with pytest.raises(ValueError, match="cannot take Rows: under Muon"):
        opt.step(fastopt.Rows([0], normal((1, 3))))
    with pytest.raises(ValueError, match="Muon cannot be lent"), fastopt.jit.lend(opt):
        pass
