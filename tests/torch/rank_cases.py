"""What the scripts that run on gloo ranks share: a small model, and its training."""

import re
import sys
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from rank_checks import report
from torch import nn
from torch.distributed.tensor import DTensor
from torch_cases import normal

import fastopt.torch

CLIPPED = {"lr": 0.05, "eps": 0.01, "max_grad_norm": 0.1}


def network(dtype=torch.float32):
    """Its rows do not divide evenly, and the last layer's one row leaves shards empty."""
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(40, 7), nn.Tanh(), nn.Linear(7, 1)).to(dtype)


def backward(model, step, alone=False):
    batches = normal((dist.get_world_size(), 4, 40), next(model.parameters()).dtype, step)
    model.zero_grad()
    model(batches if alone else batches[dist.get_rank()]).square().mean().backward()


def train(model, opt, steps, alone=False):
    for step in steps:
        backward(model, step, alone)
        opt.step()


def whole(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def weights(model):
    return [whole(param.detach()).clone() for param in model.parameters()]


def assert_follows_one_process(model, steps):
    """Against torch's own clipping and AdamW, on all ranks' batches at once. Returns the norm."""
    alone = network()
    opt = torch.optim.AdamW(alone.parameters(), CLIPPED["lr"], eps=CLIPPED["eps"])
    for step in steps:
        backward(alone, step, alone=True)
        norm = nn.utils.clip_grad_norm_(alone.parameters(), CLIPPED["max_grad_norm"])
        opt.step()
    assert norm > CLIPPED["max_grad_norm"]
    torch.testing.assert_close(model if type(model) is list else weights(model), weights(alone))
    return pytest.approx(norm.item(), rel=1e-5)


def follow_the_manual(word, **names):
    """Run the sharding page's recipe that has `word` in it, on a new model. Returns its names."""
    page = (Path(__file__).parents[2] / "docs" / "sharding.md").read_text()
    (recipe,) = (x for x in re.findall(r"```py\n(.*?)```", page, re.DOTALL) if word in x)
    names |= {"torch": torch, "fastopt": fastopt, "model": network()}
    exec(recipe, names)
    return names


def run_checks(namespace):
    """A script's arguments are FOLDER RANK RANKS."""
    folder, rank, ranks = Path(sys.argv[1]), *map(int, sys.argv[2:])
    store = (folder / "rendezvous").as_uri()
    dist.init_process_group("gloo", store, timedelta(seconds=300), ranks, rank)
    report(namespace, folder / f"rank {rank}.json", folder)
    dist.destroy_process_group()
