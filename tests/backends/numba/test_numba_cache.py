"""Numba's disk cache, in a copy of the package that has no C extension."""

import json
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from commands import run

import fastopt

STEP = """
import json, sys
sys.modules["fastopt._fastopt_c"] = sys.modules["fastopt._glue"] = None
import numpy as np, fastopt
from fastopt.backends.numba import compiler

assert fastopt.__file__.startswith(sys.argv[1])
weights = np.ones(50_000, np.float32)
for name in sys.argv[3:]:
    opt = fastopt.Optimizer(weights, eval(name, vars(fastopt.rules)), check=sys.argv[2])
    opt.step(np.ones_like(weights))
assert opt.backend == "numba"
fresh = [name for name, kernel in compiler.compiled.items() if not kernel.cache_hits]
print(json.dumps([float(weights[-1]), fresh]))
"""
RACERS = [
    "Adagrad()",
    "RMSprop()",
    "Adadelta()",
    "AdaDec()",
    "Adam()",
    "Adamax()",
    "RAdam()",
    "Lion()",
]


def step(root, *rules, check="full", **environment):
    """The last weight, and the names of the kernels that had to be compiled."""
    settings = {"NUMBA_CACHE_DIR": "", "FASTOPT_BACKEND": "", **environment}
    return json.loads(run(sys.executable, "-c", STEP, root, check, *rules, cwd=root, **settings))


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    root = tmp_path_factory.mktemp("installed")
    ignored = shutil.ignore_patterns("__pycache__", "*.so", "lib")
    shutil.copytree(Path(fastopt.__file__).parent, root / "fastopt", ignore=ignored)
    weight, fresh = step(root, "SGD(lr=0.25)")
    assert weight == 0.75 and any(name.startswith("loop_sgd") for name in fresh)
    return root


@pytest.fixture
def root(installed, tmp_path):
    """An install whose cache holds SGD."""
    shutil.copytree(installed / "fastopt", tmp_path / "fastopt")
    return tmp_path


def test_a_second_process_compiles_nothing(root):
    assert step(root, "SGD(lr=0.5)") == [0.5, []]


@pytest.mark.slow
def test_eight_processes_that_start_on_different_rules_leave_the_right_kernels(root):
    with ThreadPoolExecutor(len(RACERS)) as pool:
        for _, fresh in pool.map(lambda rule: step(root, rule), RACERS):
            assert fresh
    assert step(root, *RACERS)[1] == []


def test_a_stale_kernel_never_runs_after_a_callee_in_another_file_changes(root):
    rules = root / "fastopt/backends/numba/rules.py"
    rules.write_text(rules.read_text().replace("return o.lr * g, m", "return -o.lr * g, m"))
    assert step(root, "SGD(lr=0.25)", check="off", FASTOPT_NUM_THREADS=1)[0] == 1.25


def test_a_stale_kernel_never_runs_after_the_code_around_the_formula_changes(root):
    element = root / "fastopt/backends/numba/element.py"
    element.write_text(element.read_text().replace("decayed - result", "decayed + result"))
    assert step(root, "SGD(lr=0.25)", check="off", FASTOPT_NUM_THREADS=1)[0] == 1.25


def test_a_stale_kernel_never_runs_after_a_custom_rule_changes(root):
    rule = "custom()(lambda w, g, lr=0.125: lr * g * {})()"
    assert step(root, rule.format(2), check="off")[0] == 0.75
    assert step(root, rule.format(3), check="off")[0] == 0.625
    assert step(root, rule.format(2), check="off") == [0.75, []]


def test_an_install_with_nowhere_to_write_still_steps(root):
    """Files stand where the folders would go, since permissions do not stop a superuser."""
    blocked = root / "fastopt/backends/numba/__pycache__"
    shutil.rmtree(blocked)
    blocked.touch()
    nowhere = {"HOME": blocked, "XDG_CACHE_HOME": blocked, "FASTOPT_NUM_THREADS": 1}
    assert step(root, "SGD(lr=0.25)", **nowhere)[0] == 0.75


@pytest.mark.parametrize("suffix", ["nbi", "nbc"])
def test_a_damaged_file_is_replaced(root, suffix):
    (path,) = root.glob(f"fastopt/backends/numba/__pycache__/*loop_sgd*.{suffix}")
    path.write_bytes(path.read_bytes()[:30])
    weight, (fresh,) = step(root, "SGD(lr=0.25)")
    assert weight == 0.75 and fresh.startswith("loop_sgd")
    assert step(root, "SGD(lr=0.25)") == [0.75, []]
