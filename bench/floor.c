/* The memory floor: reads and writes the arrays of a float32 pass, with next to no arithmetic. */
#include "fastopt.h"

typedef struct {
    uint32_t *read[3], *written[4];
    int64_t size;
    int32_t reads, writes, threads;
} arrays;

static volatile uint32_t sink; /* so that a pass which writes nothing still reads */

static inline __attribute__((always_inline)) void touch(arrays x, int64_t at, int64_t end,
                                                        int reads, int writes) {
    uint32_t total = 0;
#pragma GCC ivdep
    for (int64_t i = at; i < end; i++) {
        /* All loads come first: one that follows a store to the same place in a page must wait. */
        uint32_t sum = 0, old[4];
        for (int a = 0; a < reads; a++) sum += x.read[a][i];
        for (int a = 0; a < writes; a++) old[a] = x.written[a][i];
        for (int a = 0; a < writes; a++) x.written[a][i] = old[a] + sum;
        if (!writes) total += sum;
    }
    sink = total;
}

static void share(void *job, int32_t index) {
    const arrays *x = job;
    int64_t at = x->size * index / x->threads, end = x->size * (index + 1) / x->threads;
#pragma GCC unroll 16
    for (int form = 0; form < 15; form++)
        if (x->reads == 1 + form / 5 && x->writes == form % 5)
            touch(*x, at, end, 1 + form / 5, form % 5);
}

void floor_pass(arrays *x) {
    static fastopt_pool *pool;
    if (!pool) pool = fastopt_pool_create();
    if (x->threads == 1) return share(x, 0);
    fastopt_pool_run(pool, share, x, x->threads);
}
