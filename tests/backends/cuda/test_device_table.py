"""The shared table of rules and formats, every step compared with the reference."""

import itertools
import math
import sys
from dataclasses import replace

import numpy as np
import pytest
from devices import (
    SHAPE,
    SIMULATED,
    no_simulated_probe,  # noqa: F401
    on_device,
    random,
    train,
    upload,
)
from own_rules import OWN_RULES
from table import FLOATS, FORMATS, PLAIN, STATEFUL, VARIANTS, bits, each, normal

import fastopt
from fastopt import Rows

pytestmark = on_device
LOOPS = {name: VARIANTS[name] for name in ("AdamW", "Adagrad-rowwise", "AdaDec-window")}
ROW_FORMATS = {name: f for name, f in FORMATS.items() if f[2].get("state_dtype") != "int8"}


def pairs(rules, storages):
    """All of them on a GPU. The simulator is slow, so there the rules take the formats in turn."""
    chosen = (
        zip(rules, itertools.cycle(storages)) if SIMULATED else itertools.product(rules, storages)
    )
    found = {f"{rule}-{storage}": (rules[rule], FORMATS[storage]) for rule, storage in chosen}
    return pytest.mark.parametrize(("rule", "storage"), found.values(), ids=found.keys())


@pairs(VARIANTS, ["float32", "float64"])
def test_every_variant_matches_the_reference(rule, storage):
    steps = 7 if rule.name == "RAdam" else 2  # past its warm-up
    opt = train(rule, storage, (2, 67) if SIMULATED else SHAPE, steps, check="full")
    assert (opt.backend, opt.steps_taken) == ("cuda", steps)


@pairs(STATEFUL, [name for name in FORMATS if name not in ("float32", "float64")])
def test_every_format_matches_the_reference(rule, storage):
    shape = (2, 67) if SIMULATED and rule.name != "Adam" else SHAPE
    assert train(rule, storage, shape, check="full").steps_taken == 2


def test_nesterov_with_dampening_looks_ahead_by_the_whole_gradient():
    rule, weights = fastopt.rules.SGD(1, 0.5, 0.5).edited(nesterov=True), upload(np.zeros(3))
    state = rule.init(weights)
    for step in (1, 2):
        fastopt.update(rule, weights, upload(np.ones(3)), state, step=step, check="full")
    assert np.asarray(weights).tolist() == [-3] * 3


def step_with_every_extra(rule, storage):
    weight_dtype, grad_dtype, options = storage
    shapes = [SHAPE, (), (0, 3)]
    extras = {"max_grad_norm": 3, "max_grad_value": 0.2, "ema_decay": 0.9, "seed": 2**64 - 1}
    weights = [random(shape, weight_dtype) for shape in shapes]
    opt = fastopt.Optimizer(weights, rule, check="full", **options, **extras)
    assert np.array_equal(opt.ema[0], np.asarray(weights[0]).astype(opt.ema[0].dtype))
    grads, copies = ([random(shape, grad_dtype, seed) for shape in shapes] for seed in (1, 2))
    assert not opt.step(grads, grad_scale=3, zero_grads=True, copy_to=copies).skipped
    assert not any(np.asarray(grad).any() for grad in grads)
    assert [own["step"] for own in opt.state_dict()["state"].values()] == [1, 1, 1]


@each("rule", LOOPS)
def test_every_loop_takes_every_extra(rule):
    step_with_every_extra(rule, FORMATS["float32"])


@each("storage", FORMATS)
def test_every_format_takes_every_extra(storage):
    step_with_every_extra(PLAIN["Adam"], storage)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_an_average_moves_by_less_than_its_last_place(dtype):
    start = dtype([1, -1, 1.5])
    gap, zeros = 1000 * np.spacing(start), upload(0 * start)
    opt = fastopt.SGD(upload(start), lr=1, ema_decay=0.9997)
    for grad in zeros, upload(-gap), *[zeros] * 31:
        opt.step(grad)
    np.testing.assert_allclose((np.asarray(opt.ema) - start) / gap, 32 * 3e-4, atol=3e-3)


def test_squares_that_underflow_never_lengthen_a_step():
    weights, grad = upload(np.zeros(2)), upload(np.float64([1e-25, 1e-19]))
    opt = fastopt.Adam(weights, lr=1, eps=1e-40, state_dtype="bfloat16", check="full")
    for _ in range(5):
        opt.step(grad)
    assert (np.asarray(weights) >= -5).all()


@pytest.mark.parametrize("storage", ["bfloat16-stochastic", "float16", "compact"])
def test_rounding_gives_the_cpus_bits(storage):
    """With a rate of 1/2 and no decay of momentum, the arithmetic before rounding is exact."""
    weight_dtype, grad_dtype, options = FORMATS[storage]
    rule, weights = fastopt.rules.SGD(lr=0.5, momentum=0.5), normal(SHAPE, weight_dtype)
    grad = normal(SHAPE, np.float16, seed=1).astype(grad_dtype)
    host, device = (
        fastopt.Optimizer(w, rule, seed=5, backend=backend, **options)
        for w, backend in ((weights, "numba"), (upload(weights), "cuda"))
    )
    host.step(grad)
    device.step(upload(grad))
    assert bits(device) == bits(host)


@pytest.mark.parametrize("storage", ["float32", "compact"])
def test_any_length_and_start_moves_only_its_own_elements(storage):
    weight_dtype, grad_dtype, options = FORMATS[storage]
    lengths = [0, 1, 7, 127, 129, 257] if SIMULATED else [*range(131), 255, 256, 257, 2048, 2049]
    starts = np.cumsum([3, *(length + 5 for length in lengths)])
    before = normal(starts[-1], weight_dtype)
    flat, grad, outside = (
        upload(before),
        random(starts[-1], grad_dtype, 1),
        np.ones(starts[-1], bool),
    )
    cuts = [slice(start, start + n) for start, n in zip(starts, lengths, strict=False)]
    opt = fastopt.Adam([flat[cut] for cut in cuts], check="full", max_grad_norm=1, **options)
    opt.step([grad[cut] for cut in cuts], zero_grads=True)
    for cut in cuts:
        outside[cut] = False
    assert np.asarray(flat)[outside].tobytes() == before[outside].tobytes()
    assert np.array_equal(np.asarray(grad) != 0, outside)


def test_kinds_and_groups_mix_in_one_step():
    weights = [random(40, dtype) for dtype in FLOATS]
    groups = [
        {"params": weights[:1], "lr": 0.5},
        {"params": weights[1:], "state_dtype": "bfloat16"},
    ]
    opt = fastopt.NAdam(groups, check="full", max_grad_norm=1)
    for absent in (1, 2):
        opt.step([None if i == absent else random(40, x, i) for i, x in enumerate(FLOATS)])
    assert [own["step"] for own in opt.state_dict()["state"].values()] == [2, 1, 1, 2]


@pytest.mark.parametrize(
    ("dtype", "size"),
    [(np.float32, 1e-30), (np.float32, 1e37), (np.float64, 1e-200), (np.float64, 1e200)],
)
def test_the_norm_is_right_for_any_finite_gradient(dtype, size):
    grad = (normal(SHAPE, np.float64) * size).astype(dtype)
    norm, weights = math.hypot(*grad.astype(float).flat), upload(np.zeros(SHAPE, dtype))
    info = fastopt.SGD(weights, lr=1, max_grad_norm=1).step(upload(grad))
    assert info.grad_norm == pytest.approx(norm, rel=1e-6, abs=0)
    assert math.hypot(*np.asarray(weights, float).flat) == pytest.approx(min(norm, 1), 1e-5, 0)


def step_on_rows(rule, storage, widths):
    weight_dtype, grad_dtype, options = storage
    weights = [*(random((9, width), weight_dtype) for width in widths), random(9, weight_dtype)]
    opt = fastopt.Optimizer(weights, rule, check="full", max_grad_norm=9, **options)
    rows = np.random.default_rng(0).integers(8, size=4 if SIMULATED else 300)
    rows[0] = rows[-1]
    grads = [Rows(upload(rows), random((rows.size, width), grad_dtype)) for width in widths]
    assert opt.step([*grads, random(9, grad_dtype)], grad_scale=2, zero_grads=True).step == 1
    assert not any(np.asarray(grad.values).any() for grad in grads)
    for table, width in zip(weights, widths, strict=False):
        assert np.asarray(table)[8].tobytes() == normal((9, width), weight_dtype)[8].tobytes()


@each("rule", LOOPS)
def test_rows_of_any_width(rule):
    step_on_rows(rule, FORMATS["float32"], (1, 3, 64, 135))


@each("storage", ROW_FORMATS)
def test_rows_in_every_format(storage):
    step_on_rows(PLAIN["Adam"], storage, (16,))


@each("rule", OWN_RULES)
@pytest.mark.parametrize("storage", ["float32", "compact"])
def test_rules_of_ones_own_match_their_function(rule, storage):
    assert train(rule, FORMATS[storage], check="full", max_grad_norm=9).steps_taken == 2


def test_a_rule_of_ones_own_takes_rows():
    step_on_rows(OWN_RULES["AdaBelief"], FORMATS["bfloat16"], (5,))


@pytest.mark.parametrize("check", ["probe", "sample"])
def test_a_wrong_kernel_fails_the_probe_and_samples(check, monkeypatch):
    from fastopt.backends.cuda import update

    element_of = update.element_of
    monkeypatch.setattr(
        update, "element_of", lambda rule, real: element_of(replace(rule, nesterov=False), real)
    )
    monkeypatch.setattr(sys.modules["fastopt.dispatch.verify.probe"], "_passed", set())
    if check == "sample":
        monkeypatch.setattr(fastopt.dispatch.dispatcher, "probe", lambda *arguments: None)
    with pytest.raises(fastopt.VerificationError, match="SGD on the cuda backend"):
        train(VARIANTS["SGD-nesterov"], FORMATS["float32"], 9, check=check)


def test_a_right_kernel_passes_the_probe():
    assert train(PLAIN["AdamW"], FORMATS["compact"], 9, steps=1).steps_taken == 1
