"""Muon with torch's and CuPy's products, which only hardware can show."""

import copy
import time

import numpy as np
import pytest
import torch

import fastopt
import fastopt.torch

pytestmark = pytest.mark.gpu
BUSY = 1_000_000_000  # cycles
SHAPES = [(768, 768), (768, 768), (2304, 768), (768, 3072), (768, 3072), *[(96, 96)] * 20]
ODD_SHAPES = [(33, 151), (33, 151), (151, 33), (1, 9), (0, 3), (8, 3, 3, 3)]


def tensors(shapes, seed, dtype=torch.float32):
    generator = torch.Generator("cuda").manual_seed(seed)
    return [torch.randn(x, device="cuda", generator=generator).to(dtype) for x in shapes]


@pytest.fixture(params=["torch", "cupy"])
def adopt(request):
    """Makes a tensor into an array of each library."""
    return (lambda x: x) if request.param == "torch" else pytest.importorskip("cupy").asarray


def test_follows_torch_and_takes_its_state_dict():
    start = tensors(SHAPES, 0)
    ours, theirs = ([torch.nn.Parameter(x.clone()) for x in start] for _ in range(2))
    opt, peer = fastopt.torch.Muon(ours, 0.02, 0.01), torch.optim.Muon(theirs, 0.02, 0.01)
    for step in range(1, 7):
        for own, other, grad in zip(ours, theirs, tensors(SHAPES, step), strict=True):
            own.grad = other.grad = grad
        opt.step()
        peer.step()
        if step == 3:
            opt.load_state_dict(copy.deepcopy(peer.state_dict()))
    for own, other, first in zip(ours, theirs, start, strict=True):
        assert (own - other).norm() < 0.02 * (other - first).norm()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.float16], ids=str)
@pytest.mark.parametrize("options", [{}, {"max_grad_norm": 1.0, "state_dtype": "int8"}], ids=str)
def test_passes_a_full_check(adopt, dtype, options):
    shapes = [*ODD_SHAPES, (6, 4, 5), (256, 1024)]
    weights = tensors(shapes, 0, dtype)
    weights[-2] = weights[-2].transpose(0, 1).contiguous().transpose(0, 1)
    opt = fastopt.Muon(list(map(adopt, weights)), lr=0.1, check="full", ema_decay=0.9, **options)
    for step in (1, 2):
        grads = tensors(shapes, step, dtype)
        grads[-1] = grads[-1][:, :1] * grads[-1][:1] + grads[-1] / 100  # of nearly rank 1
        assert opt.step(list(map(adopt, grads))).step == step


def test_float64_steps_are_the_hosts_on_a_side_stream(adopt):
    weights = tensors(ODD_SHAPES, 0, torch.float64)
    grads = [tensors(ODD_SHAPES, step, torch.float64) for step in (1, 2, 3)]
    host = fastopt.Muon([x.cpu().numpy() for x in weights], lr=0.1)
    opt = fastopt.Muon(list(map(adopt, weights)), lr=0.1)
    torch.cuda.synchronize()
    is_torch = adopt(weights[0]) is weights[0]
    cupy = None if is_torch else pytest.importorskip("cupy")
    with (
        torch.cuda.stream(torch.cuda.Stream()) if is_torch else cupy.cuda.Stream(non_blocking=True)
    ):
        for own in grads:
            opt.step([adopt(x) * 1 for x in own])
    torch.cuda.synchronize()
    for own in grads:
        host.step([x.cpu().numpy() for x in own])
    for found, wanted in zip(weights, host.params, strict=True):
        np.testing.assert_allclose(found.cpu(), wanted, atol=1e-10)


@pytest.mark.parametrize("options", [{}, {"max_grad_norm": 1.0}], ids=str)
def test_a_step_does_not_wait_for_the_device(options):
    *matrices, bias = weights = tensors([*ODD_SHAPES, (7,)], 0)
    opt = fastopt.Muon([{"params": matrices}, {"params": [bias], "rule": "AdamW"}], **options)
    grads = list(map(torch.randn_like, weights))
    assert [opt.step(grads).step for _ in range(2)] == [1, 2]
    began = time.perf_counter()
    torch.cuda._sleep(BUSY)
    info = opt.step(grads)
    queued = time.perf_counter() - began
    assert info.step == 3
    assert queued < (time.perf_counter() - began) / 4


def test_a_bad_gradient_holds_its_own_matrix_back(adopt):
    weights, grads = (tensors([(64, 64)] * 3, seed) for seed in (0, 1))
    opt = fastopt.Muon(list(map(adopt, weights)), on_nonfinite="raise")
    grads[1][5, 5] = torch.inf
    with pytest.raises(fastopt.NonFiniteGradientError, match=r"params\[1\]"):
        tuple(opt.step(list(map(adopt, grads))))
    start = tensors([(64, 64)] * 3, 0)
    assert list(map(torch.equal, weights, start)) == [False, True, False]
    assert all(x.isfinite().all() for x in weights)
    assert not np.asarray(opt.state_dict()["state"]["1"]["momentum_buffer"]).any()
