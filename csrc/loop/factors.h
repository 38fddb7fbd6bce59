/* A matrix's running mean of g^2, estimated from those of its rows and its columns. */
#pragma once

#include "../sums.h"
#include "gradients.h"

INLINE real *row_scratch(const fastopt_param *p) { return (real *)(p->sums + scratch_of(p).rows); }
INLINE real *band_scratch(const fastopt_param *p) {
    return (real *)(p->sums + scratch_of(p).bands);
}

/* Adds the squares of n conditioned gradients to their columns' sums, and to their row's. */
INLINE void add_to_lines(real *columns, lane_sums *row, conditioning k, const real *g,
                         const real *weights, int n) {
    for (int start = 0; start < n; start += SUM_LANES) {
        EACH_VECTOR (part, SUM_LANES, LANES) {
            int i = start + part;
            if (i >= n) break;
            vec weight = k.decays ? load_real(weights + i, n - i) : splat(0);
            vec x = condition(k, load_real(g + i, n - i), weight);
            row->part[part / LANES] += x * x;
            store_real(columns + i, load_real(columns + i, n - i) + x * x, n - i);
        }
    }
}

INLINE void add_tile_to_lines(const fastopt_param *p, conditioning k, real *columns, lane_sums *row,
                              int64_t at, int n) {
    tile g, w;
    const real *weights =
        k.decays ? read_weights(&w, p, p->weight_dtype, p->low_bits, at, n) : NULL;
    add_to_lines(columns, row, k, read_floats(&g, p->grad, p->grad_dtype, at, n), weights, n);
}

INLINE void sum_bands_of(const slice *s, conditioning k) {
    const fastopt_param *p = s->param;
    int64_t width = p->matrix_columns, bands = bands_of_matrix(p);
    real *row_sums = row_scratch(p), *columns = band_scratch(p) + s->begin * width;
    for (int64_t band = s->begin; band < s->end; band++, columns += width) {
        int64_t first = band % bands * BAND_ROWS, row = band / bands * p->matrix_rows + first;
        memset(columns, 0, (size_t)width * sizeof *columns);
        for (int64_t end = row + smaller(BAND_ROWS, p->matrix_rows - first); row < end; row++) {
            lane_sums sums = {0};
            int64_t j = 0;
            for (; j + TILE <= width; j += TILE)
                add_tile_to_lines(p, k, columns + j, &sums, row * width + j, TILE);
            if (j < width)
                add_tile_to_lines(p, k, columns + j, &sums, row * width + j, (int)(width - j));
            row_sums[row] = total_of(sums);
        }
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

/* Moves row_var and col_var on, unless a sum shows a bad gradient. Each row's sum makes way for its
 * factor: its row_var over the mean of col_var. That mean equals row_var's, and a shard has it all.
 */
static void advance_factors_by(const fastopt_param *p, factoring f, double limit) {
    int64_t height = p->matrix_rows, width = p->matrix_columns;
    totals *total = totals_of(p);
    real *rows = row_scratch(p), *row_var = p->row_var, *col_var = p->col_var;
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
        double inverse_mean = 1 / fmax(sum / (double)width, f.least_mean);
        for (int64_t i = matrix * height; i < (matrix + 1) * height; i++) {
            row_var[i] = (real)(f.beta * row_var[i] + per_row * rows[i]);
            rows[i] = (real)(row_var[i] * inverse_mean);
        }
    }
}

/* Walks a parameter's elements in order, for their estimates. */
typedef struct {
    const real *row_factor, *col_var; /* of the present row, and of its matrix */
    int64_t column, rows_left;
} estimator;

INLINE estimator estimator_at(const fastopt_param *p, int64_t at) {
    int64_t row = at / p->matrix_columns, matrix = row / p->matrix_rows;
    return (estimator){row_scratch(p) + row, (real *)p->col_var + matrix * p->matrix_columns,
                       at % p->matrix_columns, (matrix + 1) * p->matrix_rows - row};
}

/* The next n estimates. `out` has room for a vector more. */
INLINE const real *next_estimates(estimator *walk, const fastopt_param *p, real *out, int n) {
    for (int done = 0; done < n;) {
        int run = (int)smaller(n - done, p->matrix_columns - walk->column);
        const real *columns = walk->col_var + walk->column, row = *walk->row_factor;
        if (run == TILE) {
            EACH_VECTOR (i, TILE, LANES)
                store_real(out + done + i, row * load_real(columns + i, LANES), LANES);
        } else {
            for (int i = 0; i < run; i += LANES)
                store_real(out + done + i, row * load_real(columns + i, run - i), LANES);
        }
        done += run;
        if ((walk->column += run) < p->matrix_columns) continue;
        walk->column = 0, walk->row_factor++;
        if (--walk->rows_left == 0)
            walk->rows_left = p->matrix_rows, walk->col_var += p->matrix_columns;
    }
    return out;
}
