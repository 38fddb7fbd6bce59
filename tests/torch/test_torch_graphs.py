"""capturable=True: replays of a CUDA graph give the bits of ordinary steps."""

import copy

import pytest
import torch
from torch_cases import SHAPES, assert_same_bits, feed, parameters, params_of, run, through_a_file

import fastopt
from fastopt.rules import BUILTIN, Muon
from fastopt.torch import SGD, AdamW, Optimizer

CAPTURABLE = [rule for rule in BUILTIN if rule is not Muon]
gpu = pytest.mark.gpu
empty_graph = pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")


def captured(work):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        work()
    return graph


def pair(make=AdamW, dtype=torch.float32, shapes=(*SHAPES, (300, 1000)), **options):
    """Two equal optimizers with gradients, each with two groups and their rates on the device."""

    def one(capturable):
        params = parameters(dtype, shapes, "cuda")
        rates = torch.tensor(0.01, device="cuda"), torch.tensor([0.1], device="cuda").double()
        groups = [{"params": params[i::2], "lr": rate} for i, rate in enumerate(rates)]
        feed(opt := make(groups, capturable=capturable, **options), 0)
        return opt

    return one(True), one(False)


def refill(*optimizers):
    """New gradients, in the tensors that a graph reads."""
    for params in zip(*map(params_of, optimizers), strict=True):
        values = torch.randn_like(params[0])
        for param in params:
            param.grad.copy_(values)


def assert_same(ours, theirs):
    found = [(params_of(opt), opt.state_dict()["state"]) for opt in (ours, theirs)]
    torch.testing.assert_close(*found, rtol=0, atol=0)


@gpu
@pytest.mark.filterwarnings("ignore:Detected call of `lr_scheduler")
@pytest.mark.parametrize(
    ("dtype", "options"),
    [(torch.float32, {"ema_decay": 0.9}), (torch.bfloat16, {"state_dtype": "int8"})],
)
def test_a_hundred_replays_with_a_scheduler_clipping_and_a_skip(dtype, options):
    ours, theirs = both = pair(dtype=dtype, max_grad_norm=1.0, on_nonfinite="skip", **options)
    schedulers = [torch.optim.lr_scheduler.CosineAnnealingLR(opt, 120) for opt in both]
    graph = captured(ours.step)  # with no step before it
    for step in range(100):
        refill(*both)
        for opt in both if step == 40 else ():
            params_of(opt)[1].grad[0] = torch.inf
        graph.replay()
        theirs.step()
        if step in (0, 40, 99):
            assert ours.last_step.skipped == (step == 40)
            assert ours.last_step == theirs.last_step
        for scheduler in schedulers:
            scheduler.step()
    assert ours.last_step.step == 99
    assert_same(*both)


@gpu
@pytest.mark.parametrize("rule", CAPTURABLE, ids=lambda rule: rule.__name__)
def test_every_rule_mixes_replays_with_ordinary_steps(rule):
    def make(groups, **options):
        return Optimizer(groups, rule(), **options)

    ours, theirs = both = pair(make, shapes=[(5, 7), (300, 200), (3, 2)])
    for opt in both:
        opt.step()
    first, second = captured(ours.step), captured(ours.step)
    for step in (first.replay, ours.step, second.replay, first.replay, ours.step):
        refill(*both)
        step()
        theirs.step()
    assert ours.last_step.step == 6
    assert_same(*both)


@gpu
def test_a_whole_iteration_with_a_grad_scaler():
    def trainer(capturable):
        torch.manual_seed(0)
        model, scaler = torch.nn.Linear(64, 8).cuda(), torch.amp.GradScaler(growth_interval=3)
        opt = AdamW(model.parameters(), max_grad_norm=0.1, fused=True, capturable=capturable)

        def iteration():
            opt.zero_grad()
            scaler.scale(model(batch).square().mean()).backward()
            scaler.step(opt)
            scaler.update()

        with torch.cuda.stream(torch.cuda.Stream()):
            iteration()
        torch.cuda.synchronize()
        return opt, scaler, captured(iteration).replay if capturable else iteration

    batch = torch.ones(4, 64, device="cuda")
    torch.cuda.synchronize()
    ours, theirs = trainer(True), trainer(False)
    for step in range(10):
        batch.normal_()[0, 0] = torch.inf if step == 4 else 1
        ours[2]()
        theirs[2]()
    assert (ours[0].last_step.step, ours[1].get_scale()) == (10, theirs[1].get_scale())
    assert_same(ours[0], theirs[0])


@gpu
@pytest.mark.parametrize("options", [{}, {"max_grad_norm": 1.0}])
def test_a_bad_gradient_in_an_earlier_replay_is_reported_once(options):
    opt, _ = pair(**options)
    graph = captured(opt.step)
    for value in (1, torch.nan, 1):
        params_of(opt)[1].grad[0] = value
        graph.replay()
    with pytest.raises(fastopt.NonFiniteGradientError, match="parameter 1 of group 0") as caught:
        opt.state_dict()
    assert caught.value.applied == (not options)
    assert opt.last_step.step == (2 if options else 3)
    assert all(param.isfinite().all() for param in params_of(opt))


@gpu
@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_replays_go_on_from_a_loaded_state_dict():
    ours, theirs = both = pair(dtype=torch.bfloat16, state_dtype="int8")
    graph = captured(ours.step)
    theirs.param_groups[0]["lr"].fill_(0.5)
    for _ in range(3):
        theirs.step()
    ours.load_state_dict(through_a_file(theirs.state_dict()))
    for param, saved in zip(*map(params_of, both), strict=True):
        param.data.copy_(saved)
    for step in (graph.replay, ours.step, graph.replay):
        step()
        theirs.step()
        for opt in both:
            opt.param_groups[0]["lr"].mul_(0.5)
    assert_same(*both)


@gpu
def test_state_that_leaves_its_graph_behind_is_warned_of():
    opt, _ = pair()
    captured(opt.step)
    opt.param_groups[0]["state_dtype"] = "bfloat16"
    with pytest.warns(RuntimeWarning, match="capture it again"):
        opt.step()


@gpu
@empty_graph
@pytest.mark.parametrize(
    ("options", "grad", "message"),
    [
        ({"capturable": False}, torch.ones_like, "capturable=True"),
        ({"lr": torch.tensor(1.0)}, torch.ones_like, "would not follow lr"),
        ({"check": "full"}, torch.ones_like, "check='full'"),
        ({}, lambda x: torch.ones_like(x).to_sparse(1), "sparse"),
        ({}, lambda x: torch.ones_like(x).T, "same strides"),
    ],
)
def test_what_replays_could_not_do_is_refused(options, grad, message):
    param = torch.zeros(4, 4, device="cuda")
    param.grad, opt = grad(param), SGD([param], **{"lr": 1.0, "capturable": True, **options})
    opt.step()
    with torch.cuda.graph(torch.cuda.CUDAGraph()), pytest.raises(RuntimeError, match=message):
        opt.step()
    opt.step()
    assert param.unique().tolist() == [-2]


@gpu
@empty_graph
def test_muon_is_refused_by_name():
    opt, _ = pair(fastopt.torch.Muon, shapes=[(5, 7), (3, 2)])
    with torch.cuda.graph(torch.cuda.CUDAGraph()), pytest.raises(RuntimeError, match="Muon"):
        opt.step()


@gpu
def test_memory_that_is_freed_during_a_capture_leaves_it_whole():
    weights = torch.zeros(8, device="cuda")
    other = [fastopt.SGD(weights, ema_decay=0.5)]
    other[0].step(weights + 1)
    torch.as_tensor(other[0].ema, device="cuda")  # so that freeing it waits for the whole device
    graph = captured(lambda: (other.clear(), weights.fill_(3)))
    graph.replay()
    assert weights.tolist() == [3] * 8


def test_outside_a_capture_steps_are_ordinary():
    ours, plain = AdamW(parameters(), capturable=True), AdamW(parameters())
    run(ours, plain, steps=range(2))
    theirs = copy.deepcopy(ours)
    theirs.load_state_dict(plain.state_dict())
    run(ours, theirs, steps=[2])
    assert_same_bits(ours, theirs)
