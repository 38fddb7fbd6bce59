"""State takes memory only for the rows that were touched."""

import re
import sys
from pathlib import Path

import numpy as np
import pytest

import fastopt

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads Linux's /proc")


def private_megabytes():
    return int(re.search(r"RssAnon:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def sparse_table(path, count):
    return np.memmap(path, np.float32, "w+", shape=(count, 16))


def step_on_scattered_rows(opt, count=200):
    rows = np.random.default_rng(0).choice(len(opt.params), count, replace=False)
    opt.step(fastopt.Rows(rows, np.ones((count, 16), np.float32)))
    assert (opt.params[rows] < 0).all()


def test_steps_and_growth_commit_what_they_touch_and_prepare_commits_all(tmp_path):
    before = private_megabytes()
    opt = fastopt.Adam(sparse_table(tmp_path / "table", 1_000_000))
    step_on_scattered_rows(opt)
    opt.replace(0, sparse_table(tmp_path / "grown", 1_010_000))
    step_on_scattered_rows(opt)
    assert private_megabytes() - before < 25
    before = private_megabytes()
    opt.prepare()
    assert private_megabytes() - before > 0.9 * opt.state_nbytes / 2**20


@pytest.mark.parametrize("allocate", [None])
def test_a_table_of_64_gb_takes_a_step_in_little_memory(tmp_path, allocate):
    before = private_megabytes()
    opt = fastopt.Adam(sparse_table(tmp_path / "table", 2**30))
    step_on_scattered_rows(opt, 50)
    assert opt.state_nbytes == 2**37 and private_megabytes() - before < 25
