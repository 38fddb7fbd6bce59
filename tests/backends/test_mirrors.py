"""Python's copies of the C library's structs, constants, defaults and state layout match it."""

import re
from contextlib import suppress
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
from commands import ROOT
from table import FORMATS, PLAIN, VARIANTS, each, normal

from fastopt import rules
from fastopt.arrays.memory import HOST, address
from fastopt.backends import blas
from fastopt.backends.c import ffi, lib
from fastopt.backends.numba.panels import PRODUCT
from fastopt.backends.spans import CLOCK, RULE, Group
from fastopt.backends.sums import matrices_of, new_sums
from fastopt.backends.table import PARAM
from fastopt.formats import dtypes as formats
from fastopt.formats.int8 import scale_name
from fastopt.rules.base import MAX_SLOTS, MAX_WINDOW
from fastopt.state.layout import FACTORS


def dtype_of(ctype):
    """The NumPy dtype with the layout that the C compiler gave a type."""
    if ctype.kind == "struct":
        fields = {name: (dtype_of(field.type), field.offset) for name, field in ctype.fields}
        return np.dtype(fields, align=True)
    if ctype.kind == "array":
        return np.dtype((dtype_of(ctype.item), ctype.length))
    name = "int64" if ctype.kind == "pointer" else ctype.cname
    return np.dtype(name.removesuffix("_t").replace("_Bool", "bool"))


def as_c(pointer_type, array):
    return ffi.cast(pointer_type, address(array))


@pytest.mark.parametrize(
    ("name", "mirror"), [("param", PARAM), ("rule", RULE), ("clock", CLOCK), ("product", PRODUCT)]
)
def test_structs(name, mirror):
    ctype = ffi.typeof(f"fastopt_{name}")
    assert mirror == dtype_of(ctype)
    assert mirror.itemsize == ffi.sizeof(ctype)


def test_the_abi_has_not_moved():
    """New fields take the place of reserved ones. Anything else needs a new ABI version."""
    structs = ("rule", "clock", "param", "storage", "options", "result")
    sizes = [ffi.sizeof(f"fastopt_{name}") for name in structs]
    assert (lib.fastopt_abi_version(), sizes) == (2, [208, 24, 304, 24, 112, 40])


def test_constants():
    assert formats.BLOCK == lib.FASTOPT_BLOCK
    assert formats.MAX_STATES == lib.FASTOPT_MAX_STATES
    assert blas.LARGE_BATCH == lib.FASTOPT_LARGE_BATCH
    assert MAX_WINDOW == lib.FASTOPT_MAX_WINDOW
    codes = {
        f"FASTOPT_{dtype.name.removeprefix('u').upper()}": code
        for dtype, code in formats.DTYPE_CODES.items()
    }
    assert codes == ffi.typeof("enum fastopt_dtype").relements
    assert MAX_SLOTS == lib.FASTOPT_SLOTS
    kinds = {f"FASTOPT_{rule.__name__.upper()}": rule.kind for rule in rules.BUILTIN}
    assert kinds.items() >= ffi.typeof("enum fastopt_kind").relements.items()


def test_noise_constants():
    source = (ROOT / "csrc/formats/noise.h").read_text()
    in_c = [int(x, 16) for x in re.findall(r"0x([0-9A-F]{8})u\b", source)]
    assert in_c == [formats.NOISE_STRIDE, formats.NOISE_SHUFFLER, formats.NOISE_MIXER]


@each("rule", PLAIN)
def test_defaults(rule):
    assert lib.fastopt_kind_named(rule.name.encode()) == rule.kind
    in_c = ffi.new("fastopt_rule *", lib.fastopt_default_rule(rule.kind))
    assert np.frombuffer(ffi.buffer(in_c), RULE) == Group(rule).record


def accepted(make):
    with suppress(ValueError):
        return make()


@each("rule", PLAIN)
def test_each_number_has_the_same_place_and_ranges(rule):
    param, size = ffi.new("fastopt_param *"), ffi.new("size_t *")
    for name, default in rule.scalars.items():
        option, _, index = name.removesuffix("]").partition("[")
        c_name = f"{re.sub('(?<!ep)s$', '', option)}{int(index) + 1}" if index else name
        values = {float: (-2.0, -1.0, -0.5, -4e-21, 0.0, 0.5, 1.0, 2.0, np.inf), int: (0, 1, 2000)}
        for value in values.get(type(default), ()):
            edit = {option: value}
            if index:
                edit[option] = [*getattr(rule, option)]
                edit[option][int(index)] = value
            edited = accepted(partial(rule.edited, **edit))
            param.rule = in_c = ffi.new("fastopt_rule *", lib.fastopt_default_rule(rule.kind))
            status = lib.fastopt_set_hyperparameter(in_c, c_name.encode(), value)
            assert status == (lib.FASTOPT_OK if edited else lib.FASTOPT_BAD_HYPERPARAMETER), edit
            if edited:
                assert np.frombuffer(ffi.buffer(in_c), RULE) == Group(edited).record
                starts = lib.fastopt_state_size(param, ffi.NULL, size) == lib.FASTOPT_OK
                assert starts == bool(accepted(partial(replace, rule, **edit))), edit


# Halfway between two bfloat16 values.
TIE = replace(PLAIN["Adagrad"], initial_accumulator_value=1 + 2**-8)


@each("rule", {**VARIANTS, "Adagrad-tie": TIE})
def test_fresh_state(rule):
    group, rule = Group(rule, ema_decay=0.9), rule.for_shape((7, 19))
    for weight_dtype, _, options in FORMATS.values():
        weights = normal((7, 19), weight_dtype)
        expected = rule.init(weights, ema=True, **options)
        expected = {name: x for name, x in expected.items() if name not in rule.carried}

        param = ffi.new("fastopt_param *", {"size": weights.size, "row_width": 19})
        param.rule = as_c("fastopt_rule *", group.record)
        param.matrices, param.matrix_rows, param.matrix_columns = matrices_of(rule, weights.shape)
        param.weights = as_c("void *", weights)
        param.weight_dtype = formats.DTYPE_CODES[weights.dtype]
        narrow = formats.NARROW_STATE.get(options.get("state_dtype"), formats.FLOAT32)
        stochastic = not options.get("master_weights", True)
        storage = ffi.new("fastopt_storage *", [formats.DTYPE_CODES[narrow], stochastic])
        size = ffi.new("size_t *")
        assert lib.fastopt_state_size(param, storage, size) == lib.FASTOPT_OK
        memory = np.full(size[0], 0xFF, np.uint8)
        assert lib.fastopt_state_init(param, storage, as_c("void *", memory)) == lib.FASTOPT_OK

        pointers = {name: getattr(param, name) for name in ("history", "low_bits", "ema", *FACTORS)}
        for slot, state in enumerate(rule.states):
            assert param.state_dtype[slot] == formats.DTYPE_CODES[expected[state.name].dtype]
            pointers |= {state.name: param.state[slot], scale_name(state.name): param.scales[slot]}
        if rule.sums_tensor:  # which come last, and are padded as every array is
            length = new_sums(rule, weights.shape, HOST).nbytes
            start = int(ffi.cast("intptr_t", param.sums)) - address(memory)
            assert size[0] - start == (length + 127) // 64 * 64
        assert sum(map(bool, param.state)) == len(rule.states)
        assert {name for name, pointer in pointers.items() if pointer} == set(expected)
        for name, array in expected.items():
            assert ffi.buffer(pointers[name], array.nbytes)[:] == array.tobytes(), name
