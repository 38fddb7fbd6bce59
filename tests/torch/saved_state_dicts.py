"""The runs behind tests/data/torch_v1/, which every later release must load and go on from.

Running this writes the files that are missing. Never rewrite one.
"""

from pathlib import Path

import torch

import fastopt.torch

FOLDER = Path(__file__).parents[1] / "data" / "torch_v1"
RUNS = {
    "float32": ("NAdam", torch.float32, {"ema_decay": 0.9}),
    "bfloat16": ("AdamW", torch.bfloat16, {"amsgrad": True}),
    "compact": ("Adam", torch.bfloat16, {"state_dtype": "int8", "master_weights": False}),
    "float16": ("SGD", torch.float16, {"momentum": 0.9, "state_dtype": "bfloat16"}),
    "rowwise": ("Adagrad", torch.float64, {"rowwise": True}),
    "window": ("AdaDec", torch.float32, {"window": 3}),
}


def wave(dtype, phase):
    """Values that no release of a library can change. The matrix is transposed."""
    values = ((torch.arange(153) * 37 + phase * 11) % 101 - 50) / 64
    return [values[:150].reshape(50, 3).to(dtype).t(), values[150:].to(dtype)]


def build(name):
    rule, dtype, options = RUNS[name]
    return getattr(fastopt.torch, rule)(wave(dtype, 0), lr=0.01, backend="c", **options)


def train(opt, steps):
    params = opt.param_groups[0]["params"]
    for step in steps:
        for param, grad in zip(params, wave(params[0].dtype, step), strict=True):
            param.grad = grad
        opt.step()
    return [param.detach().clone() for param in params]


if __name__ == "__main__":
    FOLDER.mkdir(exist_ok=True)
    for name in RUNS:
        if not (FOLDER / f"{name}.pt").exists():
            opt, later = build(name), build(name)
            saved = {"weights": train(opt, range(1, 4)), "optimizer": opt.state_dict()}
            torch.save({**saved, "later": train(later, range(1, 7))}, FOLDER / f"{name}.pt")
