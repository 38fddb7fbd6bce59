"""Signal handlers, Ctrl-C, other threads and forks see a whole number of steps."""

import copy
import faulthandler
import itertools
import os
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from functools import partial

import chaos
import numpy as np
import pytest
import torch
from chaos import Run
from table import each_backend

import fastopt
import fastopt.torch
from fastopt.system import interrupts

# The hook below also runs as a generator is freed, where Python drops any exception.
pytestmark = pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
SMALL = {"strided": 5, "plain": 3}
ACTIONS = ["step", "buckets", "edit", "save", "load"]


@contextmanager
def handling(number, handler):
    before = signal.signal(number, handler)
    try:
        yield
    finally:
        signal.signal(number, before)


def at_moments(count, action, number):
    """Call `action` again and again, with a signal ever later in it, at the points where Python
    runs handlers. It yields after each call."""

    def attempt(moment):
        events = itertools.count()

        def hook(frame, event, _):
            if event in ("call", "c_return") and next(events) == moment:
                signal.raise_signal(number)

        with suppress(KeyboardInterrupt):
            try:
                sys.setprofile(hook)
                action()
            finally:
                sys.setprofile(None)
        return next(events)

    total = max([attempt(None) for _ in range(4)][2:])  # the first two may compile
    for moment in range(0, total, max(total // count, 1)):
        attempt(moment)
        yield


def moments(quick):
    return pytest.mark.parametrize("count", [quick, pytest.param(3000, marks=pytest.mark.slow)])


@moments(40)
@pytest.mark.parametrize("action", ACTIONS)
@each_backend
def test_a_handler_saves_whole_steps(tmp_path, backend, action, count):
    run, saves = Run(tmp_path, backend, SMALL), []
    with handling(signal.SIGTERM, lambda *_: saves.append(run.save("by the handler"))):
        for _ in at_moments(count, getattr(run, action), signal.SIGTERM):
            run.save()
    assert len(saves) > 10


@moments(40)
@pytest.mark.parametrize("action", ACTIONS)
@each_backend
def test_after_ctrl_c_steps_are_whole_and_options_are_followed(tmp_path, backend, action, count):
    run = Run(tmp_path, backend, SMALL)
    with handling(signal.SIGINT, signal.default_int_handler):
        for _ in at_moments(count, getattr(run, action), signal.SIGINT):
            steps = run.save()
            run.opt.param_groups[0]["lr"] = 2.0
            assert run.opt.step(run.grads).lr == 2.0
            assert (run.opt.params["strided"] == -steps * (steps + 1) / 2 - 2 * (steps + 1)).all()
            run.load()
            run.step()
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


@moments(150)
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_torch_state_is_whole_at_any_moment(number, count):
    params = [torch.zeros(10, dtype=torch.float64)[::2], torch.zeros(3, dtype=torch.float64)]
    opt, looks = fastopt.torch.SGD(params, lr=1.0, momentum=1.0), []

    def edit_and_step():
        opt.param_groups[0]["ema_decay"] = None if len(looks) // 2 % 2 else 0.5
        for param in params:
            param.grad = torch.ones_like(param)
        opt.step()

    def look(*_):
        states = opt.state_dict()["state"].values()
        (steps,) = {x for state in states for x in state["momentum_buffer"].tolist()}
        assert all((param == -steps * (steps + 1) / 2).all() for param in params)
        looks.append(steps)

    with handling(signal.SIGTERM, look), handling(signal.SIGINT, signal.default_int_handler):
        for _ in at_moments(count, edit_and_step, number):
            look()
    assert looks[-1] > 2


def test_inside_a_step_in_buckets_its_thread_is_refused_and_others_wait(tmp_path):
    run = Run(tmp_path, "auto", SMALL)
    with ThreadPoolExecutor(2) as pool:
        with run.opt.begin_step() as step:
            step.update({"strided": run.grads["strided"], "plain": None})
            for call in (run.step, run.save, run.load, run.buckets, run.opt.state_dict):
                with pytest.raises(RuntimeError, match="a step is under way"):
                    call()
            assert run.opt.read_master()["strided"][0] == -3
            saving = pool.submit(run.save)
            with pytest.raises(TimeoutError):
                saving.result(timeout=0.1)
            pool.submit(step.update, {"strided": None, "plain": run.grads["plain"]}).result()
        assert saving.result() == 2


def test_another_thread_may_end_a_step_in_buckets(tmp_path):
    run, saves = Run(tmp_path, "auto", SMALL), []
    with handling(signal.SIGTERM, lambda *_: saves.append(run.save())):
        stack = ExitStack()
        step = stack.enter_context(run.opt.begin_step())
        signal.raise_signal(signal.SIGTERM)
        step.update(run.grads)
        with ThreadPoolExecutor(1) as pool:
            pool.submit(stack.close).result()
        assert saves == [2]


def test_a_handler_in_c_stays_in_place(tmp_path):
    with handling(signal.SIGUSR1, lambda *_: None), open(tmp_path / "dump", "w") as dump:
        faulthandler.register(signal.SIGUSR1, dump, chain=True)
        Run(tmp_path, "auto", SMALL).buckets()
        signal.raise_signal(signal.SIGUSR1)
        faulthandler.unregister(signal.SIGUSR1)
    assert "most recent call first" in (tmp_path / "dump").read_text()


@pytest.mark.parametrize("front", [fastopt, fastopt.torch])
def test_a_deep_copy_has_whole_steps_while_another_thread_steps(front):
    param, done = torch.zeros(200_000, dtype=torch.float64), threading.Event()
    param.grad = torch.ones_like(param)
    opt = front.SGD([param], lr=1.0, momentum=1.0)
    step = opt.step if front is fastopt.torch else partial(opt.step, [param.grad])
    step()
    with ThreadPoolExecutor(1) as pool:
        pool.submit(lambda: [step() for _ in iter(partial(done.wait, 1e-4), True)])
        try:
            twins = [copy.deepcopy(opt) for _ in range(10)]
        finally:
            done.set()
    for twin in twins:
        (state,) = twin.state_dict()["state"].values()
        steps, (weights,) = int(state["step"]), twin.param_groups[0]["params"]
        assert (state["momentum_buffer"] == steps).all()
        assert (weights == -steps * (steps + 1) / 2).all()


def test_a_second_ctrl_c_ends_a_step_in_buckets_that_hangs(tmp_path, monkeypatch):
    monkeypatch.setattr(interrupts, "PATIENCE", 0.0)
    run, reached = Run(tmp_path, "auto", SMALL), []
    with (
        handling(signal.SIGINT, signal.default_int_handler),
        pytest.raises(KeyboardInterrupt),
        run.opt.begin_step(),
    ):
        for number in range(3):
            reached.append(number)
            signal.raise_signal(signal.SIGINT)
    assert reached[-1] < 2
    run.step()
    assert run.save() == 2


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_ctrl_c_as_a_step_takes_the_lock_lets_other_threads_in():
    """A real signal, since a profiling hook changes where Python runs handlers."""
    opt, armed = fastopt.SGD(np.zeros(3)), []

    def interrupt(*_):
        if armed:
            raise armed.pop()

    with handling(signal.SIGALRM, interrupt):
        for _ in range(300):
            with suppress(KeyboardInterrupt):
                armed.append(KeyboardInterrupt)
                signal.setitimer(signal.ITIMER_REAL, 1e-4)
                while True:
                    assert opt.steps_taken == 0
    (other := threading.Thread(target=opt.step, args=[np.ones(3)], daemon=True)).start()
    other.join(10)
    assert opt.steps_taken == 1


def test_a_fork_during_another_threads_step_is_told_so():
    entered, leave = threading.Event(), threading.Event()

    def rate(step):
        entered.set()
        return leave.wait() * 0.1

    opt = fastopt.SGD(np.zeros(3), lr=0.1)
    opt.lr = rate
    with ThreadPoolExecutor(1) as pool:
        pool.submit(opt.step, np.ones(3))
        entered.wait()
        if not (pid := os.fork()):
            signal.alarm(30)
            try:
                opt.step(np.ones(3))
            finally:
                os._exit("forked while another thread" not in str(sys.exception()))
        leave.set()
    assert os.waitpid(pid, 0)[1] == 0
    assert opt.steps_taken == 1


@pytest.mark.parametrize(
    ("seed", "rounds"), [(0, 100), *(pytest.param(x, 1000, marks=pytest.mark.slow) for x in (1, 2))]
)
@each_backend
def test_signals_threads_and_forks_at_random(tmp_path, backend, seed, rounds):
    command = [sys.executable, chaos.__file__, tmp_path, backend, str(seed), str(rounds)]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr
