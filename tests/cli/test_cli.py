import re
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from table import KERNEL_BACKENDS, VARIANTS, each_kernel_backend

import fastopt
from fastopt import backends, rules
from fastopt.backends import c
from fastopt.cli import check, demo, main
from fastopt.cli.spirals import Network, spirals
from fastopt.system import threads


@pytest.fixture
def run(capsys):
    def run(command, status=0):
        assert main(command.split()) == status
        return "".join(capsys.readouterr())

    return run


@pytest.fixture
def only_c(monkeypatch):
    """No other kernel backend can run, so nothing compiles."""
    real = backends._import
    monkeypatch.setattr(backends, "_import", lambda x: real(x) if x in ("c", "numpy") else "absent")


@pytest.fixture
def wrong_on_baseline(monkeypatch):
    """The baseline C kernels take a step that is 1% too long."""
    real = c.Plan.step

    def step(plan):
        record = c.ffi.cast("fastopt_rule *", plan._call[0].rule)
        lr = record.lr
        record.lr *= 1.01 if c.isa() == "baseline" else 1
        outcome = real(plan)
        record.lr = lr
        return outcome

    monkeypatch.setattr(c.Plan, "step", step)
    original = c.isa()
    yield
    c.set_isa(original)


def test_importing_fastopt_loads_no_heavy_package():
    heavy = {"numba", "torch", "safetensors", "tqdm", "matplotlib", "mpi4py"}
    code = f"import sys, fastopt; sys.exit(sorted({heavy} & sys.modules.keys()) or 0)"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_every_public_name_exists():
    assert all(getattr(fastopt, name) for name in fastopt.__all__)


def test_the_module_runs_as_a_command():
    output = subprocess.check_output([sys.executable, "-m", "fastopt", "--version"], text=True)
    assert output == f"fastopt {fastopt.__version__}\n"


def test_info_describes_every_backend(run):
    output = run("info")
    assert f"instruction set {c.isa()}" in output and f"threads  {threads.limit}" in output
    assert all(re.search(rf"^  {name} +\w", output, re.MULTILINE) for name in backends.NAMES)


def test_a_missing_backend_is_explained_and_fails_only_when_asked_for(run, only_c):
    assert "numba  unavailable: absent" in run("info")
    assert "numba: unavailable: absent" in run("check --rule Lion")
    assert "the numba backend is unavailable: absent" in run("check --backend numba", status=1)


def test_the_flags_lead_to_the_header_and_the_library(run):
    include, folder, *libraries = shlex.split(run("info --cflags --libs"))
    assert Path(include.removeprefix("-I"), "fastopt.h").exists()
    assert Path(folder.removeprefix("-L"), "libfastopt.a").exists()
    assert libraries == ["-lfastopt", "-lm", "-pthread"]
    assert shlex.split(run("info --cflags")) == [include]


def test_check_passes_on_every_instruction_set(run):
    before, output = c.isa(), run("check --backend c")
    for isa in (before, "baseline"):
        assert re.search(rf"{isa}: (\d+) of \1 cases agree", output)
    assert c.isa() == before


@each_kernel_backend
def test_check_takes_one_rule_on_any_backend(run, backend):
    assert "2 of 2 cases agree" in run(f"check --backend {backend} --rule Lion")


@pytest.mark.slow
def test_the_exhaustive_check_passes(run, monkeypatch):
    """On one instruction set, since the C tests show that the others give its bits."""
    monkeypatch.setattr(check, "_INSTRUCTION_SETS", [c.isa()])
    assert re.search(r"(\d+) of \1 cases agree", run("check --backend c --exhaustive"))


def test_check_meets_every_form_of_state():
    def form(rule):
        return (
            type(rule),
            [state.name for state in rule.states],
            rule.walks_rows,
            rule.history_length,
        )

    checked = [form(case.rule) for case in check.cases(list(rules.BUILTIN), exhaustive=False)]
    assert all(form(rule) in checked for rule in VARIANTS.values())


def test_check_fails_on_a_kernel_that_is_wrong_on_one_instruction_set(run, wrong_on_baseline):
    output = run("check --backend c --rule Adamax", status=1)
    assert "MISMATCH" in output and "baseline: 0 of 2" in output and ": 2 of 2" in output


def test_the_demo_times_and_trains_every_rule(run, only_c, tmp_path):
    speed, training = run(f"demo --size 5000 --plot {tmp_path}/curves.png").split("Verified")
    for name in (rule.__name__ for rule in rules.BUILTIN):
        assert re.search(rf"^{name} +[\d.]+  \|( +[\d.]+){{3}}x$", speed, re.MULTILINE)
        first, *_, last, accuracy = re.search(rf"^{name} (.*)%", training, re.MULTILINE)[1].split()
        assert float(last) < float(first) / 5 and float(accuracy) > 95
    assert (tmp_path / "curves.png").read_bytes().startswith(b"\x89PNG")


def test_the_demo_shows_the_time_and_memory_that_storage_and_outer_products_save(run, only_c):
    output = run("demo --size 70000 --rule Lion")
    rows = re.findall(r"(?m)^(.+?) +([\d.]+) +[\d.]+x +([\d.]+) +([\d.]+)$", output)
    bytes_per_weight = {title: round(float(each)) for title, _, _, each in rows}
    assert bytes_per_weight == {
        "float32": 16,
        "bfloat16 with master weights": 14,
        "bfloat16 with int8 state": 6,
        "NumPy's product, then the step": 16,
        "fastopt.Outer": 12,
    }


def test_the_demo_has_a_column_for_each_backend(run):
    header = re.search("^ +numpy +[|].*", run("demo --size 100 --rule Lion"), re.MULTILINE)[0]
    assert set(KERNEL_BACKENDS) <= set(header.split())


def test_the_demo_fails_on_a_wrong_kernel_that_no_probe_caught(
    run, only_c, wrong_on_baseline, monkeypatch
):
    monkeypatch.setattr("fastopt.dispatch.dispatcher.probe", lambda *arguments: None)
    c.set_isa("baseline")
    assert "Lion on the c backend: weight" in run("demo --size 5000 --rule Lion", status=1)


def test_the_demo_refuses_bad_arguments_before_it_starts(run, monkeypatch):
    monkeypatch.setattr(demo, "_show_speed", pytest.fail)
    assert "--size must be at least 1" in run("demo --size 0", status=1)
    assert "there is no folder" in run("demo --plot absent/curves.png", status=1)
    monkeypatch.setitem(sys.modules, "matplotlib.pyplot", None)
    assert "pip install matplotlib" in run("demo --plot curves.png", status=1)


def test_the_demos_gradients_are_the_losss():
    network, data = Network((2, 4, 4, 3)), spirals(20, seed=0)
    network.params = [array.astype(np.float64) for array in network.params]
    loss, grads = network.loss_and_grads(*data)
    for array, grad in zip(network.params, grads, strict=True):
        array.flat[1] += 1e-7
        assert (network.loss_and_grads(*data)[0] - loss) / 1e-7 == pytest.approx(
            grad.flat[1], abs=1e-6
        )
        array.flat[1] -= 1e-7
