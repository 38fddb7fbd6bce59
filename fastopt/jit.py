"""Steps from inside `numba.njit` code, with no return to the interpreter.

@numba.njit
def train(loan, weights):
    for _ in range(1000):
        fastopt.jit.step(loan, gradient_of(weights))

with fastopt.jit.lend(fastopt.Adam(weights)) as loan:
    train(loan, weights)
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numba
import numpy as np

from . import backends
from .arrays import views
from .arrays.memory import HOST
from .backends.numba.handle import open_handle, with_each_gradient
from .backends.numba.jit_step import Rows, take_step
from .backends.spans import Span
from .dispatch.ledger import StepInfo
from .dispatch.planner import Planner
from .dispatch.plans import Call
from .dispatch.validate import ValidatedCall
from .dispatch.verify import probe
from .optim.optimizer import Optimizer
from .optim.owned import OwningEngine
from .system.extension import same_items

__all__ = ["Rows", "lend", "step"]


@numba.njit(nogil=True)
def step(loan: np.ndarray, grads: Any, lr: float | None = None) -> StepInfo:
    """Take one step of a lent optimizer.

    `grads` is a float32 or float64 array, `Rows` or None; or a tuple or list with one of those for
    each parameter, in their order. `lr` stands for `opt.lr`, in all groups, for this step alone.
    """
    return StepInfo(*take_step(loan[0], grads, lr))


def _spans_of(engine: OwningEngine, weights: list[Any]) -> list[Span]:
    check, own = engine.settings.check, engine.batches[engine.memory].own_states
    if engine.memory is not HOST:
        raise ValueError(f"compiled code on the host cannot update arrays on {engine.memory}")
    if check in ("sample", "full"):
        raise ValueError(f"check={check!r} needs the interpreter at every step: use 'probe'")
    for rule in (parameter.group.rule for parameter in engine.parameters):
        if rule.orthogonalises:
            raise ValueError(
                f"{rule.name} cannot be lent: its matrix products need the interpreter"
            )
    call: Call = weights, [None] * len(weights), [], []
    validated = ValidatedCall(engine.parameters, HOST, call, [own[i] for i in engine.ids], False)
    if validated.staging.copied:
        raise ValueError("compiled code can only update weights that are contiguous and aligned")
    return validated.spans


@contextmanager
def lend(opt: Optimizer) -> Iterator[np.ndarray]:
    """Let compiled code `step` an optimizer, on the Numba kernels, for the length of a block.

    The steps are the optimizer's own: they use its options, and move its state and its counters.
    One thread at a time may use the loan.
    """
    if not isinstance(opt, Optimizer):
        raise TypeError(f"lend takes an optimizer such as fastopt.Adam(weights), not {opt!r}")
    engine = opt.engine
    with engine.lock:
        engine.wait_for_step()
        weights = engine.refresh()
        spans, extras = _spans_of(engine, weights), engine.extras(None, False)
        views.mark_written(engine.sources)
        plan = backends.load("numba").Plan(spans, engine.dispatcher.counter)
        plan.configure(extras)
        plan.prepare()
        if engine.settings.check == "probe":
            probe(with_each_gradient(*spans), extras, Planner("numba", HOST))
        geometries = [(x.shape, p.order) for x, p in zip(weights, engine.parameters, strict=True)]
        batches, entries = engine.batches, list(map(dict, engine.groups.entries))
        scales = dict(zip(engine.groups.groups, engine.groups.scales, strict=True))
        with open_handle(plan, spans, geometries, bool(engine.groups.schedules), scales) as handle:
            yield handle
        if engine.batches is not batches or not same_items(engine.groups.entries, entries):
            raise RuntimeError("a loan cannot follow an edit or a load: make them between loans")
