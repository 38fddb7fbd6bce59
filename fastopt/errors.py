"""The exceptions that are particular to fastopt."""


class NonFiniteGradientError(FloatingPointError):
    """A gradient was NaN, infinite, or large enough to overflow the state.

    `applied` says whether the step was taken: if so, only the bad elements stayed as they were,
    and the step must not be retried. `parameter` is None when the fault lay in another call's
    share of a combined norm.

    A GPU reports late, and `step` then says which step was at fault. When a later step raises for
    it, `applied` is about that later call, which is always taken, and `earlier` is the first's own
    error.
    """

    def __init__(
        self,
        parameter: str | None,
        applied: bool,
        step: int | None = None,
        earlier: "NonFiniteGradientError | None" = None,
        skipped: int = 0,
    ) -> None:
        super().__init__(parameter, applied, step, earlier, skipped)
        self.skipped = skipped  # steps in a row, if that is what is reported
        self.parameter, self.applied, self.step, self.earlier = parameter, applied, step, earlier

    def detached(self) -> "NonFiniteGradientError":
        """A copy to keep or to raise later. An error that a frame in its own traceback holds would
        keep all those frames' arrays alive until the garbage collector runs."""
        return NonFiniteGradientError(*self.args)

    def reported_later(self) -> "NonFiniteGradientError":
        return NonFiniteGradientError(self.parameter, True, self.step, self)

    def __str__(self) -> str:
        if self.earlier:
            return (
                f"an earlier step failed: {self.earlier} The call that reports this has queued "
                "its own step as usual: do not repeat it."
            )
        if self.skipped:
            return (
                f"the last {self.skipped} steps were all dropped for bad gradients, so nothing is "
                "being learnt: lower grad_scale, or pass on_nonfinite='skip' to go on regardless"
            )
        subject = f"the gradient of {self.parameter}" if self.parameter else "a gradient"
        when, which = (
            ("", "The step") if self.step is None else (f" at step {self.step}", "That step")
        )
        outcome = (
            "was applied and counted, except to the bad elements: do not retry it."
            if self.applied
            else "was not applied, and nothing has changed."
            if self.step is None
            else "was not applied or counted, and changed nothing."
        )
        return f"{subject}{when} is NaN, infinite or too large. {which} {outcome}"


class VerificationError(RuntimeError):
    """A kernel's result differs from the NumPy reference by more than its error budget."""


class BackendUnavailableError(RuntimeError):
    """A backend that was asked for by name cannot run here."""


class RowIndexError(IndexError, ValueError):
    """A row index is below zero or past the end of its table."""
