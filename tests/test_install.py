"""Installs into clean environments outside the checkout. These fetch from the package index."""

import shutil
import sys
import zipfile

import pytest
from commands import ROOT, attempt, run

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def plain_environment(monkeypatch):
    for name in ("PYTHONPATH", "FASTOPT_BACKEND"):
        monkeypatch.delenv(name, raising=False)


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The working tree, less what git ignores, committed to a repository of their own."""
    folder = tmp_path_factory.mktemp("repository")
    listing = run("git", "ls-files", "--cached", "--others", "--exclude-standard", cwd=ROOT)
    for name in listing.splitlines():
        if (ROOT / name).exists():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name)
    run("git", "init", cwd=folder)
    run("git", "add", ".", cwd=folder)
    run("git", "-c", "user.name=test", "-c", "user.email=", "commit", "-m", "Test", cwd=folder)
    return folder


def build(kind, repository, folder):
    run(sys.executable, "-m", "build", kind, "--outdir", folder, repository)
    (product,) = folder.iterdir()
    return product


@pytest.fixture(scope="module")
def sdist(repository, tmp_path_factory):
    return build("--sdist", repository, tmp_path_factory.mktemp("sdist"))


@pytest.fixture(scope="module")
def wheel(repository, tmp_path_factory):
    return build("--wheel", repository, tmp_path_factory.mktemp("wheel"))


@pytest.fixture
def git_url(repository):
    return f"git+{repository.as_uri()}"


@pytest.fixture
def install(tmp_path):
    """Installs a requirement into a new environment, and gives its `fastopt` command."""
    folder = tmp_path / "environment"

    def install(requirement, **environment):
        run(sys.executable, "-m", "venv", "--without-pip", folder)
        pip = [sys.executable, "-m", "pip", "--python", folder]
        run(*pip, "install", "--no-compile", requirement, cwd=tmp_path, **environment)
        return folder / "bin/fastopt"

    yield install
    shutil.rmtree(folder)  # Numba's compiler alone takes over 100 MB


def demo(command, folder):
    return run(command, "demo", "--size", 10000, "--rule", "AdamW", cwd=folder)


@pytest.mark.parametrize("source", ["wheel", "sdist", "git_url"])
def test_an_install_runs_on_c_and_links_c_programs(source, install, request, tmp_path):
    command = install(request.getfixturevalue(source))
    assert "trained on the c backend" in demo(command, tmp_path)
    flags = run(command, "info", "--cflags", "--libs", cwd=tmp_path).split()
    assert flags[0].startswith(f"-I{tmp_path}")
    run("cc", ROOT / "examples/train.c", *flags, "-o", tmp_path / "train")
    assert "loss" in run(tmp_path / "train")


def test_the_wheel_is_abi3_and_complete(wheel):
    assert "-cp314-abi3-" in wheel.name
    with zipfile.ZipFile(wheel) as archive:
        names = archive.namelist()
    inside = {name.removeprefix("fastopt/") for name in names if ".dist-info/" not in name}
    assert {name for name in inside if not name.endswith(".py")} == {
        "_fastopt_c.abi3.so",
        "_glue.abi3.so",
        "include/fastopt.h",
        "lib/libfastopt.a",
        "optim/classes.pyi",
        "py.typed",
        "torch/classes.pyi",
    }
    assert any(name.endswith("licenses/LICENSE") for name in names)


def test_the_sdist_configures_with_cmake(sdist, tmp_path):
    shutil.unpack_archive(sdist, tmp_path, filter="data")
    (source,) = tmp_path.iterdir()
    run("cmake", "-S", source, "-B", tmp_path / "build")
    assert (tmp_path / "build/fastopt.pc").exists()


def test_with_no_compiler_numba_takes_over_and_says_so(sdist, install, tmp_path):
    # With no cache, pip neither reuses a compiled wheel nor keeps this one.
    command = install(sdist, CC="false", PIP_NO_CACHE_DIR=1)
    assert "it was not built" in run(command, "info", cwd=tmp_path)
    assert "trained on the numba backend" in demo(command, tmp_path)
    refusal = attempt(command, "info", "--libs", cwd=tmp_path)
    assert refusal.returncode != 0 and "compiler" in refusal.stderr
