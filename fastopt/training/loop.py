"""A training loop for models that supply their own gradients."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import numpy as np
from tqdm import tqdm

from fastopt import rules, validation
from fastopt.arrays import views
from fastopt.arrays.memory import assign, on_host
from fastopt.optim.optimizer import Optimizer
from fastopt.schedules import Performance, Plateau, observers
from fastopt.system.atomic import FilePath
from fastopt.system.interrupts import uninterrupted

from .batches import Dataset, LossAndGrads, mean_loss_and_grads
from .history import History
from .resuming import resume


def fit(
    opt: Optimizer,
    loss_and_grads: LossAndGrads,
    data: Any,
    *,
    epochs: int,
    batch_size: int | None = None,
    chunk_size: int | None = None,
    validate: Callable[[], Any] | None = None,
    seed: int = 0,
    lookahead: bool = False,
    checkpoint: FilePath | None = None,
    progress: bool | None = None,
) -> History:
    """Train for `epochs` passes over `data`, or until a schedule says stop.

        history = fastopt.fit(opt, loss_and_grads, (X, y), epochs=10, batch_size=32)

    loss_and_grads  takes a batch of each array in `data`; returns the mean loss and mean gradients
    batch_size      None takes one step per epoch; a number, mini-batches reshuffled by `seed`
    chunk_size      evaluates each batch in pieces of this many samples, with the same result
    validate        returns a loss after each epoch, which schedules such as Plateau observe
    lookahead       takes SGD's gradients at Nesterov's look-ahead point
    checkpoint      a file to write after each epoch, and to resume from if it exists
    progress        whether to show a bar; by default, on a terminal
    """
    if not isinstance(opt, Optimizer):
        raise TypeError(f"opt must be a fastopt.Optimizer, not {type(opt).__name__}")
    epochs, seed = validation.integer("epochs", epochs, 0), validation.integer("seed", seed, 0)
    batch_size, chunk_size = _size("batch_size", batch_size), _size("chunk_size", chunk_size)
    if validate is not None and not callable(validate):
        raise TypeError("validate must be a function that returns a loss")
    if validation.flag("lookahead", lookahead):
        _require_plain_momentum(opt)
    dataset, history = Dataset(data), History()

    # What a resumed run must share with the one that it continues.
    run = {"samples": dataset.size, "batch_size": batch_size, "seed": seed}
    run |= {"lookahead": bool(lookahead), "validate": validate is not None}
    if checkpoint is not None:
        history, save = resume(opt.engine, checkpoint, run)
    judge = _Judge(opt, validate)

    steps = -(-dataset.size // (batch_size or dataset.size))
    hidden = None if progress is None else not progress
    with tqdm(total=epochs * steps, initial=history.epochs * steps, disable=hidden) as bar:
        while history.epochs < epochs and not history.stopped:
            bar.set_description(f"epoch {history.epochs + 1}/{epochs}", refresh=False)
            judge.begin_epoch()
            lr, total_loss = opt.lr, 0.0
            for samples in dataset.batches(batch_size, seed, history.epochs):
                with _weights_ahead(opt) if lookahead else nullcontext():
                    loss, grads = mean_loss_and_grads(
                        opt, loss_and_grads, dataset, samples, chunk_size
                    )
                opt.step(grads)
                total_loss += loss * len(samples)
                bar.update()
            opt.engine.settle()  # a device reports a bad gradient late
            history.loss.append(total_loss / dataset.size)
            history.lr.append(lr)
            judge.end_epoch(history)
            bar.set_postfix_str(_latest(history), refresh=False)
            if checkpoint is not None:
                save()
    return history


def _size(name: str, value: Any) -> int | None:
    return None if value is None else validation.integer(name, value, 1)


def _latest(history: History) -> str:
    shown = {"loss": history.loss, "validation": history.validation_loss, "lr": history.lr}
    return ", ".join(f"{name} {values[-1]:.4g}" for name, values in shown.items() if values)


def _require_plain_momentum(opt: Optimizer) -> None:
    groups = zip(opt.param_groups, opt.engine.groups.options, strict=True)
    under_sgd = [group for group, options in groups if isinstance(options.rule, rules.SGD)]
    if not under_sgd:
        raise TypeError("lookahead=True needs a fastopt.SGD, or a group with that rule")
    if any(group["nesterov"] for group in under_sgd):
        raise ValueError("lookahead=True is another form of nesterov=True: use only one of them")


def _keep_weights(opt: Optimizer) -> Callable[[], None]:
    """Returns a function that brings the present weights back."""
    kept = [(x, np.array(on_host(x))) for x in opt.engine.weights()]

    def restore() -> None:
        with uninterrupted():
            views.mark_written(opt.engine.sources)
            for weights, values in kept:
                assign(weights, values)

    return restore


@contextmanager
def _weights_ahead(opt: Optimizer) -> Iterator[None]:
    """The model reads its own arrays, so the look-ahead point goes into those for a while. No
    other thread or signal handler gets to save them meanwhile."""
    with opt.engine.open_step(prepare=opt.engine.follow_options):
        points = opt.engine.structure.flatten(opt.lookahead(), "the points")
        restore = _keep_weights(opt)
        try:
            for weights, point in zip(opt.engine.weights(), points, strict=True):
                assign(weights, point)
            yield
        finally:
            restore()


class _Judge:
    """Shows validation losses to the schedules, and carries out their verdicts."""

    def __init__(self, opt: Optimizer, validate: Callable[[], Any] | None) -> None:
        self._opt, self._validate = opt, validate
        self._observers = observers(group["lr"] for group in opt.param_groups)
        if self._observers and validate is None:
            name = type(self._observers[0]).__name__
            raise ValueError(f"the {name} schedule needs validation losses: pass validate=")
        self._can_reject = any(type(x) is not Plateau for x in self._observers)
        self._before: tuple[Callable[[], None], dict[str, Any]] | None = None

    def begin_epoch(self) -> None:
        if fresh := [x for x in self._observers if isinstance(x, Performance) and x.best is None]:
            untrained = self._loss()
            for schedule in fresh:
                schedule.observe(untrained)
        if self._can_reject and self._before is None:
            state = self._opt.state_dict()
            for group in state["param_groups"]:
                group["lr"] = None  # loading it must leave the schedules alone
            self._before = _keep_weights(self._opt), state

    def end_epoch(self, history: History) -> None:
        verdicts = []
        if self._validate is not None:
            history.validation_loss.append(self._loss())
            verdicts = [x.observe(history.validation_loss[-1]) for x in self._observers]
        history.accepted.append(all(verdict.accept for verdict in verdicts))
        history.stopped = any(verdict.stop for verdict in verdicts)
        if history.accepted[-1] or self._before is None:
            self._before = None
            return
        restore_weights, state = self._before
        with self._opt.engine.exclusive(), uninterrupted():
            restore_weights()
            self._opt.load_state_dict(state)

    def _loss(self) -> float:
        assert self._validate is not None
        return validation.number("the loss from validate", self._validate())
