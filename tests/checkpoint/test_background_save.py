"""`save(path, wait=False)`"""

import errno
import gc
import sys
import threading
from concurrent.futures import Future, wait

import numpy as np
import pytest
from commands import run
from table import FORMATS, bits, each, normal, train

import fastopt
from fastopt import rules
from fastopt.checkpoint import background, tensorfile


@pytest.fixture
def gate(monkeypatch):
    """The first write waits until this is set."""
    event, write, turns = threading.Event(), tensorfile.write, iter([True])

    def held(*arguments):
        assert not next(turns, False) or event.wait(60)
        write(*arguments)

    monkeypatch.setattr(tensorfile, "write", held)
    yield event
    event.set()


def steps_in(path):
    opt = fastopt.Adam(np.zeros(3))
    opt.load(path)
    return opt.steps_taken


@each("storage", FORMATS)
def test_the_file_is_that_of_a_save_at_the_call(storage, gate, tmp_path, monkeypatch, many_threads):
    monkeypatch.setattr(background, "_PIECE_BYTES", 1000)
    monkeypatch.chdir(tmp_path)
    opt = train(rules.NAdam(), storage, (30, 70), ema_decay=0.5)
    opt.replace(0, np.asfortranarray(opt.params))
    opt.add_param_group({"params": [normal(()), normal((0, 2))], "name": (name := ["early"])})
    before, future = bits(opt), opt.save("late", wait=False)
    opt.save("now")
    monkeypatch.chdir(tmp_path.parent)
    opt.step([normal((30, 70)), normal(()), None])
    name.append("late")
    assert isinstance(future, Future) and not future.done() and not future.cancel()
    gate.set()
    assert future.result() is None
    assert (tmp_path / "late").read_bytes() == (tmp_path / "now").read_bytes()
    opt.load(tmp_path / "late")
    assert bits(opt) == before


@pytest.mark.parametrize("waits", [False, True])
def test_saves_to_one_path_land_in_order_and_a_load_waits_for_them(gate, tmp_path, waits):
    opt = fastopt.Adam(np.zeros(3))
    first = opt.save(tmp_path / "run", wait=False)
    opt.step(np.ones(3))
    threading.Timer(0.1, gate.set).start()
    opt.save(tmp_path / "." / "run", wait=waits)
    assert steps_in(tmp_path / "run") == 1
    first.result()
    assert steps_in(tmp_path / "run") == 1


def test_a_third_save_waits_so_that_copies_do_not_pile_up(gate, tmp_path):
    opt = fastopt.Adam(np.zeros(3))
    first, _ = (opt.save(tmp_path / "run", wait=False) for _ in range(2))
    threading.Timer(0.1, gate.set).start()
    last = opt.save(tmp_path / "run", wait=False)
    assert first.done()
    last.result()


def test_an_error_reaches_the_caller_and_leaves_the_earlier_file(tmp_path, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    opt = fastopt.Adam(np.zeros(3))
    with pytest.raises(FileNotFoundError, match="no folder"):
        opt.save(tmp_path / "no" / "run", wait=False)
    opt.save(tmp_path / "run")
    opt.step(np.ones(3))
    monkeypatch.setattr("os.fsync", full)
    with pytest.raises(OSError, match="No space"):
        opt.save(tmp_path / "run", wait=False).result()
    with pytest.warns(RuntimeWarning, match="run was not saved.*No space"):
        wait([opt.save(tmp_path / "run", wait=False)])
        for thread in (x for x in threading.enumerate() if x.name == "fastopt-save"):
            thread.join()
        gc.collect()
    assert steps_in(tmp_path / "run") == 0 and len(list(tmp_path.iterdir())) == 1


PROGRAM = """
import atexit, os, time, numpy as np, fastopt
opt, fsync = fastopt.Adam(np.zeros(3)), os.fsync
os.fsync = lambda descriptor: (time.sleep(0.1), fsync(descriptor))
opt.save("early", wait=False)
opt.step(np.ones(3))
atexit.register(opt.save, "at exit", wait=False)
"""


def test_exit_waits(tmp_path):
    run(sys.executable, "-c", PROGRAM, cwd=tmp_path)
    assert (steps_in(tmp_path / "early"), steps_in(tmp_path / "at exit")) == (0, 1)
