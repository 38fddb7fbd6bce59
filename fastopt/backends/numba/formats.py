"""The narrow formats, one element at a time, for the CPU and CUDA. csrc/formats has the same bits.

Values are float32. Codes are integers of any type on the way in, and in the range of their array
(uint16, uint8, or int16 for low bits) on the way out. Noise is an int32, whose top bits count.
"""

import math
from collections import namedtuple
from typing import Any

from fastopt.formats.dtypes import BFLOAT16, BLOCK, FLOAT16, MAX_STATES, NOISE_MIXER, NOISE_STRIDE
from fastopt.formats.rounding import stratified

from .primitives import (
    Real,
    bits_of,
    f32,
    float_of,
    i32,
    maximum,
    minimum,
    narrow_f16,
    scalar,
    select,
    u64,
    widen_f16,
)

SIGN, MAGNITUDE, EXPONENT = -0x80000000, 0x7FFFFFFF, 0x7F800000
FLOAT16_MAX_BITS = 0x477FE000  # as a float32
CODE_SHIFT = 20  # int8 state keeps three mantissa bits

scalar(stratified)


@scalar
def scramble(x: Any) -> int:
    """SplitMix64's output function."""
    x = u64(u64(x) + u64(0x9E3779B97F4A7C15))
    x = u64((x ^ x >> u64(30)) * u64(0xBF58476D1CE4E5B9))
    x = u64((x ^ x >> u64(27)) * u64(0x94D049BB133111EB))
    return x ^ x >> u64(31)


@scalar
def noise_key(seed: int, parameter_id: int) -> int:
    return scramble(scramble(seed) + u64(parameter_id))


@scalar
def weight_phase(key: int, step: int) -> int:
    """Weights get a fresh phase at each step, counted from 1."""
    return i32(scramble(u64(key) + u64(step)))


@scalar
def state_phase(key: int, step: int, slot: int) -> int:
    """State gets a stratified one, so that a slow decay crosses codes evenly."""
    return i32(stratified(i32(u64(key) >> u64(8 * slot)), i32(step)))


@scalar
def average_noise(key: int, step: int) -> float:
    """In (−½, ½). A parameter's elements share it."""
    return ((state_phase(key, step, MAX_STATES) >> 9 & 0x7FFFFF) + 0.5) * 2.0**-23 - 0.5


@scalar
def even_noise(phase: int, element: int) -> int:
    """For rounding state. `element` includes the span's offset."""
    return i32(i32(phase) + i32(element) * i32(NOISE_STRIDE))


@scalar
def block_noise(phase: int, element: int) -> int:
    """For rounding int8 state: within a block, elements 16 apart share their noise."""
    return even_noise(phase, element & ~(BLOCK - 16))


@scalar
def hashed_noise(phase: int, element: int) -> int:
    """For rounding weights: it has no regularity between neighbouring elements."""
    noise = even_noise(phase, element)
    return i32(i32(noise ^ noise >> 15 & 0x1FFFF) * NOISE_MIXER)


@scalar
def top_half(bits: int) -> int:
    return i32(i32(bits) >> 16 & 0xFFFF)


@scalar
def signed_half(bits: int) -> int:
    return i32(i32(i32(bits) << 16) >> 16)


@scalar
def widen_bf16(code: int) -> Real:
    return float_of(i32(code) << 16)


@scalar
def narrow_bf16(x: Real) -> int:
    """To nearest, ties to even."""
    bits = bits_of(x)
    return top_half(select(x != x, i32(bits | 0x400000), bits + 0x7FFF + (bits >> 16 & 1)))


@scalar
def round_bf16(x: Real, noise: int) -> int:
    return top_half(bits_of(x) + top_half(noise))


@scalar
def split_bf16(x: Real) -> tuple[int, int]:
    """The visible half, with ties away from zero, and exactly what that rounding left over."""
    return top_half(bits_of(x) + 0x8000), signed_half(bits_of(x))


@scalar
def join_bf16(visible: int, low: int) -> Real:
    """The caller may have overwritten the visible half: low bits never carry it past 0 or inf."""
    bits = i32(i32(visible) << 16)
    magnitude = i32(bits & MAGNITUDE)
    remainder = select(magnitude < EXPONENT, signed_half(low), 0)
    return float_of(maximum(i32(magnitude + remainder), 0) | bits & SIGN)


@scalar
def f16_unit(magnitude: int) -> Real:
    """float16's spacing at a magnitude, given as float32 bits."""
    return float_of((maximum(i32(magnitude), 113 << 23) & EXPONENT) - (10 << 23))


@scalar
def in_units(x: Real, unit: Real) -> Real:
    """x divided by a power of two."""
    return x * float_of(0x7F000000 - bits_of(unit))


@scalar
def saturated_magnitude(x: Real) -> Real:
    """|x| within float16's range, so that finite weights stay finite."""
    return float_of(minimum(bits_of(abs(x)), FLOAT16_MAX_BITS))


@scalar
def signed_like(x: Real, magnitude: Real) -> Real:
    """`magnitude` with the sign of x; x itself where that is not finite."""
    return select(abs(x) < f32(math.inf), float_of(bits_of(magnitude) | bits_of(x) & SIGN), x)


@scalar
def round_f16(x: Real, noise: int) -> int:
    magnitude = saturated_magnitude(x)
    unit, fraction = f16_unit(bits_of(magnitude)), f32(i32(noise >> 19 & 0x1FFF)) * f32(2.0**-13)
    return narrow_f16(signed_like(x, f32(i32(in_units(magnitude, unit) + fraction)) * unit))


@scalar
def split_f16(x: Real) -> tuple[int, int]:
    """The low half counts 2^-15 of a unit, away from zero. It is exact above the subnormals."""
    magnitude = saturated_magnitude(x)
    visible = narrow_f16(signed_like(x, magnitude))
    remainder = magnitude - saturated_magnitude(widen_f16(visible))
    return visible, i32(in_units(remainder, f16_unit(bits_of(magnitude))) * f32(2.0**15))


@scalar
def join_f16(visible: int, low: int) -> Real:
    x, count = widen_f16(visible), signed_half(low)
    magnitude = saturated_magnitude(x)
    unit = f16_unit(bits_of(magnitude) + (count >> 31))  # half as large just below a power of two
    total = magnitude + f32(count) * f32(2.0**-15) * unit
    return signed_like(x, float_of(maximum(bits_of(total), 0)))


Half = namedtuple("Half", "widen narrow round split join")
HALVES = {
    BFLOAT16: Half(widen_bf16, narrow_bf16, round_bf16, split_bf16, join_bf16),
    FLOAT16: Half(widen_f16, narrow_f16, round_f16, split_f16, join_f16),
}
NOT_A_HALF = Half(None, None, None, None, None)  # Numba drops the branches that would call these


@scalar
def decode_int8(code: int, scale: Real, signed: bool) -> Real:
    if not signed:
        return float_of((i32(code) << CODE_SHIFT) + bits_of(scale))
    magnitude = float_of(((i32(code) & 127) << CODE_SHIFT) + bits_of(scale)) - scale
    return float_of(bits_of(magnitude) | (i32(code) & 128) << 24)


@scalar
def peak_bits(x: Real, signed: bool) -> int:
    """An int32. The largest of these in a block, and 0, sets its scale."""
    return bits_of(abs(x) if signed else x)


@scalar
def block_scale(peak: int, signed: bool) -> Real:
    """The smallest scale under which the block's largest value, rounded up, still has a code."""
    if signed:
        return float_of(maximum(((i32(peak) + 0x200000) & EXPONENT) - (15 << 23), 7 << 23))
    return float_of(maximum(((i32(peak) + 0xFFFFF) & -0x100000) - (255 << CODE_SHIFT), 0))


@scalar
def encode_int8(x: Real, scale: Real, signed: bool, noise: int) -> int:
    base = bits_of(scale)
    lifted = bits_of(abs(x) + scale) if signed else maximum(bits_of(x), base)
    code = i32(lifted - base + (noise >> 12 & 0xFFFFF)) >> CODE_SHIFT
    return i32((code | bits_of(x) >> 24 & 128 if signed else code) & 255)
