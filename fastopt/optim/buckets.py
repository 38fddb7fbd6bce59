"""One step made of several calls."""

from itertools import islice
from typing import Any

from fastopt.backends.spans import Extras
from fastopt.dispatch.dispatcher import MOST_PLANS
from fastopt.dispatch.ledger import StepInfo
from fastopt.dispatch.plans import Call
from fastopt.formats.dtypes import FLOAT64

from .engine import tell_autograd
from .owned import OwningEngine, Part
from .tally import Tally


def _new_part(engine: OwningEngine, named: dict[int, Any]) -> Part:
    """A batch for the parameters that a bucket names.

    The largest norm that counts as finite is lower for a call with weights narrower than float64.
    All buckets must judge the norm alike, so a bucket of float64 weights also gets one narrower
    parameter if there is any, with no gradient. An empty bucket gets the first parameter.
    """
    indices = list(named)
    if all(engine.dtype_of(index) == FLOAT64 for index in indices):
        narrow = (i for i in range(engine.structure.count) if engine.dtype_of(i) != FLOAT64)
        indices += islice(narrow, 1)
    indices = indices or [0]
    engine.planned += len(indices)
    if engine.planned > MOST_PLANS * engine.structure.count:  # the buckets keep changing
        engine.parts, engine.planned = {}, len(indices)
    batch = engine.batches[engine.memory].part([engine.ids[index] for index in indices])
    part = engine.parts[tuple(named)] = batch, indices, [engine.sources[i] for i in indices]
    return part


class BucketedStep(Tally):
    """What `Optimizer.begin_step` yields. `info` describes the step once a bucket is done."""

    def __init__(self, engine: OwningEngine, grad_scale: Any, zero_grads: bool, total: Any) -> None:
        extras = engine.extras(grad_scale, zero_grads, total)
        if extras.needs_norm and extras.squared_norm is None:
            raise ValueError(
                "clipping by norm and skipping judge the whole step, so begin_step needs "
                "squared_norm: the sum of fastopt.squared_norm over all buckets"
            )
        super().__init__(extras)
        self._engine = engine
        self._updated: set[int] = set()
        self.is_open = True

    def update(self, grads: Any, *, copy_to: Any = None) -> None:
        """Update the parameters that `grads` names, other than those whose gradient is None."""
        engine = self._engine
        with engine.lock:
            if not self.is_open:
                raise RuntimeError("this step has ended: update belongs inside the with block")
            names_all, zero_grads = engine.structure.names_all, self.extras.zero_grads
            if names_all(grads) and (copy_to is None or names_all(copy_to)):
                call, named = engine.call(grads, copy_to, zero_grads), None
            else:
                named = engine.structure.select(grads, "grads", written=zero_grads)
            pairs = enumerate(call[1]) if named is None else named.items()
            present = [index for index, grad in pairs if grad is not None]
            if not self._updated.isdisjoint(present):
                label = engine.structure.labels[min(self._updated.intersection(present))]
                raise ValueError(f"{label} was already updated in this step")
            if named is None:
                self.run(engine.step, call)
            else:
                self.run(self._step_on, named, copy_to)
            self._updated.update(present)

    def _step_on(self, grads: dict[int, Any], copy_to: Any, extras: Extras) -> StepInfo:
        """With a plan for just these parameters, so that the others cost nothing."""
        engine = self._engine
        targets = (
            None if copy_to is None else engine.structure.select(copy_to, "copy_to", written=True)
        )
        for is_retry in (False, True):
            if is_retry or not engine.is_fitted:
                engine.refresh()
            batch, indices, weights = engine.parts.get(tuple(grads)) or _new_part(engine, grads)
            copies = [] if targets is None else list(map(targets.get, indices))
            call: Call = weights, list(map(grads.get, indices)), copies, []
            if ready := batch.plan(call, extras):
                if not engine.only_numpy or extras.zero_grads or copies:
                    tell_autograd(call, extras.zero_grads)
                return batch.dispatcher.run(ready.plan, extras, ready)
        raise RuntimeError("the weights changed while a bucket was being planned")
