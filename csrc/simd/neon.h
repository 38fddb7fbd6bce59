/* The vocabulary of baseline.h, on NEON. */
#pragma once

#define VECTOR_BYTES 16
#include "types.h"

#include "partial_copy.h"
#include "portable_select.h"

INLINE vec square_root(vec x) {
    return (vec)BY_REAL(vsqrtq_f32((float32x4_t)x), vsqrtq_f64((float64x2_t)x));
}

INLINE i32v maximum_i32(i32v a, i32v b) { return (i32v)vmaxq_s32((int32x4_t)a, (int32x4_t)b); }
INLINE int32_t largest_lane(i32v x) { return vmaxvq_s32((int32x4_t)x); }

INLINE bool any_top_bit(bitvec x) { return vmaxvq_u32((uint32x4_t)(x >> (REAL_BITS - 1))) != 0; }

INLINE bool all_below(vec x, real limit) { return vminvq_u32((uint32x4_t)(x < limit)) != 0; }
INLINE vec add_square(vec sum, vec x) { return sum + x * x; }

INLINE f32v fused_multiply_add(f32v a, f32v b, f32v c) {
    return (f32v)vfmaq_f32((float32x4_t)c, (float32x4_t)a, (float32x4_t)b);
}

INLINE u32v to_high_halves(u16v x) { return (u32v)vshll_n_u16((uint16x4_t)x, 16); }
INLINE i32v widen_i16(u16v x) { return (i32v)vmovl_s16((int16x4_t)x); }
INLINE u16v high_halves(u32v x) { return (u16v)vshrn_n_u32((uint32x4_t)x, 16); }
INLINE u16v low_halves(u32v x) { return (u16v)vmovn_u32((uint32x4_t)x); }

INLINE u32v widen_i8(u8v x) {
    return (u32v)vmovl_s16(vget_low_s16(vmovl_s8(vcreate_s8((uint32_t)x))));
}

INLINE u32v widen_u8(u8v x) { return widen_i8(x) & 0xFF; }

INLINE u32v pack_bytes(const i32v x[4]) {
    int16x8_t first = vqmovn_high_s32(vqmovn_s32((int32x4_t)x[0]), (int32x4_t)x[1]);
    int16x8_t second = vqmovn_high_s32(vqmovn_s32((int32x4_t)x[2]), (int32x4_t)x[3]);
    return (u32v)vqmovn_high_s16(vqmovn_s16(first), second);
}

INLINE f32v widen_f16(u16v x) { return (f32v)vcvt_f32_f16(vreinterpret_f16_u16((uint16x4_t)x)); }
INLINE u16v narrow_f16(f32v x) { return (u16v)vreinterpret_u16_f16(vcvt_f16_f32((float32x4_t)x)); }
