"""The kernel that updates every span of one kind: decode a pack, apply the rule, encode."""

import operator
from collections.abc import Callable
from typing import Any, Self

import numpy as np

from fastopt.backends.numba import element
from fastopt.backends.numba.element import Reals, average, by_slot, condition, element_of
from fastopt.backends.numba.primitives import head, like, minimum, scalar, select
from fastopt.backends.spans import Form, Span
from fastopt.formats.dtypes import BLOCK, MAX_STATES

from . import prepare, records, storage
from .access import Place, access, word
from .estimates import estimates
from .gradients import Sources, gradient, place_in_row, sparse_row, team_of_thread
from .packs import Pack, each, fold
from .prepare import ACTION, ALIGNED, NOTHING, STATE_PHASE, UPDATE, WEIGHT_PHASE
from .records import COPY, EMA, HISTORY, INDEX, NUMBER, ROW_WIDTH, SHARE, SIZE, STATE
from .threads import WARP, barrier, block, shared_array, team_sum, thread


class Kind(Form):
    """The form of an updating kernel. Its `code` is an Element, which similar rules share."""

    @classmethod
    def of(cls, span: Span) -> Self:
        form = super().of(span)
        return form._replace(code=element_of(span.rule, form.real))

    @property
    def walks_rows(self) -> bool:
        return self.is_sparse or self.by_row

    @property
    def width(self) -> int:
        """Elements in a pack: enough for 16-byte accesses to the widest array."""
        dtypes = self.weights, self.grad, *(dtype for dtype, _ in self.states)
        return 8 if all(dtype.itemsize <= 2 for dtype in dtypes) else 4

    @property
    def name(self) -> str:
        states = (f"{dtype.name}{'s' * signed}" for dtype, signed in self.states)
        copy = [] if self.copy is None else ["copy", self.copy.name]
        parts = self.code.name, self.weights.name, self.grad.name, *states, *copy
        extras = "_ema" * self.has_ema + "_low_bits" * self.has_low_bits
        loop = (
            "_rows" * self.is_sparse
            + "_outer" * self.is_outer
            + "_means" * self.by_row
            + "_factored" * self.is_factored
            + f"_{self.planes}"
        )
        return "_".join(parts) + extras + loop


@scalar
def conditioned_pack(k: Any, g: Pack, w: Pack) -> Pack:
    if element.clips_or_decays(k):
        return each(condition, (k, g, w, True, True))
    return each(condition, (k, g, w, False, False))


def _pack_updater(kind: Kind) -> Callable[..., tuple[bool, Reals]]:
    real, width, update, by_row = kind.real, kind.width, kind.code.update, kind.by_row
    planes, has_history, row_slots = kind.planes, kind.planes > 0, kind.code.row_slots
    has_ema, has_copy = kind.has_ema, kind.copy is not None
    read_weights, write_weights = storage.weights(kind, width)
    states = (storage.state(kind, slot, width) for slot in range(MAX_STATES))
    (read0, write0), (read1, write1), (read2, write2), (read3, write3) = states
    read_wide, write_wide = storage.floats(real, real, width)
    write_copy = storage.floats(real if kind.copy is None else kind.copy, real, width).write
    read_gradient = gradient(kind.grad, kind.is_sparse, kind.is_outer, real, width).read
    zeros, only_present, _ = storage.lanes(real, width)
    real_size, is_factored, read_estimates = real.itemsize, kind.is_factored, estimates(real, width)

    @scalar
    def update_pack(
        span: int, place: Place, step: Any, row: int, sources: Sources, of_row: Any
    ) -> tuple[bool, Reals]:
        """Returns whether the guard held an element back, and the row's new state.

        `of_row` has the row's mean g² and its state, where the rule has those.
        """
        k, conditioned, ema_rate, ema_noise, phases = step
        w, g = read_weights(span, place), read_gradient(span, place, row, sources)
        state = read0(span, place), read1(span, place), read2(span, place), read3(span, place)
        ema = read_wide(word(span, EMA), place) if has_ema else zeros
        if conditioned:
            g = conditioned_pack(k, g, w)
        square = g2 = each(operator.mul, (g, g))
        if is_factored:
            g2 = read_estimates(span, place)
        if by_row:
            g2 = each(operator.add, (zeros, of_row[0]))
            state = each(by_slot, (row_slots, of_row[1], state))
        if has_history:
            plane_bytes = word(span, SIZE) * real_size
            for plane in range(planes):
                older = read_wide(word(span, HISTORY) + plane * plane_bytes, place)
                g2 = each(operator.add, (g2, older))

        w, state, held = each(update, (k, w, g, g2, state))

        write_weights(span, place, w, phases[0])
        write0(span, place, state[0], phases[1])
        write1(span, place, state[1], phases[2])
        write2(span, place, state[2], phases[3])
        write3(span, place, state[3], phases[4])
        if has_history:
            for plane in range(planes):
                address = word(span, HISTORY) + plane * plane_bytes
                older = read_wide(address, place)
                write_wide(address, place, each(select, (held, older, square)))
                square = older
        if has_ema:
            write_wide(word(span, EMA), place, each(average, (ema, w, ema_rate, ema_noise)))
        if has_copy:  # noqa: SIM102 (Numba prunes only a bare constant)
            if word(span, COPY):
                write_copy(word(span, COPY), place, w)
        first_lane = state[0][0], state[1][0], state[2][0], state[3][0]
        return fold(operator.or_, only_present(held, place)), first_lane

    return update_pack


def _dense_loop(kind: Kind, threads: int) -> Callable[..., bool]:
    width, update_pack = kind.width, _pack_updater(kind)
    zero_gradient = gradient(kind.grad, False, kind.is_outer, kind.real, width).zero
    tile, team, zero = WARP * width, BLOCK // width, kind.real.type(0)
    unused = zero, (zero,) * MAX_STATES

    @scalar
    def update_dense(
        span: int, entry: int, step: Any, aligned: bool, updates: bool, zeroes: bool
    ) -> bool:
        """A warp moves through its block's share as one, since int8 blocks need all its lanes."""
        begin, lane, held = word(entry, NUMBER) * word(entry, SHARE), thread() & WARP - 1, False
        at = begin + (thread() - lane) * width
        end = minimum(begin + word(entry, SHARE), word(span, SIZE))
        while aligned & updates & (at + tile <= end):
            place = at + lane * width, 1, width, True
            held |= update_pack(span, place, step, 0, (0, 0), unused)[0]
            if zeroes:
                zero_gradient(span, place, 0, (0, 0))
            at += threads * width
        while at < end:  # one element at a time, with neighbouring lanes on neighbouring elements
            first = at + (lane & -team) * width + (lane & team - 1)
            place = first, team, (end - first + team - 1) // team, False
            if updates:
                held |= update_pack(span, place, step, 0, (0, 0), unused)[0]
            if zeroes:
                zero_gradient(span, place, 0, (0, 0))
            at += threads * width
        return held

    return update_dense


def _row_loop(kind: Kind, threads: int) -> Callable[..., bool]:
    real, width, update_pack = kind.real, kind.width, _pack_updater(kind)
    by_row, is_sparse, row_slots = kind.by_row, kind.is_sparse, kind.code.row_slots
    read_gradient, zero_gradient = gradient(kind.grad, is_sparse, kind.is_outer, real, width)
    read_weights = storage.weights(kind, width).read
    load_state, store_state = access(real)[2:]
    zero = real.type(0)

    @scalar
    def of_row(span: int, row: int, slot: int) -> Any:
        return load_state(word(span, STATE + slot), row) if row_slots >> slot & 1 else zero

    @scalar
    def update_rows(
        span: int, entry: int, step: Any, aligned: bool, updates: bool, zeroes: bool
    ) -> bool:
        """A team of threads takes one row at a time."""
        row_width, team, held = word(span, ROW_WIDTH), word(entry, SHARE), False
        if not word(span, SIZE):
            return False
        aligned &= row_width % width == 0
        count = word(span, records.ROW_COUNT) if is_sparse else word(span, SIZE) // row_width
        lane, first, stride = team_of_thread(entry, threads)
        for number in range(first, count, stride):
            row, sources = sparse_row(span, number) if is_sparse else (number, (0, 0))
            mean, low = zero, (of_row(span, row, 0), of_row(span, row, 1))
            state = new_state = low[0], low[1], of_row(span, row, 2), of_row(span, row, 3)
            if by_row:
                for column in range(lane * width, row_width, team * width):
                    place = place_in_row(row, column, row_width, width, aligned)
                    g = read_gradient(span, place, row, sources)
                    if step[1]:
                        g = conditioned_pack(step[0], g, read_weights(span, place))
                    mean += fold(operator.add, each(operator.mul, (g, g)))
                mean = team_sum(mean, team) / like(mean, row_width)
            for column in range(lane * width, row_width, team * width):
                place = place_in_row(row, column, row_width, width, aligned)
                if updates:
                    bad, new_state = update_pack(span, place, step, row, sources, (mean, state))
                    held |= bad
                if zeroes:
                    zero_gradient(span, place, row, sources)
            for slot in range(MAX_STATES):
                if row_slots >> slot & 1 and lane == 0:
                    store_state(word(span, STATE + slot), row, new_state[slot])
        return held

    return update_rows


def update_kernel(kind: Kind, threads: int) -> Callable[..., None]:
    prepare_block = prepare.preparer(kind.code, kind.limits, updates=True)
    loop = (_row_loop if kind.walks_rows else _dense_loop)(kind, threads)
    count = kind.code.constant_count
    shared_constants = shared_array(count + 2, kind.real)
    shared_facts = shared_array(prepare.FACTS, np.dtype(np.int32))

    def update(header: int, blocks: int, serial: int, reports: int) -> None:
        """One launch of each step `reports` its outcome."""
        entry = blocks + records.BLOCK_BYTES * block()
        span = word(header, records.SPANS) + records.SPAN_BYTES * word(entry, INDEX)
        constants, facts = shared_constants(), shared_facts()
        if thread() == 0:
            is_reporter = (reports != 0) & (block() == 0)
            prepare_block(header, entry, span, serial, is_reporter, constants, facts)
        barrier()
        if facts[ACTION] == NOTHING:
            return
        k, at = head(constants, count), STATE_PHASE
        phases = facts[WEIGHT_PHASE], facts[at], facts[at + 1], facts[at + 2], facts[at + 3]
        step = k, element.needs_conditioning(k), constants[count], constants[count + 1], phases
        # Bags are zeroed after the kernel, since many rows read each.
        zeroes = (word(header, records.ZERO_GRADS) != 0) & (word(span, records.OFFSETS) == 0)
        if loop(span, entry, step, facts[ALIGNED] != 0, facts[ACTION] == UPDATE, zeroes):
            prepare.blame(header, serial, records.LAST_RANK - word(entry, INDEX))

    return update
