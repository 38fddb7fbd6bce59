"""Times `fastopt.mpi.Sharded` against what it replaces: mpiexec -n 2 python -m bench.ranks

The peer all-reduces the gradients, and then takes the whole clipped step on every rank. Each rank
has one thread.
"""

import time

import numpy as np
from mpi4py import MPI

import fastopt

from .models import MODELS
from .work import Work

TURNS, TURN_SECONDS = 5, 0.05
OPTIONS = {"max_grad_norm": 1.0, "threads": 1}


def medians(shapes: list, comm: MPI.Intracomm) -> list[float]:
    work = Work(fastopt.rules.AdamW(), shapes)
    grads, sums = work.grads(), work.grads()
    sharded = fastopt.mpi.Sharded(work.weights(), work.rule, comm, **OPTIONS)
    whole = fastopt.Optimizer(work.weights(), work.rule, **OPTIONS)

    def replicated() -> None:
        for grad, total in zip(grads, sums, strict=True):
            comm.Allreduce(grad, total)
        whole.step(sums, grad_scale=comm.size)

    steps, times = [lambda: sharded.step(grads), replicated], [[], []]
    for step in steps:
        step()
    np.testing.assert_allclose(sharded.params[0], whole.params[0], atol=1e-6)
    for _ in range(TURNS):
        for step, own in zip(steps, times, strict=True):
            end = time.perf_counter() + TURN_SECONDS
            while comm.bcast(time.perf_counter() < end):
                begin = time.perf_counter()
                step()
                own.append(time.perf_counter() - begin)
    return [float(np.median(own)) for own in times]


def main() -> None:
    comm = MPI.COMM_WORLD
    for name, shapes in MODELS.items():
        ours, peer = medians(shapes, comm)
        if comm.rank == 0:
            times = f"sharded {ours * 1e6:,.0f} µs, replicated {peer * 1e6:,.0f} µs"
            print(f"{name}, {comm.size} ranks: {times}, {peer / ours:.2f}x", flush=True)


if __name__ == "__main__":
    main()
