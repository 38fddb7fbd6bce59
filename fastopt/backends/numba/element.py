"""One element's step around any rule, and the verdict on a whole step. For the CPU and CUDA."""

import math
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from fastopt.backends.sums import WHOLE_STEP
from fastopt.formats.dtypes import MAX_STATES
from fastopt.rules import Rule

from .generator import MAX_OWN_CONSTANTS, scalar_rule
from .primitives import Real, last_place, like, maximum, minimum, peak, scalar, select

Reals = tuple[Real, ...]

# A step's constants `k` start with these, and go on with the rule's own. The two factors scale the
# gradient, MAX_VALUE clips it, L2 and DECAY are the two kinds of weight decay, and LIMIT is the
# guard's, and the last two are the weights' bounds.
FIRST_FACTOR, SECOND_FACTOR, MAX_VALUE, L2, DECAY, LIMIT, LOWEST, HIGHEST, SHARED = range(9)
NO_TOTALS = 1.0, 1.0, 1.0  # for a rule that takes none, or until they are known
MAX_CONSTANTS = SHARED + MAX_OWN_CONSTANTS


@scalar
def verdict(norm: float, scale: float, options: Any) -> tuple[bool, float]:
    """Whether to apply a step with this unscaled norm, and the factor for its gradients."""
    max_norm, max_value = options["max_grad_norm"], options["max_grad_value"]
    limit = options["norm_limit"]
    clip = minimum(max_norm / (norm + 1e-6), 1.0) if max_norm != 0 else 1.0
    largest = minimum(norm * clip, max_value) if max_value != 0 else norm * clip
    return norm < math.inf and largest < limit, clip / scale


@scalar
def has_phase(options: Any, phase: int) -> bool:
    return options["phase"] == WHOLE_STEP or options["phase"] == phase


@scalar
def shared_constants(r: Any, factor: float, max_value: float, decay: float) -> Reals:
    # Two factors, because a huge norm's inverse is below float32's normal range.
    first = 2.0**-64 if factor < 2.0**-100 else 1.0
    second = (-factor if r["maximize"] else factor) / first
    decoupled = r["decoupled_weight_decay"]
    l2, shrink = (0.0, 1 - r["lr"] * decay) if decoupled else (decay, 1.0)
    return first, second, max_value if max_value != 0 else math.inf, l2, shrink


@scalar
def rounded_up(x: float, coarseness: float, finest: float) -> float:
    """Bounds move inwards to values of the weights' type, so that rounding cannot cross them."""
    gap = maximum(last_place(abs(x)) * coarseness, finest)
    return select(abs(x) < math.inf, -(-x // gap) * gap, x)


@scalar
def clips_or_decays(k: Any) -> bool:
    return (k[MAX_VALUE] < like(k[L2], math.inf)) | (k[L2] != like(k[L2], 0))


@scalar
def needs_conditioning(k: Any) -> bool:
    """If not, `condition` changes no finite gradient."""
    return (k[FIRST_FACTOR] != 1) | (k[SECOND_FACTOR] != 1) | clips_or_decays(k)


@scalar
def condition(k: Reals, g: Real, w: Real, may_clip: bool = True, may_decay: bool = True) -> Real:
    """The gradient that the rule sees: unscaled, clipped, turned by maximize, with L2 decay."""
    g, bound, l2 = g * k[FIRST_FACTOR] * k[SECOND_FACTOR], k[MAX_VALUE], k[L2]
    if may_clip:
        g = minimum(maximum(g, -bound), bound) + (g - g)  # clipping must not hide an infinity
    return select(l2 != like(g, 0), g + l2 * w, g) if may_decay else g


@scalar
def average(old: Real, w: Real, rate: Real, noise: Real) -> Real:
    """The weights' moving average, at a rate of 1 − ema_decay, rounded as in csrc/loop/runs.h."""
    gap, one = w - old, like(w, 1)
    side = select(noise < like(w, 0), one - last_place(one) / like(w, 2), one)
    moved = old + (rate * gap + noise * last_place(side * (old + rate * gap)))
    return select(abs(gap) < select(rate == one, like(w, 0), math.inf), moved, w)


@scalar
def fits(limit: Real, g: Real, w: Real, moved: Real, state: Reals) -> bool:
    """The guard. It compares bits, since one comparison of integers then does for all."""
    bound = peak(limit, ())
    # A weight that was out of range already, such as a mask of -inf, is not the step's fault.
    weight = select(peak(w, ()) < bound, moved, 0)
    # Shifted so that a gradient reaches the bound just where it stops being finite.
    gradient = peak(g, ()) + (bound - peak(like(g, math.inf), ()))
    return maximum(peak(weight, state), gradient) < bound


@scalar
def by_slot(mask: int, a: Reals, b: Reals) -> Reals:
    """For each of the MAX_STATES slots, a's value if the mask has that bit, and else b's."""
    return (
        select(mask & 1 != 0, a[0], b[0]),
        select(mask & 2 != 0, a[1], b[1]),
        select(mask & 4 != 0, a[2], b[2]),
        select(mask & 8 != 0, a[3], b[3]),
    )


class Element(NamedTuple):
    """A rule's scalar functions for one type of arithmetic.

    prepare(out, r, clock, factor, max_value, limits, totals)
        stores the next step's `constant_count` constants, `k`, in `out`, an array of that type.
        `limits` are a form's.
    update(k, w, g, g2, state) -> (w, state, held)
        `g` is conditioned, and `state` has MAX_STATES values, of which the unused pass through.
        Where the guard `held` an element, it returns what it was given; but a row's state moves
        on unless it is itself out of range.
    measure(k, w, g, g2, state) -> two values, whose squares the tensor's `totals` sum
    advance(r, clock)
        counts a step
    factoring(r, t, tiny) -> a factored rule's β, and the least mean that it divides by
    """

    name: str
    prepare: Callable[..., None]
    update: Callable[..., tuple[Real, Reals, bool]]
    measure: Callable[..., tuple[Real, Real]]
    advance: Callable[[Any, Any], None]
    factoring: Callable[..., tuple[float, float]]
    constant_count: int
    element_slots: int  # a bit for each slot of state that has one value per element
    row_slots: int  # and per row


_elements: dict[Any, Element] = {}


def element_of(rule: Rule, real: np.dtype) -> Element:
    """Rules that run the same code get the same object."""
    if (key := (rule.variant, real)) not in _elements:
        shapes = tuple(state.per for state in rule.states)
        owns_decay = rule.own_decay == ("decoupled" if rule.decoupled_weight_decay else "l2")
        flags = rule.returns_weight, owns_decay, rule.bounds is not None
        _elements[key] = _element(scalar_rule(rule), real, shapes, flags)
    return _elements[key]


@cache
def _element(rule: Any, real: np.dtype, shapes: Any, flags: tuple[bool, ...]) -> Element:
    returns_weight, owns_decay, is_bounded = flags
    row_slots = sum(1 << slot for slot, per in enumerate(shapes) if per == "row")
    element_slots = sum(1 << slot for slot, per in enumerate(shapes) if per == "element")
    prepare_rule, update_rule, count = rule.prepare, rule.update, SHARED + rule.constant_count
    measure_rule, carried_after = rule.measure, rule.carried_after
    used, zero, zeros = len(shapes), real.type(0), (real.type(0),) * MAX_STATES

    def prepare(
        out: Any, r: Any, clock: Any, factor: float, max_value: float, limits: Reals, totals: Reals
    ) -> None:
        (limit, coarseness, finest), bounds = limits, (-math.inf, math.inf)
        if is_bounded:
            low, high = r["bounds"][0], r["bounds"][1]
            bounds = rounded_up(low, coarseness, finest), -rounded_up(-high, coarseness, finest)
        # A tensor whose sums are not finite stays put: the guard sees NaN for all its gradients.
        factor += totals[1] * 0 + totals[2] * 0
        shared = shared_constants(r, factor, max_value, 0.0 if owns_decay else r["weight_decay"])
        t, carried = np.float64(clock["step"] + 1), (clock["carried"][0], clock["carried"][1])
        own = prepare_rule(r, t, carried, 2 / limit, bounds, totals)
        constants = shared + (limit,) + bounds + own  # noqa: RUF005  (Numba has no unpacking)
        for i in range(count):
            out[i] = constants[i]

    def update(k: Reals, w: Real, g: Real, g2: Real, state: Reals) -> tuple[Real, Reals, bool]:
        decayed, limit = w * k[DECAY], k[LIMIT]
        result, new = update_rule(k[SHARED:], decayed if returns_weight else w, g, g2, state)
        moved = result if returns_weight else decayed - result
        if is_bounded:
            moved = minimum(k[HIGHEST], maximum(k[LOWEST], moved))
        fine = fits(limit, g, w, moved, new[:used])
        kept = select(fine, new, state)
        if row_slots:
            row_fits = peak(zero, by_slot(row_slots, new, zeros)) < peak(limit, ())
            kept = by_slot(row_slots, select(row_fits, new, state), kept)
        return select(fine, moved, w), kept, not fine

    def measure(k: Reals, w: Real, g: Real, g2: Real, state: Reals) -> tuple[Real, Real]:
        first, second = measure_rule(k[SHARED:], w, g, g2, state)
        square = g * g
        return first + (square - square), second  # a square that overflows spoils the sums

    def advance(r: Any, clock: Any) -> None:
        clock["step"] += 1
        carried = clock["carried"]
        carried[0], carried[1] = carried_after(
            r, np.float64(clock["step"]), (carried[0], carried[1])
        )

    letters = "".join(letter for letter, flag in zip("wdb", flags, strict=True) if flag)
    name = f"{rule.name}_{element_slots:x}{row_slots:x}{letters}_{real.name}"
    functions: Any = prepare, update, measure, advance
    for function in functions:
        function.__qualname__ = f"{function.__name__}_{name}"  # which compiled code is named after
        scalar(function)
    return Element(name, *functions, rule.factoring, count, element_slots, row_slots)  # type: ignore[call-arg]
