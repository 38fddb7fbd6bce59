"""State blocks that the released C library wrote load, and go on with the bits that it gave.

Running this file records any sample that is missing. Do that only with the released library.
"""

from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

from fastopt.backends.c import ffi, lib

SAMPLES = Path(__file__).parents[1] / "data/c_state_v1"
SHAPE, STEPS = (5, 27), 3  # two int8 blocks, and the steps on each side of the checkpoint
DTYPES = list(map(np.dtype, (np.float32, np.float64, np.float16, ml_dtypes.bfloat16)))
F32, F64, F16, BF16, INT8 = range(5)

# The kind, the rule's fields, the weights' type, and the storage's fields.
CASES = {
    "adamw": ("ADAMW", {}, F32, {}),
    "amsgrad-int8": ("ADAM", {"amsgrad": True}, BF16, {"state_dtype": INT8}),
    "adagrad-int8": ("ADAGRAD", {"initial_accumulator_value": 0.3}, F32, {"state_dtype": INT8}),
    "adagrad-rowwise": (
        "ADAGRAD",
        {"rowwise": True, "initial_accumulator_value": 0.1, "weight_decay": 0.1},
        F16,
        {"state_dtype": INT8, "stochastic_rounding": True},
    ),
    "nadam-average": ("NADAM", {"ema_decay": 0.9}, F64, {}),
    "adadec-window": ("ADADEC", {"window": 3}, F32, {"state_dtype": BF16}),
    "adadelta": ("ADADELTA", {}, F16, {"state_dtype": INT8}),
    "rmsprop-centered": (
        "RMSPROP",
        {"centered": True, "momentum": 0.5},
        F32,
        {"state_dtype": BF16},
    ),
    "nesterov": ("SGD", {"lr": 0.1, "momentum": 0.9, "nesterov": True}, F32, {}),
}


def go_on(case, weights, block, grads):
    """The bytes of the weights and the state after a step on each gradient."""
    kind, fields, dtype, storage_fields = case
    rule = ffi.new("fastopt_rule *", lib.fastopt_default_rule(getattr(lib, f"FASTOPT_{kind}")))
    for name, value in fields.items():
        setattr(rule, name, value)
    weights = weights.copy()
    param = ffi.new("fastopt_param *", {"rule": rule, "size": grads[0].size, "id": 3})
    param.weights, param.weight_dtype, param.row_width = ffi.from_buffer(weights), dtype, SHAPE[1]
    storage, size = ffi.new("fastopt_storage *", storage_fields), ffi.new("size_t *")
    assert lib.fastopt_state_size(param, storage, size) == lib.FASTOPT_OK
    memory = np.empty(size[0], np.uint8)
    assert lib.fastopt_state_init(param, storage, ffi.from_buffer(memory)) == lib.FASTOPT_OK
    if block is not None:
        assert block.size == memory.size
        memory[:] = block
    for grad in grads:
        param.grad = ffi.from_buffer(grad)
        assert lib.fastopt_step(param, 1, ffi.NULL, ffi.NULL) == lib.FASTOPT_OK
    return weights, memory


@pytest.mark.parametrize("name", CASES)
def test_a_released_block_is_written_alike_and_goes_on(name):
    x = np.load(SAMPLES / f"{name}.npz")
    saved = go_on(CASES[name], x["first_weights"], None, x["grads"][:STEPS])
    last = go_on(CASES[name], x["saved_weights"], x["saved_block"], x["grads"][STEPS:])
    for moment, (weights, block) in {"saved": saved, "last": last}.items():
        assert weights.tobytes() == x[f"{moment}_weights"].tobytes()
        assert block.tobytes() == x[f"{moment}_block"].tobytes()


def record(case, path):
    rng = np.random.default_rng(0)
    x = {"first_weights": rng.standard_normal(SHAPE).astype(DTYPES[case[2]]).view(np.uint8)}
    x["grads"] = grads = rng.standard_normal((2 * STEPS, *SHAPE), np.float32)
    x["saved_weights"], x["saved_block"] = go_on(case, x["first_weights"], None, grads[:STEPS])
    x["last_weights"], x["last_block"] = go_on(case, x["first_weights"], None, grads)
    np.savez_compressed(path, **x)


if __name__ == "__main__":
    for name, case in CASES.items():
        if not (SAMPLES / f"{name}.npz").exists():
            record(case, SAMPLES / f"{name}.npz")
