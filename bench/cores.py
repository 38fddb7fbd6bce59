"""Times float32 AdamW on the C backend from one thread to all: python -m bench.cores

At each size and count of threads, fastopt takes turns with the memory floor, torch's fused step
and, if it is installed, DeepSpeed's. Figures are medians, in microseconds.
"""

import argparse
import platform
import statistics
import time
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import torch
from threadpoolctl import threadpool_limits

from fastopt import backends, rules
from fastopt.system import threads

from . import peers
from .floors import floor
from .work import Work, ours

SIZES = [2**14, 2**16, 2**18, 2**20, 2**22, 2**24, 2**27]
TURNS, TURN_SECONDS = 3, 0.02
PAUSE = 0.02  # seconds, in which the last contender's threads stop spinning


def turn(step: Callable[[], Any]) -> list[float]:
    time.sleep(PAUSE)
    step()
    times, end = [], time.perf_counter() + TURN_SECONDS
    while (begin := time.perf_counter()) < end:
        step()
        times.append(time.perf_counter() - begin)
    return times


def steps_for(work: Work) -> dict[str, Callable[[], Any]]:
    """Each contender's step, once its first has given torch's weights."""
    contenders = {"fastopt": ours(work, backend="c"), "torch": peers.torch_optim(work, fused=True)}
    if find_spec("deepspeed"):
        contenders["DeepSpeed"] = peers.deepspeed(work)
    found = []
    for contender in contenders.values():
        contender.step()
        found.append(contender.first_weights()[-4096:])
    np.testing.assert_allclose(found, [found[1]] * len(found), atol=1e-6)
    return {name: x.step for name, x in {"floor": floor(work), **contenders}.items()}


def processor() -> str:
    lines = Path("/proc/cpuinfo").read_text().splitlines() if platform.system() == "Linux" else []
    return next((x.partition(": ")[2] for x in lines if "model name" in x), platform.machine())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sizes", type=int, nargs="*", default=SIZES, help="counts of weights")
    counts = sorted({min(2**n, threads.limit) for n in range(9)})
    print(f"{processor()}, {backends.describe('c')}, torch {torch.__version__}")
    for size in parser.parse_args().sizes:
        steps = steps_for(Work(rules.AdamW(), [size]))
        columns = "threads", *steps, "of floor", "ratio"
        print(f"\n{size:,} weights\n" + "".join(f"{name:>11}" for name in columns))
        for count in counts:
            torch.set_num_threads(count)
            with threadpool_limits(count):
                turns = [list(map(turn, steps.values())) for _ in range(TURNS)]
            times = [statistics.median(np.concatenate(own)) for own in zip(*turns, strict=True)]
            least, own, *others = times
            cells = "".join(f"{seconds * 1e6:11.1f}" for seconds in times)
            print(f"{count:11}{cells}{least / own:11.0%}{min(others) / own:10.2f}x", flush=True)


if __name__ == "__main__":
    main()
