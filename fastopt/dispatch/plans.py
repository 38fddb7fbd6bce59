"""Plans that are kept between steps, so that a call like an earlier one skips validation."""

from collections import OrderedDict
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

from fastopt.backends.plan import Plan, Rebind
from fastopt.backends.spans import Extras

from .restaging import Restager

# Lists of the weights, the gradients, the copies and the state, as the caller gave them. The copies
# are empty if unused, and the state if it is the engine's own, which never moves.
Call = tuple[list[Any], ...]


def pattern_of(call: Call, extras: Extras) -> Hashable:
    """Which gradients are absent, dense or sparse, and which extras are used."""
    return extras.variant, bool(call[2]), *map(type, call[1])


@dataclass(slots=True)
class KeptPlan:
    """It keeps none of the caller's arrays alive."""

    plan: Plan
    rebind: Rebind
    extras: Extras
    with_copies: bool
    restage: Restager | None = None

    def accepts(self, call: Call, extras: Extras) -> bool:
        """Whether the plan fits this call. If so, the plan now points at the call's arrays."""
        if (not call[2]) is self.with_copies:
            return False
        if extras is not self.extras:
            if extras.variant != self.extras.variant:
                return False
            self.plan.configure(extras)
            self.extras = extras
        return self.rebind(*call)


class CheckoutCache[T]:
    """An entry is out of the cache between `take` and `put`, so no second thread can get it."""

    def __init__(self, capacity: int = 256) -> None:
        self._entries: OrderedDict[Hashable, T] = OrderedDict()
        self._capacity = capacity

    def take(self, key: Hashable) -> T | None:
        return self._entries.pop(key, None)

    def put(self, key: Hashable, entry: T) -> None:
        self._entries[key] = entry
        if len(self._entries) > self._capacity:
            self._entries.popitem(last=False)
