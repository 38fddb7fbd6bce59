/* Operations built on any instruction set's vocabulary. */
#pragma once

#define SIGN_BIT ((real_bits)1 << (REAL_BITS - 1))
#define EPSILON BY_REAL(FLT_EPSILON, DBL_EPSILON)

/* Visits the start of each vector in a tile. Unrolling lets whole tiles stay in registers. Clang
 * would obey the pragma before it inlines, when it does not know `n` yet. */
#ifdef __clang__
#define EACH_VECTOR(i, n, lanes) for (int i = 0; i < (n); i += (lanes))
#else
#define EACH_VECTOR(i, n, lanes)                                                            \
    _Pragma("GCC unroll 8") for (int i = 0, i##_end = END_OF_STARTS(n, lanes); i < i##_end; \
                                 i += (lanes))
/* The tighter bound shows GCC that no vector of a whole tile is partial. */
#define END_OF_STARTS(n, lanes) \
    (__builtin_constant_p(n) && (n) % (lanes) == 0 ? (n) - (lanes) + 1 : (n))
#endif

INLINE vec splat(real x) { return x - (vec){0}; }
INLINE vec absolute(vec x) { return (vec)((bitvec)x & ~SIGN_BIT); }
INLINE u32v choose_u32(i32v mask, u32v a, u32v b) { return ((u32v)mask & a) | (~(u32v)mask & b); }

/* x with no mantissa: its sign, and its power of two. */
INLINE vec binade(vec x) { return (vec)((bitvec)x & (bitvec)splat(-(real)INFINITY)); }

INLINE vec sign(vec x) {
    bitvec unit = (bitvec)splat(1) | ((bitvec)x & SIGN_BIT);
    return (vec)(unit & (bitvec)(x != 0));
}

#ifndef HAS_WORD_MASKS
#define load_first_words load_first_bytes
#define store_first_words store_first_bytes
#endif

#ifndef HAS_NARROW_MASKS
#define load_first_narrow load_first_bytes
#define store_first_narrow store_first_bytes
#endif

/* load_*(from, left) reads a whole vector, or the `left` elements that remain with zeros after
 * them. store_*(to, x, left) writes as many. Neither needs more than the element's alignment. */
#define DEFINE_ACCESS(name, vector, element, unit)                            \
    INLINE vector load_##name(const element *from, int64_t left) {            \
        vector x;                                                             \
        if (left >= (int64_t)(sizeof x / sizeof *from)) {                     \
            memcpy(&x, from, sizeof x);                                       \
        } else {                                                              \
            u32v part = load_first_##unit(from, (size_t)left * sizeof *from); \
            memcpy(&x, &part, sizeof x);                                      \
        }                                                                     \
        return x;                                                             \
    }                                                                         \
    INLINE void store_##name(element *to, vector x, int64_t left) {           \
        if (left >= (int64_t)(sizeof x / sizeof *to)) {                       \
            typedef vector __attribute__((aligned(sizeof *to))) unaligned;    \
            *(unaligned *)to = x;                                             \
        } else {                                                              \
            u32v part = {0};                                                  \
            memcpy(&part, &x, sizeof x);                                      \
            store_first_##unit(to, part, (size_t)left * sizeof *to);          \
        }                                                                     \
    }

DEFINE_ACCESS(real, vec, real, words)
DEFINE_ACCESS(f32, f32v, float, words)
DEFINE_ACCESS(u16, u16v, uint16_t, narrow)
DEFINE_ACCESS(u8, u8v, uint8_t, narrow)
DEFINE_ACCESS(packed, u32v, uint8_t, bytes)

/* Sums run in 64 bytes of lanes on every instruction set, which fixes their order. */
enum { SUM_VECTORS = 64 / VECTOR_BYTES, SUM_LANES = 64 / sizeof(real) };
typedef struct {
    vec part[SUM_VECTORS];
} lane_sums;

INLINE real total_of(lane_sums sums) {
    VECTOR(real, 16) quarter[4];
    memcpy(quarter, &sums, sizeof quarter);
    VECTOR(real, 16) x = (quarter[0] + quarter[2]) + (quarter[1] + quarter[3]);
    return BY_REAL((x[0] + x[2]) + (x[1] + x[3]), x[0] + x[1]);
}
