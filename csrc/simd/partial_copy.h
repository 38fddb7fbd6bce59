/* Partial loads and stores for instruction sets with no byte masks. */
#pragma once

/* Fewer than VECTOR_BYTES, in pieces of constant size so that no library call is made. */
INLINE void copy_few_bytes(void *to, const void *from, size_t bytes) {
    size_t done = 0;
#pragma GCC unroll 5
    for (size_t piece = VECTOR_BYTES / 2; piece > 0; piece /= 2) {
        if (!(bytes & piece)) continue;
        memcpy((char *)to + done, (const char *)from + done, piece);
        done += piece;
    }
}

/* The rest of the vector is zero. */
NOINLINE u32v load_first_bytes(const void *from, size_t bytes) {
    u32v x = {0};
    copy_few_bytes(&x, from, bytes);
    return x;
}

NOINLINE void store_first_bytes(void *to, u32v x, size_t bytes) { copy_few_bytes(to, &x, bytes); }
