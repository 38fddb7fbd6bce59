#include "openmp.h"

typedef struct {
    const openmp_runtime *runtime;
    fastopt_work work;
    void *job;
    int32_t count;
} region;

static void run_share(void *data) {
    const region *r = data;
    int32_t team = r->runtime->num_threads();
    for (int32_t i = r->runtime->thread_num(); i < r->count; i += team) r->work(r->job, i);
}

void openmp_parallel_for(void *runtime, fastopt_work work, void *job, int32_t count) {
    region r = {runtime, work, job, count};
    /* The whole team: asking for fewer makes libgomp end the others, and start them again later. */
    r.runtime->parallel(run_share, &r, 0, 0);
}
