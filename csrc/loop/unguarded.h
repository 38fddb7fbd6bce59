/* Whole tiles of Adam in a known storage, for float32 arithmetic.
 *
 * Guarding each vector would take a fifth of their time, so the new values wait aside, and are
 * checked together. The root and the division have a loop each: in one loop their chain is too long
 * for the processor to overlap it with the next vectors'. */
#pragma once

#include "../rules/adam.h"
#include "runs.h"

enum { PART = 4 * LANES }; /* prefetching a part at a time keeps the requests from queueing */

/* A tile's results, before the guard has seen them. */
typedef struct {
    tiles wide;
    tile divisors;
    _Alignas(64) uint16_t visible[TILE], low_bits[TILE]; /* of 16-bit weights */
    vec squares;                                         /* of all that the guard watches */
} proposal;

INLINE adam_constants constants_of(const prepared *step) {
    return *(const adam_constants *)step->k.rule;
}

INLINE void propose_moments(proposal *next, const prepared *step, const storage *f, int64_t at) {
    const fastopt_param *p = step->param;
    per_block scales = scales_at(p, f, at);
    vec squares = {0};
#pragma GCC unroll 1
    for (int done = 0; done < TILE; done += PART) {
        prefetch_grad_and_state(p, f, at + done, PART);
#pragma GCC unroll 4
        for (int j = 0; j < PART; j += LANES) {
            int i = done + j;
            tiles t;
            operands x = decode(&t, p, f, scales, (operands){0}, (run){0}, at + i, LANES);
            element e = load_element(f->shape, &step->k, &x, 0, LANES);
            store_real(next->divisors.values + i, adam_divisor(constants_of(step), &e), LANES);
            EACH_STATE (s, f->shape) {
                store_real(next->wide.state[s].values + i, e.state[s], LANES);
                if (f->state[s] != FASTOPT_INT8) squares = add_square(squares, e.state[s]);
            }
        }
    }
    next->squares = squares;
}

INLINE void propose_weights(proposal *next, const prepared *step, const storage *f, int64_t at) {
    u32v noise = even_noise(step->noise.weights, at);
    vec squares = next->squares;
#pragma GCC unroll 1
    for (int done = 0; done < TILE; done += PART) {
        prefetch_weights(step->param, f, at + done, PART);
#pragma GCC unroll 4
        for (int j = 0; j < PART; j += LANES) {
            int i = done + j;
            tile t;
            real *old = read_weights(&t, step->param, f->weights, f->has_low_bits, at + i, LANES);
            vec m = load_real(next->wide.state[0].values + i, LANES);
            vec move =
                adam_move(constants_of(step), m, load_real(next->divisors.values + i, LANES));
            vec weight = load_real(old, LANES) * step->k.decay - move;
            squares = add_square(squares, weight);
            weight = within_bounds(&step->k, weight);
            store_real(next->wide.weights.values + i, weight, LANES);
            if (f->weights == WIDE) continue;
            store_narrow_weights(next->visible + i, next->low_bits + i, f->weights, f->has_low_bits,
                                 weight, noise, LANES);
            noise = next_noise(noise);
        }
    }
    next->squares = squares;
}

/* Vector by vector, since a compiler may turn one long copy into narrower moves or a call. */
INLINE void copy_tile(void *array, int dtype, int64_t at, const void *values) {
    char *to = element_at(array, dtype, at);
    EACH_VECTOR (i, TILE * (int)dtype_size(dtype), VECTOR_BYTES) {
        u32v bytes = load_packed((const uint8_t *)values + i, VECTOR_BYTES);
        memcpy(to + i, &bytes, sizeof bytes);
    }
}

/* If a value may be out of range, this writes nothing and returns false. */
INLINE bool try_unguarded(const prepared *step, const storage *f, int64_t at) {
    const fastopt_param *p = step->param;
    proposal next;
    propose_moments(&next, step, f, at);
    per_block peaks = finish_state(&next.wide, f, TILE);
    propose_weights(&next, step, f, at);
    /* A peak stands for its block. In unsigned state it misses a NaN whose sign bit is set, but the
     * division passes that on to the weight. */
    EACH_STATE (s, f->shape)
        if (f->state[s] == FASTOPT_INT8)
            next.squares = add_square(next.squares, splat(peaks.of[s]));
    if (UNLIKELY(!is_surely_in_range(next.squares))) return false;

    const void *weights = f->weights == WIDE ? (void *)next.wide.weights.values : next.visible;
    copy_tile(p->weights, f->weights, at, weights);
    if (f->has_low_bits) copy_tile(p->low_bits, f->weights, at, next.low_bits);
    EACH_STATE (s, f->shape)
        if (f->state[s] == WIDE) copy_tile(p->state[s], WIDE, at, next.wide.state[s].values);
    finish_tile(&next.wide, peaks, step, f, (run){0}, at, TILE);
    return true;
}
