/* Vector types at the instruction set's native width. Needs VECTOR_BYTES and REAL_BITS. */
#pragma once

#define VECTOR(type, bytes) type __attribute__((vector_size(bytes)))

/* Storage formats work on float32 lanes. */
enum { FLOAT_LANES = VECTOR_BYTES / 4 };
typedef VECTOR(float, VECTOR_BYTES) f32v;
typedef VECTOR(uint32_t, VECTOR_BYTES) u32v;
typedef VECTOR(int32_t, VECTOR_BYTES) i32v;
typedef VECTOR(uint16_t, VECTOR_BYTES / 2) u16v;
typedef VECTOR(uint8_t, VECTOR_BYTES / 4) u8v;

/* Rules work on `real`. BY_REAL picks the float32 or the float64 spelling of something. */
#if REAL_BITS == 32
#define BY_REAL(single, twice) single
#else
#define BY_REAL(single, twice) twice
#endif

typedef BY_REAL(float, double) real;
typedef BY_REAL(uint32_t, uint64_t) real_bits;
typedef VECTOR(real, VECTOR_BYTES) vec;
typedef VECTOR(real_bits, VECTOR_BYTES) bitvec;
enum { LANES = VECTOR_BYTES / sizeof(real), WIDE = BY_REAL(FASTOPT_FLOAT32, FASTOPT_FLOAT64) };

INLINE vec choose(bitvec mask, vec a, vec b) {
    return (vec)((mask & (bitvec)a) | (~mask & (bitvec)b));
}
