/* Reading, measuring and zeroing gradients, dense or sparse. */
#pragma once

#include "../formats/tiles.h"
#include "elements.h"

/* Where a run of a parameter's elements finds its gradient. */
typedef struct {
    int64_t start;              /* in `grad` */
    const distinct_rows *terms; /* set if it is a sum of rows, or is weighted */
    int32_t position;           /* of the first term */
    const real *values;         /* all of the run, if it has been read already */
} gradient_run;

INLINE int64_t row_at(const fastopt_param *p, int32_t position) {
    return p->mask ? position : p->rows[position];
}

INLINE int64_t start_of_term(const fastopt_param *p, const distinct_rows *rows, int32_t position) {
    return (rows->bag ? rows->bag[position] : position) * p->row_width;
}

INLINE gradient_run sparse_row(const slice *s, int64_t distinct) {
    const distinct_rows *rows = s->rows;
    int32_t position = rows->first[distinct];
    bool has_terms = s->param->row_weights || (rows->next && rows->next[position]);
    return (gradient_run){start_of_term(s->param, rows, position), has_terms ? rows : NULL,
                          position, NULL};
}

INLINE real weight_of_term(const fastopt_param *p, int32_t position) {
    if (!p->row_weights) return 1;
    if (p->grad_dtype == FASTOPT_FLOAT64) return (real)((const double *)p->row_weights)[position];
    return ((const float *)p->row_weights)[position];
}

/* Sums a strip of up to TERM_STRIP columns in registers. */
enum { TERM_STRIP = 4 * LANES };
INLINE void add_strips(real *sum, const fastopt_param *p, int dtype, const distinct_rows *rows,
                       int32_t position, int64_t column, int n) {
    vec total[4];
    EACH_VECTOR (j, 4, 1) total[j] = splat(-0.0f); /* adding it changes nothing, not even -0 */
    do {
        tile t;
        int64_t at = start_of_term(p, rows, position) + column;
        const real *term = read_floats(&t, p->grad, dtype, at, n);
        real weight = weight_of_term(p, position);
        EACH_VECTOR (j, 4, 1)
            if (j * LANES < n) total[j] += weight * load_real(term + j * LANES, n - j * LANES);
    } while ((position = rows->next[position]) != 0);
    EACH_VECTOR (j, 4, 1) store_real(sum + j * LANES, total[j], LANES);
}

NOINLINE const real *add_terms(tile *sum, const fastopt_param *p, const distinct_rows *rows,
                               int32_t first, int64_t column, int n) {
    for (int i = 0; i < n; i += TERM_STRIP) {
        real *to = sum->values + i;
        if (p->grad_dtype != WIDE)
            add_strips(to, p, p->grad_dtype, rows, first, column + i,
                       (int)smaller(TERM_STRIP, n - i));
        else if (n - i < TERM_STRIP)
            add_strips(to, p, WIDE, rows, first, column + i, n - i);
        else
            add_strips(to, p, WIDE, rows, first, column + i, TERM_STRIP);
    }
    return sum->values;
}

INLINE const real *read_gradient(tile *t, const fastopt_param *p, int dtype, gradient_run run,
                                 int64_t column, int n) {
    if (run.values) return run.values;
    if (!run.terms) return read_floats(t, p->grad, dtype, run.start + column, n);
    return add_terms(t, p, run.terms, run.position, column, n);
}

/* Not for bags, whose values other rows have yet to read. */
INLINE void zero_gradient(const fastopt_param *p, int dtype, gradient_run run, int64_t column,
                          int n) {
    size_t bytes = (size_t)n * dtype_size(dtype);
    memset(element_at(p->grad, dtype, run.start + column), 0, bytes);
    for (int32_t row = run.position; run.terms && (row = run.terms->next[row]) != 0;)
        memset(element_at(p->grad, dtype, row * p->row_width + column), 0, bytes);
}

/* Adds the squares of n conditioned gradients. `weights` is read only under L2 decay. */
INLINE void add_squares(lane_sums *sums, conditioning k, const real *g, const real *weights,
                        int n) {
    EACH_VECTOR (start, n, SUM_LANES) {
#pragma GCC unroll 4
        for (int part = 0; part < SUM_VECTORS; part++) {
            int i = start + part * LANES;
            if (i >= n) break;
            vec weight = k.decays ? load_real(weights + i, n - i) : splat(0);
            vec x = condition(k, load_real(g + i, n - i), weight);
            sums->part[part] += x * x;
        }
    }
}

INLINE real sum_of_squares(const fastopt_param *p, int dtype, gradient_run run, int64_t begin,
                           int64_t end, conditioning k) {
    lane_sums sums = {0};
    tile t;
    int64_t at = begin;
    for (; at + TILE <= end; at += TILE)
        add_squares(&sums, k, read_gradient(&t, p, dtype, run, at, TILE), NULL, TILE);
    int n = (int)(end - at);
    if (n > 0) add_squares(&sums, k, read_gradient(&t, p, dtype, run, at, n), NULL, n);
    return total_of(sums);
}

/* Squares that overflow or underflow are summed again, from cache, scaled by a power of two. */
NOINLINE square_sum measure_rescaled(const fastopt_param *p, gradient_run run, int64_t begin,
                                     int64_t end, int exponent) {
    conditioning k = {.needed = true, .first_factor = (real)ldexp(1, exponent), .second_factor = 1};
    return (square_sum){sum_of_squares(p, p->grad_dtype, run, begin, end, k), -2 * exponent};
}

INLINE square_sum measure_run(const fastopt_param *p, int dtype, gradient_run run, int64_t begin,
                              int64_t end) {
    const int rescale = BY_REAL(80, 600);
    square_sum total = {0};
    for (int64_t at = begin; at < end; at += NORM_CHUNK) {
        int64_t stop = smaller(at + NORM_CHUNK, end);
        square_sum chunk = {sum_of_squares(p, dtype, run, at, stop, (conditioning){0}), 0};
        bool too_small = chunk.sum < BY_REAL(0x1p-80, 0x1p-600);
        bool too_large = chunk.sum > BY_REAL(FLT_MAX, 0x1p900); /* leaves room to add chunks */
        if (UNLIKELY(too_small || too_large))
            chunk = measure_rescaled(p, run, at, stop, too_small ? rescale : -rescale);
        total = add_square_sums(total, chunk);
    }
    return total;
}

static square_sum measure_slice(const slice *s) {
    const fastopt_param *p = s->param;
    if (s->rows) {
        square_sum total = {0};
        for (int64_t row = s->begin; row < s->end; row++)
            total = add_square_sums(
                total, measure_run(p, p->grad_dtype, sparse_row(s, row), 0, p->row_width));
        return total;
    }
    const gradient_run dense = {0};
    if (WIDE == (int)FASTOPT_FLOAT64 || p->grad_dtype == WIDE)
        return measure_run(p, WIDE, dense, s->begin, s->end);
    if (p->grad_dtype == FASTOPT_BFLOAT16)
        return measure_run(p, FASTOPT_BFLOAT16, dense, s->begin, s->end);
    return measure_run(p, FASTOPT_FLOAT16, dense, s->begin, s->end);
}
