/* bfloat16 is the top half of a float32. */
#pragma once

#define F32_SIGN 0x80000000u
#define F32_EXPONENT 0x7F800000u

INLINE f32v widen_bf16(u16v x) { return (f32v)to_high_halves(x); }

/* To nearest, ties to even. */
INLINE u16v narrow_bf16(f32v x) {
    u32v bits = (u32v)x;
    return high_halves(choose_u32(x != x, bits | 0x400000, bits + 0x7FFF + (bits >> 16 & 1)));
}

INLINE u16v round_bf16_stochastically(f32v x, u32v noise) {
    return high_halves((u32v)x + (noise >> 16));
}

/* The visible half rounds to nearest with ties away from zero. The low half, read as signed, is
 * then exactly what that rounding left over. */
INLINE u16v split_bf16(f32v x, u16v *low) {
    *low = low_halves((u32v)x);
    return high_halves((u32v)x + 0x8000);
}

/* The caller may have overwritten the visible half: low bits never carry it past zero or infinity.
 */
INLINE f32v join_bf16(u16v visible, u16v low) {
    u32v bits = (u32v)widen_bf16(visible);
    i32v magnitude = (i32v)(bits & ~F32_SIGN);
    i32v remainder = widen_i16(low) & (magnitude < (int32_t)F32_EXPONENT);
    return (f32v)((u32v)maximum_i32(magnitude + remainder, (i32v){0}) | (bits & F32_SIGN));
}
