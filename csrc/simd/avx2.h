/* The vocabulary of baseline.h, on AVX2 with F16C and FMA. */
#pragma once

#define VECTOR_BYTES 32
#include "types.h"

#include "partial_copy.h"

/* Whole words move under a mask, which needs no call and so spills no register. */
#define HAS_WORD_MASKS
INLINE __m256i first_words(int64_t count) {
    return (__m256i)((i32v){0, 1, 2, 3, 4, 5, 6, 7} < (int32_t)count);
}
INLINE u32v load_first_words(const void *from, size_t bytes) {
    return (u32v)_mm256_maskload_ps(from, first_words((int64_t)bytes / 4));
}
INLINE void store_first_words(void *to, u32v x, size_t bytes) {
    _mm256_maskstore_ps(to, first_words((int64_t)bytes / 4), (f32v)x);
}

INLINE vec square_root(vec x) { return BY_REAL(_mm256_sqrt_ps, _mm256_sqrt_pd)(x); }
INLINE vec maximum(vec a, vec b) { return BY_REAL(_mm256_max_ps, _mm256_max_pd)(a, b); }
INLINE vec minimum(vec a, vec b) { return BY_REAL(_mm256_min_ps, _mm256_min_pd)(a, b); }
INLINE i32v maximum_i32(i32v a, i32v b) { return (i32v)_mm256_max_epi32((__m256i)a, (__m256i)b); }

INLINE __m128i lower_lanes(u32v x) { return _mm256_castsi256_si128((__m256i)x); }
INLINE __m128i upper_lanes(u32v x) { return _mm256_extracti128_si256((__m256i)x, 1); }

INLINE int32_t largest_lane(i32v x) {
    __m128i four = _mm_max_epi32(lower_lanes((u32v)x), upper_lanes((u32v)x));
    __m128i two = _mm_max_epi32(four, _mm_shuffle_epi32(four, 0x4E));
    return _mm_cvtsi128_si32(_mm_max_epi32(two, _mm_shuffle_epi32(two, 0xB1)));
}

INLINE vec add_square(vec sum, vec x) {
    return BY_REAL(_mm256_fmadd_ps, _mm256_fmadd_pd)(x, x, sum);
}

INLINE bool any_top_bit(bitvec x) {
    return BY_REAL(_mm256_movemask_ps, _mm256_movemask_pd)((vec)x) != 0;
}

INLINE bool all_below(vec x, real limit) {
    return BY_REAL(_mm256_movemask_ps, _mm256_movemask_pd)((vec)(x < limit)) == (1 << LANES) - 1;
}

INLINE u32v to_high_halves(u16v x) { return (u32v)_mm256_cvtepu16_epi32((__m128i)x) << 16; }
INLINE i32v widen_i16(u16v x) { return (i32v)_mm256_cvtepi16_epi32((__m128i)x); }
INLINE u32v widen_i8(u8v x) { return (u32v)_mm256_cvtepi8_epi32(_mm_cvtsi64_si128((int64_t)x)); }
INLINE u32v widen_u8(u8v x) { return (u32v)_mm256_cvtepu8_epi32(_mm_cvtsi64_si128((int64_t)x)); }
INLINE __m128i pack_words(u32v x) { return _mm_packus_epi32(lower_lanes(x), upper_lanes(x)); }
INLINE u16v high_halves(u32v x) { return (u16v)pack_words(x >> 16); }
INLINE u16v low_halves(u32v x) { return (u16v)pack_words(x & 0xFFFF); }

INLINE u8v narrow_u8(u32v x) {
    __m128i words = pack_words(x);
    return (u8v)_mm_cvtsi128_si64(_mm_packus_epi16(words, words));
}

INLINE f32v widen_f16(u16v x) { return _mm256_cvtph_ps((__m128i)x); }
INLINE u16v narrow_f16(f32v x) { return (u16v)_mm256_cvtps_ph(x, 0); }
