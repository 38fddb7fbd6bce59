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


def test_an_average_that_the_caller_wrote_is_kept():
    opt = fastopt.Adam(np.zeros(3), **OPTIONS)
    opt.ema[...] = 1.0
    opt.step(np.ones(3))
    np.testing.assert_allclose(opt.ema, 0.999)


def test_torch_starts_it_with_the_first_gradient():
    model = torch.nn.Linear(3, 1, bias=False)
    opt = fastopt.torch.Adam(model.parameters(), **OPTIONS)
    model.load_state_dict({"weight": torch.full((1, 3), 5.0)})
    model(torch.ones(3)).backward()
    opt.step()
    assert (opt.state[model.weight]["ema"] == 5).all()
