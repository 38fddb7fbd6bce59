"""For tests that need a GPU, or else NUMBA_ENABLE_CUDASIM=1 (see ../test_cuda_simulator.py)."""

import os
import threading

import numpy as np
import pytest
from table import normal

import fastopt

SIMULATED = os.environ.get("NUMBA_ENABLE_CUDASIM") == "1"
on_device = [] if SIMULATED else [pytest.mark.gpu]

# Whole tiles and a ragged tail; on a GPU, in several blocks.
SHAPE = (2, 131) if SIMULATED else (3, 9001)

if SIMULATED:
    from numba.cuda.simulator.kernel import BlockThread

    def is_alive(thread):
        """The simulator polls this without rest, which takes the GIL from the threads at work."""
        if not thread.syncthreads_blocked:
            thread.join(2e-4)
        return threading.Thread.is_alive(thread)

    BlockThread.is_alive = is_alive


def memory():
    fastopt.backends.load("cuda")
    from fastopt.backends.cuda.device import current_memory

    return current_memory()


def upload(values):
    return memory().upload(np.asarray(values))


def random(shape, dtype=np.float32, seed=0):
    return upload(normal(shape, dtype, seed))


def train(rule, storage, shape=SHAPE, steps=2, **options):
    weight_dtype, grad_dtype, storage_options = storage
    opt = fastopt.Optimizer(random(shape, weight_dtype), rule, **storage_options, **options)
    for step in range(steps):
        opt.step(random(shape, grad_dtype, seed=step + 1))
    return opt


@pytest.fixture(autouse=True)
def no_simulated_probe(request, monkeypatch):
    """In the simulator, a probe takes several times as long as the steps that a test compares."""
    if SIMULATED and "probe" not in request.node.name:
        monkeypatch.setattr(fastopt.dispatch.dispatcher, "probe", lambda *arguments: None)
