/* Sparse rows that would leave most of a vector empty. A tile's worth of them is copied side by
 * side, and updated as if it were dense. */
#pragma once

#include "rows.h"

/* A row of one element is its own mean, so it needs no reduction. */
INLINE bool has_narrow_rows(const prepared *step, const storage *f, const slice *s) {
    if (!s->rows || !is_wide(f) || has_extras(step)) return false;
    int64_t width = s->param->row_width;
    return f->shape.reductions ? f->shape.reductions == ROW_MEAN && width == 1 : width <= LANES / 2;
}

INLINE void copy_row(real *to, const real *from, int width) {
    if (width == 1)
        *to = *from;
    else
        store_real(to, load_real(from, width), width);
}

/* If the guard finds a bad element, this writes nothing and returns false: state that is kept per
 * row needs the row loop's own guard. */
INLINE bool try_packed(rule_loop loop, const prepared *step, const storage *f, const slice *s,
                       int width) {
    enum { AHEAD = 48 };
    ASSUME(width >= 1 && width <= LANES / 2);
    const fastopt_param *p = step->param;
    real *weights = p->weights;
    int count = (int)(s->end - s->begin);
    int64_t starts[TILE];
    tiles t;
    for (int j = 0; j < count; j++) {
        int64_t i = s->begin + j, at = starts[j] = row_at(p, s->rows->first[i]) * width;
        if (i + AHEAD < s->rows->count) prefetch_row(p, f, s->rows, i + AHEAD, width, 0, width);
        tile sum;
        const real *gradient = read_gradient(&sum, p, WIDE, sparse_row(s, i), 0, width);
        copy_row(t.grad.values + j * width, gradient, width);
        copy_row(t.weights.values + j * width, weights + at, width);
        EACH_STATE (k, f->shape)
            copy_row(t.state[k].values + j * width, (real *)p->state[k] + at, width);
    }
    operands x = {.weights = t.weights.values, .grad = t.grad.values};
    EACH_STATE (k, f->shape) x.state[k] = t.state[k].values;
    if (loop(f->shape.state_count, 0, &step->k, &x, count * width)) return false;
    for (int j = 0; j < count; j++) {
        copy_row(weights + starts[j], t.weights.values + j * width, width);
        EACH_STATE (k, f->shape)
            copy_row((real *)p->state[k] + starts[j], t.state[k].values + j * width, width);
    }
    return true;
}

/* `one_by_one` takes the rows of a tile in which the guard acts. */
static bool update_narrow_rows(rule_loop loop, row_loop one_by_one, const prepared *step,
                               const storage *f, const slice *s) {
    const storage wide = {
        WIDE, WIDE, {WIDE, WIDE, WIDE, WIDE}, .shape.state_count = f->shape.state_count};
    int width = (int)s->param->row_width;
    bool held = false;
    for (slice part = *s; part.begin < s->end; part.begin = part.end) {
        part.end = smaller(part.begin + TILE / width, s->end);
        bool is_done = width == 1 ? try_packed(loop, step, &wide, &part, 1)
                                  : try_packed(loop, step, &wide, &part, width);
        if (!is_done) held |= one_by_one(loop, step, f, &part);
    }
    return held;
}
