"""A step on a GPU: queued on the caller's stream, with its outcome fetched when someone asks."""

import math
from collections.abc import Sequence
from functools import partial

import numpy as np

from fastopt.arrays.memory import Array
from fastopt.arrays.overlap import Operand
from fastopt.backends import plan
from fastopt.backends.numba.element import verdict
from fastopt.backends.numba.records import set_options
from fastopt.backends.plan import PendingOutcome
from fastopt.backends.spans import Extras, Form, Outcome, Span
from fastopt.backends.sums import UPDATE, WHOLE_STEP
from fastopt.formats.dtypes import FLOAT64
from fastopt.system.extension import glue

from .device import DeviceArray
from .device.memory import streams_of
from .device.queue import Transfer
from .launches import Launch, planner, summing
from .measure import Measured
from .rebind import Rebinder
from .records import LAST_RANK, RANK_BITS, STATUS
from .table import Table
from .update import Kind


def outcome_in(transfer: Transfer, serial: int, needs_norm: bool) -> Outcome:
    steps, applied, blame, _, _, _, norm, *_ = np.frombuffer(transfer.result(), STATUS).item()
    rank, culprit = blame & LAST_RANK, None
    if blame >> RANK_BITS == serial:
        culprit = LAST_RANK - rank if rank else -1
    return steps, norm if needs_norm else None, bool(applied), culprit


class Plan(plan.Plan):
    def __init__(self, spans: Sequence[Span], counter: Array) -> None:
        if len(spans) >= LAST_RANK:
            raise ValueError(f"a step on a GPU takes fewer than {LAST_RANK} parameters")
        memory = self._memory = counter.memory
        self._is_step = isinstance(spans[0].clock, DeviceArray)  # as opposed to a bare measurement
        others = (x for span in spans for x in (span.weights, span.copy, *span.state.values()))
        grads = (span.grad for span in spans)
        factors = (span.source.sides()["left"] for span in spans if span.source and span.is_outer)
        arrays = [x for x in (*grads, *factors, *others) if isinstance(x, DeviceArray)]
        self._streams: Sequence[int] = streams_of(arrays)
        self._borrowed = [array for array in arrays if array.borrowed]
        self._rebinder: Rebinder | None = None
        self._serial = 0

        with memory.queue.on(self._streams):
            self.table = Table(spans, memory)
            self._updating = planner(Kind, spans, memory)() if self._is_step else []
            self._summing = summing(spans, memory)
            self.status = memory.zeros((1,), STATUS)
            self._tickets = memory.zeros((len(spans),), np.dtype(np.int64))
        self._status_address = self.status.address
        self._plan_measuring = planner(Measured, spans, memory)
        self._measuring: list[Launch] = []
        self._referents = counter, [span.clock for span in spans]
        self.sums = [span.sums for span in spans]
        header = self.table.header
        header["status"], header["tickets"] = self._status_address, self._tickets.address
        header["counter"] = counter.address
        self._bag_bytes = {
            index: span.row_width * Form.of(span).grad.itemsize
            for index, span in enumerate(spans)
            if span.source and "offsets" in span.source.sides()
        }
        self._all_float64 = all(span.weights.dtype == FLOAT64 for span in spans)

    def configure(self, extras: Extras) -> None:
        self.extras, header = extras, self.table.header
        set_options(header, extras, self._all_float64)
        self._needs_norm = self._measures = extras.needs_norm
        if (given := extras.squared_norm) is not None:  # measuring then only names the culprit
            options = {name: header[name].item() for name in header.dtype.names}
            scale = options["grad_scale"]
            applies = verdict(math.sqrt(given) / scale, scale, options)[0]
            self._measures = not (applies or extras.skip_nonfinite)
        if (self._measures or not self._is_step) and not self._measuring:
            self._measuring = self._plan_measuring()
            count = sum(launch.count for launch in self._measuring)
            self._partials = self._memory.empty((count, 3), FLOAT64)
            header["partials"], header["measuring_blocks"] = self._partials.address, count

    def launch(self, stream: int, serial: int, must_measure: bool = False) -> None:
        """All of a step's work on the device. A graph may capture it, so it uploads nothing."""
        launch, table = self._memory.queue.driver.launch, self.table.address
        slot = 0
        for kernel, count, blocks, _ in self._measuring if must_measure or self._measures else ():
            launch(kernel, count, (table, blocks, slot), stream)
            slot += count
        for phase, stage, (kernel, count, blocks, _) in self._summing:
            if self.extras.phase in (WHOLE_STEP, phase):
                launch(kernel, count, (table, blocks, stage), stream)
        updating = self._updating if self.extras.phase in (WHOLE_STEP, UPDATE) else ()
        for number, (kernel, count, blocks, _) in enumerate(updating):
            launch(kernel, count, (table, blocks, serial, number == 0), stream)
        if updating and self.extras.zero_grads:
            self._zero_bags(stream)

    def _zero_bags(self, stream: int) -> None:
        for index, bag_bytes in self._bag_bytes.items():
            own = self.table.spans[index]
            if own["grad"] and (nbytes := int(own["bag_count"]) * bag_bytes):
                self._memory.queue.driver.zero(int(own["grad"]), nbytes, stream)

    def _run(self, must_measure: bool) -> Transfer:
        queue, rebinder = self._memory.queue, self._rebinder
        if rebinder and rebinder.streams is not None:
            self._streams, self._borrowed = rebinder.streams, rebinder.borrowed
        with queue.on(self._streams) as stream:
            self.table.upload()
            self._serial += 1
            self.launch(stream, self._serial, must_measure)
            if self._borrowed:
                queue.keep(tuple(self._borrowed))
                self._borrowed.clear()
            return queue.fetch(self._status_address, STATUS.itemsize)

    def step(self) -> PendingOutcome:  # type: ignore[override]
        transfer = self._run(False)
        get = partial(outcome_in, transfer, self._serial, self._needs_norm)
        return PendingOutcome(transfer.is_ready, get)

    def squared_norm(self) -> float:
        return float(np.frombuffer(self._run(True).result(), STATUS)["ordinary"][0])

    def remember(self, spans: Sequence[Span], operands: Sequence[Operand]) -> plan.Rebind | None:
        if glue is None:
            return None
        self._rebinder = Rebinder(self.table, self._memory, spans, operands)
        return self._rebinder
