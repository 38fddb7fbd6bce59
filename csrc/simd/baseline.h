/* The operations that C's vector operators lack, in portable code. Every instruction set offers
 * the same ones, with the same bits. */
#pragma once

#define VECTOR_BYTES 16
#define PORTABLE_VECTORS /* a last resort, not worth the build time of specialised loops */
#include "types.h"

#include "partial_copy.h"
#include "portable_select.h"

INLINE vec square_root(vec x) {
    for (int i = 0; i < LANES; i++) x[i] = BY_REAL(sqrtf, sqrt)(x[i]);
    return x;
}

INLINE i32v maximum_i32(i32v a, i32v b) { return ((a > b) & a) | ((a <= b) & b); }

INLINE int32_t largest_lane(i32v x) {
    int32_t largest = x[0];
    for (int i = 1; i < FLOAT_LANES; i++) largest = x[i] > largest ? x[i] : largest;
    return largest;
}

INLINE bool any_top_bit(bitvec x) {
    real_bits all = 0;
    for (int i = 0; i < LANES; i++) all |= x[i];
    return all >> (REAL_BITS - 1);
}

/* False if any lane is NaN. */
INLINE bool all_below(vec x, real limit) { return !any_top_bit(~(bitvec)(x < limit)); }

/* May be fused, so nothing that is stored may come from it. */
INLINE vec add_square(vec sum, vec x) { return sum + x * x; }

/* A sum with an odd last bit if it is inexact. Rounding that to float32 is like rounding only once
 * (Boldo and Melquiond, 2008). */
NOINLINE double sum_rounded_to_odd(double a, double b) {
    double sum = a + b, taken = sum - a, error = (a - (sum - taken)) + (b - taken);
    uint64_t bits;
    memcpy(&bits, &sum, sizeof bits);
    bool is_inexact = error < 0 || error > 0; /* NaN, from a sum that is not finite, is neither */
    return is_inexact && !(bits & 1) ? nextafter(sum, error * HUGE_VAL) : sum;
}

/* a * b + c, rounded once. The product is exact in float64, so rounding the sum twice can go wrong
 * only if it falls halfway between two floats. */
INLINE f32v fused_multiply_add(f32v a, f32v b, f32v c) {
    typedef VECTOR(double, 2 * VECTOR_BYTES) doubles;
    doubles product = __builtin_convertvector(a, doubles) * __builtin_convertvector(b, doubles);
    doubles sum = product + __builtin_convertvector(c, doubles);
    u32v words[2];
    memcpy(words, &sum, sizeof sum);
    u32v low_words = {words[0][0], words[0][2], words[1][0], words[1][2]};
    i32v is_halfway = low_words << 3 == 1u << 31;
    f32v result = __builtin_convertvector(sum, f32v);
    uint64_t any[2];
    memcpy(any, &is_halfway, sizeof any);
    if (UNLIKELY(any[0] | any[1]))
        for (int i = 0; i < FLOAT_LANES; i++)
            result[i] = (float)sum_rounded_to_odd((double)a[i] * b[i], c[i]);
    return result;
}

INLINE u32v to_high_halves(u16v x) { return __builtin_convertvector(x, u32v) << 16; }
INLINE i32v widen_i16(u16v x) { return (i32v)to_high_halves(x) >> 16; }
INLINE u32v widen_u8(u8v x) { return __builtin_convertvector(x, u32v); }
INLINE u32v widen_i8(u8v x) { return (u32v)((i32v)(widen_u8(x) << 24) >> 24); }

INLINE u16v low_halves(u32v x) { return __builtin_convertvector(x, u16v); }
INLINE u16v high_halves(u32v x) { return low_halves(x >> 16); }

/* The lanes of four vectors, in order, as signed bytes that saturate. */
INLINE u32v pack_bytes(const i32v x[4]) {
    VECTOR(int8_t, VECTOR_BYTES) bytes;
    for (int i = 0; i < VECTOR_BYTES; i++) {
        int32_t lane = x[i / FLOAT_LANES][i % FLOAT_LANES];
        bytes[i] = (int8_t)(lane < INT8_MIN ? INT8_MIN : lane > INT8_MAX ? INT8_MAX : lane);
    }
    return (u32v)bytes;
}

INLINE f32v widen_f16(u16v x) {
    u32v half = to_high_halves(x) >> 16, magnitude = half & 0x7FFF;
    u32v subnormal = (u32v)(__builtin_convertvector((i32v)magnitude, f32v) * 0x1p-24f);
    u32v is_subnormal = (u32v)(magnitude < 0x400);
    u32v normal = (magnitude << 13) + (112u << 23);
    normal |= ((u32v)(magnitude >= 0x7C00) & 0x7F800000) | ((u32v)(magnitude > 0x7C00) & 0x400000);
    return (f32v)((half & 0x8000) << 16 | (is_subnormal & subnormal) | (~is_subnormal & normal));
}

/* To nearest, ties to even. */
INLINE u16v narrow_f16(f32v x) {
    u32v magnitude = (u32v)x & 0x7FFFFFFF;
    /* Adding one half rounds to float16's smallest unit, and leaves the count of them below. */
    u32v subnormal = (u32v)((f32v)magnitude + 0.5f) - 0x3F000000;
    u32v normal = (magnitude - (112u << 23) + 0xFFF + (magnitude >> 13 & 1)) >> 13;
    u32v special = 0x7C00 | ((u32v)(magnitude > 0x7F800000) & (0x200 | (magnitude >> 13 & 0x3FF)));
    u32v is_subnormal = (u32v)(magnitude < 113u << 23),
         is_special = (u32v)(magnitude >= 143u << 23);
    u32v half = (is_subnormal & subnormal) | (is_special & special) |
                (~(is_subnormal | is_special) & normal);
    return low_halves(half | ((u32v)x >> 16 & 0x8000));
}
