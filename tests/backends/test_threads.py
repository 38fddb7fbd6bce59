"""Threads, forks, instruction sets, signals, and what a step leaves of the host's settings."""

import _thread
import os
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import threadpoolctl
from systems import needs_fork, needs_linux
from table import (
    FORMATS,
    PLAIN,
    STATEFUL,
    bits,
    each,
    each_backend,
    each_kernel_backend,
    normal,
    train,
)

import fastopt
from fastopt import Rows, backends
from fastopt.system import portable, threads

LARGE = 400_003


def run_python(code, **environment):
    done = subprocess.run(
        [sys.executable, "-c", code],
        env={**os.environ, **environment},
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


def mixed_run(rule, storage, **options):
    """Dense and sparse parameters of many sizes, clipped."""
    weight_dtype, grad_dtype, storage_options = storage
    shapes = [(n,) for n in range(131)] + [(701, 99), (900, 37)]
    opt = fastopt.Optimizer(
        [normal(s, weight_dtype) for s in shapes],
        rule,
        max_grad_norm=50,
        **storage_options,
        **options,
    )
    grads, norms = [normal(s, grad_dtype, seed=1) for s in shapes], []
    if storage_options.get("state_dtype") != "int8" and not rule.needs_dense:
        grads[-1] = Rows(np.random.default_rng(0).integers(900, size=900), grads[-1])
    for _ in range(3):
        norms.append(opt.step(grads).grad_norm)
    return bits(opt), norms


CASES = {
    **{name: (rule, FORMATS["float32"]) for name, rule in STATEFUL.items()},
    **{name: (PLAIN["AdamW"], storage) for name, storage in FORMATS.items()},
}


@each_kernel_backend
@each("case", CASES)
def test_any_thread_count_gives_the_same_bits(case, backend, many_threads):
    one, *others = (mixed_run(*case, backend=backend, threads=n) for n in (1, 2, 5))
    assert others == [one, one]


@each("case", CASES)
@pytest.mark.c_library
def test_every_instruction_set_gives_the_same_bits(case, request):
    c = backends.load("c")
    request.addfinalizer(lambda: c.set_isa(None))
    runs = []
    for isa in ("baseline", "avx2", "avx512", "neon"):
        try:
            c.set_isa(isa)
        except ValueError:
            continue
        runs.append(mixed_run(*case, backend="c"))
    assert len(runs) > 1
    assert all(run == runs[0] for run in runs)


@each_kernel_backend
@needs_fork
def test_a_forked_child_can_step(backend):
    code = f"""
import os, numpy as np, fastopt
weights, grad = np.zeros({LARGE}, np.float32), np.ones({LARGE}, np.float32)
opt = fastopt.SGD(weights, lr=1, backend={backend!r})
opt.step(grad)
if os.fork() == 0:
    opt.step(grad)
    os._exit(int((weights != -2).any()))
assert os.wait()[1] == 0
opt.step(grad)
print(weights.min(), weights.max())
"""
    assert run_python(code, FASTOPT_NUM_THREADS="4") == "-2.0 -2.0"


@each_kernel_backend
def test_python_threads_with_an_optimizer_each(backend, many_threads):
    def run(_):
        return bits(train(PLAIN["Adam"], FORMATS["float32"], LARGE, steps=5, backend=backend))

    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(run, range(3))) == [run(0)] * 3


@each_kernel_backend
def test_python_threads_sharing_one_optimizer(backend):
    weights, grad = np.zeros(LARGE, np.float32), np.ones(LARGE, np.float32)
    opt = fastopt.SGD(weights, lr=1, backend=backend)
    with ThreadPoolExecutor(3) as pool:
        steps = sorted(pool.map(lambda _: opt.step(grad.copy()).step, range(60)))
    assert steps == list(range(1, 61))
    assert (weights == -60).all()


@each_kernel_backend
def test_the_gil_is_free_during_a_step(backend):
    weights, grad = np.zeros(8_000_000, np.float32), np.ones(8_000_000, np.float32)
    opt, seen = fastopt.SGD(weights, lr=1, backend=backend, threads=1), threading.Event()

    def watch():
        while not seen.is_set():
            if weights[0] < weights[-1]:  # read in this order, only a step in progress shows it
                seen.set()

    watcher = threading.Thread(target=watch)
    watcher.start()
    for _ in range(500):
        if not seen.is_set():
            opt.step(grad)
    was_seen = seen.is_set()
    seen.set()
    watcher.join()
    assert was_seen


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        ("0::/a/b", {"a/cpu.max": "200000 100000", "a/b/cpu.max": "max 100000"}),
        ("0::/hidden", {"cpu.max": "250000 100000"}),
        (
            "4:cpu,cpuacct:/a\n3:memory:/",
            {
                "cpu,cpuacct/a/cpu.cfs_quota_us": "200000\n",
                "cpu,cpuacct/a/cpu.cfs_period_us": "100000\n",
            },
        ),
    ],
)
def test_a_cgroup_quota_limits_the_default(membership, files, tmp_path, monkeypatch):
    monkeypatch.setattr(portable, "cores", lambda: 64)
    for name in ("OMP_NUM_THREADS", "FASTOPT_NUM_THREADS"):
        monkeypatch.delenv(name, raising=False)
    assert threads.default_limit(tmp_path) == 64
    for name, text in {
        "proc/self/cgroup": membership,
        **{f"sys/fs/cgroup/{k}": v for k, v in files.items()},
    }.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert threads.default_limit(tmp_path) == 2
    monkeypatch.setenv("OMP_NUM_THREADS", "1,4")
    assert threads.default_limit(tmp_path) == 1


@pytest.mark.c_library
def test_limits_decide_how_many_threads_start():
    code = f"""
import numpy as np, psutil, threadpoolctl, fastopt
def started(size, **options):
    before = psutil.Process().num_threads()
    fastopt.SGD(np.zeros(size, np.float32), backend="c", **options).step(np.ones(size, np.float32))
    return psutil.Process().num_threads() - before
with threadpoolctl.threadpool_limits(1, "fastopt"):
    print(started({LARGE}))
print(started(1000), started({LARGE}, threads=2), started({LARGE}))
"""
    assert run_python(code, FASTOPT_NUM_THREADS="4").split() == ["0", "0", "1", "2"]


def test_threadpoolctl_lists_fastopt_once():
    fastopt.SGD(normal(1), backend="numba").step(normal(1))
    assert [x["internal_api"] for x in threadpoolctl.threadpool_info()].count("fastopt") == 1


def test_threadpoolctl_restores_the_limit():
    before = threads.limit
    with threadpoolctl.threadpool_limits(1):
        assert threads.limit == 1
    assert threads.limit == before


@each_backend
def test_decayed_moments_are_never_subnormal_and_the_hosts_mode_stays(backend):
    opt = fastopt.Adam(normal(64), backend=backend)
    opt.step(normal(64, seed=1))
    tiny = np.finfo(np.float32).tiny
    for step in range(2000):
        opt.step(np.zeros(64, np.float32))
        if step % 20 == 0:
            moment = np.abs(opt.state_dict()["state"]["0"]["exp_avg"])
            assert ((moment == 0) | (moment >= tiny)).all()
    assert not moment.any()
    assert tiny / np.float32(2) > 0


@pytest.mark.parametrize("imports", ["fastopt, torch", "torch, fastopt"])
@pytest.mark.torch
def test_other_libraries_settings_stay_as_they_were(imports):
    subnormal = "(torch.tensor([1e-39]) * 1).item()"
    report = f"print(torch.get_num_threads(), {subnormal}, np.geterr(), sorted(os.environ))"
    step = f"fastopt.Adam(np.zeros({LARGE}), backend='c', check='sample').step(np.ones({LARGE}))"
    assert run_python(f"import os, numpy as np, {imports}; {step}; {report}") == run_python(
        f"import os, numpy as np, torch; {report}"
    )


@pytest.mark.c_library
def test_importing_loads_neither_numba_nor_torch():
    code = """
import sys, numpy, fastopt
fastopt.Adam(numpy.ones(3)).step(numpy.ones(3))
print({"numba", "torch"} & set(sys.modules))
"""
    assert run_python(code) == "set()"


@pytest.mark.c_library
def test_the_c_backend_is_built_and_is_the_default():
    assert {"c", "numba", "numpy"} <= set(fastopt.available_backends())
    assert fastopt.SGD(normal(1)).backend == "c"


@pytest.mark.c_library
def test_the_environment_picks_backend_and_instruction_set():
    code = """
import numpy, fastopt, fastopt.backends.c as c
print(fastopt.SGD(numpy.ones(1)).backend, c.isa())
"""
    assert run_python(code, FASTOPT_BACKEND="numpy", FASTOPT_ISA="baseline") == "numpy baseline"


def test_a_named_backend_that_is_missing_raises(monkeypatch):
    monkeypatch.setattr(backends, "_import", lambda name: "it was not built")
    with pytest.raises(
        fastopt.BackendUnavailableError, match="c backend is unavailable: it was not built"
    ):
        fastopt.SGD(normal(1), backend="c")


def interrupt_after(delay):
    time.sleep(delay)
    signal.raise_signal(signal.SIGINT)


@each_backend
@pytest.mark.parametrize("stride", [1, 2])
def test_ctrl_c_leaves_weights_state_and_counters_in_step(stride, backend):
    weights = [np.zeros(50_000 * stride, np.float32)[::stride] for _ in range(3)]
    opt, grads = (
        fastopt.Adagrad(weights, lr=0, weight_decay=0, backend=backend),
        [np.ones(50_000, np.float32)] * 3,
    )
    sgd = fastopt.SGD(weights, lr=1, backend=backend)
    for each_opt in (opt, sgd):
        each_opt.prepare(grads)
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    for delay in np.linspace(1e-4, 5e-3, 20):
        with pytest.raises(KeyboardInterrupt):
            # Thread.start waits, and a signal in that wait would break the thread's own lock.
            _thread.start_new_thread(interrupt_after, (delay,))
            while True:
                opt.step(grads)
                sgd.step(grads)
        assert all((w == -sgd.steps_taken).all() for w in weights)
        for own in opt.state_dict()["state"].values():
            assert (own["sum"] == own["step"]).all()
            assert own["step"] == opt.steps_taken
    signal.signal(signal.SIGINT, previous)


@needs_linux
@pytest.mark.c_library
def test_an_allocation_that_fails_raises_memory_error():
    code = """
import resource, numpy as np, fastopt
table, count = np.zeros((8, 1), np.float32), 30_000_000
opt = fastopt.SGD(table, backend="c")
rows = fastopt.Rows(np.zeros(count, np.int64), np.ones((count, 1), np.float32))
opt.prepare(rows)
used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (used + 50_000_000,) * 2)
for attempt in (lambda: opt.step(rows), lambda: fastopt.Adam(rows.values)):
    try:
        attempt()
    except MemoryError:
        print(opt.steps_taken, table.any())
"""
    assert run_python(code).split() == ["0", "False"] * 2


@each_kernel_backend
@pytest.mark.parametrize("scale", [20, pytest.param(1, marks=pytest.mark.slow)])
def test_many_steps_and_many_optimizers_leave_memory_and_threads_flat(scale, backend):
    code = f"""
import numpy as np, psutil, fastopt
small, large = np.ones(64, np.float32), np.ones(70_000, np.float32)
def churn(steps, optimizers):
    opt = fastopt.Adam(small.copy(), max_grad_norm=1, backend={backend!r})
    for _ in range(steps):
        opt.step(small.copy())
    for _ in range(optimizers):
        fastopt.Adam(large.copy(), backend={backend!r}).step(large)
    return psutil.Process().memory_info().rss, psutil.Process().num_threads()
before = churn(1000, 100)
after = churn(1_000_000 // {scale}, 10_000 // {scale})
print(after[0] - before[0] < 3_000_000, after[1] - before[1])
"""
    assert run_python(code) == "True 0"
