"""Times each case. pytest-benchmark times fastopt, and the other contenders take turns with it."""

import itertools
import time

import numpy as np
import pytest

from .cases import CASES

TURNS = 7
TURN_SECONDS = 0.05
SETTLE_SECONDS = 0.03  # for the last contender's workers to stop spinning


def timed(step):
    start = time.perf_counter()
    step()
    return time.perf_counter() - start


def calls_per_turn(step):
    return int(np.clip(TURN_SECONDS / min(timed(step) for _ in range(3)), 2, 5000))


def begin_turn(step, calls):
    time.sleep(SETTLE_SECONDS)
    for _ in range(calls // 4):
        step()


def verify(case, contenders):
    """A contender whose first step is wrong is no baseline."""
    reference = case.reference()
    reference.step()
    expected = reference.first_weights()
    for name, contender in contenders.items():
        contender.step()
        if contender.first_weights:
            found, relative = (
                contender.first_weights()[: len(expected)],
                case.tolerance.get(name, 1e-5),
            )
            np.testing.assert_allclose(
                found, expected, relative, 1e-6 + relative / 10, err_msg=name
            )


@pytest.mark.parametrize("case", CASES, ids=lambda case: f"case{case.number:02}-{case.title}")
def test_case(case, benchmark):
    makers = {"fastopt": case.ours, **case.peers, **({"floor": case.floor} if case.floor else {})}
    contenders = {name: make() for name, make in makers.items()}
    verify(case, contenders)
    calls = {name: calls_per_turn(contender.step) for name, contender in contenders.items()}
    ours, rounds = contenders.pop("fastopt").step, itertools.count()
    samples = {name: [] for name in contenders}

    def give_the_others_a_turn():
        if next(rounds) % calls["fastopt"]:
            return
        for name, contender in contenders.items():
            begin_turn(contender.step, calls[name])
            samples[name] += [timed(contender.step) for _ in range(calls[name])]
        begin_turn(ours, calls["fastopt"])

    benchmark.pedantic(ours, setup=give_the_others_a_turn, rounds=TURNS * calls["fastopt"])
    benchmark.extra_info.update(
        number=case.number,
        title=case.title,
        target=case.target,
        floor_target=case.floor_target,
        size=case.size,
        p99=float(np.percentile(benchmark.stats.stats.data, 99)),
        others={name: float(np.median(times)) for name, times in samples.items()},
    )
