"""Run by test_torch_distributed.py on gloo ranks: python torch_ranks.py FOLDER RANK RANKS."""

import copy
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from rank_cases import (
    CLIPPED,
    assert_follows_one_process,
    backward,
    follow_the_manual,
    network,
    run_checks,
    train,
    weights,
    whole,
)
from torch import nn
from torch.amp import GradScaler
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_optimizer_state_dict,
    get_state_dict,
    set_state_dict,
)
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
from torch.distributed.fsdp import fully_shard
from torch.distributed.fsdp.sharded_grad_scaler import ShardedGradScaler
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.nn.parallel import DistributedDataParallel
from torch_cases import feed, normal, parameters, through_a_file

import fastopt
from fastopt import rules
from fastopt.torch import (
    ASGD,
    LAMB,
    SGD,
    AdaDec,
    Adafactor,
    Adagrad,
    AdamW,
    Muon,
    NAdam,
    Optimizer,
    ScheduleFreeAdamW,
)

WHOLE = StateDictOptions(full_state_dict=True)


def sharded_network(dtype=torch.float32, **options):
    model = network(dtype)
    fully_shard(model, **options)
    return model


def check_ddp_matches_one_process(folder):
    model = DistributedDataParallel(network(), gradient_as_bucket_view=True)
    opt = AdamW(model.parameters(), **CLIPPED)
    train(model, opt, range(4))
    assert opt.last_step.grad_norm == assert_follows_one_process(model, range(4))


def check_zero_clips_by_the_global_norm_and_resumes(folder):
    for bucket_view in (False, True):
        model = DistributedDataParallel(network())
        first, second = (
            {"parameters_as_bucket_view": bucket_view, **CLIPPED, **changes}
            for changes in ({}, {"lr": 9.0})
        )
        opt = ZeroRedundancyOptimizer(model.parameters(), AdamW, **first)
        train(model, opt, range(2))
        opt.consolidate_state_dict()
        saved = [opt.state_dict() if dist.get_rank() == 0 else None]
        dist.broadcast_object_list(saved)
        opt = ZeroRedundancyOptimizer(model.parameters(), AdamW, **second)
        opt.load_state_dict(through_a_file(saved[0]))
        train(model, opt, range(2, 4))
        assert opt.optim.last_step.grad_norm == assert_follows_one_process(model, range(4))


def check_zero_has_the_bits_of_one_process_in_narrow_formats(folder):
    options = {"lr": 0.1, "state_dtype": "int8", "master_weights": False}
    for shapes in ([(300,), (5, 7), (131,)], [(300,)]):  # the second leaves ranks with nothing
        params, twins = (parameters(torch.bfloat16, shapes) for _ in range(2))
        pair = ZeroRedundancyOptimizer(params, NAdam, **options), NAdam(twins, **options)
        for step in range(3):
            for param in (*params, *twins):
                param.grad = normal(param.shape, param.dtype, step)
            for opt in pair:
                opt.step()
        assert all(map(torch.equal, params, twins))


def check_fsdp_matches_one_process(folder):
    ranks = dist.get_world_size()
    meshes = [init_device_mesh("cpu", (ranks,))] + [
        init_device_mesh("cpu", shape, mesh_dim_names=("replicas", "shards"))
        for shape in ((ranks, 1), (1, ranks))
    ]
    for mesh in meshes:
        model = sharded_network(mesh=mesh)
        opt = AdamW(model.parameters(), **CLIPPED)
        train(model, opt, range(4))
        assert opt.last_step.grad_norm == assert_follows_one_process(model, range(4))
        assert [state["step"] for state in opt.state.values()] == [4] * 4


def check_every_placement_counts_once_and_rounds_as_one_process_does(folder):
    mesh, shapes = init_device_mesh("cpu", (dist.get_world_size(),)), [(5, 128), (3, 4), (6,)]
    options = {"lr": 0.1, "state_dtype": "int8", "master_weights": False}
    twins = parameters(torch.bfloat16, shapes)
    params = [
        nn.Parameter(distribute_tensor(twins[0].detach().clone(), mesh, [Shard(0)])),
        nn.Parameter(distribute_tensor(twins[1].detach().clone(), mesh, [Replicate()])),
        copy.deepcopy(twins[2]),
    ]
    pair = AdamW(params, **options), AdamW(twins, **options)
    for step in range(3):
        grads = [normal(shape, torch.bfloat16, step) for shape in shapes]
        for twin, grad in zip(twins, grads, strict=True):
            twin.grad = grad
        params[0].grad = distribute_tensor(grads[0], mesh, [Shard(0)])
        params[1].grad = DTensor.from_local(grads[1] * (dist.get_rank() == 0), mesh, [Partial()])
        params[2].grad = grads[2]
        for opt in pair:
            opt.step()
    norm = torch.cat([grad.double().flatten() for grad in grads]).norm().item()
    assert pair[0].last_step.grad_norm == pytest.approx(norm, rel=1e-6)
    assert all(map(torch.equal, map(whole, params), twins))


def check_one_ranks_bad_gradient_stops_all(folder):
    builders = [
        (sharded_network, AdamW),
        (network, lambda params, **options: ZeroRedundancyOptimizer(params, AdamW, **options)),
    ]
    for build, optimizer in builders:
        model = build()
        before = weights(model)
        backward(model, 0)
        grad = model[0].weight.grad  # ZeRO gives the largest parameter to rank 0
        if dist.get_rank() == 0:
            (grad.to_local() if isinstance(grad, DTensor) else grad)[0, 0] = torch.inf
        optimizer(model.parameters(), on_nonfinite="skip").step()
        with pytest.raises(fastopt.NonFiniteGradientError, match="not applied"):
            optimizer(model.parameters()).step()
        torch.testing.assert_close(weights(model), before, rtol=0, atol=0)


def check_a_norm_group_joins_ranks_with_other_parameters(folder):
    param = nn.Parameter(torch.zeros(1))
    param.grad = torch.ones(1)
    SGD([param], lr=1.0, max_grad_norm=1.0, norm_group=dist.group.WORLD).step()
    assert param.item() == pytest.approx(-(dist.get_world_size() ** -0.5), rel=1e-5)


def check_step_in_backward_is_refused_before_anything_moves(folder):
    zero = ZeroRedundancyOptimizer(network().parameters(), AdamW)
    models = DistributedDataParallel(network()), sharded_network(), fsdp1_network(True)
    for opt in (zero.optim, *(AdamW(model.parameters()) for model in models)):
        with pytest.raises(ValueError, match=r"refused under torch\.distributed"):
            opt.step_in_backward()

    # Trainers start the process group, and wrap the model, after the optimizer is made.
    opt = AdamW((model := network()).parameters())
    with mock.patch.object(dist, "is_initialized", lambda: False):
        opt.step_in_backward()
    with pytest.raises(ValueError, match=r"refused under torch\.distributed"):
        backward(wrapped := DistributedDataParallel(model), 0)
    torch.testing.assert_close(weights(wrapped), weights(network()), rtol=0, atol=0)


def save(model, opt, path):
    dcp.save(dict(zip("mo", get_state_dict(model, opt), strict=True)), checkpoint_id=path)


def load(model, opt, path):
    saved = dict(zip("mo", get_state_dict(model, opt), strict=True))
    dcp.load(saved, checkpoint_id=path)
    set_state_dict(model, opt, model_state_dict=saved["m"], optim_state_dict=saved["o"])


def check_distributed_checkpoints_continue_bit_for_bit(folder):
    for cls, dtype, options in [
        (NAdam, torch.bfloat16, {"state_dtype": "int8", "ema_decay": 0.9}),
        (AdaDec, torch.float32, {"window": 3, "state_dtype": "bfloat16"}),
        (Adagrad, torch.bfloat16, {"rowwise": True}),
        (Adafactor, torch.bfloat16, {}),
        (ASGD, torch.float32, {"t0": 0}),
    ]:
        model, resumed = sharded_network(dtype), sharded_network(dtype)
        opt, fresh = cls(model.parameters(), 0.05, **options), cls(resumed.parameters(), **options)
        train(model, opt, range(2))
        save(model, opt, folder / cls.__name__)
        load(resumed, fresh, folder / cls.__name__)
        train(model, opt, range(2, 4))
        train(resumed, fresh, range(2, 4))
        torch.testing.assert_close(weights(resumed), weights(model), rtol=0, atol=0)
        states = [
            get_optimizer_state_dict(*each, options=WHOLE)["state"]
            for each in ((model, opt), (resumed, fresh))
        ]
        torch.testing.assert_close(*states, rtol=0, atol=0)


def check_a_gathered_state_dict_continues_bit_for_bit(folder):
    for storage in (None, "int8"):
        model, resumed = (sharded_network(torch.bfloat16) for _ in range(2))
        opt, fresh = (AdamW(x.parameters(), 0.05, state_dtype=storage) for x in (model, resumed))
        train(model, opt, range(2))
        saved = through_a_file(get_state_dict(model, opt, options=WHOLE))
        set_state_dict(
            resumed, fresh, model_state_dict=saved[0], optim_state_dict=saved[1], options=WHOLE
        )
        train(model, opt, range(2, 5))
        train(resumed, fresh, range(2, 5))
        torch.testing.assert_close(weights(resumed), weights(model), rtol=0, atol=0)


def check_distributed_checkpoints_reshard_and_pass_to_and_from_torch(folder):
    for first, second, eps in [
        (AdamW, torch.optim.AdamW, 0.01),
        (torch.optim.AdamW, AdamW, 0.01),
        (Adafactor, torch.optim.Adafactor, (None, 1e-3)),
    ]:
        model, alone = sharded_network(), network()
        opt, fresh = first(model.parameters(), 0.05, eps=eps), second(alone.parameters())
        train(model, opt, range(2))
        save(model, opt, path := folder / f"{first.__module__}.{first.__name__}")
        load(alone, fresh, path)
        train(model, opt, range(2, 4))
        train(alone, fresh, range(2, 4), alone=True)
        torch.testing.assert_close(weights(model), weights(alone))


def check_int8_state_is_refused_under_other_shards(folder):
    model, alone = sharded_network(), network()
    opt = AdamW(model.parameters(), state_dtype="int8")
    train(model, opt, [0])
    save(model, opt, folder / "int8")
    with pytest.raises(dcp.CheckpointException, match="Size mismatch"):
        load(alone, AdamW(alone.parameters(), state_dtype="int8"), folder / "int8")
    moment = opt.portable_state_dict()["state"][0]["exp_avg"]
    assert (moment.shape, moment.dtype) == ((7, 40), torch.float32)
    wanted = 0.1 * whole(model[0].weight.grad)
    torch.testing.assert_close(whole(moment), wanted, rtol=0.13, atol=1e-6)


def check_a_flattened_state_dict_takes_narrow_formats(folder):
    flat = StateDictOptions(flatten_optimizer_state_dict=True)
    models = [sharded_network(torch.bfloat16) for _ in range(2)]
    first, second = (AdamW(x.parameters(), lr=0.1, state_dtype="int8") for x in models)
    train(models[0], first, range(2))
    saved = copy.deepcopy(get_state_dict(models[0], first, options=flat))
    set_state_dict(
        models[1], second, model_state_dict=saved[0], optim_state_dict=saved[1], options=flat
    )
    for model, opt in zip(models, (first, second), strict=True):
        train(model, opt, range(2, 4))
    torch.testing.assert_close(*map(weights, models), rtol=0, atol=0)


def check_fsdp1_gathers_and_scatters_narrow_formats(folder):
    def build(use_orig_params, **options):
        cpu = torch.device("cpu")
        model = FSDP(network(torch.bfloat16), device_id=cpu, use_orig_params=use_orig_params)
        return model, AdamW(model.parameters(), lr=0.01, ema_decay=0.9, **options)

    for use_orig_params in (False, True):
        for state_dtype in (None, "bfloat16", "int8"):
            first, second = (build(use_orig_params, state_dtype=state_dtype) for _ in range(2))
            train(*first, range(2))
            # FSDP1 reuses a buffer, and relies on `cpu()` to copy out of it as from a GPU.
            with mock.patch.object(torch.Tensor, "cpu", torch.Tensor.clone):
                saved = FSDP.optim_state_dict(*first)
            assert saved["state"]["0.weight"]["exp_avg"].shape == (7, 40)
            second[0].load_state_dict(first[0].state_dict())
            second[1].load_state_dict(FSDP.optim_state_dict_to_load(*second, saved))
            loaded = [list(opt.state_dict()["state"].values()) for _, opt in (first, second)]
            torch.testing.assert_close(*loaded, rtol=0.13 * (state_dtype == "int8"), atol=0)
            train(*second, [2])
            assert second[1].last_step.step == 3


def fsdp1_network(use_orig_params):
    return FSDP(network(), device_id=torch.device("cpu"), use_orig_params=use_orig_params)


def gathered(model):
    with FSDP.summon_full_params(model):
        return weights(model)


def check_fsdp1_clips_by_the_whole_norm_or_says_what_to_pass(folder):
    for use_orig_params in (False, True):
        model = fsdp1_network(use_orig_params)
        backward(model, 0)
        for options in (CLIPPED, {"on_nonfinite": "skip"}):
            with pytest.raises(ValueError, match=r"norm_group.*model\.process_group"):
                AdamW(model.parameters(), **options).step()
        with pytest.raises(ValueError, match="rowwise needs whole rows"):
            Adagrad(model.parameters(), rowwise=True).step()
        for cls in (LAMB, Adafactor, Muon):
            with pytest.raises(ValueError, match=f"{cls.__name__} needs whole tensors"):
                cls(model.parameters()).step()
        with pytest.raises(ValueError, match="averages would not reach"):
            ScheduleFreeAdamW(model.parameters()).eval()

        opt = AdamW(model.parameters(), **CLIPPED, norm_group=model.process_group)
        train(model, opt, range(2))
        with mock.patch.object(torch.Tensor, "cpu", torch.Tensor.clone):
            saved = FSDP.optim_state_dict(model, opt)
        opt = AdamW(model.parameters(), **CLIPPED, norm_group=model.process_group)
        opt.load_state_dict(FSDP.optim_state_dict_to_load(model, opt, saved))
        train(model, opt, range(2, 4))
        assert opt.last_step.grad_norm == assert_follows_one_process(gathered(model), range(4))


def check_fsdp2_steps_offloaded_shards_and_resumes(folder):
    runs = (follow_the_manual("fully_shard") for _ in range(2))
    (model, opt), (resumed, fresh) = ((run["model"], run["opt"]) for run in runs)
    train(model, opt, range(2))
    save(model, opt, folder / "offloaded")
    load(resumed, fresh, folder / "offloaded")
    train(resumed, fresh, range(2, 4))
    assert fresh.last_step.grad_norm == assert_follows_one_process(resumed, range(4))


def train_with_an_overflow(model, opt, scaler, spoil):
    """Steps 0 to 3, and between them one whose gradient overflows on the last rank only."""
    for step in (0, 1, 9, 2, 3):
        batches = normal((dist.get_world_size(), 4, 40), torch.float32, step)
        model.zero_grad()
        loss = model(batches[dist.get_rank()]).square().mean()
        is_spoiled = step == 9 and dist.get_rank() == dist.get_world_size() - 1
        scaler.scale(loss * torch.inf if is_spoiled and spoil == "loss" else loss).backward()
        if is_spoiled and spoil == "shard":
            grads = (x.grad for x in model.parameters() if x.grad is not None)
            shards = (x.to_local() if isinstance(x, DTensor) else x for x in grads)
            next(filter(torch.numel, shards)).view(-1)[0] = torch.inf
        scaler.step(opt)
        scaler.update()


def check_an_overflow_on_one_rank_is_skipped_by_all(folder):
    for fused in (None, True):
        options = {**CLIPPED, "fused": fused}
        for cls in (AdamW, partial(ZeroRedundancyOptimizer, optimizer_class=AdamW)):
            model = DistributedDataParallel(network())
            opt = cls(model.parameters(), **options)
            train_with_an_overflow(model, opt, GradScaler("cpu"), "loss")
            assert_follows_one_process(model, range(4))

        model = sharded_network()
        opt = AdamW(model.parameters(), **options)
        train_with_an_overflow(model, opt, GradScaler("cpu"), "shard")
        assert_follows_one_process(model, range(4))

        model = fsdp1_network(use_orig_params=True)
        opt = AdamW(model.parameters(), **options, norm_group=model.process_group)
        train_with_an_overflow(model, opt, ShardedGradScaler("cpu"), "shard")
        assert_follows_one_process(gathered(model), range(4))


def check_scalers_that_know_nothing_of_each_other_stay_in_step(folder):
    for fused in (None, True):
        param, scaler = nn.Parameter(torch.zeros(1)), GradScaler("cpu")
        opt = SGD([param], lr=1.0, max_grad_norm=1.0, norm_group=dist.group.WORLD, fused=fused)
        for step in range(4):
            opt.zero_grad()
            scaler.scale(
                param.sum() * (torch.inf if step == dist.get_rank() == 0 else 1)
            ).backward()
            scaler.step(opt)
            scaler.update()
        assert param.item() == pytest.approx(-3 * dist.get_world_size() ** -0.5, rel=1e-5)
        assert scaler.get_scale() == 2.0**15


LATER_RULES = [
    *(rule(lr=0.05) for rule in rules.BUILTIN[rules.BUILTIN.index(rules.AdEMAMix) :]),
    rules.AdamW(lr=0.05, rowwise=True),
]


def grouped(params, rule):
    """Muon leaves the vectors to a rule that has sums of its own to share."""
    params = list(params)
    others = {"rule": "LAMB", "lr": 0.01} if rule.orthogonalises else {}
    matrices, vectors = ([x for x in params if (x.ndim > 1) == own] for own in (True, False))
    return [{"params": matrices}, {"params": vectors, **others}]


def check_every_rule_matches_one_process_under_zero_and_fsdp(folder):
    ranks, options = dist.get_world_size(), {"max_grad_norm": 0.1}
    hybrid = init_device_mesh("cpu", (1, ranks), mesh_dim_names=("replicas", "shards"))
    replicated = init_device_mesh("cpu", (ranks, 1), mesh_dim_names=("replicas", "shards"))
    for rule in LATER_RULES:
        alone = network(torch.float64)
        train(alone, Optimizer(grouped(alone.parameters(), rule), rule, **options), range(3), True)
        for mesh in (None, hybrid, replicated) if rule.needs_whole_tensor else (None,):
            model = sharded_network(torch.float64, mesh=mesh)
            train(model, Optimizer(grouped(model.parameters(), rule), rule, **options), range(3))
            torch.testing.assert_close(weights(model), weights(alone), rtol=1e-9, atol=1e-12)
        model = DistributedDataParallel(network(torch.float64))
        cls = partial(Optimizer, rule=rule, **options)
        train(model, ZeroRedundancyOptimizer(grouped(model.parameters(), rule), cls), range(3))
        torch.testing.assert_close(weights(model), weights(alone), rtol=1e-9, atol=1e-12)


def check_statistics_are_the_whole_tensors_under_any_cut(folder):
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    cuts = [((131, 5), Shard(0)), ((1, 6), Shard(0)), ((4, 3), Replicate()), ((3, 4, 5), Shard(0))]
    cuts += [((2, 5, 3, 3), Shard(1))]
    for rule in (rule for rule in LATER_RULES if rule.needs_whole_tensor):
        own = cuts if rule.name == "Adafactor" else [*cuts, ((4, 7), Shard(1))]
        twins = parameters(torch.float64, [shape for shape, _ in own])

        def spread(tensors, own=own):
            pairs = zip(tensors, own, strict=True)
            return [distribute_tensor(x.detach().clone(), mesh, [cut]) for x, (_, cut) in pairs]

        params = list(map(nn.Parameter, spread(twins)))
        opt, alone = Optimizer(params, rule, check="full"), Optimizer(twins, rule)
        for step in range(3):
            for param, grad in zip(params, spread(x.grad for x in feed(alone, step)), strict=True):
                param.grad = grad
            if step == 1:
                params[0].grad = twins[0].grad = None
            with mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as all_reduce:
                opt.step()
            alone.step()
            assert all_reduce.call_count <= 3  # the norm, the columns and the tensors
        for param, twin in zip(params, twins, strict=True):
            found = {key: whole(x) for key, x in opt.state[param].items()}
            torch.testing.assert_close(
                (whole(param), found), (twin, alone.state[twin]), rtol=1e-9, atol=1e-12
            )


def check_cuts_that_a_rule_cannot_follow_are_refused(folder):
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    for shape, axis, make, message in [
        ((4, 6), 1, Adafactor, "Adafactor cannot sum"),
        ((2, 4, 6), 1, Adafactor, "Adafactor cannot sum"),
        ((4, 6), 1, partial(AdamW, rowwise=True), "rowwise needs whole rows"),
    ]:
        param = nn.Parameter(distribute_tensor(torch.ones(shape), mesh, [Shard(axis)]))
        param.grad = torch.ones_like(param)
        with pytest.raises(ValueError, match=message):
            make([param]).step()
    with pytest.raises(ValueError, match="cannot move rows between ranks"):
        AdamW([param]).replace(param, nn.Parameter(torch.ones(5, 6)))


def check_eval_mode_reaches_all_ranks_and_its_checkpoints_resume(folder):
    alone, sharded, replica = network(), sharded_network(), DistributedDataParallel(network())
    options, inputs = {"lr": 0.05, "eps": 0.01}, normal((3, 40), torch.float32, 9)
    plain, opt = (ScheduleFreeAdamW(x.parameters(), **options) for x in (alone, sharded))
    zero = ZeroRedundancyOptimizer(replica.parameters(), ScheduleFreeAdamW, **options)
    for steps in (range(3), range(3, 5)):
        train(alone, plain, steps, alone=True)
        for model, outer, inner in ((sharded, opt, opt), (replica, zero, zero.optim)):
            train(model, outer, steps)
            before = weights(model)
            inner.eval()
            with plain.averaged(), torch.no_grad():
                torch.testing.assert_close(model(inputs), alone(inputs))
            with pytest.raises(RuntimeError, match="hold their averages"):
                outer.step()
            if model is sharded:
                save(model, opt, folder / f"eval {steps[0]}")
            with torch.no_grad():
                model(inputs)  # after which FSDP2 keeps the averages gathered
            inner.train()
            torch.testing.assert_close(weights(model), before, rtol=0, atol=0)
    resumed = sharded_network()
    load(resumed, fresh := ScheduleFreeAdamW(resumed.parameters()), folder / "eval 3")
    fresh.train()
    torch.testing.assert_close(weights(resumed), weights(alone))


if __name__ == "__main__":
    run_checks(globals())
