"""16-bit weights and narrow state."""

import tracemalloc

import numpy as np
import pytest
from table import (
    FORMATS,
    KERNEL_BACKENDS,
    PLAIN,
    STATEFUL,
    bfloat16,
    bits,
    each,
    each_backend,
    normal,
    train,
)

import fastopt

each_half = pytest.mark.parametrize("dtype", [bfloat16, np.float16])


@each_backend
def test_bfloat16_masters_follow_float32_exactly(backend):
    narrow = normal(999, bfloat16)
    wide = narrow.astype(np.float32)
    opts = [fastopt.AdamW(w, backend=backend) for w in (narrow, wide)]
    for step in range(30):
        for opt in opts:
            opt.step(normal(999, seed=step))
    assert opts[0].read_master().tobytes() == wide.tobytes()
    np.testing.assert_allclose(narrow.astype(np.float32), wide, rtol=2**-8)


@each_backend
@each_half
@pytest.mark.parametrize("master_weights", [True, False])
def test_small_updates_add_up(dtype, master_weights, backend):
    weights, zeros = np.ones(2048, dtype), np.zeros(2048, dtype)
    opt = fastopt.AdamW(weights, weight_decay=0.1, master_weights=master_weights, backend=backend)
    for _ in range(1000):
        opt.step(zeros)
    assert weights.astype(float).mean() == pytest.approx(0.905, abs=0.002)


@each_backend
@each_half
@pytest.mark.parametrize("edit", [0.0, -0.0, 1.0, -0.37, 65504.0, np.inf])
def test_an_edit_of_the_visible_weights_holds(dtype, edit, backend):
    opt = train(PLAIN["SGD"], (dtype, dtype, {}), 999, backend=backend, check="full")
    opt.params[...] = edit
    edit = float(opt.params[0])
    opt.step(np.zeros(999, dtype))
    half_unit = 2**-8 if dtype is bfloat16 else 2**-11
    np.testing.assert_allclose(opt.read_master(), edit, rtol=half_unit, atol=2**-25)
    np.testing.assert_allclose(opt.params.astype(float), edit, rtol=2 * half_unit)
    assert (opt.read_master() * np.copysign(1, edit) >= 0).all()


@each_backend
def test_visible_bfloat16_ties_round_away_from_zero(backend):
    weights = np.array([1, -1], bfloat16)
    opt = fastopt.SGD(weights, lr=1, backend=backend)
    opt.step(np.float32([-(2**-8), 2**-8]))
    assert weights.astype(float).tolist() == [1 + 2**-7, -1 - 2**-7]
    assert opt.read_master().tolist() == [1 + 2**-8, -1 - 2**-8]


@each_backend
@pytest.mark.parametrize("master_weights", [True, False])
def test_float16_weights_saturate(master_weights, backend):
    weights = np.float16([65504, -65504])
    fastopt.SGD(weights, lr=1, master_weights=master_weights, backend=backend).step(
        np.float32([-1e4, 1e4])
    )
    assert weights.tolist() == [65504, -65504]


@each_half
def test_masters_go_in_and_come_out(dtype):
    values = np.float32(10) ** normal((9, 11)).clip(-3, 3) * np.sign(normal((9, 11), seed=1))
    opt = fastopt.Adam({"w": np.zeros((11, 9), dtype).T, "scalar": np.zeros((), dtype)})
    opt.write_master({"w": values, "scalar": np.float32(0.1)})
    assert opt.read_master()["w"].tolist() == values.tolist()
    assert opt.read_master()["scalar"] == np.float32(0.1)
    np.testing.assert_allclose(opt.params["w"].astype(float), values, rtol=2**-8)


@each_backend
def test_rounding_depends_on_the_seed_alone(backend):
    runs = [
        bits(train(PLAIN["Adam"], FORMATS["compact"], 999, backend=backend, seed=s))
        for s in (1, 1, 2)
    ]
    assert runs[0] == runs[1] != runs[2]


@pytest.mark.parametrize(
    ("storage", "per_weight"),
    [("int8-state", 2.1), ("bfloat16-state", 4), ("bfloat16", 10), ("compact", 2.1)],
)
@pytest.mark.c_library
def test_adams_memory(storage, per_weight):
    size, (weight_dtype, grad_dtype, options) = 2**20, FORMATS[storage]
    opt, grad = (
        fastopt.Adam(normal(size, weight_dtype), **options, max_grad_norm=1),
        normal(size, grad_dtype),
    )
    assert opt.state_nbytes <= per_weight * size
    opt.prepare(grad)
    tracemalloc.start()
    opt.step(grad)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 10_000


@each_backend
@each("rule", STATEFUL)
def test_an_element_with_no_gradient_never_moves_beside_active_ones(rule, backend):
    weights = np.ones(256, np.float32)
    opt = fastopt.Optimizer(weights, rule, state_dtype="int8", backend=backend)
    opt.param_groups[0].update(dict.fromkeys({"weight_decay", "lambd"} & {*rule.option_names()}, 0))
    for step in range(20):
        opt.step(normal(256, seed=step) * (np.arange(256) % 2))
    assert (weights[::2] == 1).all()
    assert (weights[1::2] != 1).any()


def step_sizes(rule, grads, **options):
    """Each element's mean and largest step, over the steps that `grads` says to count."""
    weights = np.zeros(1024, np.float32)
    opt = fastopt.Optimizer(weights, rule, **options)
    opt.param_groups[0]["weight_decay"] = 0.0
    steps = []
    for grad, counted in grads:
        weights[...] = 0
        opt.step(grad)
        if counted:
            steps.append(np.abs(weights))
    return np.mean(steps, axis=0), np.max(steps, axis=0)


@pytest.fixture(scope="module", params=["four decades", "tenfold shrink", "steady then shrink"])
def hard_gradients(request):
    noise = normal((6000, 1024)) + np.float32(3 * (request.param == "steady then shrink"))
    if request.param == "four decades":
        scales = 10 ** np.random.default_rng(1).uniform(-4, 0, 1024).astype(np.float32)
        return [(grad * scales, True) for grad in noise[:2000]]
    return [(grad / np.float32(10 if t >= 1000 else 1), t >= 1000) for t, grad in enumerate(noise)]


@pytest.mark.parametrize(
    "backend",  # Numba's formats have C's bits, so the quick run takes only the first backend
    [*KERNEL_BACKENDS[:1], *(pytest.param(x, marks=pytest.mark.slow) for x in KERNEL_BACKENDS[1:])],
)
@each("rule", STATEFUL)
def test_narrow_state_is_safe(rule, hard_gradients, backend):
    mean, largest = step_sizes(rule, hard_gradients, backend=backend)
    for state_dtype in ("bfloat16", "int8"):
        narrow = step_sizes(rule, hard_gradients, backend=backend, state_dtype=state_dtype)
        # Element by element, so that the large gradients of a block cannot hide the small ones.
        assert (narrow[0] / mean).mean() == pytest.approx(1, abs=0.1)
        assert narrow[1].max() <= 1.5 * largest.max()
        assert np.median(narrow[1] / largest) <= 1.5
