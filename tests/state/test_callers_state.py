"""State and tensors that the caller supplies, shares, edits, resizes or frees."""

import multiprocessing
import shelve

import numpy as np
import pytest
import torch
from table import each, each_backend
from torch_cases import assert_close, both, feed, parameters, run

import fastopt
import fastopt.torch
from fastopt import rules
from fastopt.torch import SGD, Adagrad, Adam, AdamW, NAdam


def steps_in_three_workers(opt, method="fork"):
    workers = [
        multiprocessing.get_context(method).Process(
            target=run, args=[opt], kwargs={"steps": range(5)}
        )
        for _ in range(3)
    ]
    for worker in workers:  # one at a time, so that the result is exact
        worker.start()
        worker.join(60)
        assert worker.exitcode == 0


@each_backend
@pytest.mark.parametrize("cls", [Adam, NAdam])
def test_forked_workers_update_shared_state_in_place(cls, backend):
    (param,), alone = parameters(shapes=[(3, 4)]), cls(parameters(shapes=[(3, 4)]), backend=backend)
    opt, state = cls([param.share_memory_()], backend=backend), {"step": torch.zeros(())}
    state |= {"exp_avg": torch.zeros(3, 4), "exp_avg_sq": torch.zeros(4, 3).t()}
    state |= {"mu_product": torch.ones((), dtype=torch.float64)} if cls is NAdam else {}
    opt.state[param].update({key: tensor.share_memory_() for key, tensor in state.items()})
    run(alone, steps=[*range(5)] * 3)
    steps_in_three_workers(opt)
    assert state["step"] == 15
    assert_close(opt, alone)


@pytest.mark.parametrize("method", ["fork", pytest.param("forkserver", marks=pytest.mark.slow)])
def test_adagrad_shares_its_memory(method):
    ours, theirs = both("Adagrad", {"lr_decay": 0.1, "initial_accumulator_value": 0.5})
    for param in ours.param_groups[0]["params"]:
        param.share_memory_()
    ours.share_memory()
    steps_in_three_workers(ours, method)
    run(theirs, steps=[*range(5)] * 3)
    assert_close(ours, theirs)
    assert isinstance(ours, Adagrad)


def test_shared_state_that_would_need_a_copy_is_refused():
    opt = SGD(parameters(shapes=[(3,)]), momentum=0.5)
    (param,) = feed(opt, 0)
    opt.state[param]["momentum_buffer"] = torch.zeros(3, dtype=torch.float64).share_memory_()
    with pytest.raises(ValueError, match=r"momentum_buffer .* is in shared memory"):
        opt.step()


@each(
    "buffer",
    {
        "tidy": lambda: torch.ones(2, 3),
        "transposed": lambda: torch.ones(3, 2).t().clone(),
        "float64": lambda: torch.ones(2, 3, dtype=torch.float64),
        "part of a flat buffer": lambda: torch.ones(2, 3, 2)[..., 0],
    },
)
def test_the_callers_tensor_stays_the_state(buffer):
    param, buffer, step = torch.zeros(2, 3), buffer(), torch.tensor(4.0)
    opt, param.grad = SGD([param], lr=1, momentum=0.5), torch.ones(2, 3)
    opt.state[param].update(momentum_buffer=buffer, step=step)
    opt.step()
    opt.step()
    assert (buffer.unique().item(), step.item(), param.unique().item()) == (1.75, 6, -3.25)


@pytest.mark.parametrize("count", [-1.0, 0.5, float("nan")])
def test_a_count_that_is_none_is_refused(count):
    opt = Adam(parameters())
    run(opt, steps=range(2))
    param = feed(opt, 2)[0]
    opt.state[param]["step"].fill_(count)
    with pytest.raises(ValueError, match="the step of parameter 0"):
        opt.step()


def test_an_edit_to_int8_state_holds():
    opt = SGD(parameters(shapes=[(300,)]), lr=1, momentum=0.9, state_dtype="int8")
    run(opt, steps=range(2))
    (param,) = feed(opt, 2)
    with pytest.raises(KeyError, match="momentum_buffer is kept as int8"):
        opt.state[param]["momentum_buffer"].zero_()
    opt.state[param]["momentum_buffer"] = torch.zeros(300)
    expected = param - param.grad
    opt.step()
    assert torch.equal(param, expected) and "momentum_buffer" not in opt.state[param]


@pytest.mark.parametrize("saved_between", [False, True])
@each(
    "storage", {"bfloat16": (torch.bfloat16, {}), "averaged": (torch.float32, {"ema_decay": 0.5})}
)
def test_code_that_prunes_rows_need_know_only_torchs_state(storage, saved_between):
    dtype, options = storage
    opt = AdamW(parameters(dtype, [(6, 4)]), lr=0.0, **options)
    run(opt, steps=range(2))
    group, keep = opt.param_groups[0], torch.tensor([4, 1])
    state = opt.state.pop(group["params"][0])
    state["exp_avg"], state["exp_avg_sq"] = state["exp_avg"][keep], state["exp_avg_sq"][keep]
    group["params"][0] = param = torch.nn.Parameter(group["params"][0][keep])
    opt.state[param], before, moment = state, param.detach().clone(), state["exp_avg"].clone()
    if saved_between:
        opt.load_state_dict(opt.state_dict())
    run(opt, steps=[2])
    state = opt.state[param]
    torch.testing.assert_close(state["exp_avg"], moment.lerp(param.grad.float(), 0.1))
    assert torch.equal(param, before) and torch.equal(state.get("ema", before), before)


def stepper(front, weights):
    """A function from a gradient to a step of SGD."""
    if front == "update":
        return lambda grad, **extras: fastopt.update(
            rules.SGD(), weights, grad, {}, step=1, **extras
        )
    if front == "Optimizer":
        return fastopt.SGD(weights).step
    opt = SGD([weights])
    return lambda grad: (setattr(weights, "grad", grad), opt.step())


each_front = pytest.mark.parametrize("front", ["Optimizer", "update", "torch"])


@each_front
def test_storage_can_be_freed_after_a_step_and_is_then_refused(front):
    weights, grad = torch.zeros(8)[4:], torch.ones(8)[4:]
    step = stepper(front, weights)
    for tensor in (weights, grad):
        step(grad), step(grad)
        tensor.untyped_storage().resize_(0)
        with pytest.raises(ValueError, match="has been freed"):
            step(grad)
        tensor.untyped_storage().resize_(32)
        tensor.fill_(1)


def test_the_storage_of_state_can_be_freed_too():
    opt = Adam(parameters(shapes=[(3,), (100_000,)]))
    run(opt, steps=range(2))
    for state in opt.state.values():
        storage, values = state["exp_avg"].untyped_storage(), state["exp_avg"].clone()
        nbytes = storage.nbytes()
        storage.resize_(0)
        storage.resize_(nbytes)
        state["exp_avg"].copy_(values)
    run(opt, steps=[2])
    assert opt.last_step.step == 3


@each_front
@pytest.mark.parametrize("earlier_steps", [0, 2])
def test_autograd_is_told_of_a_step(front, earlier_steps):
    weights = torch.ones(3, requires_grad=True)
    step = stepper(front, weights)
    for _ in range(earlier_steps):
        step(torch.ones(3))
    loss = weights.square().sum()
    step(torch.ones(3))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@each(
    "write",
    {
        "copy_to": lambda opt, x, path: fastopt.SGD(np.ones(3)).step(np.ones(3), copy_to=x),
        "zero_grads": lambda opt, x, path: fastopt.SGD(np.ones(3)).step(x, zero_grads=True),
        "write_master": lambda opt, x, path: opt.write_master(np.zeros(3)),
        "load": lambda opt, x, path: opt.load(path),
    },
)
def test_autograd_is_told_of_every_other_write(write, tmp_path):
    tensor = torch.ones(3, requires_grad=True)
    opt, loss = fastopt.SGD(tensor), tensor.square().sum()
    opt.save(tmp_path / "saved")
    write(opt, tensor, tmp_path / "saved")
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_update_refuses_state_that_is_read_anew_from_a_file(tmp_path):
    rule, weights = fastopt.rules.Adam(), np.ones(3)
    np.savez(tmp_path / "state.npz", **rule.init(weights))
    with np.load(tmp_path / "state.npz") as state, pytest.raises(TypeError, match="would be lost"):
        fastopt.update(rule, weights, np.ones(3), state, step=1)
    assert (weights == 1).all()


def in_a_bucket(params, grads, copy_to, zero_grads):
    with fastopt.SGD(params).begin_step(zero_grads=zero_grads) as step:
        step.update(grads, copy_to=copy_to)


def by_update(params, grads, **options):
    state = {"w": {}} if "w" in params else {"layer": {"w": {}}}
    fastopt.update(fastopt.rules.SGD(), params, grads, state, step=1, **options)


@pytest.mark.parametrize("is_nested", [False, True])
@pytest.mark.parametrize("argument", ["params", "grads", "copy_to"])
@pytest.mark.parametrize(
    "step", [by_update, in_a_bucket, lambda params, **rest: fastopt.SGD(params).step(**rest)]
)
def test_written_arrays_that_are_read_anew_from_a_file_are_refused(
    step, argument, is_nested, tmp_path
):
    np.savez(tmp_path / "arrays.npz", w=np.ones(3))
    with np.load(tmp_path / "arrays.npz") as lazy:
        flat = {x: lazy if x == argument else dict(lazy) for x in ("params", "grads", "copy_to")}
        given = {name: {"layer": x} if is_nested else x for name, x in flat.items()}
        with pytest.raises(TypeError, match="would be lost"):
            step(**given, zero_grads=True)
        assert (flat["params"]["w"] == 1).all()
        if argument == "grads":  # which may be read from anywhere
            step(**given, zero_grads=False)
            assert (flat["params"]["w"] < 1).all()


def test_a_shelf_that_makes_new_containers_of_weights_is_refused(tmp_path):
    with shelve.open(tmp_path / "shelf") as shelf:
        shelf["layer"] = {"w": np.ones(3)}
        with pytest.raises(TypeError, match="makes a new layer at each read"):
            fastopt.SGD(shelf)
