/* The passes of rules that reduce over a whole tensor: measuring it, and updating it from factors.
 */
#pragma once

#include "factors.h"
#include "runs.h"

/* How many elements a rule's loop takes at a time, where it needs estimates or is measuring. */
enum { STRIDE = 8 * TILE };
INLINE int stride_of(const storage *f, bool with_extras) {
    return is_wide(f) && !with_extras ? STRIDE : TILE;
}

static bool update_factored(rule_loop loop, const prepared *step, const storage *f,
                            const slice *s) {
    _Alignas(64) real estimates[STRIDE + LANES];
    estimator walk = estimator_at(s->param, s->begin);
    int stride = stride_of(f, has_extras(step)), n;
    bool held = false;
    for (int64_t at = s->begin; at < s->end; at += n) {
        operands x = dense_operands(step, f);
        n = next_factors(&walk, s->param, &x, estimates, (int)smaller(stride, s->end - at));
        held |= update_tile(loop, step, f, x, (run){0}, at, n);
    }
    return held;
}

/* Its sums are the same however the arrays are stored. `x` brings any factors. */
INLINE void measure_scaled(rule_measure measure, const prepared *step, const storage *f, operands x,
                           run r, const real *scale, double *squares) {
    measurement m = {.scale = {scale[0], scale[1]}};
    for (int column = 0, stride = stride_of(f, false); column < r.length; column += stride) {
        int n = (int)smaller(stride, r.length - column);
        tiles t;
        operands own =
            decode(&t, step->param, f, scales_at(step->param, f, r.at + column), x, r, column, n);
        if (own.column_factors) own.column_factors += column;
        measure(f->shape.reductions, &step->k, &own, n, &m);
    }
    squares[0] = all_below(m.largest_square, (real)INFINITY) ? total_of(m.squares[0]) : NAN;
    squares[1] = total_of(m.squares[1]);
}

/* Float32 squares that overflow or underflow are summed again, scaled into range. */
INLINE void add_measured(rule_measure measure, int measures, const prepared *step, const storage *f,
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
static void measure_chunks(rule_measure measure, int measures, const prepared *step,
                           const storage *f, const slice *s) {
    const fastopt_param *p = s->param;
    _Alignas(64) real estimates[STRIDE + LANES];
    bool is_factored = f->shape.reductions & FACTORED;
    estimator walk = is_factored ? estimator_at(p, s->begin) : (estimator){0};
    double *chunks = p->sums + scratch_of(p).chunks;
    for (int64_t at = s->begin, n; at < s->end; at += n) {
        double *sums = chunks + 2 * (at / SUM_CHUNK);
        if (at % SUM_CHUNK == 0) sums[0] = sums[1] = 0;
        n = smaller(smaller(STRIDE, s->end - at), SUM_CHUNK - at % SUM_CHUNK);
        operands x = dense_operands(step, f);
        if (is_factored) n = next_factors(&walk, p, &x, estimates, (int)n);
        add_measured(measure, measures, step, f, x,
                     (run){.at = at, .length = n, .gradient.start = at}, sums);
    }
}
