"""What the buckets of one step share: it is counted once, and a bad gradient is reported once."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any

from fastopt.backends.spans import Extras
from fastopt.dispatch.ledger import StepInfo
from fastopt.errors import NonFiniteGradientError


@lru_cache(maxsize=8)  # a plan that gets the same object again need not be configured
def _uncounted(extras: Extras) -> Extras:
    return extras._replace(counted=False)


class Tally:
    """A bad gradient waits for `raise_if_bad`, so that it leaves no bucket a step behind."""

    def __init__(self, extras: Extras) -> None:
        self.extras = extras  # for the next bucket
        self.info: StepInfo | None = None
        self._error: NonFiniteGradientError | None = None

    def run(self, step: Callable[..., StepInfo], *bucket: Any) -> None:
        """Call `step(*bucket, extras)`."""
        try:
            self.info = step(*bucket, self.extras)
        except NonFiniteGradientError as error:
            if self._error is None or self._error.parameter is None:
                self._error = error.detached()
        if self.extras.counted:
            self.extras = _uncounted(self.extras)

    def raise_if_bad(self) -> None:
        if self._error:
            raise self._error.detached()
