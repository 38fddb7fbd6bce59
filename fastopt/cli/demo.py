"""Verify and time each rule, compare ways to save memory, and train a small network."""

import argparse
import math
import timeit
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
from tqdm import tqdm

from fastopt import backends, rules, validation
from fastopt.arrays.memory import HOST
from fastopt.errors import VerificationError
from fastopt.optim.optimizer import Optimizer
from fastopt.schedules import Cosine
from fastopt.system import threads
from fastopt.system.atomic import require_replaceable
from fastopt.training.history import History, label_epochs, pyplot
from fastopt.training.loop import fit

from .savings import show_savings
from .spirals import Network, spirals

# Each rule in its first variant that keeps state, which gives SGD momentum.
_RULES = {
    kind.__name__: max(kind.examples(), key=lambda x: bool(x.states)).edited(lr=kind.demo_lr)
    for kind in rules.BUILTIN
}
VERIFIED_STEPS = 2  # the second reads the state that the first wrote
TIMED_STEPS = 7
MOST_ROWS = 32  # of the timed matrix; the time of Muon's products grows with them
_NAME_WIDTH = max(map(len, _RULES)) + 1
EPOCHS, BATCH_SIZE, SAMPLES = 30, 50, 600


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--size", type=int, default=2**24, help="weights (default: %(default)s)")
    parser.add_argument("--rule", choices=_RULES, action="append", help="default: all")
    parser.add_argument("--plot", type=Path, metavar="FILE", help="draw the training curves")


def _race(rule: rules.Rule, start: np.ndarray, grad: np.ndarray, contenders: list[str]) -> str:
    """One row of the table."""
    reference = Optimizer(start.copy(), rule, backend="numpy")
    baseline = min(timeit.repeat(partial(reference.step, grad), number=1, repeat=VERIFIED_STEPS))
    # The gradient is read; the weights and the state are read and written.
    traffic = grad.nbytes + 2 * (start.nbytes + reference.state_nbytes)
    expected = reference.params
    del reference
    # The gradient is the same at each step, so nothing cancels: a few roundings cover the error.
    # A matrix product spreads its errors over all the weights.
    moved = np.abs(expected - start)
    budget = 1e-6 * (np.abs(start) + 10 * moved + 100 * moved.mean() * rule.orthogonalises)

    row = f"{rule.name:<{_NAME_WIDTH}}{baseline * 1e3:>10.1f}"
    for backend in contenders:
        opt = Optimizer(start.copy(), rule, backend=backend)
        for _ in range(VERIFIED_STEPS):
            opt.step(grad)
        if not (right := np.abs(opt.params - expected) <= budget).all():  # NaN is not right
            at = np.unravel_index(right.argmin(), right.shape)
            found = (
                f"weight {right.argmin()} is {opt.params[at]}, but the reference has {expected[at]}"
            )
            raise VerificationError(f"{rule.name} on the {backend} backend: {found}")
        seconds = np.median(timeit.repeat(partial(opt.step, grad), number=1, repeat=TIMED_STEPS))
        row += f"  |{seconds * 1e3:>8.2f}{traffic / seconds / 1e9:>7.1f}{baseline / seconds:>9.0f}x"
    return row


def _show_speed(chosen: list[rules.Rule], size: int) -> None:
    print(f"One step on {size:,} float32 weights, thread limit {threads.limit}")
    for name in ("c", "numba"):
        print(f"  {name}: {backends.describe(name)}")
    contenders = [name for name in ("c", "numba") if not backends.why_unavailable(name)]
    print("  numpy: the float64 reference, on one thread, written for clarity and not for speed\n")
    print(
        f"{'numpy':>{_NAME_WIDTH + 10}}" + "".join(f"  |{name:^25}" for name in contenders).rstrip()
    )
    print(
        f"{'rule':<{_NAME_WIDTH}}{'ms':>10}"
        + f"  |{'ms':>8}{'GB/s':>7}{'speed-up':>10}" * len(contenders)
    )

    rows = math.gcd(size, MOST_ROWS)
    start, grad = np.random.default_rng(0).standard_normal((2, rows, size // rows), np.float32)
    for rule in (bar := tqdm(chosen, leave=False, disable=None)):
        bar.set_description(rule.name)
        row = _race(rule, start, grad, contenders)
        with tqdm.external_write_mode():
            print(row, flush=True)
    print(f"\nVerified: after {VERIFIED_STEPS} steps, every weight agrees with the reference.")


def _show_training(chosen: list[rules.Rule]) -> dict[str, History]:
    backend = backends.choose("auto", HOST)
    print(f"\nA small network that tells three spirals apart, trained on the {backend} backend\n")
    shown = (1, EPOCHS // 6, EPOCHS // 2, EPOCHS)
    print(f"{'loss in':>{_NAME_WIDTH + 12}}")
    print(
        f"{'rule':<{_NAME_WIDTH}}"
        + "".join(f"{f'epoch {n}':>12}" for n in shown)
        + "   held-out accuracy"
    )
    data, held_out, histories = spirals(SAMPLES, seed=0), spirals(SAMPLES, seed=1), {}
    for rule in chosen:
        network = Network()
        schedule = Cosine(validation.number("lr", rule.lr), 0, EPOCHS * SAMPLES // BATCH_SIZE)
        opt = Optimizer(network.params, replace(rule, lr=schedule))
        histories[rule.name] = history = fit(
            opt, network.loss_and_grads, data, epochs=EPOCHS, batch_size=BATCH_SIZE, progress=False
        )
        losses = "".join(f"{history.loss[epoch - 1]:>12.4f}" for epoch in shown)
        print(f"{rule.name:<{_NAME_WIDTH}}{losses}{network.accuracy(*held_out):>20.1%}", flush=True)
    return histories


def _plot(histories: Mapping[str, History], path: Path) -> None:
    figure, axes = pyplot().subplots(figsize=(8, 5), layout="constrained")
    for number, (name, history) in enumerate(histories.items()):
        style = ("-", "--", "-.")[number % 3]  # there are more rules than colours
        axes.semilogy(range(1, history.epochs + 1), history.loss, style, label=name)
    axes.set(title="Three spirals, under a cosine schedule", ylabel="training loss")
    label_epochs(axes)
    axes.legend(ncols=2)
    figure.savefig(path, dpi=120)
    pyplot().close(figure)


def run(arguments: argparse.Namespace) -> int:
    size = validation.integer("--size", arguments.size, 1)
    if arguments.plot:  # fail now, and not a minute from now
        require_replaceable(arguments.plot)
        pyplot()
    chosen = [_RULES[name] for name in arguments.rule or _RULES]
    _show_speed(chosen, size)
    show_savings(size)
    histories = _show_training(chosen)
    if arguments.plot:
        _plot(histories, arguments.plot)
        print(f"\nThe curves are in {arguments.plot}")
    return 0
