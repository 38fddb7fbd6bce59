"""Whole programs: processes that share a mapped table, and the click example."""

import json
import os
import re
import runpy
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from commands import ROOT, run

import fastopt

ROWS, WIDTH, BATCH, STEPS, WORKERS = 2000, 8, 64, 4000, 4
TARGET = np.random.default_rng(0).standard_normal((ROWS, WIDTH), np.float32)


def optimizer(table, allocate=None):
    return fastopt.Adagrad(table, lr=0.5, initial_accumulator_value=0.1, allocate=allocate)


def reopened():
    return optimizer(np.load("table.npy", mmap_mode="r+"), fastopt.mapped("state"))


def loss_of(table):
    return float(np.mean((table - TARGET) ** 2))


def learn(opt, steps):
    """Each row is to reach its target, of which a step sees a noisy sample."""
    for step in steps:
        rng = np.random.default_rng([1, step])
        rows = rng.integers(ROWS, size=BATCH)
        seen = TARGET[rows] + rng.standard_normal((BATCH, WIDTH), np.float32)
        opt.step(fastopt.Rows(rows, opt.params[rows] - seen))
    return opt


def take_part(number):
    """All wait for each other, so that they open the folder and step at the same time."""
    arrived = np.load("arrived.npy", mmap_mode="r+")
    arrived[number] = 1
    while not arrived.all():
        time.sleep(0.001)
    if number < WORKERS:
        try:
            return learn(reopened(), range(number, STEPS, WORKERS))
        finally:
            arrived[number] = 2
    table = np.load("table.npy", mmap_mode="r")
    while (arrived[:WORKERS] == 1).any():
        print(loss_of(table))
        time.sleep(0.005)


def test_four_processes_train_one_table_while_a_fifth_reads_it(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("table.npy", np.zeros_like(TARGET))
    np.save("arrived.npy", np.zeros(WORKERS + 1))
    paths = {"PYTHONPATH": os.pathsep.join([str(ROOT), str(ROOT / "tests")])}
    with ThreadPoolExecutor(WORKERS + 1) as pool:
        outputs = pool.map(lambda x: run(sys.executable, __file__, x, **paths), range(WORKERS + 1))
        read = np.array(list(outputs)[-1].split(), float)
    alone, later = learn(optimizer(np.zeros_like(TARGET)), range(STEPS)), reopened()
    assert loss_of(later.params) < 1.05 * loss_of(alone.params) < 0.05
    assert np.isfinite(read).all() and len(set(read)) > 2 and read[-1] < read[0]
    assert 0.99 * STEPS <= later.steps_taken <= STEPS
    for opt in (alone, later):
        learn(opt, range(STEPS, 2 * STEPS))
    assert loss_of(later.params) < 1.05 * loss_of(alone.params)


CHURN = """
import numpy as np, fastopt
opt = fastopt.Adagrad(np.zeros(({rows}, 8)), allocate=fastopt.mapped("state"))
print(flush=True)
while True:
    count = len(opt.params)
    opt.replace(0, np.zeros((count + 1, 8)), [*range(count - 1, -1, -1), -1] if count % 2 else None)
    opt.step(fastopt.Rows([count], np.ones((1, 8))))
"""


@pytest.mark.slow
def test_a_folder_opens_after_a_kill_at_any_moment(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rows = 1
    for kills in range(1, 21):
        command = [sys.executable, "-c", CHURN.format(rows=rows)]
        with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
            assert process.stdout.readline() == b"\n"
            time.sleep(0.05 + kills / 700)
            process.kill()
        rows = json.loads(Path("state/fastopt.json").read_text())["arrays"]["state/0/sum"]["shape"][
            0
        ]
        opt = fastopt.Adagrad(np.zeros((rows, 8)), allocate=fastopt.mapped("state"))
        stepped = (opt.state_dict()["state"]["0"]["sum"] == 1).all(axis=1).sum()
        assert rows - 1 - kills <= opt.steps_taken <= stepped < rows
    assert rows > 20


def test_the_click_example_learns_and_a_restart_changes_nothing(tmp_path, capsys):
    main = runpy.run_path(str(ROOT / "examples/clicks.py"))["main"]
    main(tmp_path / "whole", 150)
    whole = capsys.readouterr().out.splitlines()
    main(tmp_path / "stopped", 70)  # which is 20 batches after its checkpoint
    capsys.readouterr()
    main(tmp_path / "stopped", 150)
    assert capsys.readouterr().out.splitlines() == ["starting at batch 50", *whole[2:]]
    (_, first, few, _), (_, last, many, used) = (
        map(float, re.findall(r"[\d.]+", whole[line])) for line in (1, -1)
    )
    assert last < first < np.log(2) and many > 2 * few and used < many / 4


if __name__ == "__main__":
    take_part(int(sys.argv[1]))
