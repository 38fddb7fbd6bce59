"""Files that are truncated, altered, foreign, newer or mismatched; and fuzzing of the reader."""

import copy
import json
import pickle
import struct
import zlib
from contextlib import suppress

import numpy as np
import pytest
import safetensors.numpy
from hypothesis import given, settings
from hypothesis import strategies as st
from table import bfloat16, bits, normal

import fastopt
from fastopt.checkpoint import tensorfile
from fastopt.schedules import Performance, Plateau, Warmup


def optimizer(seed=0):
    groups = [
        {"params": {"w": normal((3, 5), bfloat16, seed).T}, "state_dtype": "int8"},
        {"params": {"b": normal(3, seed=seed)}, "lr": Performance(0.1), "ema_decay": 0.9},
    ]
    return fastopt.NAdam(groups, lr=Warmup(Plateau(0.1 + seed), 5), seed=seed)


def everything(opt):
    saved = opt.state_dict()
    return bits(opt), saved["options"], saved["param_groups"]


GRADS = {"w": normal((5, 3)), "b": normal(3)}


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tmp_path_factory.mktemp("faults") / "run.safetensors"


@pytest.fixture(scope="module")
def good(path):
    opt = optimizer(seed=1)
    opt.step(GRADS)
    opt.save(path)
    return path.read_bytes()


def assert_refused(opt, path, message):
    before = everything(opt)
    with pytest.raises(ValueError, match=message) as caught:
        opt.load(path)
    assert str(path) in str(caught.value) and everything(opt) == before


def test_every_truncation_is_refused(path, good):
    opt = optimizer()
    for length in [*range(60), *range(60, len(good) - 300, 17), *range(len(good) - 300, len(good))]:
        path.write_bytes(good[:length])
        assert_refused(opt, path, "is truncated")
    path.write_bytes(good + b"\0")
    assert_refused(opt, path, "damaged")


def test_a_flipped_bit_in_any_byte_is_refused(path, good):
    opt = optimizer()
    for position in range(len(good)):
        altered = bytearray(good)
        altered[position] ^= 1 << position % 8
        path.write_bytes(altered)
        assert_refused(opt, path, "damaged|is not a safetensors|not a fastopt|format version")


def test_an_altered_tensor_is_named(path, good):
    path.write_bytes(good[:-1] + bytes([good[-1] ^ 1]))
    assert_refused(optimizer(), path, "state/w/exp_avg_sq does not match its checksum")


class Trap:
    def __reduce__(self):
        return pytest.fail, ("the file was unpickled",)


def test_foreign_files_are_refused(path):
    for content in (pickle.dumps(Trap()), b"some text\n" * 9):
        path.write_bytes(content)
        assert_refused(optimizer(), path, "is not a safetensors file")
    safetensors.numpy.save_file({"w": np.zeros(3)}, path)
    assert_refused(optimizer(), path, "not a fastopt checkpoint")
    tensorfile.write(path, "shard", {}, {})
    assert_refused(optimizer(), path, "of kind 'shard'")


def test_a_newer_file_is_refused(path, good):
    path.write_bytes(good.replace(b'"version":"1"', b'"version":"2"'))
    assert_refused(optimizer(), path, "version 2.*needs a newer fastopt")


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (lambda: fastopt.Lion({"w": normal(3)}), "rule is 'Lion'"),
        (lambda: fastopt.Adam({"v": normal(3)}), r"lacks \['w'\] and has unknown \['v'\]"),
        (lambda: fastopt.Adam({"w": normal((1, 3))}), r"'w' has shape \(1, 3\)"),
        (lambda: fastopt.Adam({"w": normal(3, bfloat16)}), "'w' is bfloat16, but needs float32"),
        (lambda: fastopt.Adam({"w": normal(3)}, state_dtype="int8"), "state_dtype is 'int8'"),
    ],
)
def test_another_optimizers_file_is_refused(path, other, message):
    other().save(path)
    assert_refused(fastopt.Adam({"w": normal(3, seed=1)}), path, message)


def split(content):
    end = 8 + struct.unpack_from("<Q", content)[0]
    header = json.loads(content[8:end])
    return header, json.loads(header["__metadata__"]["manifest"]), content[end:]


def join(header, data):
    text = json.dumps(header).encode()
    return struct.pack("<Q", len(text)) + text + data


def signed(header, text):
    """With a right checksum, so that the reader's later checks are the ones under test."""
    metadata = {"manifest": text, "manifest_crc32": f"{zlib.crc32(text.encode()):08x}"}
    return {**header, "__metadata__": header["__metadata__"] | metadata}


def places(tree, place=()):
    yield place
    if isinstance(tree, dict | list):
        for key in tree if isinstance(tree, dict) else range(len(tree)):
            yield from places(tree[key], (*place, key))


def replaced(tree, place, value):
    """A copy with `value` at `place`; or with nothing there, for an ellipsis."""
    if not place:
        return {} if value is ... else value
    tree = copy.copy(tree)
    if len(place) == 1 and value is ...:
        del tree[place[0]]
    else:
        tree[place[0]] = replaced(tree[place[0]], place[1:], value)
    return tree


def assert_refused_or_usable(path, content):
    path.write_bytes(content)
    opt = optimizer()
    before = everything(opt)
    try:
        opt.load(path)
    except ValueError as error:
        assert str(path) in str(error) and everything(opt) == before
    else:
        with suppress(fastopt.NonFiniteGradientError):
            opt.step(GRADS)
        opt.save(path)


ODD_VALUES = [..., None, -1, 10**400, float("nan"), "x", [[]], {"x": {}}]


@pytest.mark.parametrize("value", ODD_VALUES, ids=lambda value: str(value)[:9])
def test_an_odd_value_anywhere_in_the_manifest(path, good, value):
    header, manifest, data = split(good)
    for place in places(manifest):
        text = json.dumps(replaced(manifest, place, value))
        assert_refused_or_usable(path, join(signed(header, text), data))


@pytest.mark.parametrize("text", ["", "{", "[" * 100_000], ids=len)
def test_a_manifest_that_is_not_json(path, good, text):
    header, _, data = split(good)
    path.write_bytes(join(signed(header, text), data))
    assert_refused(optimizer(), path, "manifest is not JSON")


@pytest.mark.parametrize("shape", [[0] * 100, [0, 2**62, 4]], ids=len)
def test_a_shape_that_numpy_cannot_hold(path, good, shape):
    header, _, data = split(good)
    header["x"] = {"dtype": "F32", "shape": shape, "data_offsets": [0, 0]}
    path.write_bytes(join(header, data))
    assert_refused(optimizer(), path, "damaged|not a safetensors")


WORDS = st.sampled_from(["w", "b", "F32", "F8_E4M3", "BOOL", "int8", "Warmup", "Linear", "skip"])
JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=3) | WORDS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(WORDS, inner, max_size=3),
    max_leaves=4,
)


@settings(max_examples=300)
@given(data=st.data())
def test_fuzzed_headers_and_manifests(path, good, data):
    def mutated(tree):
        spots = list(places(tree))
        place, source = data.draw(st.sampled_from(spots)), data.draw(st.sampled_from(spots))
        moved = tree
        for key in source:
            moved = moved[key]
        return replaced(tree, place, data.draw(JSON | st.sampled_from([moved, ...])))

    header, manifest, tensors = split(good)
    if data.draw(st.booleans()):
        header = mutated(header)
    else:
        for _ in range(data.draw(st.integers(1, 3))):
            manifest = mutated(manifest)
        header = signed(header, json.dumps(manifest))
    assert_refused_or_usable(path, join(header, tensors))
