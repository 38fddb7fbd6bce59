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

INLINE float float_of(uint32_t bits) {
    float x;
    memcpy(&x, &bits, sizeof x);
    return x;
}

/* The largest magnitude. */
INLINE float peak_of(const float *values, int n, bool is_signed) {
    i32v peak = {0};
    EACH_VECTOR (i, n, FLOAT_LANES) {
        u32v x = (u32v)load_f32(values + i, n - i);
        peak = maximum_i32(peak, (i32v)(is_signed ? x & ~F32_SIGN : x));
    }
    return float_of((uint32_t)largest_lane(peak));
}

/* The smallest scale under which the block's largest value, rounded up, still has a code. */
INLINE float block_scale(float peak, bool is_signed) {
    int64_t top = bits_of(peak), lowest = is_signed ? 7 << 23 : 0;
    int64_t bits = is_signed ? ((top + 0x200000) & F32_EXPONENT) - (15 << 23)
                             : ((top + 0xFFFFF) & ~0xFFFFF) - (255 << CODE_SHIFT);
    return float_of((uint32_t)(bits > lowest ? bits : lowest));
}

/* Encodes the block that starts at element `at`. Elements 16 apart share
 * their noise, which leaves each one's rounding unbiased and keeps it out of the loop. */
INLINE void encode_block(uint8_t *codes, const float *values, int n, float scale, bool is_signed,
                         uint32_t phase, int64_t at) {
    u32v base = (u32v){0} + bits_of(scale), nudge[16 / FLOAT_LANES];
    u32v origin = is_signed ? base : base + (128 << CODE_SHIFT); /* packing is signed */
    for (int part = 0; part < 16 / FLOAT_LANES; part++)
        nudge[part] = (even_noise(phase, at + part * FLOAT_LANES) >> (32 - CODE_SHIFT)) - origin;
    EACH_VECTOR (start, n, 4 * FLOAT_LANES) {
        i32v bits[4], code[4];
        EACH_VECTOR (j, 4, 1) {
            int i = start + j * FLOAT_LANES;
            bits[j] = i < n ? (i32v)load_f32(values + i, n - i) : (i32v){0};
            u32v lifted = is_signed ? (u32v)((f32v)((u32v)bits[j] & ~F32_SIGN) + scale)
                                    : (u32v)maximum_i32(bits[j], (i32v)base);
            code[j] = (i32v)(lifted + nudge[j % (16 / FLOAT_LANES)]) >> CODE_SHIFT;
        }
        u32v top_bits = (is_signed ? pack_bytes(bits) : ~(u32v){0}) & 0x80808080;
        store_packed(codes + start, pack_bytes(code) ^ top_bits, n - start);
    }
}
