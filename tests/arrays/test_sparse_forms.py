"""`Masked`, bags and SciPy's matrices give the step of the plain `Rows` that they stand for."""

import subprocess
import sys
import tracemalloc

import numpy as np
import pytest
import scipy.sparse
import torch
from table import FORMATS, PLAIN, VARIANTS, bits, each, each_backend, each_kernel_backend, normal

import fastopt
from fastopt import Masked, NonFiniteGradientError, Rows, rules

SHAPE = (40, 151)
ROWWISE = VARIANTS["Adagrad-rowwise"]
PAIRS = {
    **{name: (rule, FORMATS["float32"]) for name, rule in PLAIN.items() if not rule.needs_dense},
    **{name: (ROWWISE, x) for name, x in FORMATS.items() if x[2].get("state_dtype") != "int8"},
}


def whole_numbers(shape, dtype, seed):
    """Their products and sums are exact in every type."""
    return np.round(normal(shape, seed=seed)).astype(dtype)


def masked(shape, dtype, seed):
    mask, grad = normal(shape[0], seed=seed) > 0.3, whole_numbers(shape, dtype, seed)
    grad[~mask] = np.nan  # which must not be read
    return Masked(mask, grad), Rows(np.flatnonzero(mask), grad[mask])


def bags(shape, dtype, seed, weighted=False):
    rng = np.random.default_rng(seed)
    lengths = rng.integers(0, 6, shape[0] // 3 + seed)
    indices = rng.integers(0, shape[0], lengths.sum())
    values = whole_numbers((lengths.size, *shape[1:]), dtype, seed)
    weights = rng.integers(-2, 3, indices.size).astype(np.float32) if weighted else None
    plain = np.repeat(values, lengths, axis=0)
    if weighted:
        plain = (plain.T * weights).T.astype(dtype)
    return Rows(indices, values, np.cumsum([0, *lengths]), weights), Rows(indices, plain)


def weighted_bags(shape, dtype, seed):
    return bags(shape, dtype, seed, weighted=True)


def weighted_rows(shape, dtype, seed):
    grad, plain = weighted_bags(shape, dtype, seed)
    values = np.repeat(grad.values, np.diff(grad.offsets), axis=0)
    return Rows(grad.indices, values, weights=grad.weights), plain


FORMS = {form.__name__: form for form in (masked, bags, weighted_bags, weighted_rows)}


def compare(backend, forms, rule=ROWWISE, storage=FORMATS["float32"], shape=SHAPE, **options):
    weight_dtype, grad_dtype, own = storage
    ours, plain = (
        fastopt.Optimizer(normal(shape, weight_dtype), rule, backend=backend, **own, **options)
        for _ in range(2)
    )
    for seed, form in enumerate(forms):
        grad, rows = form(shape, grad_dtype, seed)
        assert ours.step(grad) == plain.step(rows)
        assert fastopt.squared_norm(grad, backend=backend) == pytest.approx(
            fastopt.squared_norm(rows)
        )
    assert bits(ours) == bits(plain)


@each_backend
@each("pair", PAIRS)
def test_they_have_the_bits_of_plain_rows(backend, pair):
    compare(backend, [*FORMS.values()], *pair)


@each_backend
@each("form", FORMS)
@pytest.mark.parametrize("shape", [(3000, 48), (90,), (20, 3, 5), (9, 700), (9, 0), (0, 4)])
def test_any_shape_with_clipping(backend, form, shape):
    compare(backend, [form] * 3 if shape[0] else [masked], shape=shape, max_grad_norm=2.0)


@each_backend
@each("form", FORMS)
@pytest.mark.parametrize("check", ["sample", "full"])
def test_the_checks_follow_them(backend, form, check):
    opt = fastopt.Adam(normal(SHAPE), backend=backend, check=check, max_grad_norm=2.0)
    grad, _ = form(SHAPE, np.float32, 1)
    grad.values[...] *= normal(grad.values.shape)
    assert opt.step(grad, zero_grads=True).grad_norm > 2


@each("form", FORMS)
def test_the_same_bits_on_any_threads(many_threads, form):
    def run(threads):
        grad, _ = form((6000, 48), np.float32, 1)
        grad.values[...] *= normal(grad.values.shape)
        opt = fastopt.Adam(normal((6000, 48)), backend="c", threads=threads, max_grad_norm=1.0)
        return opt.step(grad, zero_grads=True), bits(opt)

    assert run(1) == run(2) == run(7)


@each_kernel_backend
@each("form", FORMS)
def test_a_kept_plan_takes_them(backend, form, monkeypatch):
    opt = fastopt.Adam(normal(SHAPE), backend=backend)
    for seed in range(3):
        assert opt.step(form(SHAPE, np.float32, seed)[0]).step == seed + 1
        monkeypatch.setattr(fastopt.dispatch.dispatcher, "ValidatedCall", None)


@each_kernel_backend
def test_a_mask_copies_nothing(backend):
    grad, _ = masked((20000, 48), np.float32, 0)
    fastopt.SGD(normal((20000, 48)), backend=backend).step(grad)
    opt = fastopt.SGD(normal((20000, 48)), backend=backend)
    tracemalloc.start()
    opt.step(grad)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < grad.grad.nbytes / 20


@each_backend
@each("form", FORMS)
@pytest.mark.parametrize("is_bad", [False, True])
def test_zero_grads_zeroes_what_was_read(backend, form, is_bad):
    ours, plain = (fastopt.Adam(normal(SHAPE), backend=backend, on_nonfinite="skip") for _ in "ab")
    grad, rows = form(SHAPE, np.float32, 1)
    if is_bad:
        grad.values[:, 0] = rows.values[:, 0] = np.nan
    assert ours.step(grad, zero_grads=True).skipped == plain.step(rows).skipped == is_bad
    assert bits(ours) == bits(plain)
    assert not (grad.grad[grad.mask] if form is masked else grad.values).any()
    assert form is not masked or np.isnan(grad.grad[~grad.mask]).all()


@each_backend
@pytest.mark.parametrize("where", ["values", "weights"])
def test_a_nan_holds_back_only_the_rows_that_it_reaches(backend, where):
    grad = Rows([1, 2, 3], np.ones((2, 4), np.float32), [0, 2, 3], np.ones(3, np.float32))
    getattr(grad, where)[0] = np.nan
    weights = np.zeros((5, 4), np.float32)
    with pytest.raises(NonFiniteGradientError):
        fastopt.SGD(weights, lr=1.0, backend=backend).step(grad)
    assert weights[:, 0].tolist() == [0, 0, 0 if where == "values" else -1, -1, 0]


ONES = np.ones((2, 4), np.float32)
REFUSED = {
    "fall from 3 to 2": Rows(np.arange(3), ONES, np.array([0, 3, 2])),
    "fall from 4 to 3": Rows(np.arange(3), ONES, np.array([0, 4, 3])),
    "run from 0 to 4, but there are 3": Rows(np.arange(3), ONES, np.array([0, 2, 4])),
    "run from -1 to 3": Rows(np.arange(3), ONES, np.array([-1, 2, 3])),
    "2 bags, so it needs 3 offsets": Rows(np.arange(3), ONES, np.array([0, 3])),
    "offsets of params must be flat": Rows([], [], []),
    "offsets of params must be integers": Rows([0, 1], ONES, [0.0, 1.0, 2.0]),
    "must be flat to have offsets": Rows([[0, 1]], ONES, [0, 1, 2]),
    "holds 5": Rows(np.array([0, 5]), ONES, np.array([0, 1, 2])),
    r"weights of params has shape \(3,\)": Rows([0, 1], ONES, [0, 1, 2], [1.0, 1.0, 1.0]),
    "must be bool, not int64": Masked(np.ones(5, np.int64), normal((5, 4))),
    r"mask of params has shape \(4,\)": Masked(np.ones(4, bool), normal((5, 4))),
    r"mask of params has shape \(5, 4\)": Masked(np.ones((5, 4), bool), normal((5, 4))),
    r"gradient of params has shape \(2, 4\)": Masked(np.arange(5) < 2, ONES),
    r"gradient of params has shape \(6, 4\)": scipy.sparse.csr_array((6, 4)),
    "must hold real numbers": scipy.sparse.csr_array(np.ones((5, 4), complex)),
}


@each_backend
@pytest.mark.parametrize("message", REFUSED)
def test_bad_input_is_refused_by_a_kept_plan_too(backend, message):
    opt = fastopt.Adam(normal((5, 4)), backend=backend)
    opt.step(Masked(np.ones(5, bool), normal((5, 4))))
    opt.step(Rows(np.arange(3), ONES, np.array([0, 2, 3])))
    before = bits(opt)
    with pytest.raises((ValueError, TypeError), match=message):
        opt.step(REFUSED[message])
    assert bits(opt) == before


@pytest.mark.parametrize("options", [{"state_dtype": "int8"}, {"ema_decay": 0.9}])
def test_a_mask_has_the_limits_of_rows(options):
    with pytest.raises(ValueError, match="cannot take Masked"):
        fastopt.Adam(normal(SHAPE), **options).step(masked(SHAPE, np.float32, 0)[0])


@each_backend
def test_sides_as_they_come(backend):
    def from_a_csr_matrix(shape, dtype, seed):
        """With int32 indices, float64 weights, and the offsets of a slice of its rows."""
        grad, plain = weighted_bags(shape, dtype, seed)
        indices, weights = np.pad(grad.indices, 2, constant_values=-1), np.pad(grad.weights, 2)
        offsets = (grad.offsets + 2).astype(np.int32)
        return Rows(indices.astype(np.int32), grad.values, offsets, weights.astype(float)), plain

    def from_torch(shape, dtype, seed):
        grad, plain = weighted_bags(shape, dtype, seed)
        arrays = grad.indices, grad.values, grad.offsets, grad.weights
        return Rows(*map(torch.from_numpy, arrays)), plain

    def strided_mask(shape, dtype, seed):
        grad, plain = masked(shape, dtype, seed)
        return Masked(
            torch.from_numpy(grad.mask.repeat(2))[::2], np.asfortranarray(grad.grad)
        ), plain

    compare(backend, [from_a_csr_matrix, from_torch, strided_mask] * 2)


@each_backend
@pytest.mark.parametrize("kind", ["csr", "csc", "coo", "lil", "dok", "bsr", "dia"])
@pytest.mark.parametrize("suffix", ["array", "matrix"])
def test_scipy_gives_the_rows_that_have_entries(backend, kind, suffix):
    def form(shape, dtype, seed):
        dense = whole_numbers(shape, dtype, seed) * (normal(shape[0], seed=seed) > 0.5)[:, None]
        matrix = getattr(scipy.sparse, f"{kind}_{suffix}")(dense)
        rows = np.unique(matrix.tocoo().row)
        return matrix, Rows(rows, dense[rows])

    compare(backend, [form] * 2, rules.AdamW(), shape=(11, 7))


def test_scipy_with_duplicates_stored_zeros_and_other_axes():
    weights = [np.ones((4, 2)), np.ones(4), np.ones((4, 2, 2)), np.ones((4, 2))]
    grads = [
        scipy.sparse.coo_array(([1, 2, 0], ([3, 3, 1], [0, 0, 1])), (4, 2)),
        scipy.sparse.csr_array(np.array([0, 2.0, 0, 0])),
        scipy.sparse.coo_array(
            np.arange(16.0).reshape(4, 2, 2) * (np.arange(4) == 2)[:, None, None]
        ),
        scipy.sparse.csr_array((4, 2)),
    ]
    fastopt.SGD(weights, lr=1.0, weight_decay=0.5).step(grads)
    assert weights[0].tolist() == [[1, 1], [0.5, 0.5], [1, 1], [-2.5, 0.5]]
    assert weights[1].tolist() == [1, -1.5, 1, 1]
    assert weights[2][:, 1, 0].tolist() == [1, 1, -9.5, 1]
    assert (weights[3] == 1).all()
    with pytest.raises(TypeError, match="zero_grads"):
        fastopt.SGD(weights).step(grads, zero_grads=True)


def test_scipy_stays_optional():
    code = "import sys, numpy, fastopt; fastopt.SGD(numpy.ones(2)).step(fastopt.Rows([0], [1]))"
    subprocess.run([sys.executable, "-c", f"{code}; assert 'scipy' not in sys.modules"], check=True)


@each("form", {**FORMS, "scipy": None})
@pytest.mark.parametrize("chunk_size", [None, 3])
def test_fit_and_buckets(form, chunk_size):
    def pair(seed):
        grad, rows = (form or masked)(SHAPE, np.float32, int(seed))
        return grad if form else scipy.sparse.csr_array(np.nan_to_num(grad.grad)), rows

    def train(choice):
        opt = fastopt.Adam({"a": normal(SHAPE), "b": normal(3)})

        def loss_and_grads(seeds):
            return 0.0, {"a": pair(seeds[0])[choice], "b": None}

        fastopt.fit(opt, loss_and_grads, np.arange(8), epochs=2, chunk_size=chunk_size)
        for seed in range(2):
            with opt.begin_step() as step:
                step.update({"a": pair(seed)[choice]})
        return opt.params["a"]

    np.testing.assert_allclose(train(0), train(1), atol=1e-6)
