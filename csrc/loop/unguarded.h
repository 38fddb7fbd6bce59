/* Whole tiles of a known rule and storage. Guarding each vector would take a fifth of their time,
 * so the new values wait aside, and are checked together. */
#pragma once

#include "runs.h"

INLINE int int8_states(const storage *f) {
    int states = 0;
    EACH_STATE (s, f->shape) states |= (f->state[s] == FASTOPT_INT8) << s;
    return states;
}

/* Fills `updated`, and returns the squares of what the guard watches, less int8 state. Each vector
 * goes from decoding through the rule in registers. */
INLINE vec propose_tile(element_rule rule, const prepared *step, const storage *f, int64_t at,
                        tiles *updated) {
    enum { PART = 4 * LANES }; /* prefetching a part at a time keeps the requests from queueing */
    const fastopt_param *p = step->param;
    per_block scales = scales_at(p, f, at);
    vec squares = {0};
#pragma GCC unroll 1
    for (int done = 0; done < TILE; done += PART) {
        prefetch_later(p, f, at + done, PART);
        EACH_VECTOR (i, PART, LANES) {
            tiles t;
            operands x = decode(&t, p, f, scales, (operands){0}, (run){0}, at + done + i, LANES);
            proposal next = propose(rule, f->shape, &step->k, &x, 0, LANES);
            squares = add_watched(squares, &next, f->shape, int8_states(f));
            store_real(updated->weights.values + done + i, next.weight, LANES);
            EACH_STATE (s, f->shape)
                store_real(updated->state[s].values + done + i, next.e.state[s], LANES);
        }
    }
    return squares;
}

/* If a value may be out of range, this writes nothing and returns false. */
INLINE bool try_unguarded(element_rule rule, const prepared *step, const storage *f, int64_t at) {
    const fastopt_param *p = step->param;
    tiles updated;
    vec squares = propose_tile(rule, step, f, at, &updated);
    /* A peak stands for its block. In unsigned state it misses a NaN whose sign bit is set, so the
     * rule must pass such a NaN on to the weight, as Adam's division does. */
    per_block peaks = finish_state(&updated, f, TILE);
    EACH_STATE (s, f->shape)
        if (f->state[s] == FASTOPT_INT8) squares = add_square(squares, splat(peaks.of[s]));
    if (UNLIKELY(!is_surely_in_range(squares))) return false;

    if (f->weights == WIDE) write_floats(updated.weights.values, p->weights, WIDE, at, TILE);
    EACH_STATE (s, f->shape)
        if (f->state[s] == WIDE) write_floats(updated.state[s].values, p->state[s], WIDE, at, TILE);
    encode(&updated, peaks, step, f, (run){0}, at, TILE);
    return true;
}
