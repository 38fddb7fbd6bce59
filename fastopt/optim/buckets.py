"""One step made of several calls."""

from typing import Any

from fastopt.dispatch.ledger import StepInfo
from fastopt.errors import NonFiniteGradientError

from .owned import OwningEngine


class BucketedStep:
    """What `Optimizer.begin_step` yields. `info` describes the step once a bucket is done."""

    def __init__(self, engine: OwningEngine, grad_scale: Any, zero_grads: bool, total: Any) -> None:
        extras = engine.extras(grad_scale, zero_grads, total)
        if extras.needs_norm and extras.squared_norm is None:
            raise ValueError(
                "clipping by norm and skipping judge the whole step, so begin_step needs "
                "squared_norm: the sum of fastopt.squared_norm over all buckets"
            )
        self._engine, self._extras = engine, extras
        self._updated: set[int] = set()
        self._error: NonFiniteGradientError | None = None
        self.is_open = True
        self.info: StepInfo | None = None

    def update(self, grads: Any, *, copy_to: Any = None) -> None:
        """Update the parameters whose gradient is not None."""
        engine = self._engine
        with engine.lock:
            if not self.is_open:
                raise RuntimeError("this step has ended: update belongs inside the with block")
            call = engine.call(grads, copy_to)
            present = {index for index, grad in enumerate(call[1]) if grad is not None}
            if repeated := present & self._updated:
                label = engine.structure.labels[min(repeated)]
                raise ValueError(f"{label} was already updated in this step")
            try:
                self.info = engine.step(call, self._extras)
            except NonFiniteGradientError as error:
                if self._error is None or self._error.parameter is None:
                    self._error = error.detached()
            self._updated |= present
            if self._extras.counted:  # the first bucket counted the step
                self._extras = self._extras._replace(counted=False)

    def raise_if_bad(self) -> None:
        if self._error:
            raise self._error.detached()
