"""Until a step is applied, a new average follows the weights, which may yet be loaded."""

import zlib
from collections.abc import Sequence

import numpy as np

from fastopt.arrays.memory import Array, assign, on_host

States = Sequence[dict[str, Array]]


def _checksum(array: Array) -> int:
    return zlib.crc32(on_host(array).ravel("K").view(np.uint8).data)


class Unstarted(dict[tuple[int, str], int | None]):
    """The arrays of state that are only a copy of the weights so far, by parameter and name.

    Once the caller has views of them, the values are checksums, which show the caller's writes.
    """

    steps_taken: int | None = None  # when they were made

    def drop_written(self, states: States, steps_taken: int) -> None:
        """Forget those that a step or the caller has written to."""
        if steps_taken != self.steps_taken:
            self.clear()
        for (index, name), checksum in list(self.items()):
            if checksum is not None and checksum != _checksum(states[index][name]):
                del self[index, name]

    def take_checksums(self, states: States) -> None:
        self.update({(index, name): _checksum(states[index][name]) for index, name in self})

    def drop_checksums(self, index: int) -> None:
        """For a parameter that gets new arrays."""
        self.update({key: None for key in self if key[0] == index})

    def follow(self, states: States, weights: Sequence[Array]) -> None:
        for index, name in self:
            assign(states[index][name], weights[index])
        if any(checksum is not None for checksum in self.values()):
            self.take_checksums(states)
