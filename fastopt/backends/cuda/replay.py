"""A plan whose launches go into a CUDA graph. No Python runs when that is replayed, so its table
is never uploaded again, and what may change between replays is written there by the device."""

from typing import Any

from fastopt.arrays import dlpack
from fastopt.backends.numba.records import offset_of
from fastopt.backends.spans import RULE, Group, Outcome
from fastopt.formats.dtypes import FLOAT64

from .plan import Plan, outcome_in
from .records import BLAME, HEADER

_SERIAL = 1  # of every replay, so that a bad gradient stays blamed until the host has seen it


class Replayed:
    """Make it outside the capture, from a plan that nothing else will use."""

    def __init__(self, plan: Plan) -> None:
        self._plan, self._memory = plan, plan.status.memory
        with self._memory.queue.on():
            plan.table.upload()
        self._memory.queue.wait()

    def _number_at(self, offset: int) -> Any:
        """A DLPack capsule of one of the table's float64. Exported in the usual way, the table
        could be freed only after a wait for the whole device, which would break another capture."""
        number = self._plan.table.on_device[offset : offset + FLOAT64.itemsize].view(FLOAT64)
        return dlpack.capsule_of(number.footprint, self._memory.ordinal, number, None)

    def rate_of(self, group: Group) -> Any:
        """None if the step has no parameter of that group."""
        start = self._plan.table.rule_offsets.get(id(group))
        return None if start is None else self._number_at(start + offset_of(RULE, "lr"))

    def grad_scale(self) -> Any:
        return self._number_at(offset_of(HEADER, "grad_scale"))

    def capture(self, stream: int) -> None:
        self._memory.queue.apart(self._plan.launch, stream, _SERIAL)

    def outcome(self, stream: int) -> Outcome:
        """Of the last replay before now on `stream`, with the culprit of any since `acquit`."""
        queue, status = self._memory.queue, self._plan.status
        with queue.on((stream,)):
            transfer = queue.fetch(status.address, status.nbytes)
        return outcome_in(transfer, _SERIAL, self._plan.extras.needs_norm)

    def acquit(self, stream: int) -> None:
        with self._memory.queue.on((stream,)):
            self._memory.queue.driver.zero(self._plan.status.address + BLAME, 8, stream)
