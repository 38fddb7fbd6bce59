"""A small cache of things that only one thread may use at a time."""

from collections import OrderedDict
from collections.abc import Hashable
from typing import Generic, TypeVar

T = TypeVar("T")


class Recent(Generic[T]):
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
