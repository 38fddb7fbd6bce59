"""libfastopt as C and C++ users get it: built by CMake with no Python, installed, and linked."""

import os
import re
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
from commands import ROOT, attempt, run
from systems import needs_elf

import fastopt

HEADER = ROOT / "csrc/fastopt.h"
STRICT = "-Wall -Wextra -Wpedantic -Wconversion -Wshadow -Werror"
ABI = re.search(r"#define FASTOPT_ABI_VERSION (\d+)", HEADER.read_text())[1]


@pytest.fixture(scope="module")
def prefix(tmp_path_factory):
    """An installed library that has since been moved, and whose sources are gone."""
    folder = tmp_path_factory.mktemp("libfastopt")
    source, build = folder / "source", folder / "source/build"
    for name in ("csrc", "cmake"):
        shutil.copytree(ROOT / name, source / name)
    shutil.copy(ROOT / "CMakeLists.txt", source)
    run("cmake", "-S", source, "-B", build, "-DCMAKE_INSTALL_LIBDIR=lib")
    run("cmake", "--build", build, "--parallel", min(os.cpu_count(), 8))
    run("cmake", "--install", build, "--prefix", folder / "installed")
    shutil.rmtree(source)
    return (folder / "installed").rename(folder / "moved")


@pytest.fixture(scope="module")
def examples(prefix):
    build = prefix.with_name("examples")
    options = [f"-DCMAKE_{language}_FLAGS=-O1 {STRICT}" for language in ("C", "CXX")]
    run("cmake", "-S", ROOT / "examples", "-B", build, f"-DCMAKE_PREFIX_PATH={prefix}", *options)
    run("cmake", "--build", build)
    return build


def symbols(*arguments):
    lines = run("nm", "--format=posix", *arguments).splitlines()
    return {line.split()[0].partition("@")[0] for line in lines if line and line[-1] != ":"}


def final_loss(output):
    return float(output.split()[-1])


@needs_elf
@pytest.mark.slow
def test_the_shared_library_exports_the_header_and_nothing_else(prefix):
    declared = set(re.findall(r"^FASTOPT_API .*?(\w+)\(", HEADER.read_text(), re.MULTILINE))
    assert "fastopt_step" in declared
    assert symbols("--dynamic", "--defined-only", prefix / "lib/libfastopt.so") == declared


@needs_elf
@pytest.mark.slow
def test_the_static_library_claims_only_its_own_names(prefix):
    names = symbols("--extern-only", "--defined-only", prefix / "lib/libfastopt.a")
    assert "fastopt_step" in names
    assert [name for name in names if not name.startswith("fastopt_")] == []


@needs_elf
@pytest.mark.slow
def test_the_soname_is_the_abi_version_and_only_the_c_runtime_is_needed(prefix):
    entries = run("objdump", "--private-headers", prefix / "lib/libfastopt.so")
    assert re.findall(r"SONAME +(\S+)", entries) == [f"libfastopt.so.{ABI}"]
    needed = set(re.findall(r"NEEDED +lib(\w+)", entries))
    assert "c" in needed and needed <= {"c", "m", "pthread"}


@needs_elf
@pytest.mark.slow
def test_nothing_that_prints_exits_or_aborts_is_linked(prefix):
    """It also holds allocation to the calls that tests/c/hooks.c counts."""
    allowed = re.compile(
        r"mem(cpy|move|set|cmp)|bcmp|strcmp|malloc|calloc|free"
        r"|sqrtf?|ldexp|frexp|ceil|fm(a|in|ax)|clock_gettime|getpid|sched_yield|sig(fill|del)set|pthread_\w+"
        r"|_ITM_\w+|__(cxa_finalize|gmon_start__|stack_chk_\w+|mem\w+_chk|getauxval)"  # toolchain
    )
    imported = symbols("--dynamic", "--undefined-only", prefix / "lib/libfastopt.so")
    assert "pthread_create" in imported
    assert [name for name in imported if not allowed.fullmatch(name)] == []


@pytest.mark.parametrize("standard", ["c11", "c17", "c++11", "c++20"])
def test_the_header_stands_alone(standard):
    language = "c++" if "++" in standard else "c"
    source = "#include <fastopt.h>\n#include <fastopt.h>\nfastopt_param param;\n"
    flags = [*STRICT.split(), f"-std={standard}", f"-I{fastopt.get_include()}", "-fsyntax-only"]
    assert run("cc", *flags, "-x", language, "-", stdin=source) == ""


@pytest.mark.parametrize(
    "flag", ["-ffast-math", "-Ofast", "-ffinite-math-only", "-funsafe-math-optimizations"]
)
def test_fast_math_is_an_error(flag):
    for source in ("csrc/step.c", "csrc/kernels/baseline_f32.c"):
        done = attempt("gcc", "-E", flag, ROOT / source, "-o", os.devnull)
        assert done.returncode != 0 and "needs IEEE arithmetic" in done.stderr


@pytest.mark.slow
def test_the_c_example_learns_and_gives_the_same_bits_as_python(examples, tmp_path):
    assert final_loss(run(examples / "train", tmp_path / "trace")) < 1e-3
    first, *steps = np.fromfile(tmp_path / "trace", np.float32).reshape(1001, 3, -1)
    weights = first.copy()
    groups = [{"params": [weights[0], weights[2]]}, {"params": [weights[1]], "weight_decay": 0}]
    opt = fastopt.AdamW(groups, lr=0.02, max_grad_norm=1.0, backend="c")
    norms = []
    for grads, expected in zip(steps[::2], steps[1::2], strict=True):
        norms.append(opt.step([grads[0], grads[2], grads[1]]).grad_norm)
        assert weights.tobytes() == expected.tobytes()
    assert min(norms) < 1 < max(norms)


@pytest.mark.slow
def test_the_cpp_example_runs_on_its_own_threads(examples):
    # Ten steps of two passes, on four threads.
    assert "ran 80 tasks, with the same weights" in run(examples / "threads")


@pytest.mark.parametrize(
    "static", [[], pytest.param(["--static"], marks=needs_elf)], ids=["shared", "static"]
)
@pytest.mark.slow
def test_pkg_config_links_a_program(prefix, static, tmp_path):
    query = ["pkg-config", *static, "--cflags", "--libs", "fastopt"]
    flags = run(*query, PKG_CONFIG_PATH=prefix / "lib/pkgconfig").split()
    flags.append(f"-Wl,-rpath,{prefix}/lib")
    run("cc", *static, ROOT / "examples/train.c", *flags, "-lm", "-o", tmp_path / "train")
    assert final_loss(run(tmp_path / "train")) < 1e-3


def test_the_manual_runs_on_the_library_in_the_python_package(tmp_path):
    page = (ROOT / "docs/embedding.md").read_text()
    body = "".join(re.findall(r"^```c\n(.*?)^```", page, re.MULTILINE | re.DOTALL))
    includes = "".join(f"#include <{name}.h>\n" for name in ("fastopt", "stdio", "stdlib"))
    report = 'printf("%f %f %f", weights[0], weights[1], weights[3]);'
    (tmp_path / "manual.c").write_text(f"{includes}int main(void) {{\n{body}{report}}}\n")
    flags = run(Path(sys.executable).with_name("fastopt"), "info", "--cflags", "--libs").split()
    run("cc", *STRICT.split(), "manual.c", *flags, "-o", "manual", cwd=tmp_path)
    weights = [float(x) for x in run(tmp_path / "manual").split()]
    assert weights == pytest.approx([-0.102, 0.102, 0], abs=1e-4)


@needs_elf
@pytest.mark.slow
def test_the_c_tests_pass_on_the_installed_library(prefix, tmp_path):
    """`make -C tests/c` runs the same ones under sanitizers and emulators."""
    folder, program = ROOT / "tests/c", tmp_path / "c-tests"
    sources = sorted(folder.glob("*.c"))
    library = [f"-I{prefix}/include", prefix / "lib/libfastopt.a", f"@{folder}/link.txt"]
    run("cc", "-std=c11", "-O1", *sources, *library, "-o", program)
    written = {
        name for path in sources for name in re.findall(r"^TEST\((\w+)", path.read_text(), re.M)
    }
    assert {line.split()[0] for line in run(program).splitlines()} == written
