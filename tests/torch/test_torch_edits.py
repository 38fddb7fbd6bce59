"""fastopt.torch when weights, gradients and state change between steps."""

import gc
import weakref

import pytest
import torch
from table import each
from torch_cases import (
    assert_close,
    both,
    feed,
    parameters,
    run,
)

import fastopt
import fastopt.torch
from fastopt.torch import Adam, AdamW


def _replace_moment(opt, param):
    opt.state[param]["exp_avg"] = opt.state[param].pop("exp_avg") * 2


def _swap_data(opt, param):
    for tensor in opt.state[param].values():
        tensor.data = tensor.data + 1


def _prune(opt, param):
    param.data, param.grad = param.data[:2].clone(), None
    for key in ("exp_avg", "exp_avg_sq"):
        opt.state[param][key] = opt.state[param][key][:2].clone()


def _set_data(change):
    return lambda opt, param: setattr(param, "data", change(param.data))


EDITS = {
    "rebound weights": _set_data(lambda x: x + 1),
    "transposed layout": _set_data(lambda x: x.t().contiguous().t()),
    "strided weights": _set_data(lambda x: x.repeat_interleave(2, 1)[:, ::2]),
    "replaced moment": _replace_moment,
    "rebound state": _swap_data,
    "pruned rows": _prune,
    "count zeroed": lambda opt, param: opt.state[param]["step"].zero_(),
    "state deleted": lambda opt, param: opt.state.pop(param),
    "state cleared": lambda opt, param: opt.state.clear(),
}


@each("edit", EDITS)
def test_edits_between_steps_are_followed_as_torch_follows_them(edit):
    pair = both("Adam", {"lr": 0.1})
    run(*pair, steps=range(2))
    for opt in pair:
        edit(opt, opt.param_groups[0]["params"][0])
    gc.collect()
    run(*pair, steps=range(2, 5))
    assert_close(*pair)


def test_weights_that_change_dtype_keep_their_state_and_a_new_shape_is_refused():
    (param,) = parameters(shapes=[(300,)])
    opt = Adam([param], betas=(0.5, 0.5))
    for dtype in (torch.float32, torch.bfloat16, torch.float16, torch.float64):
        param.grad, param.data = None, param.data.to(dtype)
        param.grad = torch.ones_like(param)
        opt.step()
    assert opt.state[param].keys() == {"step", "exp_avg", "exp_avg_sq"}
    assert (opt.state[param]["exp_avg"] == 1 - 0.5**4).all()
    param.data = param.data[:5].clone()
    param.grad = torch.ones_like(param)
    with pytest.raises(ValueError, match=r"exp_avg of parameter 0 of group 0 has shape \(300,\)"):
        opt.step()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_steady_steps_are_not_validated_afresh_and_keep_no_gradient_alive(dtype, monkeypatch):
    params = parameters(dtype)
    params[1].data = params[1].data.contiguous(memory_format=torch.channels_last)
    opt = AdamW(params, max_grad_norm=1.0, state_dtype="int8", backend="c")
    run(opt, steps=[0])
    monkeypatch.delattr(fastopt.arrays.views, "view_of")
    opt.param_groups[0]["lr"] = 0.5
    run(opt, steps=[1, 2])
    assert [state["step"] for state in opt.state.values()] == [3] * len(params)
    assert opt.state[params[1]]["exp_avg_codes"].stride() == params[1].stride()
    grad = weakref.ref(params[0].grad)
    opt.zero_grad()
    assert grad() is None


GRADIENTS = {
    "transposed": lambda g: g.t().contiguous().t(),
    "broadcast": lambda g: g[:1].expand_as(g),
    "negated lazily": lambda g: torch.complex(g, g).conj().imag,
    "sparse in both axes": lambda g: g.relu().to_sparse(),
}


@each("change", GRADIENTS)
@pytest.mark.parametrize("shape", [(4, 5), (1, 1)])
def test_a_gradient_of_another_kind_may_come_at_any_step(change, shape):
    pair = both("SGD", {"lr": 0.1}, shapes=[shape])
    for step in range(4):
        for opt in pair:
            (param,) = feed(opt, step)
            param.grad = change(param.grad) if step % 2 else param.grad
            opt.step()
    assert_close(*pair)


def test_the_numpy_interface_reads_no_tensor_as_another_kind():
    weights, one = torch.zeros(1), torch.ones(1)
    opt = fastopt.SGD(weights, lr=1.0)
    for grad in (one, one.double(), one.half(), one.bfloat16(), one.int()):
        opt.step(one)
        opt.step(grad)
    assert weights == -10
    for bad in (one.to("meta"), one.to_sparse(), torch.ones(2), weights, (1j * one).conj().imag):
        opt.step(0 * one)
        with pytest.raises((TypeError, ValueError, RuntimeError)):
            opt.step(bad)
    assert weights == -10


def test_a_conjugated_gradient_is_resolved():
    pair = both("SGD", {"lr": 0.1}, dtype=torch.complex128)
    for opt in pair:
        for param in feed(opt, 0):
            param.grad = param.grad.conj()
        opt.step()
    assert_close(*pair)
