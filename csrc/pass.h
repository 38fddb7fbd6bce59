/* A pass visits every gradient once, cut into tasks that threads share. */
#pragma once

#include <stdatomic.h>

#include "sources.h"

enum { MAX_TASKS = 256 };

typedef struct {
    const fastopt_param *params;
    int64_t count;
    const gradient_source *sources; /* by parameter; NULL if all gradients are dense */
    const fastopt_options *options;
    int reductions; /* those of all the parameters' rules */
} call;

/* What a pass is for, which decides the parameters that it visits and where it cuts them. */
enum pass_kind { NORM_PASS, BANDS_PASS, CHUNKS_PASS, UPDATE_PASS };

/* `cache` belongs to the thread, and a task's slices come in order. */
typedef void (*slice_visitor)(void *context, int task, const slice *slice,
                              preparation_cache *cache);

/* Tasks depend on the parameters' sizes alone, so sums taken per task are the same for any number
 * of threads. Expects the kernels' float mode. */
void fastopt_run_pass(const call *call, enum pass_kind kind, float_mode host, slice_visitor visit,
                      void *context);
