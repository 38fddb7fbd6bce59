/* Runs a step on the threads of an OpenMP runtime that the host has loaded, without linking one. */
#include "../fastopt.h"

/* BEGIN DECLARATIONS */

/* The runtime's GOMP_parallel, omp_get_thread_num and omp_get_num_threads. */
typedef struct {
    void (*parallel)(void (*body)(void *), void *data, unsigned threads, unsigned flags);
    int (*thread_num)(void);
    int (*num_threads)(void);
} openmp_runtime;

/* A fastopt_parallel_for whose context is an openmp_runtime. */
void openmp_parallel_for(void *runtime, fastopt_work work, void *job, int32_t count);

/* END DECLARATIONS */
