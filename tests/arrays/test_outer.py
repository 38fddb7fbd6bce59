"""`Outer` gives the step of its product."""

import gc
import tracemalloc
import weakref
from itertools import cycle

import numpy as np
import pytest
import threadpoolctl
import torch
from systems import needs_linux
from table import (
    FORMATS,
    PLAIN,
    VARIANTS,
    bfloat16,
    bits,
    each,
    each_backend,
    each_kernel_backend,
    normal,
)

import fastopt
from fastopt import NonFiniteGradientError, Outer, rules
from fastopt.backends import c

RULES = {
    **PLAIN,
    **{x: VARIANTS[x] for x in ("Adam-rowwise", "AdaDec-window")},
    "Muon": rules.Muon(),
}
PAIRS = {
    **{name: (rule, FORMATS["float32"]) for name, rule in RULES.items()},
    **{name: (rules.AdamW(), storage) for name, storage in FORMATS.items()},
    "LAMB-int8": (rules.LAMB(), FORMATS["int8-state"]),
}
ALL_PAIRS = {f"{a}-{b}": (x, y) for a, x in RULES.items() for b, y in FORMATS.items()}
# Ragged strips and blocks; one row or column; several panels; rows wider than a task.
SHAPES = [(37, 151), (1, 300), (300, 1), (701, 67), (3, 20011), (130, 1024)]


def factors(shape, batch=5, dtype=np.float32, seed=1):
    return Outer(normal((batch, shape[0]), dtype, seed), normal((batch, shape[1]), dtype, seed + 9))


def exact_factors(shape, batch, dtype=np.float32, seed=1):
    """Small integers, whose product has the same bits in any arithmetic."""
    grad = factors(shape, batch, seed=seed)
    return Outer(np.round(grad.left).astype(dtype), np.round(grad.right).astype(dtype))


def product(grad):
    return np.asarray(grad.left, np.float64).T @ np.asarray(grad.right, np.float64)


def check_against_the_product(backend, rule, storage, shape=(37, 151), batch=5, **options):
    weight_dtype, grad_dtype, own = storage
    ours, plain = (
        fastopt.Optimizer(normal(shape, weight_dtype), rule, backend=backend, **own, **options)
        for _ in range(2)
    )
    for seed in range(3):
        grad = exact_factors(shape, batch + seed, grad_dtype, seed)
        ours.step(grad)
        plain.step(product(grad).astype(np.float64 if grad_dtype == np.float64 else np.float32))
    if rule.sums_tensor and shape[0] * shape[1] > 4096:  # whose sums are cut between panels
        np.testing.assert_allclose(ours.params, plain.params, rtol=1e-6, atol=1e-7)
    else:
        assert bits(ours) == bits(plain)


@each_backend
@each("pair", PAIRS)
def test_it_has_the_bits_of_its_product(backend, pair):
    check_against_the_product(backend, *pair, shape=(23, 151))


@pytest.mark.slow
@each("pair", ALL_PAIRS)
def test_every_rule_in_every_format(pair):
    check_against_the_product("c", *pair, shape=(23, 151), check="full")


@each_kernel_backend
@pytest.mark.parametrize(("shape", "batch"), list(zip(SHAPES * 2, cycle([1, 7, 130, 0, 32]))))
def test_any_shape_and_batch(backend, shape, batch):
    check_against_the_product(backend, rules.AdamW(), FORMATS["int8-state"], shape, batch)
    for name in ("Adam-rowwise", "LAMB", "Adafactor"):
        check_against_the_product(backend, RULES[name], FORMATS["float32"], shape, batch)


@each_backend
@pytest.mark.parametrize("check", ["sample", "full"])
@pytest.mark.parametrize("name", ["AdamW", "Adafactor", "Muon"])
def test_the_checks_follow_it(backend, check, name):
    options = {"check": check, "max_grad_norm": 3.0, "ema_decay": 0.9}
    opt = fastopt.Optimizer(normal((70, 151)), RULES[name], backend=backend, **options)
    for seed in range(2):
        grad = factors((70, 151), seed=seed)
        norm = opt.step(grad, grad_scale=2.0).grad_norm
        assert norm == pytest.approx(np.linalg.norm(product(grad)) / 2, rel=1e-6)


@pytest.mark.parametrize("batch", [3, 130])
@pytest.mark.parametrize("name", ["AdamW", "LAMB", "Adafactor"])
def test_the_same_bits_on_any_threads_and_instruction_set(many_threads, name, batch):
    def run(threads, isa=None):
        c.set_isa(isa)
        options = {"backend": "c", "threads": threads, "max_grad_norm": 1.0}
        opt = fastopt.Optimizer(normal((301, 523)), PLAIN[name], **options)
        norms = [opt.step(factors((301, 523), batch, seed=i)).grad_norm for i in range(2)]
        return norms, bits(opt)

    original = c.isa()
    try:
        assert run(1) == run(2) == run(7) == run(2, "baseline")
    finally:
        c.set_isa(original)


@each_backend
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("rest", [1e-2, 1e-3, 1e-4, 1e-5, 0])
def test_factors_that_nearly_cancel_give_the_right_norm(backend, dtype, rest):
    (left,), (right,) = normal((1, 300), dtype), normal((1, 400), dtype, 1)
    if not rest:  # so that a fused multiply-add leaves nothing either
        left = np.round(left)
        right = np.round(right)
    grad = Outer(np.stack([left, left]), np.stack([right, rest * normal(400, dtype, 2) - right]))
    expected = pytest.approx(
        np.linalg.norm(product(grad)), rel=1e-4 if dtype == np.float32 else 1e-9
    )
    opt = fastopt.SGD(np.zeros((300, 400), dtype), backend=backend, max_grad_norm=1.0)
    assert opt.step(grad).grad_norm == expected
    assert fastopt.squared_norm(grad, backend=backend) ** 0.5 == expected


@each_backend
@pytest.mark.parametrize("scales", [(1e-170, 1e170), (1e-100, 1e-100), (1e70, 1e70)])
def test_the_norm_of_extreme_factors(backend, scales):
    grad = factors((300, 400), 2, np.float64)
    expected = np.linalg.norm(product(grad)) * (scales[0] * scales[1])
    opt = fastopt.SGD(np.zeros((300, 400)), backend=backend, max_grad_norm=1.0)
    norm = opt.step(Outer(grad.left * scales[0], grad.right * scales[1])).grad_norm
    assert norm == pytest.approx(expected, rel=1e-12, abs=0)


@each_backend
@pytest.mark.parametrize("bad", [np.nan, np.inf, 1e38])
def test_a_bad_factor_is_a_bad_gradient(backend, bad):
    grad = factors((300, 400), 2)
    grad.right[1] = np.sign(grad.right[1]) * 8
    grad.left[1, 7] = bad

    def optimizer(**options):
        return fastopt.Adam({"w": normal((300, 400))}, backend=backend, **options)

    skipping, clipping = optimizer(on_nonfinite="skip"), optimizer(max_grad_norm=1.0)
    assert skipping.step({"w": grad}).skipped
    with pytest.raises(NonFiniteGradientError, match="'w'"):
        clipping.step({"w": grad})
    assert bits(skipping)[0] == bits(clipping)[0] == bits(optimizer())[0]
    with pytest.raises(NonFiniteGradientError, match="'w'"):
        (plain := optimizer()).step({"w": grad})
    stayed = (plain.params["w"] == normal((300, 400))).all(axis=1)
    assert np.flatnonzero(stayed).tolist() == [7]


UNTIDY = {
    "lists": lambda x: x.tolist(),
    "integers": lambda x: x.astype(np.int32),
    "bfloat16": lambda x: x.astype(bfloat16),
    "Fortran": np.asfortranarray,
    "strided": lambda x: np.repeat(x, 2, axis=1)[:, ::2],
    "byte-swapped": lambda x: x.astype(">f4"),
    "torch": torch.from_numpy,
}


@each_backend
@each("spoil", UNTIDY)
def test_factors_as_they_come(backend, spoil):
    ours, plain = (fastopt.Adam(normal((9, 13)), backend=backend) for _ in range(2))
    for seed in range(4):
        grad = exact_factors((9, 13), 3, seed=seed)
        ours.step(Outer(spoil(grad.left), spoil(grad.right) if seed % 2 else grad.right))
        plain.step(grad)
    assert bits(ours) == bits(plain)


@each_backend
@pytest.mark.parametrize("name", ["Adam", "Adam-rowwise", "Muon"])
@pytest.mark.parametrize("layout", [np.asfortranarray, lambda x: np.repeat(x, 2, 1)[:, ::2]])
def test_weights_in_any_layout(backend, name, layout):
    ours = fastopt.Optimizer(layout(normal((13, 13))), RULES[name], backend=backend)
    plain = fastopt.Optimizer(normal((13, 13)), RULES[name], backend=backend)
    for seed in range(3):
        ours.step(grad := exact_factors((13, 13), 20, seed=seed))
        plain.step(product(grad).astype(np.float32))
    np.testing.assert_allclose(ours.params, plain.params, atol=1e-6)


@each_kernel_backend
def test_a_kept_plan_takes_vectors_and_other_batches(backend, monkeypatch):
    ours, plain = (fastopt.Adam([normal((9, 13)), normal(9)], backend=backend) for _ in range(2))
    grads = [exact_factors((9, 13), batch, seed=batch) for batch in (2, 1, 50, 0, 1)]
    for grad in grads:
        plain.step([product(grad).astype(np.float32), normal(9)])
    for grad in grads:
        if len(grad.left) == 1:
            grad = Outer(grad.left[0], grad.right[0])
        ours.step([grad, normal(9)])
        monkeypatch.setattr(fastopt.dispatch.dispatcher, "ValidatedCall", None)
    assert bits(ours) == bits(plain)


@each_kernel_backend
def test_a_kept_muon_plan_takes_it_beside_a_matrix_with_no_gradient(backend, monkeypatch):
    ours, plain = (
        fastopt.Muon([normal((9, 13)) for _ in range(3)], backend=backend) for _ in range(2)
    )
    grads = [exact_factors((9, 13), 3, seed=seed) for seed in range(3)]
    for grad in grads:
        plain.step([None, product(grad).astype(np.float32), normal((9, 13))])
    for grad in grads:
        ours.step([None, grad, normal((9, 13))])
        monkeypatch.setattr(fastopt.dispatch.dispatcher, "ValidatedCall", None)
    assert bits(ours) == bits(plain)


@each_backend
@pytest.mark.parametrize(
    "shapes",
    [((3, 9), (4, 13)), ((3, 13), (3, 9)), ((9,), (1, 13)), ((2, 3, 9), (2, 3, 13)), ((), ())],
)
def test_wrong_shapes_are_refused(backend, shapes):
    opt = fastopt.Adam({"w": normal((9, 13))}, backend=backend)
    opt.step({"w": factors((9, 13))})
    before = bits(opt)
    with pytest.raises(
        ValueError, match=r"factors of params\['w'\].*\(batch, 9\) and \(batch, 13\)"
    ):
        opt.step({"w": Outer(*map(normal, shapes))})
    assert bits(opt) == before


def test_only_a_matrix_takes_it():
    with pytest.raises(ValueError, match="not two axes"):
        fastopt.Adam(normal(9)).step(Outer(normal(9), normal(1)))


@each_backend
@pytest.mark.parametrize("side", ["left", "right"])
def test_a_factor_may_not_be_the_weights(backend, side):
    opt, grad = fastopt.Adam(normal((9, 9)), backend=backend), factors((9, 9), 8)
    opt.step(grad)
    setattr(grad, side, opt.params[1:])
    with pytest.raises(ValueError, match="share memory"):
        opt.step(grad)


@each_backend
@pytest.mark.parametrize("bad", [1.0, np.nan])
def test_zero_grads_leaves_the_factors(backend, bad):
    opt = fastopt.Adam([normal((9, 13)), normal(9)], backend=backend, on_nonfinite="skip")
    grad, bias, copies = factors((9, 13)), normal(9) * bad, [normal((9, 13)), normal(9)]
    grad.left.flags.writeable = False
    opt.step([grad, bias], zero_grads=True, copy_to=copies)
    assert (product(grad) == product(factors((9, 13)))).all()
    assert not bias.any()
    assert (copies[0] == opt.params[0]).all()


@each_backend
def test_buckets_and_update(backend):
    def optimizer():
        weights = {"a": normal((9, 13)), "b": normal((13, 9))}
        return fastopt.Adam(weights, backend=backend, max_grad_norm=1.0)

    whole, cut, rule = optimizer(), optimizer(), rules.Adam()
    weights = optimizer().params
    state = {name: rule.init(x) for name, x in weights.items()}
    for step in range(1, 4):
        grads = {name: exact_factors(x.shape, step, seed=step) for name, x in weights.items()}
        whole.step(grads)
        with cut.begin_step(squared_norm=fastopt.squared_norm(grads)) as bucket:
            bucket.update({"b": grads["b"]})
            bucket.update({"a": grads["a"]})
        fastopt.update(rule, weights, grads, state, step=step, backend=backend, max_grad_norm=1.0)
    for name, expected in whole.params.items():
        np.testing.assert_allclose(cut.params[name], expected, atol=1e-7)
        np.testing.assert_allclose(weights[name], expected, atol=1e-7)


@pytest.mark.parametrize("chunk_size", [None, 2, 16])
@pytest.mark.parametrize("batch_size", [4, 40])
def test_fit(batch_size, chunk_size):
    def train(form):
        weights = normal((12, 20))

        def loss_and_grads(x, y):
            error = (x @ weights - y) / len(x)
            return float((error**2).sum()), form(Outer(x, error))

        data = normal((40, 12), seed=1), normal((40, 20), seed=2)
        sizes = {"batch_size": batch_size, "chunk_size": chunk_size}
        fastopt.fit(fastopt.SGD(weights, lr=0.1), loss_and_grads, data, epochs=2, **sizes)
        return weights

    np.testing.assert_allclose(train(lambda grad: grad), train(product), atol=1e-5)


@each_kernel_backend
@pytest.mark.parametrize("batch", [4, 128])
def test_threads_at_products_of_different_shapes_keep_out_of_each_others_panels(backend, batch):
    rng, shapes = np.random.default_rng(0), [(64, 2048), (3000, 41)]
    grads = [Outer(*(rng.integers(-3, 4, (batch, n)).astype("f") for n in x)) for x in shapes]
    weights = [np.zeros(shape, np.float32) for shape in shapes]
    opt = fastopt.SGD(weights, lr=1.0, backend=backend, threads=2)
    for _ in range(100):
        opt.step(grads)
    for array, grad in zip(weights, grads, strict=True):
        np.testing.assert_array_equal(array, -100 * grad.left.T @ grad.right)


def resident_peak():
    with open("/proc/self/status") as status:
        return next(1024 * int(line.split()[1]) for line in status if line.startswith("VmHWM"))


@needs_linux
@each_kernel_backend
@pytest.mark.parametrize("batch", [8, 128])
def test_it_holds_nothing_of_the_weights_size(backend, batch):
    weights, grad = np.ones((8192, 2048), np.float32), factors((8192, 2048), batch)
    opt = fastopt.SGD(weights, backend=backend, max_grad_norm=1.0, threads=2)
    opt.step(grad)  # which compiles, and lets BLAS make its buffers
    with open("/proc/self/clear_refs", "w") as file:
        file.write("5")  # forget the peak
    before = resident_peak()
    tracemalloc.start()
    fastopt.SGD(weights, backend=backend, max_grad_norm=1.0, threads=2).step(grad)
    traced = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert max(traced, resident_peak() - before) < weights.nbytes / 8


@each_kernel_backend
def test_it_keeps_no_factor_alive_and_gives_blas_its_threads_back(backend):
    opt = fastopt.Adam(normal((9, 13)), backend=backend)
    with threadpoolctl.threadpool_limits(2, "blas"):
        for _ in range(2):
            opt.step(grad := factors((9, 13), 200))
        found = threadpoolctl.ThreadpoolController().select(user_api="blas").info()
        assert {library["num_threads"] for library in found} <= {2}
    alive = weakref.ref(grad.left), weakref.ref(grad.right)
    del grad
    gc.collect()
    assert [factor() for factor in alive] == [None, None]
