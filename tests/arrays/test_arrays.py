"""Arrays as callers really bring them."""

import array
import gc
import weakref

import numpy as np
import pytest
import torch
from table import FORMATS, PLAIN, bfloat16, bits, each, each_backend, each_kernel_backend, normal

import fastopt

SHAPE = (3, 4, 5, 6)


def misaligned(x):
    moved = np.zeros(x.nbytes + 1, np.uint8)[1:].view(x.dtype).reshape(x.shape)
    moved[...] = x
    return moved


LAYOUTS = {
    "C": np.copy,
    "Fortran": np.asfortranarray,
    "channels-last": lambda x: x.transpose(0, 2, 3, 1).copy().transpose(0, 3, 1, 2),
    "sliced": lambda x: np.repeat(x, 2, axis=2)[:, :, ::2],
    "reversed": lambda x: x[::-1].copy()[::-1],
    "misaligned": misaligned,
}


@each_kernel_backend
@each("storage", FORMATS)
def test_every_length_and_start_is_right_and_stays_inside(storage, backend):
    weight_dtype, grad_dtype, options = storage
    buffer = normal((131, 160), weight_dtype)
    outside = np.ones(buffer.shape, bool)
    for n in range(131):
        outside[n, n % 17 : n % 17 + n] = False
    before = buffer.copy()
    weights = [buffer[n, n % 17 :][:n] for n in range(131)]
    opt = fastopt.AdamW(weights, lr=0.1, backend=backend, check="full", **options)
    opt.step([normal(n + 3, grad_dtype, n)[n % 3 :][:n] for n in range(131)])
    assert (buffer == before)[outside].all()
    assert (buffer != before)[~outside].all()


@each_backend
@each("weight_layout", LAYOUTS)
@each("grad_layout", LAYOUTS)
def test_any_layout_gives_the_tidy_result(weight_layout, grad_layout, backend):
    tidy, weights = normal(SHAPE), weight_layout(normal(SHAPE))
    opts = [fastopt.AdaDec(w, window=3, backend=backend) for w in (tidy, weights)]
    copy = grad_layout(np.zeros(SHAPE))
    for seed in (1, 2, 3):
        grad = grad_layout(normal(SHAPE, seed=seed))
        opts[0].step(grad.copy())
        opts[1].step(grad, zero_grads=True, copy_to=copy)
        assert not grad.any()
    assert bits(opts[0]) == bits(opts[1])
    np.testing.assert_allclose(copy, tidy, rtol=1e-6)


@each_backend
def test_a_gradient_may_change_its_form_between_steps(backend):
    grad = np.tile(np.float32([1, 2, 3]), (3, 1))
    forms = [
        grad,
        grad.T.copy().T,
        np.broadcast_to(grad[0], (3, 3)),
        grad.astype(bfloat16),
        grad.astype(">f4"),
        grad.astype(int),
        grad.tolist(),
        torch.tensor(grad),
        memoryview(grad),
        grad.view(np.memmap),
        grad,
    ]
    weights = np.zeros((3, 3), np.float32)
    opt = fastopt.SGD(weights, lr=1, backend=backend)
    for step, form in enumerate(forms, 1):
        opt.step(form)
        assert weights.tolist() == (-step * grad).tolist()


def test_arrays_dense_in_the_same_order_are_not_copied(monkeypatch):
    weights, grad = (LAYOUTS["channels-last"](normal(SHAPE)) for _ in range(2))
    opt = fastopt.Adam(weights, check="off")
    monkeypatch.delattr("fastopt.arrays.memory.HostMemory.put")
    assert opt.step(grad).step == 1


@each_kernel_backend
def test_calls_that_take_turns_are_validated_once_each(backend, monkeypatch):
    weights = [np.zeros((2, 2), np.float32) for _ in range(3)]
    opt, grad = fastopt.SGD(weights, lr=1, backend=backend), np.float32([[1, 2], [3, 4]])
    calls = [
        [grad.astype(bfloat16), None, None],
        [None, np.asfortranarray(grad, np.float64), None],
        [None, None, fastopt.Rows(np.arange(2), grad)],
    ]
    for _ in range(3):
        for grads in calls:
            opt.step(grads)
        monkeypatch.setattr("fastopt.dispatch.dispatcher.ValidatedCall", None)
    assert [w.tolist() for w in weights] == [(-3 * grad).tolist()] * 3


class OnlyCopies:
    def __array__(self, dtype=None, copy=None):
        return np.ones(100_000, np.float32)


def test_an_object_that_only_gives_copies_is_a_gradient_but_no_weight():
    weights = np.zeros(100_000, np.float32)
    opt = fastopt.SGD(weights, lr=1)
    for _ in range(3):
        opt.step(OnlyCopies())
    assert (weights == -3).all()
    with pytest.raises(TypeError, match="updated in place"):
        fastopt.SGD(OnlyCopies())


class OnlyDLPack:
    def __init__(self, values):
        self.values = np.float32(values)
        self.__dlpack__, self.__dlpack_device__ = (
            self.values.__dlpack__,
            self.values.__dlpack_device__,
        )

    def __getattr__(self, name):
        if name == "tolist":
            return self.values.tolist
        raise AttributeError(name)


@pytest.mark.parametrize(
    "make",
    [
        lambda x: array.array("f", x),
        lambda x: memoryview(array.array("d", x)),
        lambda x: torch.tensor(x, dtype=torch.bfloat16),
        lambda x: torch.nn.Parameter(torch.tensor(x)),
        OnlyDLPack,
    ],
)
def test_other_libraries_arrays_are_updated_in_place(make):
    weights = make([1.0, 2.0])
    opt = fastopt.SGD(weights, lr=0.5)
    for _ in range(2):
        opt.step(make([1.0, 1.0]))
    assert weights.tolist() == [0, 1]


@each_kernel_backend
class TestStalePointers:
    def test_a_dropped_array_is_kept_alive(self, backend):
        opt = fastopt.SGD([np.ones(100_000, np.float32)], lr=1, backend=backend)
        gc.collect()
        opt.step([np.ones(100_000, np.float32)])
        assert not opt.params[0].any()

    def test_a_resized_array_is_refused_and_a_moved_one_followed(self, backend):
        weights, grad = np.ones(8, np.float32), np.ones(8, np.float32)
        opt = fastopt.SGD(weights, lr=1, backend=backend)
        opt.step(grad)
        weights.resize(1_000_000, refcheck=False)
        with pytest.raises(ValueError, match=r"is now float32 of shape \(1000000,\)"):
            opt.step(grad)
        weights.resize(8, refcheck=False)
        opt.step(grad)
        assert weights.tolist() == [-1] * 8

    def test_a_rebound_tensor_is_followed(self, backend):
        tensor = torch.zeros(4)
        opt = fastopt.SGD(tensor, lr=1, backend=backend)
        opt.step(torch.ones(4))
        tensor.data = torch.full((4,), 5.0)
        opt.step(torch.ones(4))
        assert tensor.tolist() == [4] * 4

    def test_an_array_made_read_only_is_refused(self, backend):
        opt = fastopt.SGD(normal(4), backend=backend)
        opt.step(normal(4))
        opt.params.flags.writeable = False
        with pytest.raises(ValueError, match="params is read-only"):
            opt.step(normal(4))

    def test_no_gradient_or_state_is_kept_alive(self, backend):
        weights, grad = normal(4), normal(4)
        opt, state = fastopt.Adam(normal(4), backend=backend), PLAIN["Adam"].init(weights)
        opt.step(grad)
        fastopt.update(PLAIN["Adam"], weights, grad, state, step=1, backend=backend)
        fastopt.squared_norm(grad, backend=backend)
        references = [weakref.ref(x) for x in (weights, grad, *state.values())]
        del weights, grad, state
        assert [reference() for reference in references] == [None] * 4


@each_backend
class TestSharedMemory:
    def test_tied_weights_are_refused(self, backend):
        weights = normal((4, 4))
        with pytest.raises(ValueError, match=r"params\['a'\] and params\['b'\] share memory"):
            fastopt.SGD({"a": weights, "b": weights[1:].T}, backend=backend)

    def test_weights_that_repeat_an_element_are_refused(self, backend):
        weights = np.lib.stride_tricks.as_strided(normal(8), (3, 3), (4, 4))
        with pytest.raises(ValueError, match="among its own elements"):
            fastopt.SGD(weights, backend=backend)

    def test_interleaved_weights_and_one_gradient_for_both_are_fine(self, backend):
        buffer, grad = np.zeros(8, np.float32), np.ones(4, np.float32)
        fastopt.SGD([buffer[::2], buffer[1::2]], lr=1, backend=backend).step([grad, grad])
        assert buffer.tolist() == [-1] * 8

    @pytest.mark.parametrize(
        ("spoil", "message"),
        [
            (
                lambda opt, call: call["grads"].__setitem__(0, opt.params[1]),
                r"params\[1\] and the gradient of params\[0\]",
            ),
            (
                lambda opt, call: call["grads"].__setitem__(0, call["grads"][1]),
                "gradient of .* and the gradient of",
            ),
            (
                lambda opt, call: call["copy_to"].__setitem__(1, opt.params[0]),
                r"params\[0\] and copy_to",
            ),
            (lambda opt, call: call["copy_to"].__setitem__(1, opt.ema[0]), "copy_to .* and ema of"),
            (
                lambda opt, call: call["grads"][1].setflags(write=False),
                r"gradient of params\[1\] is read-only",
            ),
        ],
    )
    def test_is_refused_even_after_good_steps(self, spoil, message, backend):
        opt = fastopt.SGD([normal(4), normal(4)], ema_decay=0.5, backend=backend)
        call = {
            "grads": [normal(4), normal(4)],
            "copy_to": [normal(4), normal(4)],
            "zero_grads": True,
        }
        for _ in range(2):
            opt.step(**call)
        before = bits(opt)
        spoil(opt, call)
        with pytest.raises(ValueError, match=message):
            opt.step(**call)
        assert bits(opt) == before

    def test_weights_as_their_own_gradient_are_refused(self, backend):
        opt = fastopt.SGD(normal(4), backend=backend)
        for _ in range(2):
            opt.step(normal(4))
        with pytest.raises(ValueError, match="share memory"):
            opt.step(opt.params)


@pytest.mark.slow
@each_kernel_backend
def test_more_than_2_to_the_31_elements(backend):
    size = 2**31 + 17
    weights, grad = np.zeros(size, np.float16), np.zeros(size, np.float16)
    grad[[0, -1]] = 3, 4
    opt = fastopt.SGD(weights, lr=1, master_weights=False, max_grad_norm=9, backend=backend)
    assert opt.step(grad).grad_norm == 5
    assert weights[[0, 1, -2, -1]].tolist() == [-3, 0, 0, -4]
