/* A pass visits every gradient once, cut into tasks that threads share. */
#pragma once

#include <stdatomic.h>

#include "internal.h"

enum { MAX_TASKS = 256 };

typedef struct {
    const fastopt_param *params;
    int64_t count;
    const distinct_rows *rows; /* by parameter; NULL if none is sparse */
    const fastopt_options *options;
} call;

/* `cache` belongs to the thread, and a task's spans come in order. */
typedef void (*span_visitor)(void *context, int task, const span *span, preparation_cache *cache);

/* Tasks depend on the parameters' sizes alone, so sums taken per task are the same for any number
 * of threads. `by_rule` cuts row-wise parameters between rows. Expects the kernels' float mode. */
void fastopt_run_pass(const call *call, bool by_rule, uint64_t host_float_mode, span_visitor visit,
                      void *context);
