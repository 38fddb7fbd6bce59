"""The exceptions that are particular to fastopt."""


class NonFiniteGradientError(FloatingPointError):
    """A gradient was NaN, infinite, or large enough to overflow the state.

    `applied` says whether the step was taken: if so, only the bad elements stayed as they were,
    and the step must not be retried. `parameter` is None when the fault lay in another call's
    share of a combined norm.
    """

    def __init__(self, parameter: str | None, applied: bool) -> None:
        super().__init__(parameter, applied)
        self.parameter = parameter
        self.applied = applied

    def __str__(self) -> str:
        subject = f"the gradient of {self.parameter}" if self.parameter else "a gradient"
        outcome = (
            "The step was applied and counted, except to the bad elements: do not retry it."
            if self.applied
            else "The step was not applied, and nothing has changed."
        )
        return f"{subject} is NaN, infinite or too large. {outcome}"


class VerificationError(RuntimeError):
    """A kernel's result differs from the NumPy reference by more than its error budget."""


class BackendUnavailableError(RuntimeError):
    """A backend that was asked for by name cannot run here."""


class RowIndexError(IndexError, ValueError):
    """A row index is below zero or past the end of its table."""
