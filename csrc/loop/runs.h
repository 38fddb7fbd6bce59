/* The step on a run of consecutive elements: decode a tile, apply the rule, encode, do the extras.
 */
#pragma once

#include "gradients.h"

/* How a parameter's arrays are stored. Where this is a constant, the compiler drops the choices.
 * It goes by pointer, since reading a copy whole has to wait for the stores of its bytes. */
typedef struct {
    uint8_t weights, grad, state[FASTOPT_MAX_STATES];
    bool has_low_bits, is_signed[FASTOPT_MAX_STATES];
    loop_shape shape;
} storage;

typedef bool (*rule_loop)(int state_count, int reductions, const step_constants *k,
                          const operands *x, int n);
typedef void (*rule_measure)(int reductions, const step_constants *k, const operands *x, int n,
                             measurement *m);

/* What follows the update of a tile: an average, a copy, and zeroing. */
typedef struct {
    const fastopt_param *param; /* NULL if there is none of them */
    real ema_rate;              /* 1 - ema_decay */
    real ema_dither;            /* within EPSILON / 2 of zero */
    bool zero_grads;
} tile_extras;

/* One parameter, ready for one step. */
typedef struct {
    const fastopt_param *param;
    step_constants k;
    noise_phases noise;
    int32_t earlier_steps; /* in a WINDOW_SUM */
    bool prefetches;
    tile_extras extras;
} prepared;

INLINE bool has_extras(const prepared *step) { return step->extras.param; }

typedef struct {
    int64_t at, length; /* in the parameter */
    gradient_run gradient;
} run;

INLINE bool has_wide_state(const storage *f) {
    bool wide = true;
    EACH_STATE (s, f->shape) wide &= f->state[s] == WIDE;
    return wide;
}

INLINE bool is_wide(const storage *f) {
    return f->weights == WIDE && f->grad == WIDE && has_wide_state(f);
}

/* A slow average moves by less than its last place, which rounding to nearest would lose. So the
 * move is dithered by less than half the gap to one of the result's two neighbours. */
INLINE void update_average(real *average, const real *weights, real rate, real dither, int n) {
    real side = dither < 0 ? 1 - EPSILON / 2 : 1; /* the gap is halved below a power of two */
    real bound = rate == 1 ? 0 : (real)INFINITY;
    EACH_VECTOR (i, n, LANES) {
        vec old = load_real(average + i, n - i), weight = load_real(weights + i, n - i);
        vec gap = weight - old, move = rate * gap;
        vec moved = old + (move + dither * binade(side * (old + move)));
        /* An infinite weight is its own average, and so is any weight with no decay. */
        if (UNLIKELY(!all_below(absolute(gap), bound)))
            moved = choose((bitvec)(absolute(gap) < bound), moved, weight);
        store_real(average + i, moved, n - i);
    }
}

NOINLINE void apply_extras(tile_extras extras, const real *weights, run r, int64_t column, int n) {
    const fastopt_param *p = extras.param;
    if (p->ema) {
        real *average = (real *)p->ema + r.at + column;
        if (n == TILE) /* a constant size unrolls */
            update_average(average, weights, extras.ema_rate, extras.ema_dither, TILE);
        else
            update_average(average, weights, extras.ema_rate, extras.ema_dither, n);
    }
    if (p->copy) write_floats(weights, p->copy, p->copy_dtype, r.at + column, n);
    if (extras.zero_grads) zero_gradient(p, p->grad_dtype, r.gradient, column, n);
}

typedef struct {
    tile weights, grad, state[FASTOPT_MAX_STATES];
} tiles;

/* A number for each of a tile's blocks of int8 state. */
typedef struct {
    float of[FASTOPT_MAX_STATES];
} per_block;

INLINE per_block scales_at(const fastopt_param *p, const storage *f, int64_t at) {
    per_block scales = {{0}};
    EACH_STATE (s, f->shape)
        if (f->state[s] == FASTOPT_INT8) scales.of[s] = p->scales[s][(uint64_t)at / TILE];
    return scales;
}

/* `n` may exceed a tile only if nothing needs decoding. `x` brings the reductions' results. */
INLINE operands decode(tiles *t, const fastopt_param *p, const storage *f, per_block scales,
                       operands x, run r, int64_t column, int n) {
    int64_t at = r.at + column;
    x.weights = read_weights(&t->weights, p, f->weights, f->has_low_bits, at, n);
    x.grad = read_gradient(&t->grad, p, f->grad, r.gradient, column, n);
    EACH_STATE (s, f->shape)
        if (!is_per_row(f->shape, s))
            x.state[s] =
                read_state(&t->state[s], p, s, f->state[s], f->is_signed[s], scales.of[s], at, n);
    return x;
}

INLINE void prefetch_elements(const void *array, int dtype, int64_t at, int n) {
    int64_t size = (int64_t)dtype_size(dtype);
#pragma GCC unroll 8
    for (int64_t i = 0; i < n * size; i += 64)
        __builtin_prefetch((void *)((uintptr_t)array + (uintptr_t)(at * size + i)));
}

/* Each stage touches one array in a burst, which the processor's own prefetcher follows poorly.
 * These ask for the `n` elements that lie a few tiles after `now`, even past the arrays' end. */
enum { PREFETCH_DISTANCE = 4 * TILE };

INLINE void prefetch_weights(const fastopt_param *p, const storage *f, int64_t now, int n) {
    int64_t at = now + PREFETCH_DISTANCE;
    prefetch_elements(p->weights, f->weights, at, n);
    if (f->has_low_bits) prefetch_elements(p->low_bits, FASTOPT_BFLOAT16, at, n);
    if (p->ema) prefetch_elements(p->ema, WIDE, at, n);
}

INLINE void prefetch_grad_and_state(const fastopt_param *p, const storage *f, int64_t now, int n) {
    int64_t at = now + PREFETCH_DISTANCE;
    prefetch_elements(p->grad, f->grad, at, n);
    EACH_STATE (s, f->shape)
        if (!is_per_row(f->shape, s)) prefetch_elements(p->state[s], f->state[s], at, n);
}

INLINE void prefetch_later(const fastopt_param *p, const storage *f, int64_t now, int n) {
    prefetch_weights(p, f, now, n), prefetch_grad_and_state(p, f, now, n);
}

/* Rounds new state to float32 where it is to be encoded, and finds the peaks of int8's blocks. */
INLINE per_block finish_state(tiles *t, const storage *f, int n) {
    per_block peaks = {{0}};
    EACH_STATE (s, f->shape) {
        if (f->state[s] == WIDE) continue;
        const float *values = to_floats(&t->state[s], t->state[s].values, n);
        if (f->state[s] == FASTOPT_INT8) peaks.of[s] = peak_of(values, n, f->is_signed[s]);
    }
    return peaks;
}

/* Writes back the state that `decode` had to copy, and does the extras. */
INLINE void finish_tile(tiles *t, per_block peaks, const prepared *step, const storage *f, run r,
                        int64_t column, int n) {
    const fastopt_param *p = step->param;
    const noise_phases *noise = &step->noise;
    int64_t at = r.at + column;
    EACH_STATE (s, f->shape) {
        if (f->state[s] == WIDE) continue;
        const float *values = floats_of(&t->state[s]);
        if (f->state[s] == FASTOPT_INT8)
            write_int8_state(values, peaks.of[s], p, s, f->is_signed[s], noise->state[s], at, n);
        else
            write_bf16_state(values, p, s, noise->state[s], at, n);
    }
    /* Field by field: Clang would pass the original's address, and so keep `step` in memory. */
    const tile_extras *e = &step->extras;
    if (has_extras(step))
        apply_extras((tile_extras){e->param, e->ema_rate, e->ema_dither, e->zero_grads},
                     f->weights == WIDE ? (real *)p->weights + at : t->weights.values, r, column,
                     n);
}

INLINE bool update_tile(rule_loop loop, const prepared *step, const storage *f, operands given,
                        run r, int64_t column, int n) {
    const fastopt_param *p = step->param;
    tiles t;
    operands x = decode(&t, p, f, scales_at(p, f, r.at + column), given, r, column, n);
    if (f->shape.reductions & WINDOW_SUM) {
        x.history = (real *)p->history + r.at + column;
        x.planes = step->earlier_steps;
        x.plane_size = p->size;
    }
    bool held = loop(f->shape.state_count, f->shape.reductions, &step->k, &x, n);
    per_block peaks = finish_state(&t, f, n);
    write_weights(&t.weights, p, f->weights, f->has_low_bits, step->noise.weights, r.at + column,
                  n);
    finish_tile(&t, peaks, step, f, r, column, n);
    return held;
}

INLINE operands dense_operands(const prepared *step, const storage *f) {
    return (operands){.prefetches = step->prefetches && is_wide(f)};
}

/* Dense elements in any storage. */
INLINE bool update_run(rule_loop loop, const prepared *step, const storage *f, int64_t begin,
                       int64_t end) {
    int64_t stride = is_wide(f) && !has_extras(step) ? 1 << 30 : TILE;
    operands x = dense_operands(step, f);
    bool held = false;
    for (int64_t at = begin; at < end; at += stride) {
        int n = (int)smaller(stride, end - at);
        held |= update_tile(loop, step, f, x, (run){0}, at, n);
    }
    return held;
}

/* A dense run of whole tiles, whose constant size lets every stage unroll. */
INLINE bool update_whole_tiles(rule_loop loop, const prepared *step, const storage *f,
                               int64_t begin, int64_t end) {
    bool held = false;
    for (int64_t at = begin; at < end; at += TILE) {
        prefetch_later(step->param, f, at, TILE);
        held |= update_tile(loop, step, f, (operands){0}, (run){0}, at, TILE);
    }
    return held;
}
