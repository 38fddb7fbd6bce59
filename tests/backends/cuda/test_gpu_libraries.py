"""What only hardware can show: torch, CuPy and Numba arrays, streams, graphs and large sizes."""

import math
import subprocess
import sys
import threading
import time

import numpy as np
import pytest
import torch

import fastopt

pytestmark = pytest.mark.gpu
BUSY = 500_000_000  # cycles


def randn(*shape, dtype=torch.float32):
    return torch.randn(*shape, device="cuda").to(dtype)


@pytest.fixture
def cupy():
    return pytest.importorskip("cupy")


@pytest.mark.parametrize("name", ["AdamW", "RMSprop", "Adadelta", "NAdam"])
def test_follows_torch_on_many_tensors(name):
    torch.manual_seed(0)
    shapes = [(1,), (33, 7), (4, 3, 5, 5), (1025, 1023), (5_000_001,), *[(1024,)] * 300]
    ours = [torch.nn.Parameter(randn(shape)) for shape in shapes]
    ours[2].data = ours[2].data.contiguous(memory_format=torch.channels_last)
    theirs = [torch.nn.Parameter(x.detach().clone()) for x in ours]
    opt = getattr(fastopt, name)(ours, max_grad_norm=100)
    peer = getattr(torch.optim, name)(theirs)
    for _ in range(5):
        for x in theirs:
            x.grad = torch.randn_like(x)
        info = opt.step([x.grad for x in theirs])
        norm = torch.nn.utils.clip_grad_norm_(theirs, 100)
        peer.step()
        assert info.grad_norm == pytest.approx(norm.item(), rel=1e-5)
    torch.testing.assert_close(ours, theirs)


def test_bfloat16_tensors_keep_small_updates_and_share_their_average():
    weights = torch.ones(5000, dtype=torch.bfloat16, device="cuda", requires_grad=True)
    opt = fastopt.AdamW(weights, weight_decay=0.1, ema_decay=0.0)
    for _ in range(1000):
        opt.step(torch.zeros_like(weights))
    average = torch.as_tensor(opt.ema, device="cuda")
    assert average.data_ptr() == opt.ema.address
    assert average.mean().item() == pytest.approx(0.9999**1000, rel=1e-4)
    assert torch.equal(average.bfloat16(), weights)


def test_rebound_and_emptied_tensors_are_noticed():
    weights = torch.zeros(8, device="cuda")
    opt, old = fastopt.SGD(weights, lr=1), weights.data
    opt.step(torch.ones_like(weights))
    weights.data = torch.zeros(8, device="cuda")
    opt.step(torch.ones(1, device="cuda").expand(8))
    opt.step(torch.ones_like(weights))
    assert (old.tolist(), weights.tolist()) == ([-1] * 8, [-2] * 8)
    with pytest.raises(ValueError, match="on the host"):
        opt.step(torch.ones(8))
    opt.step(torch.ones_like(weights))
    weights.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="no storage"):
        opt.step(torch.ones(8, device="cuda"))


class OnlyDLPack:
    def __init__(self, tensor):
        self.__dlpack__, self.__dlpack_device__ = tensor.__dlpack__, tensor.__dlpack_device__


def test_cupy_numba_and_dlpack_arrays_mix(cupy):
    from numba import cuda

    tensor = torch.zeros(3, 2, dtype=torch.bfloat16, device="cuda")
    weights = [cupy.zeros((2, 3), "f4"), cuda.to_device(np.zeros((2, 3))), OnlyDLPack(tensor.T)]
    opt = fastopt.SGD(weights, lr=1)
    for _ in range(3):
        opt.step([cupy.arange(6, dtype="f4").reshape(2, 3) for _ in weights])
    found = [weights[0].get(), weights[1].copy_to_host(), tensor.T.float().cpu().numpy()]
    assert [x.ravel().tolist() for x in found] == [[0, -3, -6, -9, -12, -15]] * 3


def test_steps_follow_the_callers_stream_and_do_not_wait():
    weights, grad = torch.zeros(2**20, device="cuda"), torch.zeros(2**20, device="cuda")
    opt = fastopt.SGD(weights, lr=lambda k: 1.0, momentum=0.5, max_grad_norm=1e9)
    opt.step(grad)
    grad.fill_(0).clone()  # torch waits when it first loads a kernel
    torch.cuda.synchronize()
    first, second = torch.cuda.Stream(), torch.cuda.Stream()
    with torch.cuda.stream(first):
        torch.cuda._sleep(BUSY)
        opt.step(grad.fill_(1))
    with torch.cuda.stream(second):  # whose step must still come after the first's
        opt.step(grad)
        assert not first.query()
        assert weights.unique().tolist() == [-2.5]


def test_many_queued_steps_on_fresh_gradients_do_not_wait():
    weights = [torch.zeros(8, device="cuda") for _ in range(1000)]
    grads = [[torch.full((8,), float(n), device="cuda") for _ in weights] for n in range(20)]
    opt = fastopt.SGD(weights, lr=1)
    opt.step(grads[0])
    torch.cuda._sleep(4 * BUSY)
    busy, start = torch.cuda.Event(), time.perf_counter()
    busy.record()
    for each in grads:
        opt.step(each)
    assert not busy.query(), f"waited for {time.perf_counter() - start} s"
    assert torch.cat(weights).unique().tolist() == [-190]


def test_a_step_follows_cupys_stream_and_another_librarys(cupy):
    weights, grad = cupy.zeros(2**20, "f4"), torch.zeros(2**20, device="cuda")
    opt = fastopt.SGD(weights, lr=1)
    opt.step(grad)
    torch.cuda.synchronize()
    with cupy.cuda.Stream(non_blocking=True), torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(BUSY)
        opt.step(grad.fill_(1))
        assert float(weights.max()) == -1


@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
def test_graph_capture_is_refused():
    weights, grad = torch.zeros(8, device="cuda"), torch.ones(8, device="cuda")
    opt = fastopt.SGD(weights, lr=1)
    opt.step(grad)
    with torch.cuda.graph(torch.cuda.CUDAGraph()), pytest.raises(RuntimeError, match="CUDA graph"):
        opt.step(grad)
    assert opt.step(grad).step == 2
    assert weights.tolist() == [-2] * 8


def test_threads_with_no_current_context_share_an_optimizer():
    weights, grad = torch.zeros(5000, device="cuda"), torch.ones(5000, device="cuda")
    opt = fastopt.SGD(weights, lr=1)
    threads = [
        threading.Thread(target=lambda: [opt.step(grad).step for _ in range(200)]) for _ in range(4)
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert (opt.steps_taken, weights.unique().tolist()) == (800, [-800])


def test_a_step_has_the_same_bits_every_time():
    start, grad = randn(3_000_001, dtype=torch.bfloat16), randn(3_000_001, dtype=torch.bfloat16)
    runs = [start.clone() for _ in range(3)]
    for weights in runs:
        opt = fastopt.AdamW(weights, state_dtype="int8", master_weights=False, max_grad_norm=1)
        for _ in range(10):
            opt.step(grad)
        assert opt.state_dict()["state"]["0"]["step"] == 10
    assert torch.equal(runs[0], runs[1])
    assert torch.equal(runs[0], runs[2])


@pytest.mark.parametrize("options", [{}, {"state_dtype": "int8", "master_weights": False}])
def test_a_large_step_matches_the_reference_where_sampled(options):
    weights = randn(50_000_017, dtype=torch.bfloat16)
    opt = fastopt.AdamW(weights, check="sample", max_grad_norm=1, **options)
    for step in range(1, 9):
        assert opt.step(torch.randn_like(weights)).step == step


@pytest.mark.filterwarnings("ignore:Sparse invariant checks")
def test_sparse_adagrad_follows_torch():
    torch.manual_seed(0)
    table = randn(100_000, 64)
    tensor = table.clone()
    ours, theirs = fastopt.Adagrad(table, eps=1e-3), torch.optim.Adagrad([tensor], eps=1e-3)
    for count in (8192, 100, 20000, 50000):
        rows, values = torch.randint(100_000, (count,), device="cuda"), randn(count, 64)
        tensor.grad = torch.sparse_coo_tensor(
            rows[None], values, table.shape, check_invariants=True
        )
        theirs.step()
        ours.step(fastopt.Rows(rows, values))
    torch.testing.assert_close(table, tensor)


def test_elements_past_32_bits_move():
    size = 2**31 + 17
    if torch.cuda.mem_get_info()[0] < 8 * size:
        pytest.skip("needs 17 GB of device memory")
    weights = torch.zeros(size, dtype=torch.bfloat16, device="cuda")
    options = {"state_dtype": "int8", "master_weights": False, "max_grad_norm": 1e9}
    info = fastopt.SGD(weights, lr=1, momentum=0.5, **options).step(torch.ones_like(weights))
    assert info.grad_norm == pytest.approx(math.sqrt(size), rel=1e-12)
    assert (weights.min().item(), weights.max().item()) == (-1, -1)


@pytest.mark.parametrize("last", ["1", "torch.nan"])
def test_a_process_that_exits_with_steps_in_flight_tells_only_of_bad_ones(last):
    script = (
        "import torch, fastopt; w = torch.ones(9, device='cuda'); "
        f"fastopt.kept = opt = fastopt.Adam(w, ema_decay=0.5); opt.step(w * {last})"
    )
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, check=True)
    assert b"Exception" not in result.stderr
    assert (b"nothing read this error" in result.stderr) == (last != "1")


def test_bfloat16_state_goes_to_torch_without_a_copy():
    from fastopt.backends.cuda.device import current_memory

    weights, rule = randn(5, 3).T, fastopt.rules.SGD(momentum=0.5)
    state = rule.init(weights, state_dtype="bfloat16")
    fastopt.update(rule, weights, torch.full_like(weights, 3), state, step=1)
    (array,) = state.values()
    address, tensors = array.address, [torch.as_tensor(array), torch.from_dlpack(array)]
    del state, array
    current_memory().zeros((5, 3), np.dtype(np.int16))  # which would reuse freed memory
    for tensor in tensors:
        assert (tensor.data_ptr(), tensor.dtype) == (address, torch.bfloat16)
        assert tensor.tolist() == [[3] * 5] * 3


def test_a_device_without_memory_pools():
    script = """
import torch, fastopt
from fastopt.backends.cuda.device import driver
fastopt.backends.load("cuda").current_memory().queue.driver.has_pools = False
del driver.api.cuMemAllocAsync, driver.api.cuMemFreeAsync
w = torch.zeros(9, 2, device="cuda")
for _ in range(3):
    fastopt.SGD(w[:, 0], lr=1, momentum=0.5).step(torch.ones(9, device="cuda"))
assert w.tolist() == [[-3, 0]] * 9
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, check=True)
    assert b"Exception" not in result.stderr
