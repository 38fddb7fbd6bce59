/* The step on rows: those of a sparse gradient, or a dense gradient's under ROW_MEAN. */
#pragma once

#include "runs.h"

typedef bool (*row_loop)(rule_loop loop, const prepared *step, const storage *f, const slice *s);

typedef struct {
    int64_t index; /* in the parameter */
    run run;
    real mean_square; /* under ROW_MEAN */
} row;

INLINE real mean_square_of_row(const prepared *step, const storage *f, run r) {
    lane_sums sums = {0};
    conditioning k = step->k.gradient;
    for (int64_t column = 0; column < r.length; column += TILE) {
        int n = (int)smaller(TILE, r.length - column);
        tile g, w;
        const real *weights =
            k.decays ? read_weights(&w, step->param, f->weights, f->has_low_bits, r.at + column, n)
                     : NULL;
        add_squares(&sums, k, read_gradient(&g, step->param, f->grad, r.gradient, column, n),
                    weights, n);
    }
    return total_of(sums) / (real)r.length;
}

/* The slice's row number `i`. A short row's gradient is read only once, through `values`. */
INLINE row read_row(const prepared *step, const storage *f, const slice *s, int64_t i,
                    int64_t width, tile *values) {
    const fastopt_param *p = step->param;
    int64_t index = s->rows ? row_at(p, s->rows->first[i]) : i;
    gradient_run g = s->rows ? sparse_row(s, i) : (gradient_run){.start = index * width};
    if (values) g.values = read_gradient(values, s->param, f->grad, g, 0, (int)width);
    ASSUME(!values || g.values);
    run r = {.at = index * width, .length = width, .gradient = g};
    return (row){index, r, f->shape.reductions & ROW_MEAN ? mean_square_of_row(step, f, r) : 0};
}

INLINE operands operands_of_row(const fastopt_param *p, const storage *f, const row *r) {
    operands x = {.row_mean = r->mean_square};
    EACH_STATE (s, f->shape) {
        if (!is_per_row(f->shape, s)) continue;
        x.state[s] = (real *)p->state[s] + r->index;
        x.row_state[s] = *x.state[s];
    }
    return x;
}

INLINE void prefetch_line(const void *at, bool to_write) {
    to_write ? __builtin_prefetch(at, 1) : __builtin_prefetch(at, 0);
}

/* Unlike prefetch_elements, this covers every line of a run that starts anywhere. */
INLINE void prefetch_run(const void *array, int dtype, int64_t at, int n, bool to_write) {
    const char *start = element_at(array, dtype, at);
    /* A masked access waits for the lines of the whole vector. */
    int64_t bytes = divide_up(n, LANES) * LANES * (int64_t)dtype_size(dtype);
#pragma GCC unroll 8
    for (int64_t i = 0; i < bytes; i += 64) prefetch_line(start + i, to_write);
    prefetch_line(start + bytes - 1, to_write);
}

/* Scattered rows miss the cache. This asks early for `n` columns of distinct row number `i`. */
INLINE void prefetch_row(const fastopt_param *p, const storage *f, const distinct_rows *rows,
                         int64_t i, int64_t width, int64_t column, int n) {
    /* A gradient of fewer elements is likely to be in the cache, and so is one of bags. */
    enum { CACHED_VALUES = 1 << 19 };
    int32_t position = rows->first[i];
    int64_t index = row_at(p, position), at = index * width + column;
    prefetch_run(p->weights, f->weights, at, n, true);
    bool has_many_values = !rows->bag && p->row_count * width > CACHED_VALUES;
    if (p->mask || has_many_values)
        prefetch_run(p->grad, f->grad, position * width + column, n, false);
    if (has_many_values)
        prefetch_run(p->grad, f->grad, rows->next[position] * width + column, n, false);
    if (f->has_low_bits) prefetch_run(p->low_bits, f->weights, at, n, true);
    EACH_STATE (s, f->shape) {
        if (is_per_row(f->shape, s))
            prefetch_line((real *)p->state[s] + index, true);
        else
            prefetch_run(p->state[s], f->state[s], at, n, true);
    }
}

/* Rows of up to a tile. */
INLINE bool update_short_rows(rule_loop loop, const prepared *step, const storage *f,
                              const slice *s, int64_t width) {
    enum { AHEAD = 16 };
    ASSUME(width >= 1 && width <= TILE);
    const fastopt_param *p = step->param;
    int n = (int)width;
    bool held = false;
    for (int64_t i = s->begin; i < s->end; i++) {
        tile values;
        row r = read_row(step, f, s, i, width, &values);
        if (s->rows && i + AHEAD < s->rows->count)
            prefetch_row(p, f, s->rows, i + AHEAD, width, 0, n);
        if (!s->rows && step->prefetches) prefetch_later(p, f, r.run.at, n);
        held |= update_tile(loop, step, f, operands_of_row(p, f, &r), r.run, 0, n);
    }
    return held;
}

/* Rows of any width. While one tile is updated, the same tile of a later row is on its way. */
INLINE bool update_rows(rule_loop loop, const prepared *step, const storage *f, const slice *s) {
    const fastopt_param *p = step->param;
    int64_t width = p->row_width, ahead = 1 + 4 * TILE / width;
    bool held = false;
    for (int64_t i = s->begin; i < s->end; i++) {
        row r = read_row(step, f, s, i, width, NULL);
        operands x = operands_of_row(p, f, &r);
        for (int64_t column = 0; column < width; column += TILE) {
            int n = (int)smaller(TILE, width - column);
            if (!s->rows && step->prefetches) {
                prefetch_elements(p->grad, f->grad, r.run.at + width + column, n);
                prefetch_later(p, f, r.run.at + column, n);
            }
            if (s->rows && i + ahead < s->rows->count)
                prefetch_row(p, f, s->rows, i + ahead, width, column, n);
            held |= update_tile(loop, step, f, x, r.run, column, n);
        }
    }
    return held;
}
