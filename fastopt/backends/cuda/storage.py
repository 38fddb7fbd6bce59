"""Moves packs between a storage format and the arithmetic's type. It names no rule."""

import operator
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from fastopt.backends.numba import formats
from fastopt.backends.numba.formats import HALVES, NOT_A_HALF, even_noise, hashed_noise
from fastopt.backends.numba.primitives import f32, i32, maximum, scalar, select
from fastopt.backends.spans import Form
from fastopt.formats.dtypes import BLOCK, FLOAT32, FLOAT64, INT8_CODES

from .access import Place, access, word
from .packs import Pack, each, fold, pack_class
from .records import LOW_BITS, SCALES, STATE, WEIGHTS
from .threads import exchange, thread


class Floats(NamedTuple):
    """For a plain array at an address. Writing rounds to nearest."""

    read: Callable[[int, Place], Pack]
    write: Callable[[int, Place, Pack], None]


class Codec(NamedTuple):
    """For a span's weights, or one array of its state. Writing takes the noise's phase."""

    read: Callable[[int, Place], Pack]
    write: Callable[[int, Place, Pack, int], None]


class Lanes(NamedTuple):
    zeros: Pack
    only_present: Callable[[Pack, Place], Pack]  # zero or False for elements that do not exist
    elements: Callable[[Place], Pack]  # the index of each in its span


def _to_real(real: np.dtype) -> Callable[[Any], Any]:
    return np.float64 if real == FLOAT64 else f32


@cache
def lanes(real: np.dtype, width: int) -> Lanes:
    numbers = pack_class(width)(*range(width))

    @scalar
    def only_present(pack: Pack, place: Place) -> Pack:
        return each(select, (each(operator.lt, (numbers, place[2])), pack, False))

    @scalar
    def elements(place: Place) -> Pack:
        steps = each(operator.mul, (numbers, place[1]))
        return each(operator.add, (steps, place[0]))

    return Lanes(pack_class(width)(*np.zeros(width, real)), only_present, elements)


@cache
def floats(dtype: np.dtype, real: np.dtype, width: int) -> Floats:
    load, store = access(dtype, width)[:2]
    if dtype == real:
        return Floats(load, store)
    to_real = _to_real(real)
    widen, narrow = HALVES[dtype][:2] if dtype in HALVES else (to_real, _to_real(dtype))
    through = f32 if dtype in HALVES else narrow

    @scalar
    def read_floats(address: int, place: Place) -> Pack:
        return each(to_real, (each(widen, (load(address, place),)),))

    @scalar
    def write_floats(address: int, place: Place, values: Pack) -> None:
        store(address, place, each(narrow, (each(through, (values,)),)))

    return Floats(read_floats, write_floats)


@cache
def _floating(
    position: int, dtype: np.dtype, has_low_bits: bool, real: np.dtype, width: int, noise: Any
) -> Codec:
    """Wide values as they are; 16-bit ones with their low bits, or else rounded stochastically."""
    read_floats, write_floats = floats(dtype, real, width)
    load, store = access(np.dtype(np.int16), width)[:2]  # which serve any 16 bits
    _, _, rounded, split, join = HALVES.get(dtype, NOT_A_HALF)
    elements, is_half = lanes(real, width).elements, dtype in HALVES

    @scalar
    def read(span: int, place: Place) -> Pack:
        if has_low_bits:
            visible = load(word(span, position), place)
            return each(join, (visible, load(word(span, LOW_BITS), place)))
        return read_floats(word(span, position), place)

    @scalar
    def write(span: int, place: Place, values: Pack, phase: int) -> None:
        if has_low_bits:
            visible, low = each(split, (values,))
            store(word(span, position), place, visible)
            store(word(span, LOW_BITS), place, low)
        elif is_half:
            bits = each(noise, (phase, elements(place)))
            store(word(span, position), place, each(rounded, (each(f32, (values,)), bits)))
        else:
            write_floats(word(span, position), place, values)

    return Codec(read, write)


@cache
def _int8(slot: int, signed: bool, real: np.dtype, width: int) -> Codec:
    """A block's packs belong to neighbouring threads, and a whole warp writes together."""
    load, store = access(INT8_CODES, width)[:2]
    load_scale, store_scale = access(FLOAT32)[2:]
    _, only_present, elements = lanes(real, width)
    team, to_real = BLOCK // width, _to_real(real)
    shift = BLOCK.bit_length() - 1

    @scalar
    def read_int8(span: int, place: Place) -> Pack:
        scale = load_scale(word(span, SCALES + slot), place[0] >> shift) if place[2] > 0 else f32(1)
        codes = load(word(span, STATE + slot), place)
        return each(to_real, (each(formats.decode_int8, (codes, scale, signed)),))

    @scalar
    def write_int8(span: int, place: Place, values: Pack, phase: int) -> None:
        x = only_present(each(f32, (values,)), place)
        peak, distance = maximum(fold(maximum, each(formats.peak_bits, (x, signed))), 0), 1
        while distance < team:
            peak = maximum(i32(peak), exchange(i32(peak), distance, -1))
            distance *= 2
        scale = formats.block_scale(peak, signed)
        noise = each(formats.block_noise, (phase, elements(place)))
        store(word(span, STATE + slot), place, each(formats.encode_int8, (x, scale, signed, noise)))
        if (thread() & team - 1 == 0) & (place[2] > 0):
            store_scale(word(span, SCALES + slot), place[0] >> shift, scale)

    return Codec(read_int8, write_int8)


@cache
def _absent(real: np.dtype, width: int) -> Codec:
    zeros = lanes(real, width).zeros
    return Codec(scalar(lambda span, place: zeros), scalar(lambda span, place, values, phase: None))


def weights(form: Form, width: int) -> Codec:
    return _floating(WEIGHTS, form.weights, form.has_low_bits, form.real, width, hashed_noise)


def state(form: Form, slot: int, width: int) -> Codec:
    """It does nothing for a slot that is unused, or that has no value for each element."""
    if not form.code.element_slots >> slot & 1:
        return _absent(form.real, width)
    dtype, signed = form.states[slot]
    if dtype == INT8_CODES:
        return _int8(slot, signed, form.real, width)
    return _floating(STATE + slot, dtype, False, form.real, width, even_noise)
