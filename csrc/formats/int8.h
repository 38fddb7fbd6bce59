/* 8-bit state: tiny floats with three mantissa bits, counted up from their block's scale.
 *
 *   unsigned  value = float(bits(scale) + (code << 20))                   32 octaves
 *   signed    |value| = float(bits(scale) + ((code & 127) << 20)) - scale  15 octaves, then linear
 *
 * Signed codes hold zero exactly. Unsigned values below the scale rise to it, which can only
 * shorten the steps that they divide. Rounding is stochastic, and keeps what a code holds exactly.
 */
#pragma once

#include "bfloat16.h"
#include "noise.h"

enum { CODE_SHIFT = 20 };

INLINE uint32_t bits_of(float x) {
    uint32_t bits;
    memcpy(&bits, &x, sizeof bits);
    return bits;
}

INLINE f32v decode_int8(u8v codes, float scale, bool is_signed) {
    if (!is_signed) return (f32v)((widen_u8(codes) << CODE_SHIFT) + bits_of(scale));
    u32v shifted = widen_i8(codes) << CODE_SHIFT;
    f32v magnitude = (f32v)((shifted & (127 << CODE_SHIFT)) + bits_of(scale)) - scale;
    return (f32v)((u32v)magnitude | (shifted & F32_SIGN));
}

/* The smallest scale under which the block's largest value, rounded up, still has a code. */
INLINE float block_scale(const float *values, int n, bool is_signed) {
    i32v peak = {0};
    EACH_VECTOR (i, n, FLOAT_LANES) {
        u32v bits = (u32v)load_f32(values + i, n - i);
        peak = maximum_i32(peak, (i32v)(is_signed ? bits & ~F32_SIGN : bits));
    }
    int64_t top = largest_lane(peak), lowest = is_signed ? 7 << 23 : 0;
    int64_t bits = is_signed ? ((top + 0x200000) & F32_EXPONENT) - (15 << 23)
                             : ((top + 0xFFFFF) & ~0xFFFFF) - (255 << CODE_SHIFT);
    uint32_t scale_bits = (uint32_t)(bits > lowest ? bits : lowest);
    float scale;
    memcpy(&scale, &scale_bits, sizeof scale);
    return scale;
}

/* Encodes the block that starts at element `at`. Elements 16 apart share
 * their noise, which leaves each one's rounding unbiased and keeps it out of the loop. */
INLINE void encode_block(uint8_t *codes, const float *values, int n, float scale, bool is_signed,
                         uint32_t phase, int64_t at) {
    u32v base = (u32v){0} + bits_of(scale), nudge[16 / FLOAT_LANES];
    for (int part = 0; part < 16 / FLOAT_LANES; part++)
        nudge[part] = (even_noise(phase, at + part * FLOAT_LANES) >> (32 - CODE_SHIFT)) - base;
    EACH_VECTOR (i, n, FLOAT_LANES) {
        u32v bits = (u32v)load_f32(values + i, n - i);
        u32v lifted = is_signed ? (u32v)((f32v)(bits & ~F32_SIGN) + scale)
                                : (u32v)maximum_i32((i32v)bits, (i32v)base);
        u32v code = (lifted + nudge[i % 16 / FLOAT_LANES]) >> CODE_SHIFT;
        store_u8(codes + i, narrow_u8(is_signed ? code | (bits >> 24 & 0x80) : code), n - i);
    }
}
