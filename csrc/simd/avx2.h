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

INLINE f32v fused_multiply_add(f32v a, f32v b, f32v c) { return _mm256_fmadd_ps(a, b, c); }

INLINE vec add_square(vec sum, vec x) {
    return BY_REAL(_mm256_fmadd_ps, _mm256_fmadd_pd)(x, x, sum);
}

INLINE bool any_top_bit(bitvec x) {
    return BY_REAL(_mm256_movemask_ps, _mm256_movemask_pd)((vec)x) != 0;
}

INLINE bool all_below(vec x, real limit) {
    return BY_REAL(_mm256_movemask_ps, _mm256_movemask_pd)((vec)(x < limit)) == (1 << LANES) - 1;
}

/* Both halves of the register come from one load, so this costs a single shuffle. */
INLINE u32v to_high_halves(u16v x) {
    u32v order = (u32v){0, 1, 2, 3, 4, 5, 6, 7} * 0x02020000 + 0x01008080;
    return (u32v)_mm256_shuffle_epi8(_mm256_broadcastsi128_si256((__m128i)x), (__m256i)order);
}

INLINE i32v widen_i16(u16v x) { return (i32v)_mm256_cvtepi16_epi32((__m128i)x); }
INLINE u32v widen_i8(u8v x) { return (u32v)_mm256_cvtepi8_epi32(_mm_cvtsi64_si128((int64_t)x)); }
INLINE u32v widen_u8(u8v x) { return (u32v)_mm256_cvtepu8_epi32(_mm_cvtsi64_si128((int64_t)x)); }

/* The two bytes of each lane that start at byte `first`. */
INLINE u16v halves_from(u32v x, uint32_t first) {
    u32v order = (u32v){0, 1, 0, 0, 0, 1, 0, 0} * 0x08080808 + 0x05040100 + first * 0x01010101;
    __m256i packed = _mm256_shuffle_epi8((__m256i)x, (__m256i)order);
    return (u16v)lower_lanes((u32v)_mm256_permute4x64_epi64(packed, 8));
}
INLINE u16v high_halves(u32v x) { return halves_from(x, 2); }
INLINE u16v low_halves(u32v x) { return halves_from(x, 0); }

INLINE u32v pack_bytes(const i32v x[4]) {
    __m256i bytes = _mm256_packs_epi16(_mm256_packs_epi32((__m256i)x[0], (__m256i)x[1]),
                                       _mm256_packs_epi32((__m256i)x[2], (__m256i)x[3]));
    return (u32v)_mm256_permutevar8x32_epi32(bytes, (__m256i)(u32v){0, 4, 1, 5, 2, 6, 3, 7});
}

INLINE f32v widen_f16(u16v x) { return _mm256_cvtph_ps((__m128i)x); }
INLINE u16v narrow_f16(f32v x) { return (u16v)_mm256_cvtps_ph(x, 0); }
