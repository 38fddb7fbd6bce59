"""The benchmarks reach into the package, so a change to it can break them unseen."""

import subprocess
import sys
from pathlib import Path

PROGRAM = """
from bench import backward, cases, cores, layouts, limits, offload, owned_state, sweep, torch_loop

contender = cases.CASES[0].ours()
before = contender.first_weights().copy()
contender.step()
assert (contender.first_weights() != before).any()
"""


def test_the_benchmarks_load_and_take_a_step():
    subprocess.run([sys.executable, "-c", PROGRAM], cwd=Path(__file__).parents[1], check=True)
