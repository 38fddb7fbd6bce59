"""The reference as a backend."""

import math
from collections.abc import Sequence

import numpy as np

from fastopt.arrays.memory import Array
from fastopt.backends import plan
from fastopt.backends.spans import Outcome, Span
from fastopt.formats import rounding
from fastopt.formats.dtypes import MAX_STATES, wide_dtype

from .pieces import Pieces
from .step import advance, average, clip_factor, gradient_norm, guard, is_refused


def describe() -> str:
    return "the float64 reference"


class Plan(plan.Plan):
    def __init__(self, spans: Sequence[Span], counter: Array) -> None:
        self._spans, self._counter = spans, counter

    @np.errstate(all="ignore")
    def squared_norm(self) -> float:
        return float(np.square(gradient_norm(self._spans)))

    @np.errstate(all="ignore")
    def step(self) -> Outcome:
        extras, norm = self.extras, None
        if extras.needs_norm:
            given = extras.squared_norm
            norm = gradient_norm(self._spans) if given is None else math.sqrt(given)
            norm /= extras.grad_scale or 1
        refused = is_refused(norm, extras, self._spans)
        active = [(i, span) for i, span in enumerate(self._spans) if span.grad is not None]
        culprits = [self._worst_span()] if refused and not extras.skip_nonfinite else []
        if not refused:
            culprits = [i for i, span in active if self._update(span, clip_factor(norm, extras))]
            self._counter += extras.counted
        for _, span in active if extras.zero_grads else ():
            span.grad[...] = 0  # type: ignore[index]
        return int(self._counter[0]), norm, not refused, min(culprits, default=None)

    def _worst_span(self) -> int:
        norms = np.array([gradient_norm([span]) for span in self._spans])
        if not np.isfinite(norms).all():
            return int(np.argmin(np.isfinite(norms)))
        return int(np.argmax(norms)) if self.extras.squared_norm is None else -1

    def _update(self, span: Span, clip: float) -> bool:
        """Returns whether the guard held any element back."""
        steps, product = span.clock[0].item()
        wide, seed = wide_dtype(span.weights.dtype), self.extras.seed
        t, any_held = np.float64(steps + 1), False  # which divides by zero as kernels do
        noise = rounding.noise(seed, span.id, steps + 1, np.zeros(1), MAX_STATES)[0] - 0.5
        for piece in Pieces(span):
            old, grad = piece.read(), piece.merge(piece.stored_gradient())
            new, _ = advance(span, old, grad, t, product, clip, self.extras)
            for name, held in guard(span, old, new, grad).items():
                any_held |= bool(held.any())
                flushed = np.where(np.abs(new[name]) < np.finfo(wide).tiny, 0, new[name])
                new[name] = np.where(held, old[name], flushed)
            if "ema" in old:
                new["ema"] = average(span, old["ema"], new["weights"], noise)
            piece.write(new, seed, steps + 1)
        if span.group.rule.keeps_product:  # which advances even when no row is touched
            empty = np.zeros((0, 1))
            nothing = dict.fromkeys(("weights", *span.state), empty)
            _, product = advance(span, nothing, empty, t, product, clip, self.extras)
        span.clock[0] = steps + 1, product
        return any_held
