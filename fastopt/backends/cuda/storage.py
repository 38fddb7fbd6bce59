"""Moves packs between a storage format and the arithmetic's type. It names no rule."""

import operator
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from fastopt.backends.numba.formats import (
    HALVES,
    block_noise,
    block_scale,
    decode_int8,
    encode_int8,
    even_noise,
    hashed_noise,
    peak_bits,
)
from fastopt.backends.numba.primitives import f32, i32, maximum, scalar, select
from fastopt.formats.dtypes import BLOCK, FLOAT32, FLOAT64, INT8_CODES
from fastopt.formats.dtypes import LOW_BITS as LOW_BITS_DTYPE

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


def _plain(position: int, dtype: np.dtype, real: np.dtype, width: int, noise: Any) -> Codec:
    """Wide values as they are, or 16-bit ones rounded stochastically."""
    read_floats, write_floats = floats(dtype, real, width)

    @scalar
    def read(span: int, place: Place) -> Pack:
        return read_floats(word(span, position), place)

    def write_wide(span: int, place: Place, values: Pack, phase: int) -> None:
        write_floats(word(span, position), place, values)

    if dtype not in HALVES:
        return Codec(read, scalar(write_wide))
    store, rounded = access(dtype, width).store, HALVES[dtype].round
    elements = lanes(real, width).elements

    @scalar
    def write_rounded(span: int, place: Place, values: Pack, phase: int) -> None:
        bits = each(noise, (phase, elements(place)))
        store(word(span, position), place, each(rounded, (each(f32, (values,)), bits)))

    return Codec(read, write_rounded)


@cache
def weights(dtype: np.dtype, has_low_bits: bool, real: np.dtype, width: int) -> Codec:
    if not has_low_bits:
        return _plain(WEIGHTS, dtype, real, width, hashed_noise)
    load, store = access(LOW_BITS_DTYPE, width)[:2]
    split, join = HALVES[dtype].split, HALVES[dtype].join

    @scalar
    def read_master(span: int, place: Place) -> Pack:
        return each(join, (load(word(span, WEIGHTS), place), load(word(span, LOW_BITS), place)))

    @scalar
    def write_master(span: int, place: Place, values: Pack, phase: int) -> None:
        visible, low = each(split, (values,))
        store(word(span, WEIGHTS), place, visible)
        store(word(span, LOW_BITS), place, low)

    return Codec(read_master, write_master)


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
        return each(to_real, (each(decode_int8, (codes, scale, signed)),))

    @scalar
    def write_int8(span: int, place: Place, values: Pack, phase: int) -> None:
        x = only_present(each(f32, (values,)), place)
        peak, distance = maximum(fold(maximum, each(peak_bits, (x, signed))), 0), 1
        while distance < team:
            peak = maximum(i32(peak), exchange(i32(peak), distance, -1))
            distance *= 2
        scale = block_scale(peak, signed)
        noise = each(block_noise, (phase, elements(place)))
        store(word(span, STATE + slot), place, each(encode_int8, (x, scale, signed, noise)))
        if (thread() & team - 1 == 0) & (place[2] > 0):
            store_scale(word(span, SCALES + slot), place[0] >> shift, scale)

    return Codec(read_int8, write_int8)


@cache
def state(slot: int, dtype: np.dtype, signed: bool, real: np.dtype, width: int) -> Codec:
    if dtype == INT8_CODES:
        return _int8(slot, signed, real, width)
    return _plain(STATE + slot, dtype, real, width, even_noise)


@cache
def absent(real: np.dtype, width: int) -> Codec:
    """For a slot of state that the rule does not use."""
    zeros = lanes(real, width).zeros
    return Codec(scalar(lambda span, place: zeros), scalar(lambda span, place, values, phase: None))
