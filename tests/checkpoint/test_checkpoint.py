"""Checkpoints that are written and read as intended."""

import errno
import json
import os
import sys
import threading
import zlib

import numpy as np
import pytest
import safetensors
import saved_files
from commands import attempt
from systems import needs_linux, needs_posix
from table import BACKENDS, FORMATS, STATEFUL, VARIANTS, bits, each, normal, train

import fastopt
from fastopt import rules
from fastopt.checkpoint import tensorfile
from fastopt.schedules import Cosine
from fastopt.system import atomic

SHAPE = (5, 41)


def python(code, *arguments):
    """Runs code in a new process that can import the tests' modules."""
    return attempt(sys.executable, "-c", code, *arguments, PYTHONPATH=os.pathsep.join(sys.path))


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run.safetensors"


RESUME = """
import sys, numpy as np, fastopt
from table import FORMATS, VARIANTS, normal
for name, rule in VARIANTS.items():
    for storage, (weight_dtype, grad_dtype, options) in FORMATS.items():
        opt = fastopt.Optimizer(np.zeros((5, 41), weight_dtype), rule, check="off", **options)
        opt.load(f"{sys.argv[1]}/{name}.{storage}")
        for seed in (8, 9):
            opt.step(normal((5, 41), grad_dtype, seed))
        opt.save(f"{sys.argv[1]}/{name}.{storage}")
"""


def test_a_new_process_continues_with_the_same_bits_for_every_rule_and_format(tmp_path):
    runs = {}
    for name, rule in VARIANTS.items():
        for storage_name, storage in FORMATS.items():
            opt = train(rule, storage, SHAPE, seed=3, ema_decay=0.9, check="off")
            opt.lr = Cosine(0.1, 0.01, 9)
            opt.save(tmp_path / f"{name}.{storage_name}")
            for seed in (8, 9):
                opt.step(normal(SHAPE, storage[1], seed))
            runs[tmp_path / f"{name}.{storage_name}"] = opt
    result = python(RESUME, tmp_path)
    assert result.returncode == 0, result.stderr
    for path, opt in runs.items():
        uninterrupted = bits(opt)
        opt.step(np.ones(SHAPE))
        opt.load(path)
        assert bits(opt) == uninterrupted, path.name


@pytest.mark.parametrize("storage", ["float32", "bfloat16", "compact"])
@pytest.mark.parametrize("writer", BACKENDS)
def test_a_file_from_one_backend_loads_on_the_others(path, writer, storage):
    weight_dtype, grad_dtype, options = FORMATS[storage]
    first = train(rules.AdamW(), FORMATS[storage], SHAPE, backend=writer)
    first.save(path)
    for reader in BACKENDS:
        opt = fastopt.AdamW(np.zeros(SHAPE, weight_dtype), backend=reader, check="full", **options)
        opt.load(path)
        assert bits(opt) == bits(first) and opt.backend == reader
        assert opt.step(normal(SHAPE, grad_dtype)).step == 4


LAYOUTS = {
    "c-order": lambda x: x[:6, :5, :8].copy(),
    "fortran": lambda x: np.asfortranarray(x[:6, :5, :8]),
    "channels-last": lambda x: x[:6, :8, :5].copy().transpose(0, 2, 1),
    "sliced": lambda x: x[::2, 1:6, 2:10],
    "reversed": lambda x: x[:6, :5, :8][::-1, :, ::-1],
}


@pytest.mark.parametrize("piece_bytes", [12, 100, 2**22])
@each("layout", LAYOUTS)
def test_every_layout_round_trips(path, layout, piece_bytes, monkeypatch):
    monkeypatch.setattr(tensorfile, "PIECE_BYTES", piece_bytes)
    first = fastopt.Optimizer(layout(normal((12,) * 3)), STATEFUL["AdaDec-window"], ema_decay=0.5)
    first.step(normal((6, 5, 8)))
    first.save(path)
    for other in LAYOUTS.values():
        around = np.zeros((12,) * 3, np.float32)
        second = fastopt.AdaDec(other(around))
        second.load(path)
        assert bits(second) == bits(first)
        second.params[...] = 0
        assert not around.any()


def test_odd_names_and_shapes_round_trip(path):
    shapes = {"": (2,), "a/exp_avg": (), "a": (0, 3), "__metadata__": (1,), 'θ "\n': (3,), 5: (2,)}
    first = fastopt.Adam({name: normal(x) for name, x in shapes.items()}, max_grad_norm=np.inf)
    first.step({name: normal(shape) for name, shape in shapes.items()})
    first.save(str(path))
    second = fastopt.Adam({name: np.zeros(shape, np.float32) for name, shape in shapes.items()})
    second.load(str(path))
    assert bits(second) == bits(first)


def test_the_safetensors_package_reads_the_documented_format(path):
    opt = saved_files.run("compact")
    opt.save(path)
    with safetensors.safe_open(path, "np") as file:
        metadata, names = file.metadata(), file.keys()
        tensors = {name: file.get_tensor(name) for name in names}
    manifest = json.loads(metadata["manifest"])
    assert (metadata["format"], metadata["version"]) == ("fastopt", "1")
    assert int(metadata["manifest_crc32"], 16) == zlib.crc32(metadata["manifest"].encode())
    for name, tensor in tensors.items():
        assert int(manifest["tensors"][name]["crc32"], 16) == zlib.crc32(tensor.tobytes())
    assert tensors["weights/matrix"].tolist() == opt.params["matrix"].tolist()
    assert np.array_equal(tensors["state/matrix/ema"], opt.ema["matrix"])


@pytest.mark.parametrize("storage", FORMATS)
def test_files_of_version_1_still_open(storage):
    weight_dtype, grad_dtype, options = FORMATS[storage]
    opt = fastopt.NAdam(saved_files.wave(weight_dtype, 9), check="full", **options)
    path = saved_files.FOLDER / "v1" / f"{storage}.safetensors"
    opt.load(path)
    assert (opt.steps_taken, opt.lr, opt.state_dict()["options"]["seed"]) == (3, 0.05, 7)
    assert saved_files.meaning(opt) == tensorfile.TensorFile(path, "optimizer").values["meaning"]
    assert opt.step(saved_files.wave(grad_dtype, 4)).step == 4


KILLED = """
import os, sys, numpy as np, fastopt
opt = fastopt.Adam(np.ones(100_000))
from fastopt.checkpoint import tensorfile
pieces, real = iter(range(2)), tensorfile._bytes
tensorfile._bytes = lambda piece: os._exit(9) if next(pieces, None) is None else real(piece)
opt.save(sys.argv[1])
"""


def test_a_killed_save_leaves_the_previous_file_and_its_remains_are_cleared_later(path):
    opt = fastopt.Adam(normal(3))
    opt.save(path)
    previous = path.read_bytes()
    assert python(KILLED, path).returncode == 9
    assert path.read_bytes() == previous

    (partial,) = set(path.parent.iterdir()) - {path}
    opt.save(path)
    assert partial.stat().st_size > 800_000  # it might be a live writer's
    os.utime(partial, (0, partial.stat().st_mtime - atomic.ABANDONED_AFTER - 1))
    opt.save(path)
    assert list(path.parent.iterdir()) == [path]


@needs_posix
def test_a_write_that_runs_out_of_room_leaves_the_previous_file_alone(path):
    import resource

    fastopt.Adam(normal(3)).save(path)
    previous, limits = path.read_bytes(), resource.getrlimit(resource.RLIMIT_FSIZE)
    opt = fastopt.Adam(normal(100_000))
    resource.setrlimit(resource.RLIMIT_FSIZE, (500_000, limits[1]))
    try:
        with pytest.raises(OSError, match="too large"):
            opt.save(path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert path.read_bytes() == previous and list(path.parent.iterdir()) == [path]


def test_a_full_disk_that_shows_only_at_the_flush_does_too(path, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    path.write_bytes(b"previous")
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match="No space"):
        fastopt.Adam(normal(3)).save(path)
    assert path.read_bytes() == b"previous" and list(path.parent.iterdir()) == [path]


@needs_posix
def test_saving_keeps_links_and_permissions(path):
    path.touch(0o600)
    link = path.with_name("latest")
    link.symlink_to(path)
    fastopt.Adam(normal(3)).save(link)
    assert link.is_symlink() and path.stat().st_size and path.stat().st_mode & 0o777 == 0o600


def test_unusable_paths_are_named(tmp_path):
    opt = fastopt.Adam(normal(3))
    with pytest.raises(FileNotFoundError, match="there is no folder"):
        opt.save(tmp_path / "absent" / "file")
    with pytest.raises(ValueError, match="not a regular file"):
        opt.save(tmp_path)
    with pytest.raises(FileNotFoundError, match="absent"):
        opt.load(tmp_path / "absent")


@needs_posix
def test_a_pipe_is_not_replaced(path):
    os.mkfifo(path)
    with pytest.raises(ValueError, match="not a regular file"):
        fastopt.Adam(normal(3)).save(path)


def test_a_file_that_was_refused_can_be_saved_over_while_the_error_is_handled(path):
    fastopt.Adam(normal(3)).save(path)
    opt = fastopt.Adam(normal(4))
    with pytest.raises(ValueError, match="cannot be loaded here") as caught:
        opt.load(path)
    opt.save(path)
    opt.load(path)
    assert caught.value.__traceback__ is not None


def test_a_reader_among_writers_always_gets_one_whole_file(path):
    def write(size):
        opt = fastopt.SGD(np.full(100, float(size)), lr=size)
        for _ in range(40):
            opt.save(path)

    write(1)
    writers = [threading.Thread(target=write, args=(size,)) for size in (2, 3)]
    opt = fastopt.SGD(np.zeros(100))
    for writer in writers:
        writer.start()
    while any(writer.is_alive() for writer in writers):
        opt.load(path)
        assert set(opt.params) == {opt.lr}
    assert list(path.parent.iterdir()) == [path]


PEAK = """
import sys, numpy as np, fastopt, fastopt.checkpoint
def peak():
    (line,) = (line for line in open("/proc/self/status") if line.startswith("VmHWM"))
    return int(line.split()[1]) * 1024
side = int((int(sys.argv[2]) / 16) ** 0.5)
opt = fastopt.Adam([np.ones((side, side), "f"), np.ones((side, side), "f").T])
opt.prepare()
before = peak()
opt.save(sys.argv[1])
opt.load(sys.argv[1])
print(peak() - before)
"""


@needs_linux
@pytest.mark.parametrize("state_bytes", [2**28, pytest.param(2**30, marks=pytest.mark.slow)])
def test_saving_and_loading_hold_no_second_copy(path, state_bytes):
    result = python(PEAK, path, state_bytes)
    path.unlink(missing_ok=True)
    assert result.returncode == 0, result.stderr
    assert int(result.stdout) < 2**25
