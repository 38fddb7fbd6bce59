/* The vocabulary of baseline.h, on AVX-512. */
#pragma once

#define VECTOR_BYTES 64
#include "types.h"

INLINE vec square_root(vec x) { return BY_REAL(_mm512_sqrt_ps, _mm512_sqrt_pd)(x); }
INLINE vec maximum(vec a, vec b) { return BY_REAL(_mm512_max_ps, _mm512_max_pd)(a, b); }
INLINE vec minimum(vec a, vec b) { return BY_REAL(_mm512_min_ps, _mm512_min_pd)(a, b); }
INLINE i32v maximum_i32(i32v a, i32v b) { return (i32v)_mm512_max_epi32((__m512i)a, (__m512i)b); }
INLINE int32_t largest_lane(i32v x) { return _mm512_reduce_max_epi32((__m512i)x); }

INLINE f32v fused_multiply_add(f32v a, f32v b, f32v c) { return _mm512_fmadd_ps(a, b, c); }

INLINE vec add_square(vec sum, vec x) {
    return BY_REAL(_mm512_fmadd_ps, _mm512_fmadd_pd)(x, x, sum);
}

INLINE bool all_below(vec x, real limit) {
    return !BY_REAL(_mm512_cmp_ps_mask, _mm512_cmp_pd_mask)(x, limit - (vec){0}, _CMP_NLT_UQ);
}

INLINE bool any_top_bit(bitvec x) {
    return BY_REAL(_mm512_movepi32_mask, _mm512_movepi64_mask)((__m512i)x) != 0;
}

INLINE i32v widen_i16(u16v x) { return (i32v)_mm512_cvtepi16_epi32((__m256i)x); }
INLINE u32v widen_i8(u8v x) { return (u32v)_mm512_cvtepi8_epi32((__m128i)x); }
INLINE u32v widen_u8(u8v x) { return (u32v)_mm512_cvtepu8_epi32((__m128i)x); }

INLINE u32v pack_bytes(const i32v x[4]) {
    __m512i bytes = _mm512_packs_epi16(_mm512_packs_epi32((__m512i)x[0], (__m512i)x[1]),
                                       _mm512_packs_epi32((__m512i)x[2], (__m512i)x[3]));
    u32v order = {0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15};
    return (u32v)_mm512_permutexvar_epi32((__m512i)order, bytes);
}

INLINE u32v to_high_halves(u16v x) {
    u32v order = (u32v){0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15} << 16;
    return (u32v)_mm512_maskz_permutexvar_epi16(0xAAAAAAAA, (__m512i)order,
                                                _mm512_castsi256_si512((__m256i)x));
}

INLINE u16v high_halves(u32v x) {
    u16v odd = {1, 3, 5, 7, 9, 11, 13, 15, 17, 19, 21, 23, 25, 27, 29, 31};
    return (u16v)_mm512_castsi512_si256(
        _mm512_permutexvar_epi16(_mm512_castsi256_si512((__m256i)odd), (__m512i)x));
}

INLINE u16v low_halves(u32v x) { return (u16v)_mm512_cvtepi32_epi16((__m512i)x); }

INLINE f32v widen_f16(u16v x) { return _mm512_cvtph_ps((__m256i)x); }
INLINE u16v narrow_f16(f32v x) { return (u16v)_mm512_maskz_cvtps_ph(0xFFFF, x, 0); }

INLINE u32v load_first_bytes(const void *from, size_t bytes) {
    return (u32v)_mm512_maskz_loadu_epi8((1ull << bytes) - 1, from);
}

INLINE void store_first_bytes(void *to, u32v x, size_t bytes) {
    _mm512_mask_storeu_epi8(to, (1ull << bytes) - 1, (__m512i)x);
}

/* A masked access waits for all the cache lines under its vector, so narrow data takes half of one.
 */
#define HAS_NARROW_MASKS
INLINE u32v load_first_narrow(const void *from, size_t bytes) {
    return (u32v)_mm512_castsi256_si512(_mm256_maskz_loadu_epi8((1u << bytes) - 1, from));
}

INLINE void store_first_narrow(void *to, u32v x, size_t bytes) {
    _mm256_mask_storeu_epi8(to, (1u << bytes) - 1, _mm512_castsi512_si256((__m512i)x));
}
