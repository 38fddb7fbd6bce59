"""Steps on awkward arrays, or with no glue, are validated once and give the plain result."""

import weakref
from collections import OrderedDict

import numpy as np
import pytest
import torch
from table import bfloat16, each_kernel_backend, normal

import fastopt
from fastopt import Masked, Outer, Rows, rules
from fastopt.backends import table
from fastopt.dispatch import dispatcher
from fastopt.system import extension

SHAPE = (6, 10)


@pytest.fixture(params=["glue", "no glue"])
def validations(request, monkeypatch):
    """A list that grows by one with each call that is validated in full."""
    if request.param == "no glue":
        monkeypatch.setattr(table, "glue", None)
    calls, validate = [], dispatcher.ValidatedCall
    monkeypatch.setattr(dispatcher, "ValidatedCall", lambda *x: calls.append(1) or validate(*x))
    return calls


def sliced(array):
    wide = np.full((*array.shape[:-1], 2 * array.shape[-1]), 7, array.dtype)
    wide[..., ::2] = array
    return wide[..., ::2]


def unaligned(array):
    moved = np.zeros(array.nbytes + 1, np.uint8)[1:].view(array.dtype).reshape(array.shape)
    moved[...] = array
    return moved


def whole_numbers(seed, shape=SHAPE):
    return np.round(9 * normal(shape, seed=seed)).astype(np.float64)


LAYOUTS = {"dense": np.copy, "sliced": sliced, "reversed": lambda x: x[::-1].copy()[::-1]}
GRADIENTS = {
    "dense": np.copy,
    "sliced": sliced,
    "list": np.ndarray.tolist,
    "integers": lambda x: x.astype(np.int16),
    "byte-swapped": lambda x: x.astype(">f8"),
}


@each_kernel_backend
@pytest.mark.parametrize("given", GRADIENTS.values(), ids=GRADIENTS)
@pytest.mark.parametrize("layout", [*LAYOUTS.values(), unaligned], ids=[*LAYOUTS, "unaligned"])
def test_it_is_validated_once_and_gives_the_plain_bits(layout, given, backend, validations):
    start = [whole_numbers(0), whole_numbers(1)]
    weights = [layout(start[0]), start[1].copy()]
    opt, plain = (fastopt.Adam(x, lr=0.1, backend=backend) for x in (weights, start))
    for step in range(4):
        grads = [whole_numbers(2 + step), whole_numbers(9 + step)]
        weights[0][0, 0] = start[0][0, 0] = step  # an edit between steps is seen
        opt.step([given(grads[0]), grads[1]])
        plain.step(grads)
    np.testing.assert_array_equal(weights, start)
    assert len(validations) == 2


def test_columns_of_one_matrix_with_copies_and_zeroed_gradients(validations):
    matrix, grads, copies = normal(SHAPE), normal(SHAPE, seed=1), np.zeros(SHAPE, np.float64)
    expected, opt = matrix.copy(), fastopt.SGD(list(matrix.T), lr=1.0)
    for step in range(3):
        grads[...] = step + 1
        expected -= grads
        opt.step(list(grads.T), zero_grads=True, copy_to=list(copies.T))
        assert (matrix == expected).all() and (copies == expected).all() and not grads.any()
    assert len(validations) == 1


def test_sliced_weights_in_update_and_in_torch(validations):
    rule, plain = rules.Adam(lr=0.1), normal(SHAPE)
    own, param = sliced(plain), torch.from_numpy(sliced(plain))
    state = {name: sliced(x) for name, x in rule.init(own).items()}
    opt, torch_opt = fastopt.Optimizer(plain, rule), fastopt.torch.Adam([param], lr=0.1)
    for step in range(1, 5):
        grad = normal(SHAPE, seed=step)
        param.grad, before = torch.from_numpy(grad), len(validations)
        opt.step(grad)
        fastopt.update(rule, own, grad, state, step=step)
        torch_opt.step()
        assert step <= 2 or len(validations) == before
    assert (own == plain).all() and (param.numpy() == plain).all()


def test_every_form_is_validated_once(validations):
    plain, grad = normal(SHAPE), normal(SHAPE, seed=1)
    weights = [plain.copy(), plain.copy(), sliced(plain)]
    opt, expected = fastopt.SGD(weights, lr=1.0), [plain.copy() for _ in weights]
    for count in range(1, 5):
        rows, picks = np.arange(count), np.eye(count, SHAPE[0], dtype=np.float32)
        mask = np.arange(SHAPE[0]) < count
        opt.step([Rows(rows, grad[:count]), Masked(mask, grad), Outer(picks, grad[:count])])
        for array in expected:
            array[:count] -= grad[:count]
    np.testing.assert_array_equal(weights, expected)
    assert len(validations) == 1


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
def test_a_kept_plan_still_refuses_what_validation_refuses(layout, validations):
    weights, grad = [layout(normal(SHAPE)), normal(SHAPE)], normal(SHAPE, seed=1)
    opt, copies = fastopt.SGD(weights, lr=1.0), [normal(SHAPE), normal(SHAPE)]
    for _ in range(2):
        opt.step([grad, grad], copy_to=copies)
    before = np.array(weights)
    with pytest.raises(ValueError, match="share memory"):
        opt.step([weights[1], grad], copy_to=copies)
    with pytest.raises(ValueError, match="share memory"):
        base = weights[0] if weights[0].base is None else weights[0].base
        opt.step([grad, grad], copy_to=[copies[0], base.reshape(-1)[: grad.size].reshape(SHAPE)])
    with pytest.raises(ValueError, match="shape"):
        opt.step([grad[:5], grad], copy_to=copies)
    weights[0].flags.writeable = False
    with pytest.raises(ValueError, match="read-only"):
        opt.step([grad, grad], copy_to=copies)
    np.testing.assert_array_equal(weights, before)


@each_kernel_backend
@pytest.mark.parametrize("layout", [np.asfortranarray, sliced])
@pytest.mark.parametrize(
    "rule, dtype, options",
    [
        (rules.Adam(), bfloat16, {"state_dtype": "bfloat16", "master_weights": False}),
        (rules.AdaDec(window=3), np.float32, {}),
    ],
)
def test_a_table_in_another_order_gets_the_plain_bits(rule, dtype, options, layout, backend):
    plain = normal(SHAPE).astype(dtype)
    weights, copy = layout(plain), layout(np.full(SHAPE, 5, np.float32))
    opt, other = (fastopt.Optimizer(x, rule, backend=backend, **options) for x in (weights, plain))
    for step, rows in enumerate([[4, 1, 4], [], [1, 2]]):
        grad = Rows(rows, normal((len(rows), SHAPE[1]), seed=step).astype(dtype))
        opt.step(grad, copy_to=copy)
        other.step(grad)
    assert (weights == plain).all() and (copy[[0, 3, 5]] == 5).all() and (copy[1] != 5).all()


def test_a_sparse_step_writes_back_only_its_own_rows_of_such_a_table(monkeypatch):
    weights = np.ones(SHAPE, np.float32, order="F")
    opt, write = fastopt.SGD(weights, lr=1.0), dispatcher.Dispatcher._write

    def write_after_another_worker(*arguments):
        weights[0] = 9
        return write(*arguments)

    monkeypatch.setattr(dispatcher.Dispatcher, "_write", write_after_another_worker)
    opt.step(Rows([2], np.ones((1, SHAPE[1]), np.float32)))
    assert weights[:, 0].tolist() == [9, 1, 0, 1, 1, 1]


def test_a_step_may_drop_a_copy_that_was_not_flat(validations):
    weights, copy = np.zeros(SHAPE), np.zeros(SHAPE, np.float16, order="F")
    opt = fastopt.SGD(weights, lr=1.0)
    for copy_to in (copy, None, copy, None):
        opt.step(np.ones(SHAPE), copy_to=copy_to)
    assert (weights == -4).all() and (copy == -3).all()


def test_transposed_tensors_as_gradients_are_validated_once(validations):
    weights = np.zeros(SHAPE, np.float32)
    opt, grads = fastopt.SGD(weights, lr=1.0), [torch.ones(SHAPE[::-1]).T for _ in range(3)]
    for grad in grads:
        opt.step(grad)
    assert (weights == -3).all() and len(validations) == 1


def test_with_no_glue_an_edit_to_any_kind_of_dict_is_seen():
    group = OrderedDict(lr=1.0)
    seen = [dict(group)]
    assert extension._same_items([group], seen)
    group["lr"] = 0.5
    assert not extension._same_items([group], seen)


@pytest.mark.parametrize("form", ["dense", "rows"])
def test_tensors_are_validated_once_and_give_the_bits_of_arrays(form, validations):
    results = []
    for wrap in (torch.from_numpy, np.asarray):
        weights = normal(SHAPE)
        opt = fastopt.Adam(wrap(weights))
        for step in range(3):
            grad = wrap(normal(SHAPE, seed=step))
            opt.step(Rows(wrap(np.array([step, 4])), grad[:2]) if form == "rows" else grad)
        results.append(weights)
    np.testing.assert_array_equal(*results)
    assert len(validations) == 2


class Tagged(torch.nn.Parameter):
    """A subclass, which gets no shared view."""


@pytest.mark.parametrize("kind", [torch.nn.Parameter, Tagged])
@pytest.mark.parametrize("layout", [np.copy, sliced])
def test_reused_views_follow_their_tensors_and_keep_none_alive(kind, layout, validations):
    homes = [layout(np.zeros(SHAPE, np.float32)) for _ in range(2)]
    param = kind(torch.from_numpy(homes[0]))
    opt = fastopt.torch.SGD([param], lr=1.0)
    for home in (0, 0, 0, 1, 1, 0):
        param.data, param.grad = torch.from_numpy(homes[home]), torch.ones(SHAPE)
        opt.step()
    assert (homes[0] == -4).all() and (homes[1] == -2).all()
    storages = [weakref.ref(x.untyped_storage()) for x in (param, param.grad)]
    param.grad, param.data = None, torch.zeros(SHAPE)
    assert [storage() for storage in storages] == [None, None]


@pytest.mark.parametrize("layout", [np.copy, sliced])
def test_a_reused_view_does_not_hide_a_freed_gradient(layout, validations):
    weights, grad = layout(np.zeros(SHAPE, np.float32)), torch.ones(SHAPE)
    opt = fastopt.SGD(weights, lr=1.0)
    for _ in range(3):
        opt.step(grad)
    grad.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="freed or shrunk"):
        opt.step(grad)
    assert (weights == -3).all()
