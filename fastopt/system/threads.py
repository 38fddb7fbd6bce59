"""How many threads a step may use."""

import math
import os
from importlib import import_module
from pathlib import Path

import threadpoolctl

from . import portable

# threadpoolctl lists a subject once for each loaded library that it names, so this names one.
try:
    import_module("fastopt._fastopt_c")  # now, so that a limit set before the first step finds it
    _LIBRARY = "_fastopt_c"
except ImportError:
    import_module("numpy")
    _LIBRARY = "_multiarray_umath"

MAX_THREADS = 256


def _cgroup_quota(root: Path = Path("/")) -> float:
    """The CPUs' worth of time that this process's control groups allow it."""
    mount, membership = root / "sys/fs/cgroup", root / "proc/self/cgroup"
    quota = math.inf
    for line in membership.read_text().splitlines() if membership.exists() else ():
        _, controllers, path = line.split(":", 2)
        if controllers and "cpu" not in controllers.split(","):
            continue
        names = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if controllers else ("cpu.max",)
        own = Path(path.lstrip("/"))
        for group in (own, *own.parents):
            try:
                texts = [(mount / controllers / group / name).read_text() for name in names]
            except OSError:
                continue
            granted, period = " ".join(texts).split()
            if granted not in ("max", "-1"):
                quota = min(quota, int(granted) / int(period))
    return quota


def default_limit(root: Path = Path("/")) -> int:
    if requested := os.environ.get("FASTOPT_NUM_THREADS"):
        if not requested.strip().isdigit() or int(requested) < 1:
            raise ValueError(f"FASTOPT_NUM_THREADS must be a positive integer, not {requested!r}")
        return min(int(requested), MAX_THREADS)
    openmp = os.environ.get("OMP_NUM_THREADS", "").split(",")[0].strip()
    asked = int(openmp) if openmp.isdigit() and int(openmp) else MAX_THREADS
    return max(1, int(min(portable.cores(), _cgroup_quota(root), asked, MAX_THREADS)))


limit = default_limit()  # which threadpoolctl changes


def allowed(requested: int | None) -> int:
    return min(requested or limit, limit)


class _Controller(threadpoolctl.LibController):
    user_api = internal_api = "fastopt"
    filename_prefixes = (_LIBRARY,)

    def get_num_threads(self) -> int:
        return limit

    def set_num_threads(self, num_threads: int) -> None:
        global limit
        limit = max(1, min(num_threads, MAX_THREADS))

    def get_version(self) -> None:
        return None


threadpoolctl.register(_Controller)
