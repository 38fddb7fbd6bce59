"""From a kernel's Python to machine code, which is kept on disk for the next process."""

import hashlib
import os
import re
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from importlib.metadata import distributions
from pathlib import Path
from typing import Any

from cuda.bindings import nvjitlink
from cuda.core import Linker, LinkerOptions, ObjectCode
from numba import config

from fastopt.backends.numba.compiler import digest
from fastopt.errors import BackendUnavailableError
from fastopt.system import atomic

from .threads import compile_ir

_TOOLS = re.compile(r"numba|llvmlite|nvidia.(nvvm|nvjitlink|cuda.nvcc)", re.IGNORECASE)
_CHECKSUM = hashlib.sha256().digest_size
RESIDENT_THREADS = 1024  # in a multiprocessor, to hide memory's latency: 64 registers for each


@cache
def _digest() -> str:
    tools = (x for x in distributions() if _TOOLS.match(x.name or ""))
    return digest(sorted((x.name, x.version) for x in tools))


def _folder() -> Path:
    caches = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(config.CACHE_DIR or caches) / "fastopt-cuda"  # type: ignore[attr-defined]


def compiled(
    name: str, kernel: Callable[..., None], capability: Any, threads: int, target: str = "cubin"
) -> bytes:
    """As "cubin" or "ptx". Linked as a whole program, its calls need no stack and spill less."""
    kernel.__qualname__ = name  # which profilers show
    code = compile_ir(kernel, capability, (threads, RESIDENT_THREADS // threads))
    options = LinkerOptions(
        arch="sm_{}{}".format(*capability), link_time_optimization=True, ptx=target == "ptx" or None
    )
    try:
        return bytes(Linker(ObjectCode.from_ltoir(code), options=options).link(target).code)
    except nvjitlink.nvJitLinkError as error:
        if "OUTDATED_LIBRARY" not in str(error):
            raise
        release = "{}.{}".format(*nvjitlink.version())
        raise BackendUnavailableError(
            f"nvJitLink {release} cannot link the code of a newer NVVM, as happens when torch is "
            f"installed after fastopt's cuda extra: pip install 'nvidia-nvvm=={release}.*'"
        ) from error


def cubin_of(
    name: str, build: Callable[[], Any], capability: Any, threads: int, lasting: bool
) -> bytes:
    """A folder that cannot be written, or a damaged file, costs a compilation and nothing more."""
    key = hashlib.sha256(repr((_digest(), name, capability, threads)).encode()).hexdigest()
    path = _folder() / f"{key[:32]}.cubin"
    with suppress(OSError):
        saved = path.read_bytes() if lasting else b""
        if hashlib.sha256(saved[_CHECKSUM:]).digest() == saved[:_CHECKSUM]:
            return saved[_CHECKSUM:]
    cubin = compiled(name, build(), capability, threads)
    if lasting:
        with suppress(OSError):
            path.parent.mkdir(parents=True, exist_ok=True)
            with atomic.replacing(path) as file:
                file.write(hashlib.sha256(cubin).digest() + cubin)
    return cubin
