"""The checks catch wrong kernels, and never raise a false alarm."""

import contextlib
import random
import sys
from dataclasses import replace
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from table import BACKENDS, FORMATS, KERNEL_BACKENDS, VARIANTS, each, normal

import fastopt
from fastopt import VerificationError, backends
from fastopt.backends import blas, c, pool
from fastopt.backends.spans import Group


def wrong_constant(span, step):
    step(replace(span, group=Group(replace(span.group.rule, betas=(0.9, 0.99)))))


def skipped_tail(span, step):
    last = span.weights[-1]
    step(span)
    span.weights[-1] = last


def stray_nan(span, step):
    step(span)
    span.weights[::100] = np.nan


def wrong_state_right_weights(span, step):
    step(span)
    span.state["exp_avg_sq"] *= np.float32(1.001)


def miscounted(span, step):
    step(span)
    span.clock["step"] += 1


FAULTS = {
    "constant": (wrong_constant, "exp_avg_sq at index"),
    "tail": (skipped_tail, r"weights at index \d+"),
    "NaN": (stray_nan, r"weights at index \d+ is nan"),
    "state": (wrong_state_right_weights, "exp_avg_sq at index"),
    "count": (miscounted, "the step count"),
}


@pytest.fixture
def break_kernel(monkeypatch):
    """Makes the C backend run under `fault` on spans of at least `size` elements."""

    def install(fault, size=0):
        class Plan(backends.plan.Plan):
            def __init__(self, spans, counter):
                self.spans, self.counter = spans, counter

            def run(self, span):
                plan = c.Plan([span], self.counter)
                plan.configure(self.extras)
                self.outcome = plan.step()

            def step(self):
                for span in self.spans:
                    fault(span, self.run) if span.weights.size >= size else self.run(span)
                return self.outcome

            squared_norm = None

        monkeypatch.setattr(backends, "load", lambda name: SimpleNamespace(Plan=Plan, describe=str))

    return install


@each("fault", FAULTS)
def test_the_probe_catches_a_wrong_kernel_before_it_touches_the_weights(fault, break_kernel):
    break_kernel(fault[0])
    weights = normal(50)
    opt = fastopt.Adam(weights, backend="c")
    for _ in range(2):
        with pytest.raises(
            VerificationError, match=rf"Adam on the c backend .*{fault[1]}.* reference gives"
        ):
            opt.step(normal(50, seed=1))
    assert weights.tolist() == normal(50).tolist()


@pytest.mark.parametrize("check", ["sample", "full"])
@each("fault", FAULTS)
def test_real_steps_catch_a_kernel_that_is_wrong_only_on_large_arrays(fault, check, break_kernel):
    break_kernel(fault[0], size=5000)
    assert fastopt.Adam(normal(5001), backend="c").step(normal(5001, seed=1)).step == 1
    with pytest.raises(VerificationError, match="wrong for params"):
        fastopt.Adam(normal(5001), backend="c", check=check).step(normal(5001, seed=1))


@pytest.mark.parametrize("backend", KERNEL_BACKENDS)
@pytest.mark.parametrize("form", ["dense", "clipped", "rows", "rowwise"])
def test_the_probe_catches_threads_that_lose_their_work(form, backend, many_threads, monkeypatch):
    idle = c.ffi.callback("fastopt_parallel_for", lambda context, work, job, count: None)
    monkeypatch.setattr(pool, "parallel_for", lambda openmp: (idle, c.ffi.NULL))
    monkeypatch.setattr(pool, "addresses", pool.addresses.__wrapped__)
    monkeypatch.setattr(sys.modules["fastopt.dispatch.verify.probe"], "_passed", set())

    def step(rows):
        weights, grad = normal((rows, 100)), normal((rows, 100), seed=1)
        options = {"rowwise": form == "rowwise", "max_grad_norm": 1 if form == "clipped" else None}
        opt = fastopt.Adagrad(weights, backend=backend, **options)
        return opt.step(fastopt.Rows(np.arange(rows), grad) if form == "rows" else grad)

    assert step(10).step == 1  # which uses no thread
    with pytest.raises(VerificationError, match="wrong for the probe"):
        step(1000)


@pytest.mark.parametrize("backend", KERNEL_BACKENDS)
def test_the_probe_catches_a_wrong_blas(backend, monkeypatch):
    idle = c.ffi.callback("fastopt_multiply", lambda product: None)
    monkeypatch.setattr(blas, "MULTIPLY", int(c.ffi.cast("uintptr_t", idle)))
    monkeypatch.setattr(sys.modules["fastopt.dispatch.verify.probe"], "_passed", set())
    opt = fastopt.SGD(normal((6, 7)), backend=backend)
    assert opt.step(fastopt.Outer(normal((2, 6)), normal((2, 7)))).step == 1
    with pytest.raises(VerificationError, match="wrong for the probe"):
        opt.step(fastopt.Outer(normal((blas.LARGE_BATCH, 6)), normal((blas.LARGE_BATCH, 7))))


def test_the_probe_accepts_copies_that_differ_by_rounding(monkeypatch):
    class Plan(c.Plan):
        def __init__(self, spans, counter):
            super().__init__(spans, counter)
            self.last = spans[-1].weights

        def step(self):
            outcome = super().step()
            self.last[:1] = np.nextafter(self.last[:1], 9)
            return outcome

    monkeypatch.setattr(backends, "load", lambda name: SimpleNamespace(Plan=Plan, describe=str))
    opt = fastopt.Adafactor(normal((5, 6)), backend="c")
    assert opt.step(normal((5, 6), seed=1)).step == 1


@pytest.mark.parametrize("spoiled", range(1, 7))
def test_the_probe_catches_a_kernel_that_is_wrong_only_in_later_tasks(spoiled, monkeypatch):
    class Plan(c.Plan):
        def __init__(self, spans, counter):
            super().__init__(spans, counter)
            self.spans = spans

        def step(self):
            assert sum(span.weights.size for span in self.spans) >= 4 * 8192  # four tasks
            first_of_a_task = self.spans[spoiled].weights[2048]
            outcome = super().step()
            self.spans[spoiled].weights[2048] = first_of_a_task
            return outcome

    monkeypatch.setattr(backends, "load", lambda name: SimpleNamespace(Plan=Plan, describe=str))
    with pytest.raises(VerificationError, match="the probe: weights at index 2048 "):
        fastopt.Adam(normal(50), backend="c").step(normal(50))


def test_off_checks_nothing(break_kernel):
    break_kernel(skipped_tail)
    assert fastopt.Adam(normal(50), backend="c", check="off").step(normal(50)).step == 1


def test_full_names_the_one_wrong_element(break_kernel):
    def nudge(span, step):
        step(span)
        span.weights[31_234] *= np.float32(1.00001)

    break_kernel(nudge, size=5000)
    with pytest.raises(VerificationError, match="weights at index 31234 "):
        fastopt.Adam(normal(40_000), backend="c", check="full").step(normal(40_000, seed=1))


@pytest.mark.parametrize("storage", ["bfloat16", "int8-state", "compact"])
def test_narrow_storage_is_checked_too(storage, break_kernel):
    def spoil(span, step):
        step(span)
        name = "low_bits" if "low_bits" in span.state else "exp_avg"
        span.state[name][40] ^= 64

    break_kernel(spoil)
    weight_dtype, grad_dtype, options = FORMATS[storage]
    with pytest.raises(VerificationError, match="at index 40 "):
        fastopt.Adam(normal(50, weight_dtype), backend="c", **options).step(normal(50, grad_dtype))


def test_lion_may_flip_a_sign_within_rounding_of_zero():
    weights, rule = normal(100_000), fastopt.rules.Lion()
    grad = normal(100_000, seed=1)
    state = {"exp_avg": grad / np.float32(-9)}
    assert fastopt.update(rule, weights, grad, state, step=2, check="full").step == 2


@pytest.mark.parametrize("backend", KERNEL_BACKENDS)
def test_narrow_gradients_of_float64_weights_raise_no_false_alarm(backend):
    opt = fastopt.Adam(np.ones((2, 1)), max_grad_norm=1, backend=backend, check="full")
    opt.step(np.float32([[1e-40], [1]]))
    cancelling = np.float32([[1e4], [1e-3], [-1e4]])
    assert opt.step(fastopt.Rows([1, 1, 1], cancelling)).step == 2


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("options", [{}, {"max_grad_norm": 1}, {"max_grad_value": 1}])
@pytest.mark.parametrize(
    ("dtype", "values"),
    [
        (np.float32, np.float32([3e38, 3e38])),
        (np.float64, np.float32([3e38, 3e38])),
        (np.float64, np.float64([1e308, 1e308])),
    ],
)
def test_duplicate_rows_that_overflow_are_skipped(dtype, values, options, backend):
    weights = np.ones((2, 1), dtype)
    opt = fastopt.Adam(weights, on_nonfinite="skip", backend=backend, check="full", **options)
    assert opt.step(fastopt.Rows([0, 0], values[:, None])).skipped
    assert (weights == 1).all()


@pytest.mark.parametrize("backend", BACKENDS)
def test_squares_that_overflow_only_in_their_total_still_give_a_norm(backend):
    grad = np.zeros(5000)
    grad[::2048] = 1e154
    opt = fastopt.SGD(np.zeros(5000), max_grad_norm=1, backend=backend, check="full")
    assert opt.step(grad).grad_norm == pytest.approx(3**0.5 * 1e154)


@pytest.mark.parametrize("backend", KERNEL_BACKENDS)
@pytest.mark.parametrize("seed", range(3))
def test_values_at_the_ends_of_the_range_raise_no_false_alarm(seed, backend):
    rng = random.Random(seed)

    def extremes(shape, dtype):
        limits = ml_dtypes.finfo(dtype)
        top, tiny = float(limits.max), float(limits.tiny)
        sizes = [0, 1, 1, tiny, tiny / 4, tiny**0.5, top**0.5, top / 4, top / 2, top * 0.9, top]
        sizes = rng.sample(sizes, 2)
        values = [rng.choice(sizes) * rng.choice([1, 1, -1, 0.7]) for _ in range(np.prod(shape))]
        return np.reshape(values, shape).astype(dtype)

    # Each form costs Numba a compilation.
    for _ in range(40 if backend == "c" else 2):
        rule = rng.choice(list(VARIANTS.values()))
        weight_dtype, grad_dtype, storage = rng.choice(list(FORMATS.values()))
        is_sparse = storage.get("state_dtype") != "int8" and rng.random() < 0.6
        is_sparse &= not rule.needs_dense
        options = {
            "max_grad_norm": rng.choice([None, 1, 1e30]),
            "max_grad_value": rng.choice([None, 1]),
            "ema_decay": None if is_sparse else rng.choice([None, 0, 0.5, 0.999, 1]),
            "on_nonfinite": rng.choice(["raise", "skip"]),
        }
        scales = rng.choice([[None], [1e-3, 65536]])
        for _ in range(10):
            weights = extremes((2, 2), weight_dtype)
            opt = fastopt.Optimizer(
                weights, rule, backend=backend, check="full", **storage, **options
            )
            for _ in range(3):
                grad = extremes((3 if is_sparse else 2, 2), grad_dtype)
                rows = rng.choice([[0, 0, 0], [1, 0, 1]])
                with contextlib.suppress(fastopt.NonFiniteGradientError):
                    grad = fastopt.Rows(rows, grad) if is_sparse else grad
                    opt.step(grad, grad_scale=rng.choice(scales))


def maybe(values):
    return st.none() | st.sampled_from(values)


@pytest.mark.parametrize("backend", KERNEL_BACKENDS)
@settings(max_examples=150)
@given(
    rule=st.sampled_from(list(VARIANTS.values())),
    storage=st.sampled_from(list(FORMATS.values())),
    shape=st.lists(st.integers(0, 20), max_size=3).map(tuple),
    transposed=st.booleans(),
    decades=st.sampled_from([(-1, 1), (-6, 0), (-25, -15), (-45, -35), (10, 25), (-45, 38)]),
    lr=st.sampled_from([0.0, 1e-8, 1e-3, 1.0, 100.0]),
    options=st.fixed_dictionaries(
        {
            "max_grad_norm": maybe([1e-3, 10]),
            "max_grad_value": maybe([1e-3, 1]),
            "ema_decay": maybe([0, 0.999]),
        }
    ),
    grad_scale=maybe([0.3, 65536]),
    seed=st.integers(0, 99),
)
def test_a_right_kernel_raises_no_false_alarm(
    backend, rule, storage, shape, transposed, decades, lr, options, grad_scale, seed
):
    rng = np.random.default_rng(seed)

    def sample(dtype, decades):
        values = (
            rng.standard_normal(shape)
            * 10 ** rng.uniform(*decades, shape)
            * (rng.random(shape) < 0.9)
        )
        with np.errstate(over="ignore"):
            array = np.asarray(values).astype(dtype)
        return array.T if transposed else array

    weights = sample(storage[0], (-8, 2))
    opt = fastopt.Optimizer(
        weights, replace(rule, lr=lr), backend=backend, check="full", **storage[2], **options
    )
    for _ in range(3):
        try:
            opt.step(sample(storage[1], decades), grad_scale=grad_scale)
        except fastopt.NonFiniteGradientError:
            assert decades[1] > 2
    assert np.isfinite(opt.read_master()).all()
