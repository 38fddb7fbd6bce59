"""offload=True gives the bits of a run on the CPU. With no GPU, CPU tensors stand for a GPU's."""

import copy
import gc
import pickle
import tracemalloc
from contextlib import contextmanager

import pytest
import torch
from torch_cases import SHAPES, feed, parameters, params_of, run, through_a_file

import fastopt
from fastopt.rules import BUILTIN
from fastopt.torch import SGD, Adagrad, AdamW, Optimizer, offload


class LateLink:
    """Makes each copy as late as a real one may."""

    def __init__(self, device):
        self._pending = []

    def pin(self, buffer):
        buffer.is_pinned = True

    def fingerprints(self, tensors):
        return [hash(str(x.tolist())) for x in tensors]

    @contextmanager
    def open(self):
        with torch.no_grad():
            yield
            while self._pending:
                self._arrive(self._pending[0])

    def _arrive(self, copies):
        self._pending = [x for x in self._pending if x is not copies]
        for target, source in copies:
            target.copy_(source)

    def download(self, targets, sources):
        self._pending.append(copies := list(zip(targets, sources, strict=True)))
        return lambda: self._arrive(copies)

    upload = download


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request, monkeypatch):
    monkeypatch.setattr(offload, "LEAST_BUCKET_BYTES", 1)
    if request.param == "cpu":
        monkeypatch.setattr(offload, "is_remote", lambda param: True)
        monkeypatch.setattr(offload, "Link", LateLink)
    return request.param


def pair(device, make=AdamW, dtype=torch.bfloat16, shapes=SHAPES, **options):
    """An optimizer that offloads, and its like on the CPU."""
    ours = make(parameters(dtype, shapes, device), offload=True, **options)
    return ours, make(parameters(dtype, shapes), **options)


def assert_same(ours, theirs, exactly=True):
    tolerance = {"rtol": 0, "atol": 0} if exactly else {}
    weights = [param.detach().cpu() for param in params_of(ours)]
    torch.testing.assert_close(weights, params_of(theirs), **tolerance)
    states = (opt.state_dict()["state"] for opt in (ours, theirs))
    torch.testing.assert_close(*states, **tolerance)  # which also compares their devices


@pytest.mark.parametrize("rule", BUILTIN, ids=lambda rule: rule.__name__)
def test_every_rule_gives_the_hosts_bits(rule, device):
    def make(params, **options):
        return Optimizer(params, rule(), **options)

    both = pair(device, make, shapes=[(5, 7), (40, 30), (3, 2)])
    run(*both, steps=range(3))
    assert_same(*both)
    assert both[0].last_step == both[1].last_step


@pytest.mark.parametrize(
    ("dtype", "options"),
    [
        (torch.float32, {"ema_decay": 0.9}),
        (torch.complex64, {}),
        (torch.float16, {"state_dtype": "bfloat16"}),
        (torch.bfloat16, {"state_dtype": "int8", "master_weights": False}),
    ],
)
def test_formats_and_layouts(dtype, options, device):
    both = pair(device, dtype=dtype, **options)
    for opt in both:
        matrix, kernel, *_ = params_of(opt)
        kernel.data = kernel.data.contiguous(memory_format=torch.channels_last)
        matrix.data = matrix.data.repeat_interleave(2, 1)[:, ::2]
    run(*both, steps=range(3))
    assert_same(*both)


def test_clipping_accumulation_and_a_scheduler_follow_torch(device):
    ours = AdamW(parameters(device=device), eps=0.1, max_grad_norm=0.5, offload=True)
    theirs = torch.optim.AdamW(parameters(device=device), eps=0.1)
    for opt in (ours, theirs):
        scheduler = torch.optim.lr_scheduler.OneCycleLR(opt, 0.1, total_steps=5)
        for _ in range(4):
            opt.zero_grad()
            for factor in (1, 2):
                sum((factor * param).sin().sum() for param in params_of(opt)).backward()
            if opt is theirs:
                norm = torch.nn.utils.clip_grad_norm_(params_of(opt), 0.5)
            opt.step()
            scheduler.step()
    torch.testing.assert_close(params_of(ours), params_of(theirs))
    assert ours.last_step.grad_norm == pytest.approx(norm.item())
    assert ours.last_step.step == 4


@pytest.mark.parametrize(
    "edit",
    [
        lambda param: param.data.neg_(),
        lambda param: param.data[0, 0].add_(1),
        lambda param: param.data.copy_(param.data.flip(0)),
        lambda param: setattr(param, "data", param.data * 2),
        lambda param: setattr(param, "data", param.data.T.contiguous().T),
        lambda param: setattr(param, "data", param.data.float()),
    ],
)
def test_edits_to_the_weights_hold(edit, device):
    both = pair(device)
    run(*both, steps=range(2))
    for opt in both:
        opt.zero_grad()
        edit(params_of(opt)[0])
    run(*both, steps=range(2, 4))
    assert_same(*both)


def test_parameters_may_rest_or_join_later(device):
    both = pair(device)
    for opt, where in zip(both, (device, "cpu"), strict=True):
        for step, resting in enumerate([0, 1, 2]):
            feed(opt, step)[resting].grad = None
            opt.step()
        opt.add_param_group({"params": parameters(shapes=[(9,)], device=where), "lr": 0.5})
        run(opt, steps=[3])
    assert_same(*both)


def test_sparse_gradients_update_their_rows(device):
    both = pair(device, Adagrad, torch.float32, [(9, 4), (3,)], max_grad_norm=1.0)
    for opt in both:
        table, bias = params_of(opt)
        for rows in ([3, 3, 1], [0, 8]):
            opt.zero_grad()
            indices = torch.tensor(rows, device=table.device)
            looked_up = torch.nn.functional.embedding(indices, table, sparse=True)
            (looked_up.square().sum() + bias.sum()).backward()
            opt.step()
    assert_same(*both, exactly=False)


def test_state_passes_between_runs_and_stays_on_the_host(device):
    options = {"state_dtype": "int8", "ema_decay": 0.9}
    ours, theirs = pair(device, **options)
    run(ours, theirs, steps=range(2))
    resumed = AdamW(parameters(torch.bfloat16, device=device), offload=True, **options)
    resumed.load_state_dict(through_a_file(theirs.state_dict()))
    for param, saved in zip(params_of(resumed), params_of(theirs), strict=True):
        param.data.copy_(saved)  # after the optimizer's state, as some programs do
    copies = [resumed, copy.deepcopy(ours), pickle.loads(pickle.dumps(ours))]
    for opt in copies:
        assert list(map(id, opt.state)) == list(map(id, params_of(opt)))
    run(theirs, *copies, steps=range(2, 4))
    for opt in copies:
        assert_same(opt, theirs)
    torch.testing.assert_close(*(x.portable_state_dict()["state"] for x in (resumed, theirs)))


@pytest.mark.parametrize("options", [{}, {"max_grad_norm": 1e9}])
def test_a_bad_gradient_leaves_no_bucket_behind(options, device):
    both = pair(device, **options)
    for opt in both:
        feed(opt, 0)[2].grad[5] = torch.nan
        with pytest.raises(fastopt.NonFiniteGradientError, match="parameter 2") as caught:
            opt.step()
        assert caught.value.applied == (not options)
    run(*both, steps=[1])
    assert_same(*both)


@pytest.mark.parametrize("fused", [None, True])
def test_a_grad_scaler_skips_overflows(fused, device):
    both = pair(device, dtype=torch.float32, fused=fused)
    for opt in both:
        scaler = torch.amp.GradScaler(params_of(opt)[0].device.type)
        for step in range(4):
            opt.zero_grad()
            scaler.scale(sum((param * param).sum() for param in params_of(opt))).backward()
            if step == 1:
                params_of(opt)[2].grad[7] = torch.inf
            scaler.step(opt)
            scaler.update()
    assert_same(*both)
    assert both[0].last_step.step == 3


def test_the_norm_is_summed_over_a_process_group(device, tmp_path):
    dist = torch.distributed
    dist.init_process_group("gloo", f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        both = pair(device, dtype=torch.float32, max_grad_norm=0.5, norm_group=dist.group.WORLD)
        run(*both, steps=range(2))
        assert_same(*both, exactly=False)
        assert both[0].last_step.grad_norm == pytest.approx(both[1].last_step.grad_norm)
    finally:
        dist.destroy_process_group()


def test_a_graph_that_saved_the_old_weights_refuses_to_run(device):
    (param,) = params = parameters(shapes=[(3,)], device=device)
    loss = (param * param).sum()
    run(SGD(params, offload=True), steps=[0])
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_overlapping_parameters_are_refused(device):
    buffer = torch.zeros(6, device=device)
    opt = SGD([torch.nn.Parameter(x) for x in (buffer[:4], buffer[3:])], offload=True)
    with pytest.raises(ValueError, match="share memory"):
        run(opt, steps=[0])
    assert not buffer.any()


def test_offload_is_neither_for_one_group_nor_for_a_graph():
    with pytest.raises(ValueError, match="capturable=True cannot capture"):
        SGD(parameters(), offload=True, capturable=True)
    with pytest.raises(ValueError, match="offload holds for the whole optimizer"):
        SGD([{"params": parameters(), "offload": True}])


def test_parameters_on_the_host_are_stepped_where_they_are():
    both = pair("cpu", max_grad_norm=1.0)
    run(*both, steps=range(2))
    assert_same(*both)


def test_buckets_are_few_and_small_at_both_ends():
    sizes = {key: 1 << 20 if key else 200 << 20 for key in range(1000)}
    buckets = offload.buckets_of(sizes)
    assert sorted(key for bucket in buckets for key in bucket) == list(sizes)
    assert len(buckets) < 24
    assert max(sum(map(sizes.get, buckets[end])) for end in (0, -1)) <= offload.LEAST_BUCKET_BYTES


@pytest.mark.gpu
def test_bfloat16_with_int8_state_takes_nine_bytes_of_the_host_and_none_of_the_gpu():
    shapes = [(2**22 + 1,)] * 3
    run(pair("cuda", state_dtype="int8")[0], steps=[0])  # which compiles
    opt = AdamW(parameters(torch.bfloat16, shapes, "cuda"), state_dtype="int8", offload=True)
    size = sum(param.numel() for param in feed(opt, 0))
    gc.collect()
    on_gpu = torch.cuda.memory_allocated()
    tracemalloc.start()  # which sees NumPy's memory, and so the twins
    opt.step()
    twins, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    state = sum(
        x.nbytes for own in opt.state.values() for x in filter(torch.is_tensor, own.values())
    )
    assert 8 * size < twins + state < 9 * size
    assert torch.cuda.memory_allocated() == on_gpu


@pytest.mark.gpu
def test_a_large_step_follows_its_stream_and_takes_parameters_on_the_host():
    params = [torch.zeros(2**22, device=where) for where in ("cuda",) * 8 + ("cpu",)]
    opt = SGD(params, lr=1.0, max_grad_norm=1e9, offload=True)
    with torch.cuda.stream(torch.cuda.Stream()):
        for step in range(1, 4):
            torch.cuda._sleep(2**27)
            for param in params:
                param.grad = torch.full_like(param.add_(1), step)
            opt.step()
        assert [param.unique().tolist() for param in params] == [[-3]] * 9
    assert opt.last_step.grad_norm == 3 * 3 * 2**11


def test_averages_and_replaced_rows_cross_to_the_state_on_the_host(device):
    optimizers = pair(device, fastopt.torch.ScheduleFreeAdamW, lr=0.1)
    run(*optimizers, steps=range(3))
    for opt in optimizers:
        opt.eval()
        opt.load_state_dict(through_a_file(opt.state_dict()))
    assert all(torch.equal(x.cpu(), y) for x, y in zip(*map(params_of, optimizers), strict=True))
    for opt in optimizers:
        opt.train()
        old = params_of(opt)[0]
        opt.replace(old, torch.nn.Parameter(old.detach()[[4, 1, 0]]), rows=[4, 1, -1])
    run(*optimizers, steps=range(3, 5))
    assert all(torch.equal(x.cpu(), y) for x, y in zip(*map(params_of, optimizers), strict=True))
