"""The run behind tests/data/mapped_v*/, which every later release must open.

Running this writes the present format version's folder, if it is missing. Never rewrite one.
"""

from pathlib import Path

import numpy as np
from saved_files import wave
from table import bfloat16

import fastopt
from fastopt.state.folder import LOCK, VERSION

FOLDER = Path(__file__).with_name("data")


def arrays(dtype, phase):
    matrix, bias = wave(dtype, phase).values()
    return {"Layer 1": {"w": np.ascontiguousarray(matrix)}, "b": bias}


def build(params, allocate):
    first = {"params": {"Layer 1": params["Layer 1"]}, "state_dtype": "int8", "ema_decay": 0.9}
    second = {"params": {"b": params["b"]}, "rule": "ScheduleFreeAdamW", "state_dtype": "bfloat16"}
    return fastopt.NAdam([first, second], allocate=allocate)


if __name__ == "__main__" and not (path := FOLDER / f"mapped_v{VERSION}").exists():
    opt = build(arrays(bfloat16, 0), fastopt.mapped(path))
    for step in range(3):
        opt.step(arrays(np.float32, step + 1))
    opt.replace("b", opt.params["b"][::-1].copy(), rows=[2, 1, 0])
    opt.save(path / "expected.safetensors")
    (path / LOCK).unlink()
