/* Moves up to a tile of elements between a storage format and `real`. Tiles are small enough to
 * stay in registers or the first cache level, and each is one block of int8 state. */
#pragma once

#include "float16.h"
#include "int8.h"

enum { TILE = FASTOPT_BLOCK };

/* Room for one array's tile. The narrow formats decode to float32, so float64 takes two hops. */
typedef struct {
    _Alignas(64) real values[TILE];
#if REAL_BITS == 64
    float floats[TILE];
#endif
} tile;

#if REAL_BITS == 32
INLINE float *floats_of(tile *t) { return t->values; }
INLINE real *from_floats(tile *t, int n) { return (void)n, t->values; }
INLINE const float *to_floats(tile *t, const real *values, int n) {
    return (void)t, (void)n, values;
}
#else
INLINE float *floats_of(tile *t) { return t->floats; }

INLINE real *from_floats(tile *t, int n) {
    for (int i = 0; i < n; i++) t->values[i] = t->floats[i];
    return t->values;
}

INLINE const float *to_floats(tile *t, const real *values, int n) {
    for (int i = 0; i < n; i++) t->floats[i] = (float)values[i];
    return t->floats;
}
#endif

/* Any float type. Wide data is used where it lies. */
INLINE real *read_floats(tile *t, const void *array, int dtype, int64_t at, int n) {
    const void *from = element_at(array, dtype, at);
    if (dtype == WIDE) return (real *)from;
    if (dtype_size(dtype) > 2) {
        for (int i = 0; i < n; i++) t->values[i] = (real)((const BY_REAL(double, float) *)from)[i];
        return t->values;
    }
    EACH_VECTOR (i, n, FLOAT_LANES) {
        u16v x = load_u16((const uint16_t *)from + i, n - i);
        store_f32(floats_of(t) + i, dtype == FASTOPT_FLOAT16 ? widen_f16(x) : widen_bf16(x), TILE);
    }
    return from_floats(t, n);
}

/* Any float type, rounded to nearest. */
INLINE void write_floats(const real *values, void *array, int dtype, int64_t at, int n) {
    void *to = element_at(array, dtype, at);
    if (dtype == WIDE) {
        EACH_VECTOR (i, n, LANES) store_real((real *)to + i, load_real(values + i, n - i), n - i);
    } else if (dtype_size(dtype) > 2) {
        typedef BY_REAL(double, float) other;
        for (int i = 0; i < n; i++) ((other *)to)[i] = (other)values[i];
    } else {
        tile t;
        const float *floats = to_floats(&t, values, n);
        EACH_VECTOR (i, n, FLOAT_LANES) {
            f32v x = load_f32(floats + i, n - i);
            u16v rounded = dtype == FASTOPT_FLOAT16 ? narrow_f16(x) : narrow_bf16(x);
            store_u16((uint16_t *)to + i, rounded, n - i);
        }
    }
}

INLINE real *read_weights(tile *t, const fastopt_param *p, int dtype, bool has_low_bits, int64_t at,
                          int n) {
    if (WIDE == (int)FASTOPT_FLOAT64) return (real *)p->weights + at;
    if (!has_low_bits) return read_floats(t, p->weights, dtype, at, n);
    const uint16_t *visible = (uint16_t *)p->weights + at, *low = (uint16_t *)p->low_bits + at;
    EACH_VECTOR (i, n, FLOAT_LANES) {
        u16v a = load_u16(visible + i, n - i), b = load_u16(low + i, n - i);
        store_f32(floats_of(t) + i, dtype == FASTOPT_FLOAT16 ? join_f16(a, b) : join_bf16(a, b),
                  TILE);
    }
    return t->values;
}

/* Rounds a vector of 16-bit weights. With no `low_bits` to fill, it does so by `noise`. */
INLINE void store_narrow_weights(uint16_t *visible, uint16_t *low_bits, int dtype,
                                 bool has_low_bits, f32v x, u32v noise, int left) {
    bool half = dtype == FASTOPT_FLOAT16;
    u16v rounded, low;
    if (has_low_bits) {
        rounded = half ? split_f16(x, &low) : split_bf16(x, &low);
        store_u16(low_bits, low, left);
    } else {
        u32v hashed = hashed_noise(noise);
        rounded = half ? round_f16_stochastically(x, hashed) : round_bf16_stochastically(x, hashed);
    }
    store_u16(visible, rounded, left);
}

INLINE void write_weights(tile *t, const fastopt_param *p, int dtype, bool has_low_bits,
                          uint32_t phase, int64_t at, int n) {
    if (WIDE == (int)FASTOPT_FLOAT64 || dtype == WIDE) return;
    uint16_t *visible = (uint16_t *)p->weights + at;
    uint16_t *low_bits = has_low_bits ? (uint16_t *)p->low_bits + at : visible;
    u32v noise = even_noise(phase, at);
    EACH_VECTOR (i, n, FLOAT_LANES) {
        f32v x = load_f32(floats_of(t) + i, TILE);
        store_narrow_weights(visible + i, low_bits + i, dtype, has_low_bits, x, noise, n - i);
        noise = next_noise(noise);
    }
}

INLINE real *read_state(tile *t, const fastopt_param *p, int slot, int dtype, bool is_signed,
                        float scale, int64_t at, int n) {
    if (dtype == WIDE) return (real *)p->state[slot] + at;
    if (dtype != FASTOPT_INT8) return read_floats(t, p->state[slot], FASTOPT_BFLOAT16, at, n);
    const uint8_t *codes = (uint8_t *)p->state[slot] + at;
    EACH_VECTOR (i, n, FLOAT_LANES)
        store_f32(floats_of(t) + i, decode_int8(load_u8(codes + i, n - i), scale, is_signed), TILE);
    return from_floats(t, n);
}

INLINE void write_bf16_state(const float *values, const fastopt_param *p, int slot, uint32_t phase,
                             int64_t at, int n) {
    uint16_t *to = (uint16_t *)p->state[slot] + at;
    u32v noise = even_noise(phase, at);
    EACH_VECTOR (i, n, FLOAT_LANES) {
        store_u16(to + i, round_bf16_stochastically(load_f32(values + i, n - i), noise), n - i);
        noise = next_noise(noise);
    }
}

INLINE void write_int8_state(const float *block, float peak, const fastopt_param *p, int slot,
                             bool is_signed, uint32_t phase, int64_t at, int n) {
    float scale = p->scales[slot][(uint64_t)at / TILE] = block_scale(peak, is_signed);
    encode_block((uint8_t *)p->state[slot] + at, block, n, scale, is_signed, phase, at);
}
