"""The runs behind tests/data/v*/, which every later release must open.

Running this writes the present format version's files, where they are missing. Never rewrite one.
"""

from pathlib import Path

import numpy as np
from table import FORMATS

import fastopt
from fastopt.checkpoint.tensorfile import VERSION
from fastopt.optim import files
from fastopt.optim.values import read_state
from fastopt.schedules import Performance, Warmup

FOLDER = Path(__file__).with_name("data")
SHAPES = {"matrix": (3, 50), "bias": (3,)}
STEPS = 3


def wave(dtype, phase):
    """Arrays that no random generator's release can change. The matrix is in Fortran order."""
    return {
        name: np.sin(np.arange(np.prod(shape)) * 0.7 + phase)
        .astype(dtype)
        .reshape(shape, order="F")
        for name, shape in SHAPES.items()
    }


def run(storage):
    weight_dtype, grad_dtype, options = FORMATS[storage]
    schedule = Warmup(Performance(0.1), 2)
    opt = fastopt.NAdam(wave(weight_dtype, 0), schedule, ema_decay=0.9, seed=7, **options)
    for step in range(STEPS):
        opt.step(wave(grad_dtype, step + 1))
    for loss in (2.0, 3.0):
        schedule.observe(loss)
    return opt


def meaning(opt):
    """Some of the values that the stored bits stand for. Each file records them when written."""
    decoded = [opt.read_master()["matrix"], opt.ema["matrix"]]
    decoded += [read_state(opt.engine, 0, name) for name in ("exp_avg", "exp_avg_sq")]
    return [array.flat[::7].tolist() for array in decoded]


if __name__ == "__main__":
    for name in FORMATS:
        path = FOLDER / f"v{VERSION}" / f"{name}.safetensors"
        path.parent.mkdir(parents=True, exist_ok=True)
        if not path.exists():
            opt = run(name)
            files.save(opt.engine, path, meaning=meaning(opt))
