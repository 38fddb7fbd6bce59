#include "sources.h"

#include <stdlib.h>

static bool needs_source(const fastopt_param *p) {
    return has_gradient(p) && (p->sparse || p->left);
}

static source_bytes bytes_of(const fastopt_param *p, const fastopt_options *options) {
    source_bytes bytes = p->sparse ? fastopt_rows_bytes(p) : fastopt_product_bytes(p, options);
    return (source_bytes){whole_lines(bytes.own), whole_lines(bytes.opening), bytes.per_thread};
}

fastopt_status fastopt_open_sources(const fastopt_param *params, int64_t count,
                                    const fastopt_options *options, bool measures,
                                    gradient_source **sources) {
    source_bytes total = {0};
    bool any = false;
    for (int64_t i = 0; i < count; i++) {
        const fastopt_param *p = &params[i];
        if (!needs_source(p)) continue;
        source_bytes bytes = bytes_of(p, options);
        any = true, total.own += bytes.own;
        if (bytes.opening > total.opening) total.opening = bytes.opening;
        if (bytes.per_thread > total.per_thread) total.per_thread = bytes.per_thread;
        if (total.own > SIZE_MAX / 4) return FASTOPT_OUT_OF_MEMORY;
    }
    *sources = NULL;
    if (!any) return FASTOPT_OK;

    int64_t threads = options->parallel_for ? smaller(options->threads, FASTOPT_MAX_THREADS) : 1;
    size_t shared_bytes = (size_t)larger(threads, 1) * total.per_thread;
    if (total.opening > shared_bytes) shared_bytes = total.opening;
    gradient_source *found = malloc((size_t)count * sizeof *found + 64 + shared_bytes + total.own);
    if (!found) return FASTOPT_OUT_OF_MEMORY;
    char *shared = (char *)(found + count);
    shared += -(uintptr_t)shared & 63;
    char *own = shared + shared_bytes;
    for (int64_t i = 0; i < count; i++) {
        const fastopt_param *p = &params[i];
        if (!needs_source(p)) continue;
        if (p->sparse)
            found[i].rows = fastopt_find_rows(p, own, shared);
        else
            found[i].product =
                fastopt_open_product(p, options, measures, own, shared, total.per_thread);
        own += bytes_of(p, options).own;
    }
    *sources = found;
    return FASTOPT_OK;
}
