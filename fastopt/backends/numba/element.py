"""One element's step around any rule, and the verdict on a whole step. For the CPU and CUDA."""

import math
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from fastopt.backends.spans import RULE
from fastopt.formats.dtypes import FLOAT64
from fastopt.rules import Rule

from . import custom
from .primitives import Real, head, like, maximum, minimum, peak, scalar, select
from .rules import Reals, ScalarRule, scalar_rule

SHARED = 6  # constants that come before the rule's own: four for `condition`, decay and limit
MAX_CONSTANTS = SHARED + custom.MAX_CONSTANTS


def value_limit(all_float64: bool) -> float:
    """Weights and state stay below this, so that no rounding reaches infinity."""
    return 2.0**1023 if all_float64 else 2.0**127


def norm_limit(all_float64: bool) -> float:
    """A gradient this large could overflow state that holds its square."""
    return 2.0**511 if all_float64 else 2.0**63


@scalar
def verdict(
    norm: float, scale: float, max_norm: float, max_value: float, limit: float
) -> tuple[bool, float]:
    """Whether to apply a step with this unscaled norm, and the factor for its gradients.

    A bound of 0 is none.
    """
    clip = minimum(max_norm / (norm + 1e-6), 1.0) if max_norm != 0 else 1.0
    largest = minimum(norm * clip, max_value) if max_value != 0 else norm * clip
    return norm < math.inf and largest < limit, clip / scale


@scalar
def shared_constants(r: Any, factor: float, max_value: float, limit: float) -> Reals:
    # Two factors, because a huge norm's inverse is below float32's normal range.
    first = 2.0**-64 if factor < 2.0**-100 else 1.0
    second = (-factor if r["maximize"] else factor) / first
    decoupled = r["decoupled_weight_decay"]
    l2 = 0.0 if decoupled else r["weight_decay"]
    decay = 1 - r["lr"] * r["weight_decay"] if decoupled else 1.0
    return first, second, max_value if max_value != 0 else math.inf, l2, decay, limit


@scalar
def needs_conditioning(k: Any) -> bool:
    """If not, `condition` changes no finite gradient."""
    return (k[0] != 1) | (k[1] != 1) | (k[2] < math.inf) | (k[3] != 0)


@scalar
def condition(k: Reals, g: Real, w: Real, may_clip: bool = True, may_decay: bool = True) -> Real:
    """The gradient that the rule sees: unscaled, clipped, turned by maximize, with L2 decay."""
    first, second, bound, l2 = k[:4]
    g = g * first * second
    if may_clip:
        g = minimum(maximum(g, -bound), bound) + (g - g)  # clipping must not hide an infinity
    return select(l2 != like(g, 0), g + l2 * w, g) if may_decay else g


@scalar
def average(old: Real, w: Real, rate: Real) -> Real:
    """The weights' moving average, at a rate of 1 − ema_decay. An infinite weight is its own."""
    gap = w - old
    return select(abs(gap) < like(w, math.inf), old + rate * gap, w)


@scalar
def fits(limit: Real, g: Real, w: Real, moved: Real, state: Reals) -> bool:
    """The guard. It compares bits, since one comparison of integers then does for all."""
    bound = peak(limit, ())
    # A weight that was out of range already, such as a mask of -inf, is not the step's fault.
    weight = select(peak(w, ()) < bound, moved, 0)
    # Shifted so that a gradient reaches the bound just where it stops being finite.
    gradient = peak(g, ()) + (bound - peak(like(g, math.inf), ()))
    return maximum(peak(weight, state), gradient) < bound


class Element(NamedTuple):
    """A rule's scalar functions for one type of arithmetic.

    prepare(out, r, steps_taken, product, factor, max_value, limit)
        stores the next step's `constant_count` constants in `out`, an array of that type
    load(out) -> k
    update(k, w, g, g2, state) -> (w, state, held)
        `g` is conditioned, and `state` has MAX_STATES values, of which the unused pass through.
        Where the guard `held` an element, it returns what it was given.
    product_after(r, t, product) -> the clock's product after step t, a float64
    """

    name: str
    prepare: Callable[..., None]
    load: Callable[[Any], Reals]
    update: Callable[..., tuple[Real, Reals, bool]]
    product_after: Callable[[Any, float, float], float]
    constant_count: int
    state_count: int


def element_of(rule: Rule, real: np.dtype) -> Element:
    """Rules that run the same code get the same object."""
    return _element(scalar_rule(rule), real, len(rule.states), rule.walks_rows)


@cache
def _element(rule: ScalarRule, real: np.dtype, state_count: int, by_row: bool) -> Element:
    prepare_rule, update_rule, product_after = rule
    tiny = 2.0**-1022 if real == FLOAT64 else 2.0**-126
    with np.errstate(all="ignore"):
        count = SHARED + len(prepare_rule(np.zeros(1, RULE)[0], np.float64(1), 1.0, tiny))

    def prepare(
        out: Any, r: Any, steps: int, product: float, factor: float, max_value: float, limit: float
    ) -> None:
        own = prepare_rule(r, np.float64(steps + 1), product, tiny)
        constants = shared_constants(r, factor, max_value, limit) + own
        for i in range(count):
            out[i] = constants[i]

    def load(out: Any) -> Reals:
        return head(out, count)

    def update(k: Reals, w: Real, g: Real, g2: Real, state: Reals) -> tuple[Real, Reals, bool]:
        decay, limit = k[4:SHARED]
        change, new = update_rule(k[SHARED:], w, g, g2, state[:state_count])
        moved = w * decay - change
        fine = fits(limit, g, w, moved, new)
        state_fits = peak(like(w, 0), new) < peak(limit, ()) if by_row else fine
        kept = select(state_fits, new + state[state_count:], state)
        return select(fine, moved, w), kept, not fine

    name = f"{update_rule.__name__}{'_by_row' * by_row}_{real.name}"
    for function in (prepare, load, update):
        function.__qualname__ = f"{function.__name__}_{name}"  # which compiled code is named after
    return Element(
        name, scalar(prepare), scalar(load), scalar(update), product_after, count, state_count
    )
