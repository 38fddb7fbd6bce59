/* The arithmetic of outer products. Each element sums its samples in order, so it has the same
 * bits on every instruction set and in every rectangle. */
#pragma once

#include "runs.h"

/* A block of this many rows and columns stays in registers. */
enum { BLOCK_ROWS = VECTOR_BYTES == 64 ? 8 : 4, STRIP = 2 * LANES };

/* sum + left * right. It is fused only in float32, where processors that lack the instruction can
 * imitate it. */
INLINE vec add_product(vec sum, real left, vec right) {
    return BY_REAL(fused_multiply_add(splat(left), right, sum), sum + left * right);
}

/* Packed, `grad` comes in strips of columns, each with its samples one after another, and zeros
 * past the last column. */
static void pack_right(const fastopt_param *p, void *packed) {
    int64_t batch = p->row_count, width = p->row_width;
    real *strip = packed;
    for (int64_t column = 0; column < width; column += STRIP) {
        int n = (int)smaller(STRIP, width - column);
        for (int64_t b = 0; b < batch; b++, strip += STRIP) {
            tile t;
            const real *x = read_floats(&t, p->grad, p->grad_dtype, b * width + column, n);
            store_real(strip, load_real(x, n), LANES);
            store_real(strip + LANES, n > LANES ? load_real(x + LANES, n - LANES) : splat(0),
                       LANES);
        }
    }
}

/* Packed, `left` comes in blocks of rows, each with its samples one after another. Each thread
 * packs its own rows, since a narrow matrix's left factor may be larger than its weights. */
INLINE void pack_left(const fastopt_param *p, real *packed, int64_t row, int rows) {
    int64_t batch = p->row_count, height = height_of(p);
    for (int64_t b = 0; b < batch; b++, packed += BLOCK_ROWS) {
        tile t;
        const real *x = read_floats(&t, p->left, p->grad_dtype, b * height + row, rows);
        int i = 0;
        for (; i + BLOCK_ROWS <= rows; i += BLOCK_ROWS)
            memcpy(packed + i * batch, x + i, BLOCK_ROWS * sizeof *x);
        for (int j = 0; i + j < rows; j++) packed[i * batch + j] = x[i + j];
    }
}

INLINE void multiply_block(real *out, int64_t width, const real *left, const real *strip,
                           int64_t batch, int rows) {
    enum { SAMPLES_AHEAD = 16 };
    vec sums[BLOCK_ROWS][2];
    EACH_VECTOR (i, rows, 1) sums[i][0] = sums[i][1] = splat(0);
    for (int64_t b = 0; b < batch; b++, strip += STRIP, left += BLOCK_ROWS) {
        prefetch_elements(strip, WIDE, SAMPLES_AHEAD * STRIP, STRIP);
        vec low = load_real(strip, LANES), high = load_real(strip + LANES, LANES);
        EACH_VECTOR (i, rows, 1) {
            sums[i][0] = add_product(sums[i][0], left[i], low);
            sums[i][1] = add_product(sums[i][1], left[i], high);
        }
    }
    EACH_VECTOR (i, rows, 1) {
        store_real(out + i * width, sums[i][0], LANES);
        store_real(out + i * width + LANES, sums[i][1], LANES);
    }
}

/* The last strip may spill into the start of the next row, so it goes first. */
static void multiply_rectangle(const fastopt_param *p, const void *right, void *scratch,
                               rectangle part) {
    int64_t batch = p->row_count, width = p->row_width;
    int64_t first = part.column & -STRIP, last = (part.column + part.columns - 1) & -STRIP;
    real *left = scratch;
    for (int64_t row = 0; row < part.rows; row += PACKED_ROWS) {
        int rows = (int)smaller(PACKED_ROWS, part.rows - row);
        pack_left(p, left, part.row + row, rows);
        for (int64_t turn = first - STRIP; turn < last; turn += STRIP) {
            int64_t column = turn < first ? last : turn, i = 0;
            const real *strip = (const real *)right + column * batch;
            real *out = (real *)part.out + row * width + (column - part.column);
            for (; i + BLOCK_ROWS <= rows; i += BLOCK_ROWS)
                multiply_block(out + i * width, width, left + i * batch, strip, batch, BLOCK_ROWS);
            for (const real *rest = left + i * batch; i < rows; i++)
                multiply_block(out + i * width, width, rest++, strip, batch, 1);
        }
    }
}

/* Fills the lower half of the factor times its transpose. `scratch` has a tile for each sample. */
static void sum_gram(const void *factor, int dtype, int64_t batch, int64_t length, void *gram,
                     void *scratch) {
    memset(gram, 0, (size_t)(batch * batch) * sizeof(real));
    for (int64_t at = 0; at < length; at += TILE) {
        int n = (int)smaller(TILE, length - at);
        for (int64_t a = 0; a < batch; a++) {
            tile t;
            real *x = (real *)scratch + a * TILE;
            memcpy(x, read_floats(&t, factor, dtype, a * length + at, n), (size_t)n * sizeof *x);
            memset(x + n, 0, (size_t)(TILE - n) * sizeof *x);
            for (int64_t b = 0; b <= a; b++) {
                const real *y = (real *)scratch + b * TILE;
                lane_sums sums = {0};
                EACH_VECTOR (start, TILE, SUM_LANES)
                    EACH_VECTOR (i, SUM_LANES, LANES)
                        sums.part[i / LANES] +=
                            load_real(x + start + i, LANES) * load_real(y + start + i, LANES);
                ((real *)gram)[a * batch + b] += total_of(sums);
            }
        }
    }
}
