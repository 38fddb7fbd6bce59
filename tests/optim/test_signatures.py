"""Every optimizer class has a signature that people, editors and argument parsers can read."""

import inspect
import sys
import typing

import pytest
import stubs
import torch
from commands import ROOT, attempt
from lightning.pytorch.cli import LightningCLI
from lightning.pytorch.demos.boring_classes import BoringDataModule, BoringModel

import fastopt
import fastopt.torch
from fastopt.rules import BUILTIN

each_library = pytest.mark.parametrize("library", [fastopt, fastopt.torch])


@each_library
@pytest.mark.parametrize("name", ["Optimizer", *(rule.__name__ for rule in BUILTIN)])
def test_every_argument_has_a_name_and_a_type(library, name):
    cls = getattr(library, name)
    arguments = inspect.signature(cls).parameters
    assert {"params", "max_grad_norm"} < arguments.keys()
    assert not any(x.kind in (x.VAR_KEYWORD, x.VAR_POSITIONAL) for x in arguments.values())
    assert typing.get_type_hints(cls.__init__).keys() == {*arguments, "return"}
    assert name == "Optimizer" or "θ ←" in cls.__doc__
    assert name in library.__all__ and cls.__module__ == library.__name__


@each_library
def test_a_subclass_shows_its_own(library):
    class Tuned(library.AdamW):
        def __init__(self, params, rate=0.5):
            super().__init__(params, lr=rate)

    assert list(inspect.signature(Tuned).parameters) == ["params", "rate"]
    assert Tuned([torch.zeros(1)]).param_groups[0]["lr"] == 0.5


def test_lightnings_command_line_sets_options(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["train"])
    arguments = ["fit", "--trainer.fast_dev_run=2", "--optimizer=fastopt.torch.AdamW"]
    arguments += ["--optimizer.lr=0.01", "--optimizer.max_grad_norm=0.5"]
    (opt,) = LightningCLI(BoringModel, BoringDataModule, args=arguments).trainer.optimizers
    assert (opt.last_step.step, opt.last_step.lr) == (2, 0.01) and opt.last_step.grad_norm


def test_the_stubs_are_up_to_date():
    for path, text in stubs.texts().items():
        assert path.read_text() == text, "run `make stubs`"


@pytest.mark.slow
def test_a_type_checker_knows_the_arguments(tmp_path):
    script = tmp_path / "use.py"
    script.write_text(
        "import fastopt, fastopt.torch\n"
        "fastopt.Adam([], 0.1, max_grad_norm=1.0).step([])\n"
        "fastopt.Adam([], weight_decy=0.1)\n"
        "fastopt.torch.SGD([], nesterov='yes')\n"
    )
    errors = attempt("mypy", script, cwd=ROOT).stdout
    assert [line.split(":")[1] for line in errors.splitlines() if "error:" in line] == ["3", "4"]
