#include "sources.h"

#include <stdatomic.h>
#include <stdlib.h>

enum { THREAD_ROWS = 2048 }; /* the fewest whose listing is worth waking a thread for */

static bool needs_source(const fastopt_param *p) {
    return has_gradient(p) && (p->sparse || p->left);
}

static source_bytes bytes_of(const fastopt_param *p, const fastopt_options *options) {
    source_bytes bytes = p->sparse ? fastopt_rows_bytes(p) : fastopt_product_bytes(p, options);
    return (source_bytes){whole_lines(bytes.own), whole_lines(bytes.opening), bytes.per_thread};
}

typedef struct {
    const fastopt_param *params;
    int64_t count;
    gradient_source *sources; /* `rows.first` is each one's own memory */
    char *scratch;
    size_t scratch_bytes; /* for each thread */
    _Atomic int64_t next;
} listing;

/* Each sparse gradient is listed whole, by one thread. */
static void list_rows(void *context, int32_t thread) {
    listing *job = context;
    for (int64_t i;
         (i = atomic_fetch_add_explicit(&job->next, 1, memory_order_relaxed)) < job->count;) {
        if (!has_gradient(&job->params[i]) || !job->params[i].sparse) continue;
        distinct_rows *rows = &job->sources[i].rows;
        *rows = fastopt_find_rows(&job->params[i], rows->first,
                                  job->scratch + (size_t)thread * job->scratch_bytes);
    }
}

fastopt_status fastopt_open_sources(const fastopt_param *params, int64_t count,
                                    const fastopt_options *options, float_mode host, bool measures,
                                    gradient_source **sources) {
    source_bytes total = {0};
    bool any = false;
    int64_t lists = 0, rows = 0;
    for (int64_t i = 0; i < count; i++) {
        const fastopt_param *p = &params[i];
        if (!needs_source(p)) continue;
        source_bytes bytes = bytes_of(p, options);
        any = true, total.own += bytes.own;
        if (p->sparse) lists++, rows += p->mask ? height_of(p) : p->row_count;
        if (bytes.opening > total.opening) total.opening = bytes.opening;
        if (bytes.per_thread > total.per_thread) total.per_thread = bytes.per_thread;
        if (total.own > SIZE_MAX / 4) return FASTOPT_OUT_OF_MEMORY;
    }
    *sources = NULL;
    if (!any) return FASTOPT_OK;

    int64_t threads = options->parallel_for ? smaller(options->threads, FASTOPT_MAX_THREADS) : 1;
    size_t shared_bytes = (size_t)larger(threads, 1) * total.per_thread;
    int listers = (int)larger(smaller(smaller(threads, lists), rows / THREAD_ROWS), 1);
    if ((size_t)listers * total.opening > shared_bytes)
        shared_bytes = (size_t)listers * total.opening;
    gradient_source *found = malloc((size_t)count * sizeof *found + 64 + shared_bytes + total.own);
    if (!found) return FASTOPT_OUT_OF_MEMORY;
    char *shared = (char *)(found + count);
    shared += -(uintptr_t)shared & 63;
    char *own = shared + shared_bytes;
    for (int64_t i = 0; i < count; i++) {
        const fastopt_param *p = &params[i];
        if (!needs_source(p)) continue;
        if (p->sparse)
            found[i].rows.first = (int32_t *)own; /* where list_rows is to put its lists */
        else
            found[i].product =
                fastopt_open_product(p, options, measures, own, shared, total.per_thread);
        own += bytes_of(p, options).own;
    }
    listing job = {params, count, found, shared, total.opening, 0};
    if (listers > 1)
        run_on_threads(options, host, list_rows, &job, listers);
    else if (lists)
        list_rows(&job, 0);
    *sources = found;
    return FASTOPT_OK;
}
