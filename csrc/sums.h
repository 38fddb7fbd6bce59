/* Where things lie in a parameter's `sums`. fastopt/backends/sums.py has the same layout.
 *
 * A tensor is summed in chunks, and a matrix's columns in bands of rows. Each has its own place,
 * so the totals depend neither on the threads nor on the other tensors of a call. */
#pragma once

#include "internal.h"

enum { SUM_CHUNK = 8192, BAND_ROWS = 64 };

typedef struct {
    double size, squares[2]; /* of the whole tensor */
    double rows;             /* that `columns` cover; NaN once they have shown a bad gradient */
    double columns[];        /* each column's sum of g^2, matrix by matrix */
} totals;

INLINE totals *totals_of(const fastopt_param *p) { return (totals *)p->sums; }
INLINE int64_t bands_of_matrix(const fastopt_param *p) {
    return divide_up(p->matrix_rows, BAND_ROWS);
}

/* Where the scratch arrays start, in doubles. */
typedef struct {
    int64_t chunks; /* two sums of squares for each chunk */
    int64_t rows;   /* wide: each row's sum of g^2, and later its factor of the estimate */
    int64_t bands;  /* wide: each band's column sums, and later each column's factor */
    int64_t end;
} scratch_layout;

INLINE scratch_layout scratch_of(const fastopt_param *p) {
    scratch_layout at;
    at.chunks = (int64_t)(sizeof(totals) / sizeof(double)) + p->matrices * p->matrix_columns;
    at.rows = at.chunks + 2 * divide_up(p->size, SUM_CHUNK);
    at.bands = at.rows + p->matrices * p->matrix_rows;
    at.end = at.bands + p->matrices * bands_of_matrix(p) * p->matrix_columns;
    return at;
}
