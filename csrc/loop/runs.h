/* The step on a run of consecutive elements: decode a tile, apply the rule, encode, do the extras.
 */
#pragma once

#include "factors.h"

/* How a parameter's arrays are stored. Where this is a constant, the compiler drops the choices. */
typedef struct {
    uint8_t weights, grad, state[FASTOPT_MAX_STATES];
    bool has_low_bits, is_signed[FASTOPT_MAX_STATES];
    loop_shape shape;
} storage;

typedef bool (*rule_loop)(loop_shape shape, const step_constants *k, const operands *x, int n);
typedef void (*rule_measure)(loop_shape shape, const step_constants *k, const operands *x, int n,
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
    tile_extras extras;
} prepared;

INLINE bool has_extras(const prepared *step) { return step->extras.param; }

typedef struct {
    int64_t at, length; /* in the parameter */
    gradient_run gradient;
} run;

INLINE bool is_wide(storage f) {
    bool wide = f.weights == WIDE && f.grad == WIDE;
    EACH_STATE (s, f.shape) wide &= f.state[s] == WIDE;
    return wide;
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

INLINE real mean_square_of_row(const prepared *step, storage f, run r) {
    lane_sums sums = {0};
    conditioning k = step->k.gradient;
    for (int64_t column = 0; column < r.length; column += TILE) {
        int n = (int)smaller(TILE, r.length - column);
        tile g, w;
        const real *weights =
            k.decays ? read_weights(&w, step->param, f.weights, f.has_low_bits, r.at + column, n)
                     : NULL;
        add_squares(&sums, k, read_gradient(&g, step->param, f.grad, r.gradient, column, n),
                    weights, n);
    }
    return total_of(sums) / (real)r.length;
}

typedef struct {
    tile weights, grad, state[FASTOPT_MAX_STATES];
} tiles;

/* `n` may exceed a tile only if nothing needs decoding. `x` brings the reductions' results. */
INLINE operands decode(tiles *t, const fastopt_param *p, storage f, operands x, run r,
                       int64_t column, int n) {
    int64_t at = r.at + column;
    x.weights = read_weights(&t->weights, p, f.weights, f.has_low_bits, at, n);
    x.grad = read_gradient(&t->grad, p, f.grad, r.gradient, column, n);
    EACH_STATE (s, f.shape)
        if (!is_per_row(f.shape, s))
            x.state[s] = read_state(&t->state[s], p, s, f.state[s], f.is_signed[s], at, n);
    return x;
}

#ifndef __clang__ /* GCC cannot see that update_tile reads only the blocks that it has written */
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif

/* Takes `part` elements at a time from decoding to encoding, where `part` divides `n`. A few
 * vectors stay in registers, and their conversions overlap the rule's divisions. */
INLINE bool update_tile(rule_loop loop, const prepared *step, storage f, operands given, run r,
                        int64_t column, int n, int part) {
    const fastopt_param *p = step->param;
    const noise_phases *noise = &step->noise;
    int64_t start = r.at + column;
    _Alignas(64) real new_weights[TILE];
    _Alignas(64) float blocks[FASTOPT_MAX_STATES][TILE];
    i32v peaks[FASTOPT_MAX_STATES] = {{0}};
    bool held = false;
#pragma GCC unroll 1
    for (int done = 0; done < n; done += part) {
        int64_t at = start + done;
        tiles t;
        operands x = decode(&t, p, f, given, r, column + done, part);
        if (f.shape.reductions & WINDOW_SUM) {
            x.history = (real *)p->history + at;
            x.planes = step->earlier_steps;
            x.plane_size = p->size;
        }

        held |= loop(f.shape, &step->k, &x, part);

        if (f.weights != WIDE && has_extras(step))
            write_floats(x.weights, new_weights, WIDE, done, part);
        write_weights(&t.weights, p, f.weights, f.has_low_bits, noise->weights, at, part);
        EACH_STATE (s, f.shape) {
            if (f.state[s] == WIDE) continue;
            const float *values = to_floats(&t.state[s], t.state[s].values, part);
            if (f.state[s] == FASTOPT_INT8)
                peaks[s] = add_to_block(blocks[s] + done, peaks[s], values, part, f.is_signed[s]);
            else
                write_bf16_state(values, p, s, noise->state[s], at, part);
        }
    }
    EACH_STATE (s, f.shape)
        if (f.state[s] == FASTOPT_INT8)
            write_int8_state(blocks[s], peaks[s], p, s, f.is_signed[s], noise->state[s], start, n);
    if (has_extras(step))
        apply_extras(step->extras, f.weights == WIDE ? (real *)p->weights + start : new_weights, r,
                     column, n);
    return held;
}

#ifndef __clang__
#pragma GCC diagnostic pop
#endif

/* Any run in any storage. Under ROW_MEAN the run is the whole of `row`, whose mean g^2 is given. */
INLINE bool update_run(rule_loop loop, const prepared *step, storage f, run r, int64_t row,
                       real row_mean) {
    operands x = {.row_mean = row_mean};
    EACH_STATE (s, f.shape) {
        if (!is_per_row(f.shape, s)) continue;
        x.state[s] = (real *)step->param->state[s] + row;
        x.row_state[s] = *x.state[s];
    }
    bool in_place = is_wide(f) && !has_extras(step) && !r.gradient.terms;
    int64_t stride = in_place ? 1 << 30 : TILE;
    bool held = false;
    for (int64_t column = 0; column < r.length; column += stride) {
        int n = (int)smaller(stride, r.length - column);
        held |= update_tile(loop, step, f, x, r, column, n, n);
    }
    return held;
}

INLINE void prefetch_bytes(const char *start, int64_t bytes) {
#pragma GCC unroll 8
    for (int64_t i = 0; i < bytes; i += 64) __builtin_prefetch(start + i);
}

INLINE void prefetch_tile_of(const void *array, int dtype, int64_t at) {
    prefetch_bytes(element_at(array, dtype, at), TILE * (int64_t)dtype_size(dtype));
}

/* Each stage touches one array in a burst, which the processor's own prefetcher follows poorly. */
INLINE void prefetch_tile(const fastopt_param *p, storage f, int64_t at) {
    prefetch_tile_of(p->weights, f.weights, at);
    prefetch_tile_of(p->grad, f.grad, at);
    if (f.has_low_bits) prefetch_tile_of(p->low_bits, FASTOPT_BFLOAT16, at);
    EACH_STATE (s, f.shape) prefetch_tile_of(p->state[s], f.state[s], at);
    if (p->ema) prefetch_tile_of(p->ema, WIDE, at);
}

INLINE void prefetch(const void *array, int dtype, int64_t at, int64_t n) {
    const char *start = element_at(array, dtype, at);
    /* A masked access waits for the lines of the whole vector. */
    int64_t bytes = smaller(divide_up(n, LANES) * LANES * (int64_t)dtype_size(dtype), 1024);
    for (int64_t i = 0; i < bytes; i += 64) __builtin_prefetch(start + i, 1);
    __builtin_prefetch(start + bytes - 1, 1);
}

/* A dense run of whole tiles, whose constant size lets every stage unroll. */
INLINE bool update_whole_tiles(rule_loop loop, const prepared *step, storage f, int64_t begin,
                               int64_t end, int part) {
    enum { AHEAD = 8 * TILE };
    bool held = false;
    for (int64_t at = begin; at < end; at += TILE) {
        if (at + AHEAD + TILE <= step->param->size) prefetch_tile(step->param, f, at + AHEAD);
        held |= update_tile(loop, step, f, (operands){0}, (run){0}, at, TILE, part);
    }
    return held;
}

INLINE void prefetch_row(const fastopt_param *p, storage f, const distinct_rows *rows,
                         int32_t position, int64_t width) {
    int64_t row = row_at(p, position), at = row * width;
    prefetch(p->weights, f.weights, at, width);
    enum { CACHED_VALUES = 1 << 22 }; /* about; bags have few */
    bool has_many_values = !rows->bag && p->row_count * width > CACHED_VALUES;
    if (p->mask || has_many_values) prefetch(p->grad, f.grad, position * width, width);
    if (has_many_values) prefetch(p->grad, f.grad, rows->next[position] * width, width);
    if (f.has_low_bits) prefetch(p->low_bits, f.weights, at, width);
    EACH_STATE (s, f.shape) {
        if (is_per_row(f.shape, s))
            __builtin_prefetch((real *)p->state[s] + row, 1);
        else
            prefetch(p->state[s], f.state[s], at, width);
    }
}

/* Sparse rows, or a dense gradient's rows under ROW_MEAN. A group of short rows is reduced before
 * any of them is updated, so that their long waits for sums, roots and divisions overlap. */
INLINE bool update_rows(rule_loop loop, const prepared *step, storage f, const slice *s,
                        int64_t width) {
    enum { GROUP = 8, AHEAD = 16 }; /* scattered rows miss the cache, so ask for them early */
    const fastopt_param *p = step->param;
    bool is_short = width <= TILE, held = false;
    for (int64_t first = s->begin, most = is_short ? GROUP : 1; first < s->end; first += most) {
        int count = (int)smaller(most, s->end - first);
        int64_t rows[GROUP];
        gradient_run gradients[GROUP];
        real means[GROUP];
        tile values[GROUP];
        for (int j = 0; j < count; j++) {
            if (s->rows && first + j + AHEAD < s->rows->count)
                prefetch_row(p, f, s->rows, s->rows->first[first + j + AHEAD], width);
            int64_t i = first + j, row = rows[j] = s->rows ? row_at(p, s->rows->first[i]) : i;
            gradient_run g = s->rows ? sparse_row(s, i) : (gradient_run){.start = row * width};
            if (is_short) g.values = read_gradient(&values[j], s->param, f.grad, g, 0, (int)width);
            ASSUME(!is_short || g.values);
            gradients[j] = g;
            means[j] = f.shape.reductions & ROW_MEAN
                           ? mean_square_of_row(step, f, (run){row * width, width, g})
                           : 0;
        }
        for (int j = 0; j < count; j++) {
            ASSUME(!is_short || gradients[j].values);
            run r = {rows[j] * width, width, gradients[j]};
            held |= update_run(loop, step, f, r, rows[j], means[j]);
        }
    }
    return held;
}

/* How many elements a rule's loop takes at a time, where it needs estimates or is measuring. */
enum { STRIDE = 8 * TILE };
INLINE int stride_of(storage f, bool with_extras) {
    return is_wide(f) && !with_extras ? STRIDE : TILE;
}

static bool update_factored(rule_loop loop, const prepared *step, storage f, const slice *s) {
    _Alignas(64) real estimates[STRIDE + LANES];
    estimator walk = estimator_at(s->param, s->begin);
    int stride = stride_of(f, has_extras(step)), n;
    bool held = false;
    for (int64_t at = s->begin; at < s->end; at += n) {
        operands x = {0};
        n = next_factors(&walk, s->param, &x, estimates, (int)smaller(stride, s->end - at));
        held |= update_tile(loop, step, f, x, (run){0}, at, n, n);
    }
    return held;
}

/* Its sums are the same however the arrays are stored. `x` brings any factors. */
INLINE void measure_scaled(rule_measure measure, const prepared *step, storage f, operands x, run r,
                           const real *scale, double *squares) {
    measurement m = {.scale = {scale[0], scale[1]}};
    for (int column = 0, stride = stride_of(f, false); column < r.length; column += stride) {
        int n = (int)smaller(stride, r.length - column);
        tiles t;
        operands own = decode(&t, step->param, f, x, r, column, n);
        if (own.column_factors) own.column_factors += column;
        measure(f.shape, &step->k, &own, n, &m);
    }
    squares[0] = all_below(m.largest_square, (real)INFINITY) ? total_of(m.squares[0]) : NAN;
    squares[1] = total_of(m.squares[1]);
}

/* Float32 squares that overflow or underflow are summed again, scaled into range. */
INLINE void add_measured(rule_measure measure, int measures, const prepared *step, storage f,
                         operands x, run r, double *sums) {
    real scale[] = {1, 1};
    double squares[2];
    measure_scaled(measure, step, f, x, r, scale, squares);
    for (int i = 0; i < measures && REAL_BITS == 32; i++)
        scale[i] = squares[i] < 0x1p-80 ? 0x1p80f : squares[i] > FLT_MAX ? 0x1p-80f : 1;
    if (UNLIKELY(scale[0] != 1 || scale[1] != 1)) {
        measure_scaled(measure, step, f, x, r, scale, squares);
        for (int i = 0; i < 2; i++) squares[i] /= (double)scale[i] * scale[i];
    }
    sums[0] += squares[0], sums[1] += squares[1];
}

/* Gives each chunk of the slice its two sums of squares. */
static void measure_chunks(rule_measure measure, int measures, const prepared *step, storage f,
                           const slice *s) {
    const fastopt_param *p = s->param;
    _Alignas(64) real estimates[STRIDE + LANES];
    bool is_factored = f.shape.reductions & FACTORED;
    estimator walk = is_factored ? estimator_at(p, s->begin) : (estimator){0};
    double *chunks = p->sums + scratch_of(p).chunks;
    for (int64_t at = s->begin, n; at < s->end; at += n) {
        double *sums = chunks + 2 * (at / SUM_CHUNK);
        if (at % SUM_CHUNK == 0) sums[0] = sums[1] = 0;
        n = smaller(smaller(STRIDE, s->end - at), SUM_CHUNK - at % SUM_CHUNK);
        operands x = {0};
        if (is_factored) n = next_factors(&walk, p, &x, estimates, (int)n);
        add_measured(measure, measures, step, f, x, (run){at, n, {.start = at}}, sums);
    }
}
