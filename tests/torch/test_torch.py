"""fastopt.torch against torch.optim, in one process."""

import copy
import inspect
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from systems import needs_linux
from table import FORMATS, VARIANTS, each, each_backend
from torch.optim import lr_scheduler
from torch_cases import (
    SHARED,
    assert_close,
    assert_same_bits,
    both,
    feed,
    parameters,
    run,
)

import fastopt
import fastopt.torch
from fastopt import rules
from fastopt.torch import SGD, Adagrad, Adam, openmp


@each("case", SHARED)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.complex64], ids=str)
def test_weights_and_state_follow_torch(case, dtype):
    ours, theirs = both(*case, dtype=dtype)
    run(ours, theirs, steps=range(8))
    assert_close(ours, theirs)


@each("rule", VARIANTS)
def test_every_rule_gives_the_bits_of_the_numpy_interface(rule):
    params = parameters()
    arrays = [p.detach().numpy().copy() for p in params]
    opt = getattr(fastopt.torch, rule.name)(params, **rule.hyperparameters, max_grad_norm=1.0)
    core = fastopt.Optimizer(arrays, rule, max_grad_norm=1.0)
    for step in range(3):
        run(opt, steps=[step])
        assert opt.last_step == core.step([p.grad.numpy() for p in params])
    assert [p.detach().numpy().tobytes() for p in params] == [x.tobytes() for x in arrays]


@each("storage", FORMATS)
def test_every_format_gives_the_bits_of_the_numpy_interface(storage):
    weight_dtype, _, options = storage
    dtype, rule = getattr(torch, np.dtype(weight_dtype).name), rules.NAdam(lr=0.1)
    params, twins = parameters(dtype), parameters(dtype)
    opt = fastopt.torch.Optimizer(params, rule, ema_decay=0.9, seed=3, **options)
    core = fastopt.Optimizer(twins, rule, ema_decay=0.9, seed=3, **options)
    for step in range(3):
        run(opt, steps=[step])
        core.step([p.grad for p in params])
    assert all(map(torch.equal, params, twins))
    for param, average in zip(params, core.ema, strict=True):
        np.testing.assert_array_equal(opt.state[param]["ema"].numpy(), average)


@each_backend
@pytest.mark.parametrize("check", ["probe", "full"])
def test_every_backend_follows_torch(backend, check):
    ours, theirs = both("AdamW", {}, backend=backend, check=check)
    run(ours, theirs, steps=range(3))
    assert ours.last_step.step == 3
    assert_close(ours, theirs)


@pytest.mark.parametrize(
    "name", sorted(set(torch.optim.__all__) & set(fastopt.torch.__all__) - {"Optimizer"})
)
def test_arguments_and_group_keys_are_torchs(name):
    own, torchs = (
        [(x.name, x.kind, x.default) for x in inspect.signature(cls).parameters.values()]
        for cls in (getattr(fastopt.torch, name), getattr(torch.optim, name))
    )
    assert own[: len(torchs)] == torchs
    ours, theirs = both(name, {}, shapes=[(2, 3)])
    assert isinstance(ours, torch.optim.Optimizer)
    assert ours.defaults == theirs.defaults


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"differentiable": True}, ValueError, "differentiable=True"),
        ({"lr": -1.0}, ValueError, "lr"),
        ({"lr": lambda step: 0.1}, TypeError, "LambdaLR"),
        ({"betas": (0.9, 1.0)}, ValueError, "betas"),
        ({"state_dtype": torch.int32}, ValueError, "state_dtype"),
    ],
)
def test_bad_options_are_refused_for_an_optimizer_and_for_a_group(options, error, message):
    with pytest.raises(error, match=message):
        Adam(parameters(), **options)
    opt = Adam(parameters(), foreach=True, fused=True)
    with pytest.raises(error, match=message):
        opt.add_param_group({"params": parameters(), **options})
    assert len(opt.param_groups) == 1


def test_misplaced_options_are_refused():
    with pytest.raises(TypeError, match="did you mean 'weight_decay'"):
        Adam(parameters(), weight_decy=0.1)
    with pytest.raises(ValueError, match="max_grad_norm holds for the whole optimizer"):
        Adam([{"params": parameters(), "max_grad_norm": 1.0}])


def test_unusable_parameters_are_named_and_nothing_moves():
    good, tied = parameters()[0], torch.zeros(4)
    on_meta = torch.zeros(2, device="meta")
    for bad, message in [([on_meta], "b0 is on meta"), ([tied, tied[1:]], "b0 and b1 share")]:
        before = good.detach().clone()
        opt = SGD([("a", good), *((f"b{i}", x) for i, x in enumerate(bad))])
        for param in (good, *bad):
            param.grad = torch.ones_like(param)
        with pytest.raises(TypeError if bad[0].is_meta else ValueError, match=message):
            opt.step()
        assert torch.equal(good, before)


def test_closure_and_hooks_run_once():
    (param,), calls = parameters(shapes=[(3,)]), []
    opt, before = SGD([param], lr=0.5), param.detach().clone()
    opt.register_step_pre_hook(lambda *_: calls.append("before"))
    opt.register_step_post_hook(lambda *_: calls.append("after"))

    def closure():
        calls.append("closure")
        param.sum().backward()
        return 7.0

    with torch.no_grad():
        assert opt.step(closure) == 7.0
    assert calls == ["before", "closure", "after"]
    torch.testing.assert_close(param.detach(), before - 0.5)


@pytest.mark.parametrize("name", ["AdamW", "SGD", "RMSprop"])
@pytest.mark.parametrize("rate", [float, torch.tensor])
def test_schedulers_rewrite_rate_betas_and_momentum(name, rate):
    pair = [both(name, {"lr": rate(0.01)})[side] for side in (0, 1)]
    schedulers = [lr_scheduler.OneCycleLR(opt, 0.1, total_steps=10) for opt in pair]
    for step in range(8):
        run(*pair, steps=[step])
        for scheduler in schedulers:
            scheduler.step()
    assert_close(*pair)


def test_tensors_given_as_options_can_be_edited_in_place():
    rate, beta = torch.tensor(0.01), torch.tensor(0.9)
    pair = both("Adam", {"lr": rate, "betas": (beta, torch.tensor(0.99))})
    for step in range(3):
        run(*pair, steps=[step])
        rate.mul_(2)
        beta.mul_(0.5)
    assert_close(*pair)


def test_groups_can_be_added_edited_and_rearranged():
    pair = both("SGD", {"lr": 0.1})
    edits = [
        lambda opt: opt.add_param_group({"params": parameters(), "momentum": 0.5, "tag": "new"}),
        lambda opt: opt.param_groups[0].update(momentum=0.9, weight_decay=0.1),
        lambda opt: opt.param_groups[1]["params"].insert(0, opt.param_groups[0]["params"].pop()),
        lambda opt: opt.param_groups[1].update(maximize=True, momentum=0),
        lambda opt: opt.param_groups[0]["params"].reverse(),
    ]
    for step, edit in enumerate(edits):
        for opt in pair:
            edit(opt)
        run(*pair, steps=[2 * step, 2 * step + 1])
    assert_close(*pair)


def test_a_parameter_without_a_gradient_has_no_state_and_keeps_its_own_count():
    pair = both("NAdam", {"lr": 0.1})
    for step in range(6):
        for opt in pair:
            frozen, late, *_ = feed(opt, step)
            frozen.grad = None
            late.grad = late.grad if step % 2 else None
            opt.step()
    assert_close(*pair)
    assert len(pair[0].state) == len(pair[1].state)


def test_a_step_without_any_gradient_does_nothing():
    opt = Adam([{"params": []}, {"params": parameters()}])
    opt.step()
    assert opt.last_step is None
    assert not opt.state


@pytest.mark.parametrize(
    ("ours", "theirs", "options"),
    [
        (SGD, torch.optim.SGD, {}),
        (SGD, torch.optim.SGD, {"momentum": 0.9}),
        (Adagrad, torch.optim.Adagrad, {"lr_decay": 0.1}),
        (Adam, torch.optim.SparseAdam, {"eps": 1e-12}),
        (fastopt.torch.SparseAdam, torch.optim.SparseAdam, {"eps": 0.1, "maximize": True}),
    ],
)
@pytest.mark.filterwarnings("ignore:Sparse invariant")
def test_sparse_gradients_follow_torch(ours, theirs, options):
    tables = [parameters(shapes=[(9, 4)])[0] for _ in range(2)]
    pair = [cls([x], lr=0.1, **options) for cls, x in zip((ours, theirs), tables, strict=True)]
    for rows in ([3, 3, 1], [[0, 8], [1, 8]], [], [5]):
        for opt, table in zip(pair, tables, strict=True):
            opt.zero_grad()
            found = torch.nn.functional.embedding(torch.tensor(rows).long(), table, sparse=True)
            found.square().sum().backward()
            opt.step()
    torch.testing.assert_close(*tables)


def test_autograd_notices_the_update():
    for opt in both("SGD", {}):
        moved, still, *_ = feed(opt, 0)
        still.grad = None
        losses = moved.square().sum(), still.square().sum()
        opt.step()
        losses[1].backward()
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            losses[0].backward()


def test_clipping_is_clip_grad_norm():
    ours, theirs = both("AdamW", {}, max_grad_norm=0.5)
    for step in range(3):
        run(ours, steps=[step])
        norm = torch.nn.utils.clip_grad_norm_(feed(theirs, step), 0.5)
        theirs.step()
        assert ours.last_step.grad_norm == pytest.approx(norm.item(), rel=1e-5)
    assert_close(ours, theirs)


def test_a_bad_gradient_is_named_and_counted_or_else_skipped():
    raising = Adam(zip("abcde", parameters(), strict=True))
    skipping = Adam(parameters(), on_nonfinite="skip")
    for opt in (raising, skipping):
        feed(opt, 0)[2].grad[5] = torch.nan
    with pytest.raises(fastopt.NonFiniteGradientError, match="gradient of c is NaN"):
        raising.step()
    skipping.step()
    assert skipping.last_step.skipped
    assert {state["step"].item() for state in raising.state.values()} == {1}
    assert {state["step"].item() for state in skipping.state.values()} == {0}


@pytest.mark.parametrize("unscale_first", [False, True])
@pytest.mark.parametrize("fused", [None, True])
def test_grad_scaler_skips_overflowing_steps_whole(fused, unscale_first):
    ours, theirs = both("AdamW", {"eps": 1.0}, fused=fused)
    scalers = [torch.amp.GradScaler("cpu", growth_interval=2) for _ in range(2)]
    for step in range(1, 8):
        before = copy.deepcopy(ours)
        for opt, scaler in zip((ours, theirs), scalers, strict=True):
            opt.zero_grad()
            params = opt.param_groups[0]["params"]
            scaler.scale(sum(p.sin().sum() for p in params)).backward()
            if step in (1, 5):
                params[2].grad[7] = torch.inf
            if unscale_first:
                scaler.unscale_(opt)
            scaler.step(opt)
            scaler.update()
        if step in (1, 5):
            assert_same_bits(ours, before)
    assert_close(ours, theirs)
    assert scalers[0].get_scale() == scalers[1].get_scale()


def test_fused_lets_grad_scaler_train_float16_weights():
    param = torch.nn.Parameter(torch.ones(3, dtype=torch.float16))
    opt, scaler = SGD([param], lr=0.25, fused=True), torch.amp.GradScaler("cpu", init_scale=64.0)
    scaler.scale(param.sum()).backward()
    scaler.step(opt)
    assert param.tolist() == [0.75] * 3


def test_a_compiled_training_step_calls_ours_as_it_is():
    ours, theirs = both("AdamW", {})
    compiled = torch.compile(lambda: ours.step(), backend="eager")
    for step in range(2):
        feed(ours, step)
        compiled()
        run(theirs, steps=[step])
    assert_close(ours, theirs)


def test_threads_that_share_an_optimizer_take_turns():
    shared, alone = (Adam(parameters(shapes=[(100_000,)])) for _ in range(2))
    feed(shared, 0), feed(alone, 0)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda _: shared.step(), range(20)))
    for _ in range(20):
        alone.step()
    assert_same_bits(shared, alone)


THREADS_AND_FORK = """
import os, signal, psutil, torch
before = torch.get_num_threads(), torch.get_default_dtype()
import fastopt.torch
assert before == (torch.get_num_threads(), torch.get_default_dtype())

def count():
    return psutil.Process().num_threads()

weights = torch.zeros(1 << 20)
weights.grad = torch.ones_like(weights)
opt = fastopt.torch.SGD([weights], lr=1.0, backend="c")
for threads in (1, 3):
    torch.set_num_threads(threads)
    weights.grad.mul_(1)
    started = count()
    opt.step()
    assert count() <= started, "the step started threads of its own"
assert (weights.numpy() == -2).all()
if os.fork() == 0:
    signal.alarm(30)
    opt.step()
    os._exit(0 if (weights.numpy() == -3).all() else 1)
assert os.wait()[1] == 0
"""


@needs_linux
def test_steps_borrow_torchs_threads_and_survive_a_fork():
    assert openmp.runtime is not None
    environment = {**os.environ, "FASTOPT_NUM_THREADS": "4"}
    subprocess.run([sys.executable, "-c", THREADS_AND_FORK], env=environment, check=True)


@pytest.mark.slow
def test_a_trainer_follows_torch_and_resumes():
    example = Path(__file__).parents[2] / "examples" / "finetune_distilgpt2.py"
    printed = subprocess.check_output([sys.executable, example, "--steps", "6"], text=True)
    assert "bit for bit: True" in printed


def test_state_is_saved_after_a_scheduler_has_left_a_negative_rate():
    param = torch.zeros(3, requires_grad=True)
    opt, param.grad = fastopt.torch.Adam([param]), torch.ones(3)
    opt.step()
    opt.param_groups[0]["lr"] = -1e-3
    opt.load_state_dict(opt.state_dict())
    assert opt.state[param]["step"] == 1


def test_momentum_that_starts_late_starts_undamped():
    ends = []
    for library in (torch.optim, fastopt.torch):
        param = torch.zeros(3, requires_grad=True)
        opt, param.grad = library.SGD([param], lr=1, dampening=0.5), torch.ones(3)
        for momentum in (0, 0.5, 0.5):
            opt.param_groups[0]["momentum"] = momentum
            opt.step()
        ends.append(param.tolist())
    assert ends == [[-3, -3, -3]] * 2


def test_an_option_of_the_whole_optimizer_cannot_be_edited_into_a_group():
    opt = fastopt.torch.Adam([torch.zeros(3, requires_grad=True)])
    opt.param_groups[0]["max_grad_norm"] = 1.0
    with pytest.raises(ValueError, match="whole optimizer"):
        opt.step()


def test_a_caught_error_does_not_make_the_next_step_unscale_twice():
    param = torch.nn.Parameter(torch.zeros(1))
    opt, scaler = (
        fastopt.torch.AdamW([param], fused=True),
        torch.amp.GradScaler("cpu", init_scale=4.0),
    )
    scaler.scale((param * 1e30).sum()).backward()  # finite for the scaler, too large to square
    with pytest.raises(fastopt.NonFiniteGradientError):
        scaler.step(opt)
    scaler.update()
    opt.zero_grad()
    scaler.scale(param.sum()).backward()
    scaler.step(opt)
    assert opt.state[param]["exp_avg"].item() == pytest.approx(0.1)
