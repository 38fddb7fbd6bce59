/* The memory floor: reads and writes the arrays of a float32 step, with next to no arithmetic. */
#include "fastopt.h"

typedef struct {
    float *weights, *grad, *state[3];
    int64_t size;
    int32_t states, threads;
} arrays;

static inline void touch(float *restrict w, const float *restrict g, float *restrict a,
                         float *restrict b, float *restrict c, int64_t n, int states) {
    for (int64_t i = 0; i < n; i++) {
        w[i] += g[i];
        if (states > 0) a[i] += g[i];
        if (states > 1) b[i] += g[i];
        if (states > 2) c[i] += g[i];
    }
}

static void share(void *job, int32_t index) {
    const arrays *x = job;
    int64_t at = x->size * index / x->threads, n = x->size * (index + 1) / x->threads - at;
    for (int states = 0; states <= 3; states++)
        if (states == x->states)
            touch(x->weights + at, x->grad + at, x->state[0] + at, x->state[1] + at,
                  x->state[2] + at, n, states);
}

void floor_step(arrays *x) {
    static fastopt_pool *pool;
    if (!pool) pool = fastopt_pool_create();
    if (x->threads == 1) return share(x, 0);
    fastopt_pool_run(pool, share, x, x->threads);
}
