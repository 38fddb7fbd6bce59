"""Run by test_whole_steps.py: python chaos.py FOLDER BACKEND SEED ROUNDS.

Two threads use one optimizer at random, while a third sends SIGTERM, whose handler saves, and
SIGINT. Whoever looks must find a whole number of steps.
"""

import faulthandler
import os
import random
import signal
import sys
import threading
import time
import traceback
from collections import Counter
from pathlib import Path

import numpy as np

import fastopt
from fastopt.checkpoint import contents
from fastopt.checkpoint.tensorfile import TensorFile

SIZES = {"strided": 3000, "plain": 300_000, "reversed": 7}


class Run:
    """Under a momentum and gradients of 1, after t steps m = t and θ = −t(t + 1)/2."""

    def __init__(self, folder, backend, sizes=SIZES):
        self.folder, self.grads = Path(folder), {name: np.ones(x) for name, x in sizes.items()}
        strides = {"strided": 2, "plain": 1, "reversed": -1}
        weights = {
            name: np.zeros(x * abs(strides[name]))[:: strides[name]] for name, x in sizes.items()
        }
        self.opt = fastopt.SGD(weights, lr=1.0, momentum=1.0, backend=backend)
        self.step()
        self.opt.save(self.folder / "start")

    def step(self):
        self.opt.step(self.grads)

    def buckets(self):
        with self.opt.begin_step() as step:
            for name, grad in self.grads.items():
                step.update(dict.fromkeys(self.grads) | {name: grad})

    def edit(self):
        group = self.opt.param_groups[0]
        group["ema_decay"] = None if group["ema_decay"] else 0.5
        self.step()

    def load(self):
        self.opt.load(self.folder / "start")

    def save(self, name=None):
        path = self.folder / (name or f"{os.getpid()} {threading.get_ident()}")
        self.opt.save(path)
        saved, weights = contents.read(TensorFile(path, contents.KIND))
        steps = saved["step"]
        for name, own in saved["state"].items():
            assert own["step"] == steps
            assert (own["momentum_buffer"] == steps).all()
            assert (weights[name] == -steps * (steps + 1) / 2).all()
            assert ("ema" in own) == bool(saved["param_groups"][0]["ema_decay"])
        return steps

    def fork(self):
        if pid := os.fork():
            return pid
        try:
            for number in (signal.SIGINT, signal.SIGTERM):
                signal.signal(number, signal.SIG_IGN)
            signal.alarm(60)  # ends a child that hangs
            self.step()
            self.save()
        except BaseException as error:
            if "forked while another thread" not in str(error):
                traceback.print_exc()
                os._exit(1)
        os._exit(0)


def main(folder, backend, seed, rounds):
    faulthandler.dump_traceback_later(300, exit=True)
    run, done, seen, children = Run(folder, backend), threading.Event(), Counter(), []
    actions = [run.step, run.step, run.buckets, run.edit, run.load, run.save]
    armed = saving = False

    def act(rng):
        rng.choice(actions)()
        time.sleep(rng.random() * 2e-3)

    def interrupt(*_):
        if armed and not saving:
            raise KeyboardInterrupt

    def save(*_):
        nonlocal saving
        if not saving:
            saving = True
            run.save("by the handler")
            seen["saves"] += 1
            saving = False

    def other_thread(rng):
        while not done.is_set():
            act(rng)
            if rng.random() < 0.05:
                children.append(run.fork())

    def send_signals(rng):
        while not done.wait(rng.random() * 0.03):
            os.kill(os.getpid(), rng.choice([signal.SIGINT, signal.SIGTERM]))

    def fail(failure):
        traceback.print_exception(failure.exc_value)
        os._exit(1)

    signal.signal(signal.SIGINT, interrupt)
    signal.signal(signal.SIGTERM, save)
    threading.excepthook = fail
    threads = [
        threading.Thread(target=x, args=[random.Random(f"{seed} {x.__name__}")], daemon=True)
        for x in (other_thread, send_signals)
    ]
    for thread in threads:
        thread.start()
    rng = random.Random(seed)
    while seen["rounds"] < rounds or min(seen["saves"], seen["interrupts"], len(children)) < 3:
        try:
            armed = True
            act(rng)
            armed = False
        except KeyboardInterrupt:
            armed = False
            seen["interrupts"] += 1
        seen["rounds"] += 1
        if rng.random() < 0.05:
            children.append(run.fork())
    done.set()
    for thread in threads:
        thread.join()
    run.save()
    assert not any(os.waitpid(pid, 0)[1] for pid in children)


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], *map(int, sys.argv[3:]))
