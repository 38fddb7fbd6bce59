"""The average starts from the weights that the first step finds."""

import copy

import numpy as np
import pytest
import torch
from table import bfloat16, each_backend

import fastopt
import fastopt.torch

OPTIONS = {"lr": 0.0, "ema_decay": 0.999}


@each_backend
@pytest.mark.parametrize("dtype", [np.float32, bfloat16])
@pytest.mark.parametrize(
    "meanwhile",
    [
        lambda opt: None,
        lambda opt: opt.prepare(),
        lambda opt: opt.ema,
        lambda opt: opt.reset_rows(0, [1]),
        lambda opt: opt.load_state_dict(opt.state_dict()),
        lambda opt: opt.step(np.full(300, np.nan), grad_scale=2.0),
    ],
)
def test_weights_may_be_loaded_after_the_optimizer_is_built(backend, dtype, meanwhile):
    opt = fastopt.Adam(np.zeros(300, dtype), backend=backend, **OPTIONS)
    meanwhile(opt)
    for own in (copy.deepcopy(opt), opt):
        own.params[...] = 5
        own.step(np.ones(300))
        assert (own.ema == 5).all()
        own.params[...] = 7
        own.step(np.ones(300))
        np.testing.assert_allclose(own.ema, 5.002, rtol=1e-6)


def test_so_it_is_in_buckets_and_after_write_master():
    opt = fastopt.Adam(np.zeros(3, bfloat16), **OPTIONS)
    opt.write_master(np.full(3, 5.0))
    with opt.begin_step() as step:
        step.update(np.ones(3))
    assert (opt.ema == 5).all()


def test_an_average_that_the_caller_wrote_or_loaded_is_kept():
    opt, loaded = (fastopt.Adam(np.zeros(100), **OPTIONS) for _ in range(2))
    opt.ema[37] = 1.0
    loaded.load_state_dict(opt.state_dict())
    for own in (opt, loaded):
        own.step(np.ones(100))
        assert own.ema[37] == pytest.approx(0.999)


def skip_a_step(opt, param):
    param.grad = torch.full((3,), torch.nan)
    opt.step()


def load_torchs_state(opt, param):
    theirs, param.grad = torch.optim.Adam([param], lr=0.0), torch.ones(3)
    theirs.step()
    opt.load_state_dict(theirs.state_dict())


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize(
    "meanwhile",
    [lambda *_: None, lambda opt, _: opt.share_memory(), skip_a_step, load_torchs_state],
)
def test_so_it_is_in_torch(meanwhile, mode):
    param = torch.nn.Parameter(torch.zeros(3))
    opt = fastopt.torch.Adam([param], on_nonfinite="skip", **OPTIONS)
    meanwhile(opt, param)
    for value, average in ((5.0, 5.0), (7.0, 5.002)):
        param.data.fill_(value)
        param.grad = torch.ones(3)
        with mode():
            opt.step()
        assert opt.state[param]["ema"].tolist() == pytest.approx([average] * 3)
