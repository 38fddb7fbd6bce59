/* What a call works out about gradients that are not dense, before it writes anything. */
#pragma once

#include "float_mode.h"

/* An outer product is multiplied out a panel of a few rows at a time, which the passes then take
 * for a dense gradient. */
typedef struct {
    fastopt_multiply multiply; /* the host's; or NULL, and `kernels` read `packed` */
    const kernel_set *kernels;
    void *packed;
    int64_t panel;       /* elements, about */
    char *panels;        /* room for one for each thread, after that thread's scratch */
    size_t panel_bytes;  /* alike for all, since threads may be at different parameters */
    double squared_norm; /* below zero if the panels must be measured */
} outer_product;

typedef union {
    distinct_rows rows;
    outer_product product;
} gradient_source;

/* Bytes that a source needs for itself, and bytes that it takes turns on with the others: while
 * it is opened, and then for each thread. */
typedef struct {
    size_t own, opening, per_thread;
} source_bytes;

INLINE size_t whole_lines(size_t bytes) { return (bytes + 63) & ~(size_t)63; }
INLINE bool has_gradient(const fastopt_param *p) { return p->grad && p->size > 0; }

/* sources.c: one for each parameter, in one block to free(); or NULL when all are dense. */
fastopt_status fastopt_open_sources(const fastopt_param *params, int64_t count,
                                    const fastopt_options *options, float_mode host, bool measures,
                                    gradient_source **sources);

/* rows.c */
source_bytes fastopt_rows_bytes(const fastopt_param *p);
distinct_rows fastopt_find_rows(const fastopt_param *p, void *own, void *shared);

/* outer.c. A panel starts at `begin`, and ends near a row's end and at a multiple of FASTOPT_BLOCK.
 * fastopt_fill_panel returns where element 0 of the gradient would lie. */
source_bytes fastopt_product_bytes(const fastopt_param *p, const fastopt_options *options);
outer_product fastopt_open_product(const fastopt_param *p, const fastopt_options *options,
                                   bool measures, void *own, void *shared, size_t per_thread);
int64_t fastopt_panel_end(const fastopt_param *p, const outer_product *product, int64_t begin);
void *fastopt_fill_panel(const fastopt_param *p, const outer_product *product, int thread,
                         int64_t begin, int64_t end);
