/* A matrix's running mean of g^2, estimated from those of its rows and its columns. */
#pragma once

#include "../sums.h"
#include "gradients.h"

INLINE real *row_scratch(const fastopt_param *p) { return (real *)(p->sums + scratch_of(p).rows); }
INLINE real *band_scratch(const fastopt_param *p) {
    return (real *)(p->sums + scratch_of(p).bands);
}

/* Adds the squares of up to SUM_LANES conditioned gradients to their columns' and their row's sums.
 */
INLINE void add_to_lines(real *columns, lane_sums *row, conditioning k, const real *g,
                         const real *weights, int start, int left) {
    EACH_VECTOR (part, SUM_LANES, LANES) {
        if (part >= left) break;
        int i = start + part, n = left - part;
        vec x = condition(k, load_real(g + i, n), k.decays ? load_real(weights + i, n) : splat(0));
        row->part[part / LANES] += x * x;
        store_real(columns + i, load_real(columns + i, n) + x * x, n);
    }
}

INLINE real sum_row(const fastopt_param *p, int dtype, conditioning k, real *columns, int64_t at) {
    int64_t width = p->matrix_columns, stride = dtype == WIDE && !k.decays ? 1 << 30 : TILE;
    lane_sums sums = {0};
    for (int64_t j = 0; j < width; j += stride) {
        int n = (int)smaller(stride, width - j), whole = n & -SUM_LANES;
        tile gt, wt;
        const real *g = read_floats(&gt, p->grad, dtype, at + j, n);
        const real *w =
            k.decays ? read_weights(&wt, p, p->weight_dtype, p->low_bits, at + j, n) : NULL;
        for (int i = 0; i < whole; i += SUM_LANES) {
            __builtin_prefetch(element_at(p->grad, dtype, at + j + i + 4 * TILE));
            add_to_lines(columns + j, &sums, k, g, w, i, SUM_LANES);
        }
        if (whole < n) add_to_lines(columns + j, &sums, k, g, w, whole, n - whole);
    }
    return total_of(sums);
}

INLINE void sum_bands_of(const slice *s, int dtype, conditioning k) {
    const fastopt_param *p = s->param;
    int64_t width = p->matrix_columns, bands = bands_of_matrix(p);
    real *row_sums = row_scratch(p), *columns = band_scratch(p) + s->begin * width;
    for (int64_t band = s->begin; band < s->end; band++, columns += width) {
        int64_t first = band % bands * BAND_ROWS, row = band / bands * p->matrix_rows + first;
        memset(columns, 0, (size_t)width * sizeof *columns);
        for (int64_t end = row + smaller(BAND_ROWS, p->matrix_rows - first); row < end; row++)
            row_sums[row] = sum_row(p, dtype, k, columns, row * width);
    }
}

static void sum_columns(const fastopt_param *p) {
    int64_t width = p->matrix_columns;
    const real *band = band_scratch(p);
    double *columns = totals_of(p)->columns;
    totals_of(p)->rows = (double)p->matrix_rows;
    memset(columns, 0, (size_t)(p->matrices * width) * sizeof *columns);
    for (int64_t matrix = 0; matrix < p->matrices; matrix++, columns += width) {
        for (int64_t left = bands_of_matrix(p); left > 0; left--, band += width) {
            int64_t j = 0;
            for (; j + 8 <= width; j += 8) { /* a constant count vectorises */
                double sums[8];
                for (int i = 0; i < 8; i++) sums[i] = columns[j + i] + band[j + i];
                memcpy(columns + j, sums, sizeof sums);
            }
            for (; j < width; j++) columns[j] += band[j];
        }
    }
}

/* Moves row_var and col_var on, unless a sum shows a bad gradient. The scratch then holds a factor
 * for each row and each column, whose products are the estimates' inverse roots. Those divide by
 * the mean of col_var, which equals row_var's, because a shard of the rows has all of col_var. */
static void advance_factors_by(const fastopt_param *p, factoring f, double limit) {
    int64_t height = p->matrix_rows, width = p->matrix_columns;
    totals *total = totals_of(p);
    real *rows = row_scratch(p), *columns = band_scratch(p), *row_var = p->row_var,
         *col_var = p->col_var;
    if (width == 0 || total->rows == 0) return;
    bool in_range = true;
    for (int64_t i = 0; i < p->matrices * height; i++) in_range &= rows[i] < limit;
    for (int64_t j = 0; j < p->matrices * width; j++) in_range &= total->columns[j] < limit;
    if (!in_range) {
        total->rows = NAN;
        return;
    }
    double per_row = (1 - f.beta) / (double)width, per_column = (1 - f.beta) / total->rows;
    for (int64_t matrix = 0; matrix < p->matrices; matrix++) {
        double sum = 0;
        for (int64_t j = matrix * width; j < (matrix + 1) * width; j++)
            sum += col_var[j] = (real)(f.beta * col_var[j] + per_column * total->columns[j]);
        double mean = fmax(sum / (double)width, f.least_mean);
        for (int64_t j = matrix * width; height > 0 && j < (matrix + 1) * width; j++)
            columns[j] = (real)(1 / sqrt(col_var[j]));
        for (int64_t i = matrix * height; i < (matrix + 1) * height; i++) {
            row_var[i] = (real)(f.beta * row_var[i] + per_row * rows[i]);
            rows[i] = (real)sqrt(mean / row_var[i]);
        }
    }
}

/* Walks a parameter's elements in order, for their estimates. */
typedef struct {
    const real *row_factor, *column_factors; /* of the present row, and of its matrix */
    int64_t column, rows_left;
} estimator;

INLINE estimator estimator_at(const fastopt_param *p, int64_t at) {
    int64_t row = at / p->matrix_columns, matrix = row / p->matrix_rows;
    return (estimator){row_scratch(p) + row, band_scratch(p) + matrix * p->matrix_columns,
                       at % p->matrix_columns, (matrix + 1) * p->matrix_rows - row};
}

INLINE void walk_on(estimator *walk, const fastopt_param *p, int n) {
    if ((walk->column += n) < p->matrix_columns) return;
    walk->column = 0, walk->row_factor++;
    if (--walk->rows_left == 0)
        walk->rows_left = p->matrix_rows, walk->column_factors += p->matrix_columns;
}

/* Gives `x` the factors of the next elements, and returns how many, up to `most`. Short rows are
 * multiplied out in `buffer`, so that a loop takes many at once. It has room for a vector more. */
INLINE int next_factors(estimator *walk, const fastopt_param *p, operands *x, real *buffer,
                        int most) {
    if (p->matrix_columns >= TILE) {
        int n = (int)smaller(most, p->matrix_columns - walk->column);
        x->row_factor = *walk->row_factor, x->column_factors = walk->column_factors + walk->column;
        walk_on(walk, p, n);
        return n;
    }
    x->row_factor = 1, x->column_factors = buffer;
    for (int done = 0, n; done < most; done += n, walk_on(walk, p, n)) {
        n = (int)smaller(most - done, p->matrix_columns - walk->column);
        const real *columns = walk->column_factors + walk->column, row = *walk->row_factor;
        for (int i = 0; i < n; i += LANES)
            store_real(buffer + done + i, row * load_real(columns + i, n - i), LANES);
    }
    return most;
}
