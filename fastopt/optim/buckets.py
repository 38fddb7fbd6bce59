"""One step made of several calls."""

from collections.abc import Callable
from typing import Any

from fastopt.arrays.containers import Structure
from fastopt.backends.spans import Extras
from fastopt.dispatch.dispatcher import StepInfo
from fastopt.errors import NonFiniteGradientError


class BucketedStep:
    """What `Optimizer.begin_step` yields. `info` describes the step once a bucket is done."""

    def __init__(
        self,
        update: Callable[[Any, Any, Extras], StepInfo],
        structure: Structure,
        extras: Extras,
    ) -> None:
        if extras.needs_norm and extras.squared_norm is None:
            raise ValueError(
                "clipping by norm and skipping judge the whole step, so begin_step needs "
                "squared_norm: the sum of fastopt.squared_norm over all buckets"
            )
        self._update, self._structure, self._extras = update, structure, extras
        self._updated: set[int] = set()
        self._error: NonFiniteGradientError | None = None
        self._open = True
        self.info: StepInfo | None = None

    def update(self, grads: Any, *, copy_to: Any = None) -> None:
        """Update the parameters whose gradient is not None."""
        if not self._open:
            raise RuntimeError("this step has ended: update belongs inside the with block")
        flat = self._structure.flatten(grads, "grads")
        present = {index for index, grad in enumerate(flat) if grad is not None}
        if repeated := present & self._updated:
            raise ValueError(
                f"{self._structure.labels[min(repeated)]} was already updated in this step"
            )
        try:
            self.info = self._update(self._structure.unflatten(flat), copy_to, self._extras)
        except NonFiniteGradientError as error:
            if self._error is None or self._error.parameter is None:
                self._error = error
        self._updated |= present
        if self._extras.counted:  # the first bucket counted the step
            self._extras = self._extras._replace(counted=False)

    def close(self) -> None:
        self._open = False

    def raise_if_bad(self) -> None:
        if self._error:
            raise self._error
