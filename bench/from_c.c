/* AdamW steps as a C program takes them, with the library's own state and pool. */
#include <stdlib.h>

#include "fastopt.h"

typedef struct {
    fastopt_rule rule;
    fastopt_options options;
    int64_t count;
    fastopt_param params[];
} model;

model *open_model(int64_t count, const int64_t *sizes, float **weights, float **grads,
                  int threads) {
    model *m = calloc(1, sizeof *m + (size_t)count * sizeof *m->params);
    m->rule = fastopt_default_rule(FASTOPT_ADAMW);
    m->options = (fastopt_options){.parallel_for = fastopt_pool_run,
                                   .parallel_context = fastopt_pool_create(),
                                   .threads = threads};
    for (; m->count < count; m->count++) {
        int64_t i = m->count;
        fastopt_param *p = &m->params[i];
        *p = (fastopt_param){
            .rule = &m->rule, .size = sizes[i], .weights = weights[i], .grad = grads[i], .id = i};
        size_t bytes;
        if (fastopt_state_size(p, NULL, &bytes) || fastopt_state_init(p, NULL, malloc(bytes)))
            abort();
    }
    return m;
}

/* Many in one call, so that the caller's own overhead does not count. */
void take_steps(model *m, int64_t steps) {
    while (steps--)
        if (fastopt_step(m->params, m->count, &m->options, NULL)) abort();
}

void close_model(model *m) {
    for (int64_t i = 0; i < m->count; i++) free(m->params[i].clock); /* the start of its block */
    fastopt_pool_destroy(m->options.parallel_context);
    free(m);
}
