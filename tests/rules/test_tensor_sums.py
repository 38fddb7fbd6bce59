"""Rules whose step depends on sums over a whole tensor."""

import tracemalloc

import numpy as np
import pytest
from table import (
    FORMATS,
    PLAIN,
    bfloat16,
    bits,
    each,
    each_backend,
    each_kernel_backend,
    normal,
    train,
)

import fastopt
from fastopt import NonFiniteGradientError, VerificationError, backends, jit, rules
from fastopt.backends import sums

SUMMING = {name: rule for name, rule in PLAIN.items() if rule.sums_tensor}
each_rule = each("rule", SUMMING)
SHAPES = [(), (1,), (1, 1), (1, 300), (300, 1), (0,), (0, 3), (3, 0), (0, 2, 3), (4, 5, 3, 3)]
SHAPES += [(2, 65, 131), (8192,), (8193,)]


@each_backend
@each_rule
def test_any_shape_takes_every_extra(rule, backend):
    weights = [normal(shape, seed=i) for i, shape in enumerate(SHAPES)]
    weights += [np.zeros((3, 4), np.float32), normal((9, 7)).T, normal((8, 10))[::2, 1::3]]
    rule = rule.edited(weight_decay=0.1, decoupled_weight_decay=not rule.decoupled_weight_decay)
    extras = {"max_grad_norm": 20, "max_grad_value": 0.2, "ema_decay": 0.9}
    opt = fastopt.Optimizer(weights, rule, backend=backend, check="full", **extras)
    for step in range(3):
        grads, copies = ([normal(x.shape, seed=step + i) for x in weights] for i in (7, 8))
        grads[step + 2][...] = 0
        assert not opt.step(grads, grad_scale=2, zero_grads=True, copy_to=copies).skipped
        assert all(np.array_equal(*pair) for pair in zip(copies, weights, strict=True))
        assert not any(grad.any() for grad in grads)


@each_backend
@each_rule
@pytest.mark.parametrize("shape", [(70, 131), (9170,)])
@pytest.mark.parametrize("bad", [np.nan, -np.inf, 1e25])
def test_a_bad_gradient_holds_its_whole_tensor_and_no_other(rule, shape, bad, backend):
    opt, clean = (
        fastopt.Optimizer({x: normal(shape) for x in "abc"}, rule, backend=backend, check="full")
        for _ in range(2)
    )
    grads = {x: normal(shape, seed=1) for x in "abc"}
    for own in (opt, clean):
        own.step(grads)
    clean.step({**grads, "b": None})
    grads["b"].flat[9000] = bad
    with pytest.raises(NonFiniteGradientError, match=r"params\['b'\]") as caught:
        opt.step(grads)
    assert caught.value.applied
    weights, state, steps = bits(clean)
    assert bits(opt) == (weights, {**state, ("b", "step"): 2}, steps)


@each_backend
@each_rule
def test_a_skipped_step_moves_no_statistic(rule, backend):
    opt = train(rule, FORMATS["float32"], (3, 5), backend=backend, on_nonfinite="skip")
    before = bits(opt)
    assert opt.step(np.full((3, 5), np.inf, np.float32)).skipped
    assert bits(opt) == before


@each_kernel_backend
@each_rule
def test_a_tensors_bits_depend_on_neither_threads_nor_neighbours(rule, backend, many_threads):
    def run(shapes, threads):
        weights = [normal(shape, np.float64) for shape in shapes]
        opt = fastopt.Optimizer(weights, rule, backend=backend, threads=threads)
        for step in range(2):
            opt.step([normal(shape, np.float64, step + 1) for shape in shapes])
        return weights[-1].tobytes()

    assert run([(515, 301)], 1) == run([(40_001,), (7, 9), (515, 301)], 3)


@each_kernel_backend
@each_rule
def test_there_is_no_temporary_of_the_tensors_size(rule, backend):
    weights, grad = normal((1024, 1024)), normal((1024, 1024), seed=1)
    train(rule, FORMATS["float32"], (2, 2), backend=backend, check="off")  # which compiles
    opt = fastopt.Optimizer(weights, rule, backend=backend, check="off")
    tracemalloc.start()
    opt.step(grad)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < weights.nbytes / 20


@each_backend
@pytest.mark.parametrize("size", [1e-27, 1e18])
def test_float32_norms_neither_underflow_nor_overflow(size, backend):
    weights, grad = np.full(4000, 2, np.float32), np.full(4000, size, np.float32)
    fastopt.LARS(weights, trust_coefficient=0.25, eps=0, backend=backend).step(grad)
    assert weights == pytest.approx(1.5)


@each_backend
@each_rule
def test_shards_that_add_their_sums_step_as_the_whole_does(rule, backend):
    whole, cuts = normal((90, 7), np.float64), [slice(0, 70), slice(70, 90), slice(90, 90)]
    parts = [whole[cut].copy() for cut in cuts]
    opt, sharded = (
        fastopt.Optimizer(x, rule, backend=backend, check="full") for x in (whole, parts)
    )

    def combine(phase, each_sums):
        if phase == sums.SUM_TENSORS or rule.name == "Adafactor":
            at = (
                slice(sums.ROWS)
                if phase == sums.SUM_TENSORS
                else slice(sums.ROWS, sums.COLUMNS + 7)
            )
            total = sum(own[at] for own in each_sums)
            for own in each_sums:
                own[at] = total

    sharded.engine.dispatcher.combine = combine
    for step in range(3):
        grad = normal(whole.shape, np.float64, step + 1)
        opt.step(grad)
        assert sharded.step([grad[cut] for cut in cuts]).step == step + 1
    np.testing.assert_allclose(np.concatenate(parts), whole, rtol=1e-13)


@pytest.mark.parametrize(
    ("phase", "place", "complaint"),
    [(sums.SUM_COLUMNS, sums.COLUMNS + 2, "col_var at index 2"), (sums.SUM_TENSORS, 2, "a norm")],
)
def test_a_wrong_sum_is_caught(phase, place, complaint, monkeypatch):
    class Plan(backends.load("c").Plan):
        def configure(self, extras):
            self.extras = extras

        def step(self):
            for now in (sums.SUM_COLUMNS, sums.SUM_TENSORS, sums.UPDATE):
                super().configure(self.extras._replace(phase=now))
                outcome = super().step()
                for own in self.sums:
                    own[place] *= 1.01 if now == phase else 1
            return outcome

    monkeypatch.setattr(backends.load("c"), "Plan", Plan)
    weights = normal((4, 5))
    with pytest.raises(VerificationError, match=f"Adafactor .* the probe: {complaint}"):
        fastopt.Optimizer(weights, rules.Adafactor(), backend="c").step(normal((4, 5), seed=1))
    assert np.array_equal(weights, normal((4, 5)))


def test_compiled_code_takes_the_same_steps():
    weights, grad = normal((70, 9)), normal((70, 9), seed=1)
    lent, plain = (fastopt.Adafactor(weights.copy(), backend="numba") for _ in range(2))
    with jit.lend(lent) as loan:
        jit.step(loan, grad)
        with pytest.raises(ValueError, match="cannot be Rows"):
            jit.step(loan, jit.Rows(np.zeros(1, np.int64), grad[:1]))
    plain.step(grad)
    assert bits(lent) == bits(plain)


@each_kernel_backend
def test_long_float64_rows_raise_no_false_alarm(backend):
    storage = np.float64, bfloat16, {}
    assert train(rules.Adafactor(), storage, (3, 9001), backend=backend, check="full").steps_taken


@each_kernel_backend
@each_rule
def test_equal_values_in_another_type_give_the_same_bits(rule, backend):
    def run(weight_dtype, grad_dtype):
        weights = [normal(shape, bfloat16).astype(weight_dtype) for shape in ((9, 1500), (500, 7))]
        opt = fastopt.Optimizer(weights, rule, backend=backend)
        for step in range(4):
            opt.step([normal(x.shape, seed=step + 1).astype(grad_dtype) for x in weights])
        return [x.tobytes() for x in opt.read_master()]

    assert run(np.float32, np.float32) == run(bfloat16, np.float64)


@each_kernel_backend
def test_a_tensor_whose_gradient_has_stopped_is_no_bad_gradient(backend):
    """Its first moment fades through the smallest floats, while its second still lasts."""
    weights = np.full(50, 1e4, np.float32)
    opt = fastopt.LAMB(weights, lr=0.01, betas=(0.1, 0.999), backend=backend, check="full")
    for step in range(50):
        opt.step(np.full(50, 1e3 * (step == 0), np.float32))
    assert ((weights > 5e3) & (weights < 1e4)).all()
