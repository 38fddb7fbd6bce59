"""fastopt.torch on CUDA tensors."""

import copy

import pytest
import torch
from table import each
from torch_cases import (
    SHARED,
    assert_close,
    assert_same_bits,
    both,
    feed,
    parameters,
    run,
    through_a_file,
)

import fastopt
from fastopt.torch import SGD, AdamW, NAdam

pytestmark = pytest.mark.gpu


@each("case", SHARED)
@pytest.mark.parametrize("dtype", [torch.float32, torch.complex64], ids=str)
def test_weights_and_state_follow_torch(case, dtype):
    ours, theirs = both(*case, dtype=dtype, device="cuda")
    run(ours, theirs, steps=range(4))
    assert_close(ours, theirs)


def test_steady_steps_do_not_wait_for_the_device():
    opt = AdamW(parameters(device="cuda"), max_grad_norm=1.0)
    run(opt, steps=range(2))
    torch.cuda._sleep(2**31)
    opt.step()
    assert not torch.cuda.current_stream().query()
    assert opt.last_step.step == 3


def test_a_step_is_ordered_on_a_side_stream():
    param = torch.nn.Parameter(torch.zeros(1000, device="cuda"))
    param.grad, opt = torch.zeros_like(param), SGD([param], lr=1.0)
    opt.step()
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(2**27)
        param.grad.fill_(2)
        opt.step()
        assert (param == -2).all()
        assert opt.state[param]["step"] == 2


def test_the_norm_spans_the_host_and_the_device():
    def mixed():
        return [*parameters(), *parameters(device="cuda")]

    ours, theirs = AdamW(mixed(), eps=0.1, max_grad_norm=0.5), torch.optim.AdamW(mixed(), eps=0.1)
    for step in range(3):
        run(ours, steps=[step])
        torch.nn.utils.clip_grad_norm_(feed(theirs, step), 0.5)
        theirs.step()
    assert_close(ours, theirs)


def test_state_follows_weights_to_the_device_and_returns_after_offloading():
    ours, theirs = both("AdamW", {}, device="cuda")
    params = ours.param_groups[0]["params"]
    for step, device in enumerate(["cpu", "cuda", "cuda"]):
        for param in params:
            param.grad, param.data = None, param.data.to(device)
        run(ours, theirs, steps=[step])
        for state in ours.state.values():
            state.update({key: tensor.cpu() for key, tensor in state.items()})
    run(ours, theirs, steps=[3])
    assert_close(ours, theirs)


def test_a_run_in_narrow_formats_continues_bit_for_bit():
    options = {"lr": 0.1, "state_dtype": "int8", "ema_decay": 0.9}
    params = parameters(torch.bfloat16, device="cuda")
    params[1].data = params[1].data.contiguous(memory_format=torch.channels_last)
    opt = NAdam(params, **options)
    run(opt, steps=range(2))
    resumed = NAdam(copy.deepcopy(params), **options)
    resumed.load_state_dict(through_a_file(opt.state_dict()))
    run(opt, resumed, steps=range(2, 4))
    assert_same_bits(opt, resumed)


@pytest.mark.parametrize("fused", [None, True])
def test_grad_scaler_skips_overflowing_steps(fused):
    pair = both("AdamW", {"eps": 1.0}, device="cuda", fused=fused)
    for opt in pair:
        scaler, params = torch.amp.GradScaler(), opt.param_groups[0]["params"]
        for step in range(1, 7):
            opt.zero_grad()
            scaler.scale(sum(p.sin().sum() for p in params)).backward()
            if step in (1, 5):
                params[2].grad[7] = torch.inf
            scaler.step(opt)
            scaler.update()
    assert_close(*pair)


def test_sparse_gradients_follow_torch():
    pair = both("Adagrad", {}, shapes=[(9, 4)], device="cuda")
    for rows in ([3, 3, 1], [0, 8]):
        for opt in pair:
            opt.zero_grad()
            indices, (table,) = torch.tensor(rows, device="cuda"), opt.param_groups[0]["params"]
            torch.nn.functional.embedding(indices, table, sparse=True).square().sum().backward()
            opt.step()
    assert_close(*pair)


def test_a_bad_gradient_is_reported_before_a_checkpoint_is_taken():
    opt = AdamW(parameters(device="cuda"))
    feed(opt, 0)[2].grad[5] = torch.nan
    with pytest.raises(fastopt.NonFiniteGradientError, match="parameter 2"):
        opt.step()
        opt.state_dict()


def test_the_norm_is_summed_over_nccl(tmp_path):
    dist = torch.distributed
    dist.init_process_group("nccl", f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        options = {"max_grad_norm": 0.5, "norm_group": dist.group.WORLD}
        ours, theirs = both("AdamW", {"eps": 0.1}, device="cuda", **options)
        for step in range(3):
            run(ours, steps=[step])
            norm = torch.nn.utils.clip_grad_norm_(feed(theirs, step), 0.5)
            theirs.step()
            assert ours.last_step.grad_norm == pytest.approx(norm.item())
        assert_close(ours, theirs)
    finally:
        dist.destroy_process_group()
