"""Show the backends, the instruction set and the threads in use."""

import argparse
import platform
import shlex
from pathlib import Path

import numpy as np

from fastopt import __version__, backends, get_include
from fastopt.arrays.memory import HOST
from fastopt.errors import BackendUnavailableError
from fastopt.system import portable, threads


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--cflags", action="store_true", help="print a C compiler's flags instead")
    parser.add_argument("--libs", action="store_true", help="print a C linker's flags instead")


def _linker_flags() -> list[str]:
    folder = Path(get_include()).with_name("lib")
    if not (folder / "libfastopt.a").exists():
        raise BackendUnavailableError(
            "libfastopt.a was not built; install again with a C compiler present"
        )
    return [f"-L{folder}", "-lfastopt", *portable.LINKER_FLAGS]


def _status_of(name: str) -> str:
    """CUDA's backend loads wherever there is a driver, so it is tried out as well."""
    must_try = name == "cuda" and backends.why_unavailable(name) is None
    if must_try and (fault := backends.load(name).try_out()):
        return f"unavailable: {fault}"
    return backends.describe(name)


def run(arguments: argparse.Namespace) -> int:
    if arguments.cflags or arguments.libs:
        flags = [f"-I{get_include()}"] if arguments.cflags else []
        print(shlex.join(flags + (_linker_flags() if arguments.libs else [])))
        return 0
    versions = f"fastopt {__version__}, Python {platform.python_version()}, NumPy {np.__version__}"
    print(f"{versions}, {platform.system()} {platform.machine()}")
    print("backends")
    for name in backends.NAMES:
        print(f"  {name:<7}{_status_of(name)}")
    print(f"default  {backends.choose('auto', HOST)}")
    print(f"threads  {threads.limit}")
    return 0
