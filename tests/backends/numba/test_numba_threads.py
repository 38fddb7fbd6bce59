"""The Numba backend's threads: the C library's pool, or where that is not built, Python's."""

import sys

import pytest
from commands import run
from systems import needs_fork, needs_posix

PRELUDE = """
import sys
if sys.argv[1] == "without C":
    sys.modules["fastopt._fastopt_c"] = sys.modules["fastopt._glue"] = None
import hashlib, os, signal, threading, time, numba, numpy as np, psutil, threadpoolctl, fastopt

def threads():
    return psutil.Process().num_threads()

weights, grad = np.zeros((2, 1_000_003), np.float32)
grad += 1
opt = fastopt.SGD(weights, lr=1, backend="numba")
"""


def output_of(code, build="without C", threads=4):
    return run(sys.executable, "-c", PRELUDE + code, build, FASTOPT_NUM_THREADS=threads).strip()


def test_the_bits_are_the_same_on_any_threads():
    code = """
grad[:] = np.random.default_rng(0).standard_normal(grad.size)
opt = fastopt.Adam(weights, max_grad_norm=1, state_dtype="int8", backend="numba")
print([opt.step(grad).grad_norm for _ in range(3)], hashlib.sha256(weights).hexdigest())
"""
    assert output_of(code) == output_of(code, threads=1) == output_of(code, "with C")


@pytest.mark.c_library
def test_it_shares_the_c_backends_pool():
    code = """
fastopt.SGD(weights, backend="numba", threads=1).step(grad)  # Numba may load a threaded BLAS
before = threads()
opt.step(grad)
started = threads() - before
fastopt.SGD(weights, backend="c").step(grad)
print(started, threads() - before)
"""
    assert output_of(code, "with C") == "3 3"


@pytest.mark.parametrize("step", ["opt.step(grad)", "compiled(loan, grad)"])
def test_without_c_other_threads_do_part_of_the_work_and_then_end(step):
    code = f"""
compiled = numba.njit(nogil=True)(lambda loan, grad: fastopt.jit.step(loan, grad))
def others_time():
    return time.process_time() - time.thread_time()
def measure(loan):
    {step}
    time.sleep(0.5)
    count, others, own = threads(), others_time(), time.thread_time()
    for _ in range(199):
        {step}
    time.sleep(0.5)
    print(others_time() - others > (time.thread_time() - own) / 10, threads() - count)
if {"loan" in step}:
    with fastopt.jit.lend(opt) as loan:
        measure(loan)
else:
    measure(None)
print(weights.min(), weights.max())
"""
    assert output_of(code).split() == ["True", "0", "-200.0", "-200.0"]


@needs_fork
def test_without_c_a_forked_child_can_step():
    code = """
opt.step(grad)
if os.fork() == 0:
    opt.step(grad)
    os._exit(int((weights != -2).any()))
assert os.wait()[1] == 0
opt.step(grad)
print(weights.min(), weights.max())
"""
    assert output_of(code) == "-2.0 -2.0"


def test_without_c_threadpoolctl_still_finds_the_limit():
    code = """
with threadpoolctl.threadpool_limits(2, "fastopt"):
    print([x["num_threads"] for x in threadpoolctl.threadpool_info() if x["user_api"] == "fastopt"])
"""
    assert output_of(code) == "[2]"


def test_without_c_ctrl_c_arrives_between_whole_steps():
    code = """
import _thread, time
def interrupt_after(delay):
    time.sleep(delay)
    signal.raise_signal(signal.SIGINT)
opt.step(grad)
signal.signal(signal.SIGINT, signal.default_int_handler)
for delay in np.linspace(1e-4, 5e-3, 20):
    try:
        _thread.start_new_thread(interrupt_after, (delay,))  # Thread.start could be interrupted
        while True:
            opt.step(grad)
    except KeyboardInterrupt:
        print((weights == -opt.steps_taken).all())
"""
    assert output_of(code).split() == ["True"] * 20


@needs_posix
def test_without_c_a_step_goes_on_when_no_thread_can_start():
    code = """
opt.step(grad)
threading.stack_size(1 << 60)
print(opt.step(grad).step, weights.min(), weights.max())
"""
    assert output_of(code) == "2 -2.0 -2.0"
