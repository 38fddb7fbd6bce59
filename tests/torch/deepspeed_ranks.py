"""Run by test_torch_distributed.py on gloo ranks: python deepspeed_ranks.py FOLDER RANK RANKS."""

import itertools
import os
import sys
from unittest import mock

import deepspeed
import pytest
import torch
import torch.distributed as dist
from deepspeed.utils import safe_get_full_fp32_param
from rank_cases import CLIPPED, assert_follows_one_process, follow_the_manual, network, run_checks
from torch_cases import normal

import fastopt
from fastopt.torch import LAMB, Adagrad, AdamW, ScheduleFreeAdamW

PLAIN = {name: CLIPPED[name] for name in ("lr", "eps")}
CLIPPING = {"gradient_clipping": CLIPPED["max_grad_norm"]}
SETUPS = list(itertools.product((1, 2, 3), ("none", "cpu")))  # the stage, and where it offloads


def start(setup, build, **config):
    model, (stage, device) = network(), setup
    config |= {
        "train_micro_batch_size_per_gpu": 4,
        "zero_optimization": {"stage": stage, "offload_optimizer": {"device": device}},
        "zero_allow_untested_optimizer": True,
        "zero_force_ds_cpu_optimizer": False,
    }
    optimizer = build(list(model.parameters()))
    return deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]


def train(engine, steps):
    """Step 9 overflows on the last rank."""
    dtype, ranks, rank = next(engine.parameters()).dtype, dist.get_world_size(), dist.get_rank()
    for step in steps:
        loss = engine(normal((ranks, 4, 40), torch.float32, step)[rank].to(dtype)).square().mean()
        engine.backward(loss * torch.inf if (step, rank) == (9, ranks - 1) else loss)
        engine.step()


def weights(engine):
    return [safe_get_full_fp32_param(param).clone() for param in engine.parameters()]


def check_deepspeeds_clipping_and_a_resume_match_one_process(folder):
    for number, setup in enumerate(SETUPS):
        engine = start(setup, lambda params: AdamW(params, **PLAIN), **CLIPPING)
        train(engine, range(2))
        engine.save_checkpoint(folder / str(number))
        resumed = start(setup, lambda params: AdamW(params, lr=9.0), **CLIPPING)
        resumed.load_checkpoint(folder / str(number))
        train(resumed, range(2, 4))
        assert_follows_one_process(weights(resumed), range(4))


def check_the_manuals_recipe_matches_one_process(folder):
    engine = follow_the_manual("deepspeed", deepspeed=deepspeed)["engine"]
    train(engine, range(4))
    assert_follows_one_process(weights(engine), range(4))


def check_our_clipping_takes_the_whole_norm_or_says_what_to_pass(folder):
    world = dist.group.WORLD
    for setup in SETUPS:
        engine = start(setup, lambda params: AdamW(params, **CLIPPED, norm_group=world))
        train(engine, range(4))
        assert_follows_one_process(weights(engine), range(4))
        for build in (
            lambda params: AdamW(params, **CLIPPED),
            lambda params: AdamW(
                [{"params": params[:2]}, {"params": params[2:]}], **CLIPPED, norm_group=world
            ),
        ):
            with pytest.raises(ValueError, match=r"gradient_clipping.*norm_group"):
                train(start(setup, build), [0])
        with pytest.raises(ValueError, match="rowwise needs whole rows"):
            train(start(setup, lambda params: Adagrad(params, rowwise=True)), [0])
        with pytest.raises(ValueError, match="LAMB needs whole tensors"):
            train(start(setup, LAMB), [0])


def check_eval_is_refused_since_it_cannot_reach_the_model(folder):
    train(engine := start(SETUPS[0], ScheduleFreeAdamW), [0])
    with pytest.raises(ValueError, match="under DeepSpeed"):
        engine.basic_optimizer.eval()
    train(engine, [1])


# DeepSpeed asks for float16 arithmetic in hardware, but torch has it on any CPU.
@mock.patch.object(type(deepspeed.get_accelerator()), "is_fp16_supported", lambda _: True)
def check_a_float16_overflow_on_one_rank_is_skipped_by_all(folder):
    config = {"fp16": {"enabled": True, "initial_scale_power": 4}, **CLIPPING}
    for setup in SETUPS:
        ours = start(setup, lambda params: AdamW(params, **PLAIN), **config)
        theirs = start(setup, lambda params: torch.optim.AdamW(params, **PLAIN), **config)
        for engine in (ours, theirs):
            train(engine, [0, 9, 1])
        assert ours.skipped_steps == 1
        torch.testing.assert_close(weights(ours), weights(theirs))


def check_a_float32_overflow_on_one_rank_changes_no_rank(folder):
    for setup in SETUPS:
        engine = start(setup, lambda params: AdamW(params, **PLAIN))
        train(engine, [0])
        before = weights(engine)
        try:  # some stages look for it themselves, and the others pass it on
            train(engine, [9])
        except fastopt.NonFiniteGradientError as error:
            assert "not applied" in str(error)
        else:
            assert engine.skipped_steps == 1
        torch.testing.assert_close(weights(engine), before, rtol=0, atol=0)


if __name__ == "__main__":
    os.environ.update(RANK=sys.argv[2], LOCAL_RANK=sys.argv[2], WORLD_SIZE=sys.argv[3])
    with mock.patch("deepspeed.comm.torch.build_shm_op", lambda: None):  # minutes of compiling
        run_checks(globals())
