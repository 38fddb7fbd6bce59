"""Saving, loading and copying the optimizers of fastopt.torch."""

import copy
import pickle
from functools import partial

import pytest
import saved_state_dicts
import torch
from table import each
from torch_cases import (
    SHARED,
    assert_close,
    assert_same_bits,
    both,
    parameters,
    run,
    through_a_file,
)

import fastopt.torch
from fastopt.torch import Adam, NAdam


@each("case", SHARED)
def test_state_dicts_pass_in_both_directions(case):
    first = both(*case)
    run(*first, steps=range(3))
    second = both(case[0], {})
    for source, target in zip(first, reversed(second), strict=True):
        with torch.no_grad():
            torch._foreach_copy_(*(x.param_groups[0]["params"] for x in (target, source)))
        target.load_state_dict(through_a_file(source.state_dict()))
    run(*first, *second, steps=range(3, 6))
    assert_close(second[0], first[1])
    assert_close(first[0], second[1])


@pytest.mark.parametrize("switch", ["foreach", "fused"])
def test_torchs_faster_paths_take_our_state(switch):
    ours, theirs = both("AdamW", {switch: True})
    run(ours, theirs, steps=range(2))
    theirs.load_state_dict(through_a_file(ours.state_dict()))
    run(ours, theirs, steps=range(2, 4))
    assert_close(ours, theirs)


STORAGES = {
    "float32 state": (torch.bfloat16, {"ema_decay": 0.9}),
    "int8 state": (torch.bfloat16, {"state_dtype": torch.int8, "master_weights": False}),
    "bfloat16 state": (torch.float16, {"state_dtype": "bfloat16"}),
    "complex": (torch.complex64, {"state_dtype": "int8", "ema_decay": 0.9}),
}


def _reloaded(opt, options):
    fresh = NAdam(copy.deepcopy(opt.param_groups[0]["params"]), **options)
    fresh.load_state_dict(through_a_file(opt.state_dict()))
    return fresh


@each("storage", STORAGES)
@pytest.mark.parametrize("way", ["state_dict", "deepcopy", "pickle"])
def test_a_run_continues_bit_for_bit(storage, way):
    dtype, options = storage
    params = parameters(dtype)
    params[1].data = params[1].data.contiguous(memory_format=torch.channels_last)
    opt = NAdam(params, lr=0.1, max_grad_norm=1.0, **options)
    run(opt, steps=range(3))
    resumed = {
        "state_dict": lambda: _reloaded(opt, {"max_grad_norm": 1.0, **options}),
        "deepcopy": lambda: copy.deepcopy(opt),
        "pickle": lambda: pickle.loads(pickle.dumps(opt)),
    }[way]()
    run(opt, resumed, steps=range(3, 6))
    assert_same_bits(opt, resumed)


def test_loading_shares_nothing_with_another_optimizer_and_copies_none_of_its_own():
    source, target = Adam(parameters()), Adam(parameters())
    run(source, steps=[0])
    before, moments = copy.deepcopy(source), [x["exp_avg"] for x in source.state.values()]
    target.load_state_dict(source.state_dict())
    run(target, steps=[1])
    source.load_state_dict(source.state_dict())
    assert_same_bits(source, before)
    assert all(x["exp_avg"] is m for x, m in zip(source.state.values(), moments, strict=True))


def test_int8_state_converts_between_formats_and_layouts():
    coded, theirs = both("Adam", {}, state_dtype="int8")
    run(theirs, steps=range(3))
    wanted = copy.deepcopy(theirs.state_dict()["state"])
    coded.load_state_dict(theirs.state_dict())
    assert coded.state_dict()["state"][1]["exp_avg_codes"].dtype == torch.uint8
    conv = coded.param_groups[0]["params"][1]
    conv.data = conv.data.contiguous(memory_format=torch.channels_last)
    coded.load_state_dict(coded.state_dict())
    theirs.load_state_dict(coded.portable_state_dict())
    torch.testing.assert_close(
        theirs.state_dict()["state"], wanted, rtol=0.13, atol=1e-5, check_dtype=False
    )

    theirs.load_state_dict(coded.state_dict())
    with pytest.raises(KeyError, match="exp_avg"):  # rather than taking codes for values
        run(theirs, steps=[3])


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda x: x["state"][2].update(exp_avg=torch.zeros(3)), "exp_avg of parameter 2"),
        (lambda x: x["state"][2].pop("exp_avg_sq"), "lacks Adam's exp_avg_sq"),
        (lambda x: x["state"][2].update(step=-1), "step of parameter 2"),
        (lambda x: x["param_groups"][0].update(lr=torch.nan), "lr"),
        (lambda x: x["param_groups"][0]["params"].pop(), "saved groups have"),
    ],
)
def test_a_state_dict_that_does_not_fit_changes_nothing(damage, message):
    opt = Adam(parameters())
    run(opt, steps=[0])
    saved = through_a_file(opt.state_dict())
    run(opt, steps=[1])
    before = copy.deepcopy(opt)
    damage(saved)
    with pytest.raises(ValueError, match=message):
        opt.load_state_dict(saved)
    assert_same_bits(opt, before)


def test_load_hooks_see_the_state():
    opt, seen = Adam(parameters()), []
    run(opt, steps=[0])
    opt.register_load_state_dict_pre_hook(lambda _, saved: seen.append(len(saved["state"])))
    opt.register_load_state_dict_post_hook(lambda own: seen.append(len(own.state)))
    opt.load_state_dict(opt.state_dict())
    assert seen == [5, 5]


@pytest.mark.parametrize("name", saved_state_dicts.RUNS)
def test_the_first_releases_state_dicts_load_and_go_on(name):
    saved = torch.load(saved_state_dicts.FOLDER / f"{name}.pt", weights_only=True)
    opt = saved_state_dicts.build(name)
    torch._foreach_copy_(opt.param_groups[0]["params"], saved["weights"])
    opt.load_state_dict(saved["optimizer"])
    for index, state in saved["optimizer"]["state"].items():
        for key, value in state.items():
            if torch.is_tensor(value):
                assert torch.equal(opt.state_dict()["state"][index][key], value)
    later = saved_state_dicts.train(opt, range(4, 7))
    # Rounding noise is no part of the format. Narrow state passes it on to the weights' moves.
    gap = {"compact": 2**-3, "float16": 2**-7}.get(name, 0)
    for found, wanted, start in zip(later, saved["later"], saved["weights"], strict=True):
        rtol = torch.finfo(found.dtype).eps if gap else 0
        atol = gap * float((wanted - start).abs().max())
        torch.testing.assert_close(found, wanted, rtol=rtol, atol=atol)


def test_a_count_that_the_group_keeps_is_taken_and_none_at_all_is_refused():
    ours, theirs = both("Adam", {"lr": 0.1})
    run(ours, theirs, steps=[0])
    for state in theirs.state.values():
        state["step"].fill_(50_000)
    saved = through_a_file(theirs.state_dict())
    for state in saved["state"].values():
        del state["step"]
    with pytest.raises(ValueError, match="lacks Adam's step"):
        ours.load_state_dict(saved)
    saved["param_groups"][0]["step"] = 50_000
    ours.load_state_dict(saved)
    run(ours, theirs, steps=[1])
    assert_close(ours, theirs)
    assert "step" not in ours.param_groups[0]  # where it would soon be out of date


# These keep the same arrays with the same meaning, so their state passes between them.
SAME_STATE = {"LAMB", "StableAdamW", "Adam", "AdamW", "RAdam"}


@pytest.mark.parametrize("source", [rule.__name__ for rule in fastopt.rules.BUILTIN])
def test_another_rules_state_dict_is_refused_by_name(source):
    matrices = partial(parameters, shapes=[(5, 7), (3, 3)])  # which every rule takes
    opt = getattr(torch.optim, source, getattr(fastopt.torch, source))(matrices())
    run(opt, steps=[0])
    for rule in fastopt.rules.BUILTIN:
        name = rule.__name__
        if name != source and not {name, source} <= SAME_STATE:
            with pytest.raises(ValueError, match=f"{name}'s"):
                getattr(fastopt.torch, name)(matrices()).load_state_dict(opt.state_dict())


def test_state_that_was_cast_loads_whole_or_is_refused():
    options = {"state_dtype": "int8"}
    opt, resumed = (Adam(parameters(torch.bfloat16), **options) for _ in range(2))
    run(opt, resumed, steps=range(2))
    saved = opt.state_dict()
    for state in saved["state"].values():  # as torch's own load_state_dict does
        state.update({k: x.bfloat16() for k, x in state.items() if torch.is_tensor(x) and x.ndim})
    resumed.load_state_dict(saved)
    assert_same_bits(opt, resumed)
    saved["state"][0]["low_bits"] = next(iter(opt.state.values()))["low_bits"].bfloat16()
    with pytest.raises(TypeError, match=r"low_bits .* was cast to torch\.bfloat16"):
        resumed.load_state_dict(saved)
