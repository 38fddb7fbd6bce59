"""State takes memory only for the rows that were touched."""

import re
from pathlib import Path

import numpy as np
import pytest
from systems import needs_linux

import fastopt

pytestmark = needs_linux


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


@pytest.mark.parametrize("is_mapped", [False, True])
def test_a_table_of_64_gb_takes_a_step_in_little_memory(tmp_path, is_mapped):
    before, allocate = private_megabytes(), fastopt.mapped(tmp_path) if is_mapped else None
    opt = fastopt.Adam(sparse_table(tmp_path / "table", 2**30), allocate=allocate)
    step_on_scattered_rows(opt, 50)
    assert opt.state_nbytes == 2**37 and private_megabytes() - before < 25
    assert sum(path.stat().st_blocks * 512 for path in tmp_path.glob("_*")) < 2**24


def test_growing_a_mapped_table_visits_only_its_new_rows(tmp_path):
    def mapped_megabytes():
        return sum(map(int, re.findall(r"Rss(?:File|Shmem):\s*(\d+)", status.read_text()))) / 1024

    status, table = Path("/proc/self/status"), sparse_table(tmp_path / "table", 1_010_000)
    options = {"initial_accumulator_value": 0.5, "allocate": fastopt.mapped(tmp_path)}
    fastopt.Adagrad(table[:1_000_000], **options)
    opt, before = fastopt.Adagrad(table[:1_000_000], **options), mapped_megabytes()
    files = {path: path.stat().st_ino for path in tmp_path.glob("_*")}
    opt.replace(0, table)
    assert mapped_megabytes() - before < 8  # of 61
    assert files == {path: path.stat().st_ino for path in tmp_path.glob("_*")}
    assert (np.load(tmp_path / "_state.0.sum.npy", "r") == np.full(table.shape, 0.5)).all()
