"""The rules that need more of fastopt.torch than Adam does, and groups with their own rule."""

import copy
import inspect

import pytest
import torch
import torch.distributed.checkpoint as dcp
from table import each, each_backend
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict
from torch.optim import lr_scheduler
from torch_cases import (
    assert_close,
    assert_same_bits,
    both,
    feed,
    normal,
    parameters,
    params_of,
    run,
    through_a_file,
)

import fastopt.torch
from fastopt import rules
from fastopt.torch import SGD, Adafactor, Adam, AdamW, AdEMAMix, Muon, SparseAdam

MATRICES = [(5, 7), (9, 4)]
each_class = each("cls", {x.__name__: getattr(fastopt.torch, x.__name__) for x in rules.BUILTIN})


def test_all_of_torch_optim_is_there_but_lbfgs():
    classes = {name for name, x in vars(torch.optim).items() if inspect.isclass(x)}
    assert classes - set(fastopt.torch.__all__) == {"LBFGS"}


def swapped(first, name, shapes):
    """New optimizers, each of which has taken over from the other library's."""
    second = both(name, {}, shapes=shapes)
    for source, target in zip(first, reversed(second), strict=True):
        with torch.no_grad():
            torch._foreach_copy_(params_of(target), params_of(source))
        target.load_state_dict(through_a_file(source.state_dict()))
    return second


def test_adafactor_follows_torch_and_takes_turns_with_it():
    shapes = [(5, 7), (6, 5, 3, 3), (131,), (), (1, 4)]
    first = both("Adafactor", {"lr": 0.1, "weight_decay": 0.1, "d": 1.5}, shapes=shapes)
    run(*first, steps=range(3))
    second = swapped(first, "Adafactor", shapes)
    run(*first, *second, steps=range(3, 6))
    for ours in (first[0], second[0]):
        for theirs in (first[1], second[1]):
            assert_close(ours, theirs)
        assert [x.keys() for x in ours.state.values()] == [x.keys() for x in theirs.state.values()]


def test_muon_takes_turns_with_torch():
    first = both("Muon", {"lr": 0.1, "momentum": 0.8}, shapes=MATRICES)
    run(*first, steps=range(3))
    second = swapped(first, "Muon", MATRICES)
    starts = copy.deepcopy([params_of(opt) for opt in first])
    run(*first, *second, steps=range(3, 6))
    for source, target, start in zip(first, reversed(second), starts, strict=True):
        for own, other, old in zip(params_of(source), params_of(target), start, strict=True):
            assert (own - other).norm() < 0.03 * (own - old).norm()  # torch iterates in bfloat16
            buffers = source.state[own]["momentum_buffer"], target.state[other]["momentum_buffer"]
            torch.testing.assert_close(*buffers)


def feed_rows(param, step):
    rows = torch.tensor([[step % 3, 4, step % 3]])
    values = normal((3, *param.shape[1:]), param.dtype, step)
    param.grad = torch.sparse_coo_tensor(rows, values, param.shape, check_invariants=True)


def run_on_rows(*optimizers, steps):
    for step in steps:
        for opt in optimizers:
            for param in params_of(opt):
                feed_rows(param, step)
            opt.step()


@each_backend
@pytest.mark.filterwarnings("ignore:Sparse invariant")
def test_sparse_adam_follows_torch_and_takes_turns_with_it(backend):
    options = {"lr": 0.1, "eps": 0.05, "betas": (0.8, 0.95)}
    first = both("SparseAdam", options, shapes=MATRICES, backend=backend, check="full")
    run_on_rows(*first, steps=range(3))
    second = swapped(first, "SparseAdam", MATRICES)
    run_on_rows(*first, *second, steps=range(3, 6))
    for opt in (first[0], *second):
        torch.testing.assert_close(params_of(opt), params_of(first[1]))
        assert [state["step"] for state in opt.state.values()] == [6, 6]


@pytest.mark.parametrize("name", ["ASGD", "Rprop"])
def test_torch_goes_on_from_state_that_no_step_has_written(name):
    (ours, theirs), (_, loaded) = (both(name, {}, shapes=MATRICES) for _ in range(2))
    for opt in (ours, theirs):
        opt.param_groups[0]["lr"] = 0.25
    ours.share_memory()
    loaded.load_state_dict(through_a_file(ours.state_dict()))
    run(ours, theirs, loaded, steps=range(2))
    torch.testing.assert_close(params_of(loaded), params_of(theirs))
    assert_close(ours, theirs)


@pytest.mark.parametrize("state_dtype", [None, "int8"])
def test_rprop_gives_a_step_size_to_held_and_new_rows(state_dtype):
    (old,), (new,) = parameters(shapes=[(5, 7)]), parameters(shapes=[(6, 7)])
    opt = fastopt.torch.Rprop([old], lr=0.25, state_dtype=state_dtype)
    feed(opt, 0)[0].grad[0] = torch.nan
    with pytest.raises(fastopt.NonFiniteGradientError):
        opt.step()
    opt.replace(old, new)
    sizes = opt.portable_state_dict()["state"][0]["step_size"]
    torch.testing.assert_close(sizes, torch.full((6, 7), 0.25))


def test_sparse_adam_refuses_a_gradient_of_single_elements():
    (param,) = parameters(shapes=[(3, 3)])
    param.grad = torch.eye(3).to_sparse()
    with pytest.raises(ValueError, match="SparseAdam updates whole rows"):
        SparseAdam([param]).step()


@pytest.mark.parametrize("cls", [Adafactor, Muon])
def test_rules_for_matrices_refuse_complex_weights(cls):
    with pytest.raises(TypeError, match=f"{cls.__name__} cannot take torch.complex64"):
        cls(parameters(torch.complex64, MATRICES))
    opt = cls(params := parameters(shapes=MATRICES))
    params[0].data = params[0].data.to(torch.complex64)
    with pytest.raises(TypeError, match=f"{cls.__name__} cannot take torch.complex64"):
        run(opt, steps=[0])


@pytest.mark.parametrize("name", ["LAMB", "LARS", "StableAdamW", "ScheduleFreeAdamW", "FTRL"])
def test_complex_weights_step_as_pairs_of_real_ones(name):
    params = parameters(torch.complex64)
    pairs = [torch.view_as_real(x.detach()).clone() for x in params]
    opt, real = (getattr(fastopt.torch, name)(x) for x in (params, pairs))
    for step in range(3):
        run(opt, steps=[step])
        for param, pair in zip(params, pairs, strict=True):
            pair.grad = torch.view_as_real(param.grad)
        real.step()
    torch.testing.assert_close([torch.view_as_real(x) for x in params], pairs, rtol=0, atol=0)


def test_one_cycle_moves_the_first_of_three_betas():
    opt, by_hand = (AdEMAMix(parameters()) for _ in range(2))
    scheduler = lr_scheduler.OneCycleLR(opt, 0.1, total_steps=10)
    for step in range(4):
        group = opt.param_groups[0]
        by_hand.param_groups[0].update(lr=group["lr"], betas=(group["betas"][0], 0.999, 0.9999))
        run(opt, by_hand, steps=[step])
        scheduler.step()
    assert group["betas"][0] != 0.9
    assert all(map(torch.equal, params_of(opt), params_of(by_hand)))


@each_class
def test_a_scaler_skips_an_overflow_and_unscales_the_rest(cls):
    scaled, plain = (cls(parameters(shapes=MATRICES), fused=True) for _ in range(2))
    scaler = torch.amp.GradScaler("cpu", init_scale=16.0)
    for step in range(3):
        for param in feed(scaled, step):
            param.grad = scaler.scale(param.grad * (torch.inf if step == 1 else 1))
        scaler.step(scaled)
        scaler.update()
    run(plain, steps=[0, 2])
    torch.testing.assert_close(params_of(scaled), params_of(plain))


def mixed(**options):
    matrices, others = parameters(shapes=MATRICES), parameters(shapes=[(7,), (3, 3)])
    groups = [{"params": matrices}, {"params": others, "rule": "AdamW", "lr": 0.01}]
    return Muon(groups, lr=0.1, **options)


@pytest.mark.parametrize("flatten", [False, True])
@pytest.mark.parametrize("make", [Adafactor, fastopt.torch.ASGD, fastopt.torch.Rprop, "mixed"])
@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_a_distributed_checkpoint_continues_bit_for_bit(make, flatten, tmp_path):
    first, second = (mixed() if make == "mixed" else make(parameters()) for _ in range(2))
    models = [torch.nn.ParameterList(params_of(opt)) for opt in (first, second)]
    options = StateDictOptions(flatten_optimizer_state_dict=flatten)
    run(first, steps=range(2))
    saved, loaded = (
        dict(zip("mo", get_state_dict(*pair, options=options), strict=True))
        for pair in zip(models, (first, second), strict=True)
    )
    dcp.save(saved, checkpoint_id=tmp_path)
    dcp.load(loaded, checkpoint_id=tmp_path)
    parts = {"model_state_dict": loaded["m"], "optim_state_dict": loaded["o"]}
    set_state_dict(models[1], second, **parts, options=options)
    run(first, second, steps=range(2, 4))
    assert_same_bits(first, second)


def test_groups_with_their_own_rules_share_a_clip_and_a_scheduler():
    opt = mixed(max_grad_norm=1.0)
    opt.add_param_group({"params": parameters(shapes=[(4,)]), "rule": rules.SGD(0.5, momentum=0.9)})
    lists = copy.deepcopy([group["params"] for group in opt.param_groups])
    apart = Muon(lists[0], 0.1), torch.optim.AdamW(lists[1], 0.01), SGD(lists[2], 0.5, 0.9)
    schedulers = [lr_scheduler.CosineAnnealingLR(x, 5) for x in (opt, *apart)]
    twins = [param for own in lists for param in own]
    for step in range(4):
        for twin, param in zip(twins, feed(opt, step), strict=True):
            twin.grad = param.grad.clone()
        norm = torch.nn.utils.clip_grad_norm_(twins, 1.0)
        for stepper in (opt, *apart, *schedulers):
            stepper.step()
        assert opt.last_step.grad_norm == pytest.approx(norm.item(), rel=1e-5)
    torch.testing.assert_close(params_of(opt)[2:], twins[2:])
    for found, wanted, start in zip(
        params_of(opt), twins, parameters(shapes=MATRICES), strict=False
    ):
        assert (found - wanted).norm() < 0.03 * (wanted - start).norm()  # products in bfloat16


@pytest.mark.parametrize("rule", ["Adagrad", "SparseAdam"])
@pytest.mark.filterwarnings("ignore:Sparse invariant")
def test_sparse_tables_follow_their_rule_beside_adam(rule):
    (table, dense), twins = (parameters(shapes=MATRICES) for _ in range(2))
    opt = Adam([{"params": [dense]}, {"params": [table], "rule": rule, "eps": 0.1}], lr=0.1)
    apart = getattr(torch.optim, rule)(twins[:1], eps=0.1), torch.optim.Adam(twins[1:], lr=0.1)
    for step in range(4):
        opt.load_state_dict(through_a_file(opt.state_dict()))
        for own, other in ((table, dense), twins):
            feed_rows(own, step)
            other.grad = normal(other.shape, other.dtype, step)
        for stepper in (opt, *apart):
            stepper.step()
    torch.testing.assert_close([table, dense], twins)


def test_one_cycle_takes_groups_with_and_without_betas():
    matrices, others = parameters(shapes=MATRICES), parameters()
    for opt in (mixed(), AdamW([{"params": others}, {"params": matrices, "rule": "Muon"}])):
        scheduler = lr_scheduler.OneCycleLR(opt, [0.1, 0.01], total_steps=10)
        for step in range(2):
            run(opt, steps=[step])
            scheduler.step()
        assert [group["lr"] for group in opt.param_groups] == pytest.approx([0.1, 0.01])


def test_one_state_dict_has_all_groups_and_checks_their_rules():
    opt, resumed = mixed(state_dtype="int8"), mixed()
    run(opt, steps=range(2))
    saved = through_a_file(opt.state_dict())
    with torch.no_grad():
        torch._foreach_copy_(params_of(resumed), params_of(opt))
    resumed.load_state_dict(saved)
    run(opt, resumed, steps=range(2, 4))
    assert_same_bits(opt, resumed)
    assert_same_bits(opt, copy.deepcopy(opt))

    lists = [group["params"] for group in mixed().param_groups]
    other = Muon([{"params": lists[0]}, {"params": lists[1], "rule": "LAMB"}])
    with pytest.raises(ValueError, match="not LAMB's: its group's rule is AdamW"):
        other.load_state_dict(saved)


def test_a_group_with_a_rule_of_ones_own_is_saved_by_name():
    @rules.custom(rules.State("total", signed=True))
    def summing(w, g, total, *, lr=0.1):
        return lr * (total + g), total + g

    opt, resumed = (
        Adam([{"params": parameters(), "rule": summing()}], backend="numpy") for _ in range(2)
    )
    run(opt, resumed, steps=[0])
    resumed.state.clear()
    resumed.load_state_dict(through_a_file(opt.state_dict()))
    run(opt, resumed, steps=[1])
    assert_same_bits(opt, resumed)


def test_a_refused_group_keeps_no_defaults_of_the_rule_that_refused_it():
    group = {"params": parameters(shapes=[(3,)])}
    with pytest.raises(ValueError, match="Muon needs two axes"):
        Muon([group])
    group["rule"] = "AdamW"
    assert Muon([group]).param_groups[0]["weight_decay"] == 0.01


def test_a_load_fixes_the_form_of_decay_only_in_adamws_groups():
    opt = AdamW([{"params": parameters(), "rule": x} for x in ("Adam", "AdamW")])
    saved = opt.state_dict()
    for group, decoupled in zip(saved["param_groups"], (True, False), strict=True):
        group["decoupled_weight_decay"] = decoupled
    opt.load_state_dict(saved)
    assert [group["decoupled_weight_decay"] for group in opt.param_groups] == [True, True]


def test_an_unknown_rule_is_refused_and_adds_no_group():
    opt = mixed()
    with pytest.raises(ValueError, match="rule"):
        opt.add_param_group({"params": parameters(), "rule": "AdamX"})
    assert len(opt.param_groups) == 2


@pytest.mark.parametrize("applies", [False, True])
def test_lr_scale_multiplies_a_schedulers_rate_only_on_request(applies):
    opt = SGD([{"params": parameters(), "lr_scale": 0.25}], lr=1.0, apply_lr_scale=applies)
    opt, plain = copy.deepcopy(opt), SGD(parameters(), lr=0.25 if applies else 1.0)
    schedulers = [lr_scheduler.StepLR(x, 1, 0.5) for x in (opt, plain)]
    for step in range(3):
        run(opt, plain, steps=[step])
        for scheduler in schedulers:
            scheduler.step()
    assert all(map(torch.equal, params_of(opt), params_of(plain)))
    assert opt.param_groups[0]["lr"] == 0.125


def test_a_bad_lr_scale_is_refused():
    with pytest.raises(ValueError, match="lr_scale"):
        SGD([{"params": parameters(), "lr_scale": -1}], apply_lr_scale=True)
    with pytest.raises(ValueError, match="replays would not follow lr_scale"):
        SGD(parameters(), apply_lr_scale=True, capturable=True)
