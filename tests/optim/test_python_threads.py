"""Python threads that use fastopt at the same time. Without a GIL they truly overlap."""

import sys
import sysconfig
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from table import each_kernel_backend, normal

import fastopt
from fastopt import rules

THREADS, STEPS = 4, 300


def at_once(work):
    barrier = threading.Barrier(THREADS)

    def run(number):
        barrier.wait()
        return work(number)

    with ThreadPoolExecutor(THREADS) as pool:
        return list(pool.map(run, range(THREADS)))


@each_kernel_backend
def test_no_import_turns_the_gil_on(backend, tmp_path):
    opt = fastopt.Adam(normal(3), backend=backend)
    opt.step(normal(3))
    opt.save(tmp_path / "run")
    has_gil = getattr(sys, "_is_gil_enabled", lambda: True)()
    assert has_gil != bool(sysconfig.get_config_var("Py_GIL_DISABLED"))


@each_kernel_backend
def test_updates_of_like_arrays_never_get_each_others_plans(backend):
    rule = rules.Adam()

    def run(seed):
        weights = [normal(9, seed=seed), normal((2, 70), seed=seed)]
        state = list(map(rule.init, weights))
        for step in range(1, STEPS):
            fastopt.update(
                rule, weights, [x / 2 for x in weights], state, step=step, backend=backend
            )
        return [x.tobytes() for x in weights]

    assert at_once(run) == list(map(run, range(THREADS)))


@each_kernel_backend
def test_a_group_may_be_edited_while_other_threads_step(backend):
    weights = np.zeros(5)
    opt = fastopt.SGD(weights, lr=1.0, backend=backend)
    group = opt.param_groups[0]

    def run(number):
        for _ in range(STEPS):
            if number % 2:
                opt.step(np.ones(5))
            else:  # equal values in new objects, and a dict that moves its entries
                group["lr"], group["momentum"] = float("1"), float("0")
                group["lr_scale"] = 1.0
                group.pop("lr_scale", None)

    at_once(run)
    assert weights.tolist() == [-STEPS * THREADS / 2] * 5


@each_kernel_backend
def test_a_reader_sees_whole_steps(backend):
    opt = fastopt.Adagrad([np.zeros(70) for _ in range(5)], backend=backend)

    def run(number):
        for _ in range(STEPS // 10 if number == 0 else STEPS):
            if number:
                opt.step([np.ones(70) for _ in range(5)])
                continue
            saved = opt.state_dict()
            assert all((own["sum"] == saved["step"]).all() for own in saved["state"].values())

    at_once(run)
    assert opt.steps_taken == STEPS * (THREADS - 1)


@pytest.mark.filterwarnings("error")
def test_optimizers_may_be_made_and_dropped_on_all_threads():
    def run(number):
        return {fastopt.SGD(np.zeros(number + 1)).step(np.ones(number + 1)).step for _ in range(50)}

    assert at_once(run) == [{1}] * THREADS
