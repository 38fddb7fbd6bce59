/* Outer products: their panels, and their norm. */
#include "sources.h"
#include "sums.h"

/* A panel has enough rows to repay reading all of `grad`, which a library also packs each time. */
enum { OWN_ROWS = 8, LIBRARY_ROWS = 256, SMALLEST_PANEL = 4096, LARGEST_PANEL = 1 << 20 };

/* Before a panel and after it, for whole strips, and for rows that start or end within a block. */
enum { MARGIN = FASTOPT_BLOCK + WIDEST_STRIP };

static size_t real_size(const fastopt_param *p) { return p->grad_dtype == FASTOPT_FLOAT64 ? 8 : 4; }

static fastopt_multiply library_for(const fastopt_param *p, const fastopt_options *o) {
    bool is_wide = dtype_size(p->grad_dtype) > 2;
    return p->row_count >= FASTOPT_LARGE_BATCH && is_wide ? o->multiply : NULL;
}

static int64_t panel_of(const fastopt_param *p, const fastopt_options *o) {
    int64_t wanted = library_for(p, o) ? LIBRARY_ROWS : smaller(p->row_count / 4, PACKED_ROWS);
    int64_t rows = smaller(wanted, height_of(p) / 8) & -OWN_ROWS;
    rows = larger(rows, larger(OWN_ROWS, SMALLEST_PANEL / p->row_width & -OWN_ROWS));
    return smaller(smaller(rows, height_of(p)) * p->row_width, LARGEST_PANEL);
}

/* A pass that takes a whole row at once, or a band of them, may need more than the usual panel. */
static size_t panel_bytes_of(const fastopt_param *p, const fastopt_options *o) {
    int64_t most = larger(panel_of(p, o), p->row_width);
    if (is_matrix(p)) most = larger(most, smaller(p->matrix_rows, BAND_ROWS) * p->matrix_columns);
    return whole_lines((size_t)(most + 2 * MARGIN) * real_size(p));
}

static size_t scratch_bytes_of(const fastopt_param *p, fastopt_multiply library) {
    return library ? 0 : (size_t)p->row_count * PACKED_ROWS * real_size(p);
}

/* The Gram matrices take one thread and float64, so they must save much arithmetic to be faster. */
static bool gram_is_faster(const fastopt_param *p) {
    return p->row_count <= p->size / (8 * (height_of(p) + p->row_width));
}

source_bytes fastopt_product_bytes(const fastopt_param *p, const fastopt_options *o) {
    size_t batch = (size_t)p->row_count;
    size_t packed = batch * (size_t)(p->row_width + WIDEST_STRIP) * real_size(p);
    size_t grams = gram_is_faster(p) ? batch * (2 * batch + FASTOPT_BLOCK) * sizeof(double) : 0;
    return (source_bytes){library_for(p, o) ? 0 : packed, grams,
                          scratch_bytes_of(p, library_for(p, o)) + panel_bytes_of(p, o)};
}

/* With L and R the factors, the squared norm is the sum of (L L')[a][b] (R R')[a][b]. It is -1
 * where that sum has cancelled too far or left float64's range, or a product might overflow. */
static double squared_norm_by_gram(const fastopt_param *p, double *scratch) {
    int64_t batch = p->row_count;
    double *left = scratch + batch * FASTOPT_BLOCK, *right = left + batch * batch;
    const kernel_set *kernels = fastopt_kernels(FASTOPT_FLOAT64);
    kernels->sum_gram(p->left, p->grad_dtype, batch, height_of(p), left, scratch);
    kernels->sum_gram(p->grad, p->grad_dtype, batch, p->row_width, right, scratch);
    double diagonal = 0, below = 0;
    for (int64_t a = 0; a < batch; a++, left += batch, right += batch) {
        if (!(left[a] < 0x1p200 && right[a] < 0x1p200)) return -1;
        for (int64_t b = 0; b < a; b++) below += left[b] * right[b];
        diagonal += left[a] * right[a];
    }
    double total = diagonal + 2 * below, least_share = real_size(p) == 8 ? 0x1p-10 : 0x1p-24;
    bool in_range = total > 0x1p-600 && diagonal < 0x1p200;
    return in_range && total > least_share * diagonal ? total : -1;
}

outer_product fastopt_open_product(const fastopt_param *p, const fastopt_options *o, bool measures,
                                   void *own, void *shared, size_t per_thread) {
    outer_product product = {
        .multiply = library_for(p, o),
        .kernels = fastopt_kernels(p->grad_dtype),
        .packed = own,
        .panel = panel_of(p, o),
        .panels = shared,
        .panel_bytes = per_thread,
        .squared_norm = measures && gram_is_faster(p) ? squared_norm_by_gram(p, shared) : -1,
    };
    if (!product.multiply) product.kernels->pack_right(p, own);
    return product;
}

/* A row of which less than a block is missing is multiplied whole, together with the next ones. */
static int64_t start_of(const fastopt_param *p, int64_t begin) {
    return begin % p->row_width < FASTOPT_BLOCK ? begin - begin % p->row_width : begin;
}

int64_t fastopt_panel_end(const fastopt_param *p, const outer_product *product, int64_t begin) {
    int64_t end = start_of(p, begin) + product->panel;
    if (end - end % p->row_width > begin) end -= end % p->row_width;
    return divide_up(larger(end, begin + 1), FASTOPT_BLOCK) * FASTOPT_BLOCK;
}

static void multiply(const fastopt_param *p, const outer_product *product, char *scratch,
                     rectangle part) {
    if (!product->multiply) {
        product->kernels->multiply(p, product->packed, scratch, part);
        return;
    }
    product->multiply(&(fastopt_product){element_at(p->left, p->grad_dtype, part.row),
                                         element_at(p->grad, p->grad_dtype, part.column), part.out,
                                         part.rows, part.columns, p->row_count, height_of(p),
                                         p->row_width, p->grad_dtype});
}

void *fastopt_fill_panel(const fastopt_param *p, const outer_product *product, int thread,
                         int64_t begin, int64_t end) {
    int64_t width = p->row_width, size = (int64_t)real_size(p);
    char *scratch = product->panels + (size_t)thread * product->panel_bytes;
    char *panel = scratch + scratch_bytes_of(p, product->multiply) + MARGIN * size;
    /* Part of a row, then whole rows, then part of a row. Each overwrites what the last spilt. */
    for (int64_t at = start_of(p, begin); at < end;) {
        int64_t column = at % width, columns = smaller(width - column, end - at);
        int64_t rows = columns == width ? (end - at) / width : 1;
        multiply(p, product, scratch,
                 (rectangle){at / width, rows, column, columns, panel + (at - begin) * size});
        at += rows * columns;
    }
    return (void *)((uintptr_t)panel - (uintptr_t)(begin * size));
}
