"""Plans that are kept between steps, so that a call like an earlier one skips validation."""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

import numpy as np

from fastopt.arrays import views
from fastopt.arrays.gradients import Rows
from fastopt.backends.plan import Plan, Rebind
from fastopt.backends.spans import Extras

# Lists of weights, gradients and copies (empty if unused), as the caller gave them. A fourth list
# holds every state array, if those may differ from the last call's.
Call = tuple[list[Any], ...]

MOST_PLANS = 64  # a step in buckets needs one for each


def viewed(item: Any) -> Any:
    """NumPy's view of another library's array, which a plan's fast check can then judge."""
    if item is None or type(item) is np.ndarray:
        return item
    if isinstance(item, Rows):
        return Rows(item.indices, viewed(item.values))
    view = views.view_of(item, "a gradient or weight")
    return item if view is None else view


@dataclass(slots=True)
class KeptPlan:
    plan: Plan
    rebind: Rebind
    extras: Extras
    with_copies: bool

    def accepts(self, call: Call, extras: Extras) -> bool:
        """Whether the plan fits this call. If so, it now stands for it."""
        if (not call[2]) is self.with_copies:
            return False
        if extras is not self.extras:
            if extras.variant != self.extras.variant:
                return False
            self.plan.configure(extras)
            self.extras = extras
        return self.rebind(*call)


def _pattern(call: Call, extras: Extras) -> Hashable:
    """Which gradients are absent, dense or sparse, and which extras are used."""
    return extras.variant, bool(call[2]), *map(type, call[1])


class KeptPlans:
    """None of them keeps a caller's array alive. `latest` is the one last found or kept."""

    def __init__(self) -> None:
        self.latest: KeptPlan | None = None
        self._by_pattern: dict[Hashable, KeptPlan] = {}

    def find(self, call: Call, extras: Extras) -> bool:
        """Whether one of them fits. If so it is now `latest`, and stands for this call."""
        latest = self.latest
        return latest is not None and (latest.accepts(call, extras) or self.search(call, extras))

    def search(self, call: Call, extras: Extras) -> bool:
        """`find`, when `latest` is known not to take the call as it is."""
        latest = self.latest
        kept = self.latest = self._by_pattern.get(_pattern(call, extras), latest)
        if kept is None or (kept is not latest and kept.accepts(call, extras)):
            return kept is not None
        return kept.accepts(tuple(list(map(viewed, items)) for items in call), extras)

    def keep(self, plan: Plan, rebind: Rebind, call: Call, extras: Extras) -> None:
        if len(self._by_pattern) >= MOST_PLANS:
            self._by_pattern.popitem()
        self.latest = KeptPlan(plan, rebind, extras, bool(call[2]))
        self._by_pattern[_pattern(call, extras)] = self.latest

    def clear(self) -> None:
        self.latest = None
        self._by_pattern.clear()
