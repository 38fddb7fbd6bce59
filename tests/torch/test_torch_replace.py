"""`replace` in fastopt.torch: a parameter that is grown, pruned and reordered."""

import copy

import numpy as np
import pytest
import torch
from table import FORMATS, STATEFUL, each
from torch import nn
from torch_cases import assert_same_bits, normal, parameters, params_of, run, through_a_file

import fastopt
from fastopt import rules
from fastopt.torch import Adam, AdamW, Optimizer

SHAPES, ROWS = [(6, 50), (4,)], [5, 0, 0, -1, 3, -1, 2]


def moved(param, rows=ROWS):
    return nn.Parameter(param.detach()[rows].clone())


def assert_replaces_as_the_core_does(rule, dtype, device="cpu", rebind=False, **options):
    params = parameters(dtype, SHAPES, device)
    twins = [x.detach().clone() for x in params]
    opt, core = Optimizer(params, rule, **options), fastopt.Optimizer(twins, rule, **options)
    for step in range(5):
        if step == 3:
            new = moved(params[0])
            if rebind:
                params[0].data, params[0].grad, new = new.data, None, params[0]
            opt.replace(params[0], new, rows=torch.tensor(ROWS, device=device))
            core.replace(twins[0], twins[0][ROWS], rows=ROWS)
        run(opt, steps=[step])
        core.step([x.grad for x in params_of(opt)])
    assert all(map(torch.equal, params_of(opt), core.params))
    assert [state["step"] for state in opt.state.values()] == [5, 5]


@each("rule", STATEFUL)
def test_every_rule_moves_its_state_as_the_core_does(rule):
    assert_replaces_as_the_core_does(rule, torch.float32)


@each("storage", FORMATS)
@pytest.mark.parametrize("rebind", [False, True])
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_every_format_moves_as_in_the_core(storage, rebind, device):
    dtype, options = getattr(torch, np.dtype(storage[0]).name), storage[2]
    assert_replaces_as_the_core_does(
        rules.NAdam(0.1), dtype, device, rebind, ema_decay=0.9, **options
    )


def test_complex_rows_and_the_callers_own_keys_go_on():
    opt = Adam(params := parameters(torch.complex64, SHAPES))
    run(opt, steps=[0])
    opt.state[params[0]]["note"] = "mine"
    moment, new = opt.state[params[0]]["exp_avg"], moved(params[0], [0, 1, 2, 3, 4, 5, 0])
    opt.replace(params[0], new)
    assert torch.equal(opt.state[new]["exp_avg"], torch.cat([moment, torch.zeros(1, 50)]))
    assert opt.state[new]["note"] == "mine"


def test_a_parameter_with_no_state_yet_gets_none():
    opt = Adam(params := parameters(shapes=SHAPES))
    opt.replace(params[0], new := moved(params[0]), ROWS)
    assert params_of(opt)[0] is new
    assert not opt.state


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        (lambda a, b: (moved(a), moved(a)), ValueError, "not one of this optimizer's"),
        (lambda a, b: (a, b), ValueError, "is already parameter 1"),
        (lambda a, b: (a, a[:2]), ValueError, "not a leaf"),
        (lambda a, b: (a, np.zeros((6, 50))), TypeError, "must be a tensor"),
        (lambda a, b: (a, torch.zeros(6, 50).double()), TypeError, "float64"),
        (lambda a, b: (a, torch.zeros(6, 5)), ValueError, "more than its number of rows"),
        (lambda a, b: (a, moved(a), [0]), ValueError, "rows"),
        (lambda a, b: (a, moved(a), [6] * 7), IndexError, "has 6 rows"),
        (lambda a, b: (a, moved(a), torch.ones(7).bool()), TypeError, "mask"),
    ],
)
def test_a_refused_replacement_changes_nothing(arguments, error, message):
    opt = AdamW(parameters(shapes=SHAPES), state_dtype="int8")
    run(opt, steps=[0])
    before = copy.deepcopy(opt)
    with pytest.raises(error, match=message):
        opt.replace(*arguments(*params_of(opt)))
    run(opt, before, steps=[1])
    assert_same_bits(opt, before)


def replace_by_hand(opt, old, new, rows):
    """The surgery that a splatting loop does on torch's Adam."""
    state = opt.state.pop(old)
    for key in ("exp_avg", "exp_avg_sq"):
        state[key] = state[key][rows]
        state[key][rows < 0] = 0
    opt.state[new] = state
    next(group for group in opt.param_groups if group["params"][0] is old)["params"][0] = new


def splat(cls, replace):
    """Fits a curve with Gaussians that are cloned, added and pruned, and resumes on the way."""

    def optimizer(params):
        groups = zip(params, (0.02, 0.05, 0.1), strict=True)
        return cls([{"params": [x], "lr": lr} for x, lr in groups], eps=1e-15)

    grid, losses = torch.linspace(-2, 2, 50, dtype=torch.float64), []
    opt = optimizer([nn.Parameter(normal((4, 1), torch.float64, seed)) for seed in range(3)])
    for step in range(1, 60):
        centers, sharpness, opacity = params = params_of(opt)
        image = (opacity.sigmoid() * (-sharpness.exp() * (grid - centers) ** 2).exp()).sum(0)
        loss = (image - (3 * grid).sin().square()).square().mean()
        opt.zero_grad()
        loss.backward()
        opt.step()
        losses.append(loss.item())
        if step % 15 == 0:
            kept, cloned = opacity.flatten().argsort()[1:], centers.grad.flatten().abs().topk(2)[1]
            rows = torch.cat([kept, cloned[:1], torch.tensor([-1])])
            for old in params:
                values = old.detach()[torch.cat([kept, cloned])]
                values[-2:] -= 0.3
                replace(opt, old, nn.Parameter(values), rows)
        if step == 30:
            saved, opt = through_a_file(opt.state_dict()), optimizer(params_of(opt))
            opt.load_state_dict(saved)
    return params_of(opt), losses


def test_a_splatting_loop_follows_torch():
    params, losses = splat(Adam, Adam.replace)
    torch.testing.assert_close((params, losses), splat(torch.optim.Adam, replace_by_hand))
    assert len(params[0]) == 7
    assert losses[-1] < losses[0] / 2
