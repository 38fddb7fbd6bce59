"""State blocks that the released C library wrote load, and go on with the bits that it gave.

Rounding noise is no part of the format, so what it reaches agrees only to within that rounding.

Running this file records any sample that is missing. Do that only with the released library.
"""

from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

from fastopt import rules
from fastopt.backends.c import ffi, lib
from fastopt.formats import int8, low_bits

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
    """The bytes of the weights and the state after a step on each gradient, and their param."""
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
    return weights, memory, param


def take_noisy_values(case, weights, block, param):
    """Each array that noise reaches, decoded, with the gap between its format's values near 1.

    Their bytes in `weights` and `block` become zero.
    """
    kind, _, dtype, _ = case
    size, start = param.size, int(ffi.cast("uintptr_t", param.clock))

    def take(pointer, dtype, count=size):
        view = np.frombuffer(block, dtype, count, int(ffi.cast("uintptr_t", pointer)) - start)
        values, view[:] = view.copy(), 0
        return values

    found = {}
    rule = next(x for x in rules.BUILTIN if x.__name__.upper() == kind)
    for slot in range(lib.FASTOPT_MAX_STATES):
        if param.state[slot] and param.state_dtype[slot] == BF16:
            found[slot] = take(param.state[slot], DTYPES[BF16]).astype(float), 2**-7
        elif param.state[slot] and param.state_dtype[slot] == INT8:
            scales = take(param.scales[slot], np.float32, int8.block_count(size))
            signed = slot == 0 and rule().states[0].signed
            found[slot] = int8.decode(take(param.state[slot], np.uint8), scales, signed), 2**-3
    if found:  # narrow state passes its noise on to the weights
        values = weights.view(DTYPES[dtype]).ravel()
        if param.low_bits:
            values = low_bits.join(values, take(param.low_bits, np.int16))
        found["weights"], weights[:] = (values.astype(float), found[0][1]), 0
    if param.ema:
        found["ema"] = take(param.ema, DTYPES[dtype]), np.finfo(DTYPES[dtype]).eps
    return found


@pytest.mark.parametrize("name", CASES)
def test_a_released_block_is_written_alike_and_goes_on(name):
    x = np.load(SAMPLES / f"{name}.npz")
    saved = go_on(CASES[name], x["first_weights"], None, x["grads"][:STEPS])
    last = go_on(CASES[name], x["saved_weights"], x["saved_block"], x["grads"][STEPS:])
    first = x["first_weights"].view(DTYPES[CASES[name][2]]).ravel().astype(float)
    for moment, (weights, block, param) in {"saved": saved, "last": last}.items():
        released = x[f"{moment}_weights"], x[f"{moment}_block"]
        found = take_noisy_values(CASES[name], weights, block, param)
        for key, (wanted, gap) in take_noisy_values(CASES[name], *released, param).items():
            # Each step rounds once. Weights feel that in how far they move, and a signed moment
            # keeps the error of a time when it was larger.
            size = abs(wanted - first if key == "weights" else wanted)
            size = size.max() if wanted.min() < 0 else size
            assert (abs(found[key][0] - wanted) <= STEPS * gap * size).all(), key
        assert weights.tobytes() == released[0].tobytes()
        assert block.tobytes() == released[1].tobytes()


def record(case, path):
    rng = np.random.default_rng(0)
    x = {"first_weights": rng.standard_normal(SHAPE).astype(DTYPES[case[2]]).view(np.uint8)}
    x["grads"] = grads = rng.standard_normal((2 * STEPS, *SHAPE), np.float32)
    x["saved_weights"], x["saved_block"], _ = go_on(case, x["first_weights"], None, grads[:STEPS])
    x["last_weights"], x["last_block"], _ = go_on(case, x["first_weights"], None, grads)
    np.savez_compressed(path, **x)


if __name__ == "__main__":
    for name, case in CASES.items():
        if not (SAMPLES / f"{name}.npz").exists():
            record(case, SAMPLES / f"{name}.npz")
