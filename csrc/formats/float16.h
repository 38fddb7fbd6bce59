/* float16 weights. Finite values saturate at the largest float16, so that they stay finite. */
#pragma once

#include "bfloat16.h"

/* float16's spacing at a magnitude, given as float32 bits. */
INLINE f32v f16_unit(i32v magnitude) {
    i32v smallest_normal = (i32v){0} + (113 << 23);
    return (f32v)(((u32v)maximum_i32(magnitude, smallest_normal) & F32_EXPONENT) - (10 << 23));
}

INLINE f32v inverse_power_of_two(f32v x) { return (f32v)(0x7F000000 - (u32v)x); }
INLINE i32v is_finite_f32(f32v x) { return ((u32v)x & F32_EXPONENT) != F32_EXPONENT; }

/* |x| within float16's range; 65504 for a value that is not finite. */
INLINE f32v saturated_magnitude(f32v x) {
    i32v largest = (i32v){0} + 0x477FE000;
    return (f32v)-maximum_i32(-(i32v)((u32v)x & ~F32_SIGN), -largest);
}

/* `magnitude` with the sign of x; x itself where that is not finite. */
INLINE f32v signed_like(f32v x, f32v magnitude) {
    return (f32v)choose_u32(is_finite_f32(x), (u32v)magnitude | ((u32v)x & F32_SIGN), (u32v)x);
}

/* In its normal range a float16 is a float32 less this many bits. So where no lane is unusual, each
 * conversion below has a shortcut in integers, which gives the same bits. */
enum { DROPPED_BITS = 13 };

/* Sets the top bit of lanes outside that range. The smallest normal number counts as outside, since
 * low bits can take it below. */
INLINE u32v is_unusual(f32v x) {
    uint32_t above_smallest = (113 << 23) + 1, largest = 0x477FE000;
    u32v magnitude = (u32v)x & ~F32_SIGN;
    return (magnitude - above_smallest) | (largest - magnitude);
}

INLINE u16v round_f16_stochastically(f32v x, u32v noise) {
    u32v dither = noise >> (32 - DROPPED_BITS);
    if (!UNLIKELY(any_top_bit((bitvec)is_unusual(x))))
        return narrow_f16((f32v)(((u32v)x + dither) & -(1u << DROPPED_BITS)));
    f32v magnitude = saturated_magnitude(x), unit = f16_unit((i32v)magnitude);
    f32v fraction = __builtin_convertvector((i32v)dither, f32v) * 0x1p-13f;
    i32v units = __builtin_convertvector(magnitude * inverse_power_of_two(unit) + fraction, i32v);
    return narrow_f16(signed_like(x, __builtin_convertvector(units, f32v) * unit));
}

/* The low half counts 2^-15 of a unit, away from zero. It is exact above float16's subnormals. */
INLINE u16v split_f16(f32v x, u16v *low) {
    if (!UNLIKELY(any_top_bit((bitvec)is_unusual(x)))) {
        u16v visible = narrow_f16(x);
        *low = low_halves(((u32v)x - (u32v)widen_f16(visible)) << 2);
        return visible;
    }
    f32v magnitude = saturated_magnitude(x);
    u16v visible = narrow_f16(signed_like(x, magnitude));
    f32v remainder = magnitude - saturated_magnitude(widen_f16(visible));
    f32v count = remainder * inverse_power_of_two(f16_unit((i32v)magnitude)) * 0x1p15f;
    *low = low_halves((u32v) __builtin_convertvector(count, i32v));
    return visible;
}

INLINE f32v join_f16(u16v visible, u16v low) {
    f32v x = widen_f16(visible);
    i32v count = widen_i16(low);
    u32v needs_rounding = -((u32v)count & 3); /* left over from a subnormal weight */
    if (!UNLIKELY(any_top_bit((bitvec)(is_unusual(x) | needs_rounding))))
        return (f32v)((i32v)x + (count >> 2));
    f32v magnitude = saturated_magnitude(x);
    /* Just below a power of two, the unit is half as large. */
    f32v unit = f16_unit((i32v)magnitude + (count >> 31));
    f32v sum = magnitude + __builtin_convertvector(count, f32v) * 0x1p-15f * unit;
    return signed_like(x, (f32v)maximum_i32((i32v)sum, (i32v){0}));
}
