/* Finds an array or a clock that one call gives twice. Only starting addresses are compared.
 *
 * The search allocates nothing, so it takes the parameters in batches that fit the stack. A steady
 * step skips it, because its addresses have the fingerprint of a call that passed. */
#include <stdatomic.h>

#include "internal.h"

enum {
    ARRAYS = 10 + 2 * FASTOPT_MAX_STATES, /* of one parameter */
    SET_BITS = 11,
    BATCH = 1 << (SET_BITS - 1), /* addresses, which half fill the set */
    PASSED_BITS = 8,             /* a step in buckets has a fingerprint for each */
};

#define MULTIPLIER 0x9E3779B97F4A7C15u

static _Atomic uint64_t passed[1 << PASSED_BITS];

typedef struct {
    const void *at[ARRAYS]; /* NULL where there is none */
} arrays;

/* The gradient is among them if the step zeroes it. Arrays with no elements may lie anywhere. */
INLINE arrays written_by(const fastopt_param *p, bool zero_grads) {
    if (!p->grad) return (arrays){{0}};
    if (p->size == 0) return (arrays){{p->clock}};
    bool zeroes = zero_grads && !p->left && !has_no_values(p);
    return (arrays){{p->clock, p->weights, p->state[0], p->state[1], p->state[2], p->state[3],
                     p->scales[0], p->scales[1], p->scales[2], p->scales[3], p->history,
                     p->low_bits, p->ema, p->row_var, p->col_var, p->sums, p->copy,
                     zeroes ? p->grad : NULL}};
}

/* The entry of a hash set that holds `address`, or the empty one that would. */
INLINE const void **entry_of(const void **set, const void *address) {
    size_t i = (uint64_t)(uintptr_t)address * MULTIPLIER >> (64 - SET_BITS);
    while (set[i] && set[i] != address) i = (i + 1) % (1 << SET_BITS);
    return &set[i];
}

NOINLINE int64_t search(const fastopt_param *params, int64_t count, const fastopt_options *o) {
    for (int64_t next = 0; next < count;) {
        const void *set[1 << SET_BITS] = {0};
        if (o->steps_taken) *entry_of(set, o->steps_taken) = o->steps_taken;
        /* The batch's parameters join the set, and all later ones are looked up in it. */
        for (int64_t i = next, members = 0; i < count; i++) {
            arrays own = written_by(&params[i], o->zero_grads);
            bool joins = members < BATCH;
            for (int a = 0; a < ARRAYS; a++) {
                if (!own.at[a]) continue;
                const void **entry = entry_of(set, own.at[a]);
                if (*entry) return i;
                if (joins) *entry = own.at[a], members++;
            }
            next += joins;
        }
    }
    return -1;
}

int64_t fastopt_find_shared_array(const fastopt_param *params, int64_t count,
                                  const fastopt_options *options) {
    uint64_t fingerprint = (uintptr_t)options->steps_taken;
    for (int64_t i = 0; i < count; i++) {
        arrays own = written_by(&params[i], options->zero_grads);
        uint64_t sum = 1;
#pragma GCC unroll 16
        for (int a = 0; a < ARRAYS; a++) sum = 2 * sum + (uintptr_t)own.at[a];
        fingerprint = (fingerprint ^ fingerprint >> 32 ^ sum) * MULTIPLIER;
    }
    _Atomic uint64_t *place = &passed[fingerprint >> (64 - PASSED_BITS)];
    if (atomic_load_explicit(place, memory_order_relaxed) == fingerprint) return -1;
    int64_t culprit = search(params, count, options);
    if (culprit < 0) atomic_store_explicit(place, fingerprint, memory_order_relaxed);
    return culprit;
}
