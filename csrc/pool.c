/* A small fork-aware thread pool. The caller works too, and never waits for a worker to wake: it
 * takes back whatever has not been started. */
#define _POSIX_C_SOURCE 200809L
#include <stdatomic.h>
#include <stdlib.h>

#include "internal.h"
#include "system.h"

/* Long enough to bridge back-to-back passes, short enough not to hold a core against the host. */
enum { SPIN_MICROSECONDS = 200 };

/* The caller moves IDLE to OFFERED or STOP, and OFFERED back to IDLE. The worker moves OFFERED to
 * TAKEN, and TAKEN to IDLE. */
enum { IDLE, OFFERED, TAKEN, STOP };

typedef struct {
    _Alignas(64) atomic_int state;
    atomic_bool asleep;
    int32_t index;
    fastopt_work work; /* valid while OFFERED or TAKEN */
    void *job;
    thread thread;
} worker;

struct fastopt_pool {
    /* The process that is using the pool, or 0. A forked child ignores its parent's entry. */
    _Atomic int64_t user;
    int64_t owner; /* the process whose threads these are */
    int32_t started;
    void *block; /* the allocation that holds this */
    worker workers[FASTOPT_MAX_THREADS - 1];
};

/* Returns whether the state changed before the spin ran out. */
static bool spin_while(worker *w, int state) {
    int64_t deadline = 0;
    for (unsigned spins = 1; atomic_load(&w->state) == state; spins++) {
#if defined(__x86_64__)
        __builtin_ia32_pause();
#else
        __asm__ volatile("yield");
#endif
        if (spins % 64) continue;
        int64_t now = microseconds();
        if (!deadline) deadline = now + SPIN_MICROSECONDS;
        if (now > deadline) return false;
    }
    return true;
}

static bool move(worker *w, int from, int to) {
    return atomic_compare_exchange_strong(&w->state, &from, to);
}

static THREAD_FUNCTION(serve, argument) {
    worker *w = argument;
    while (atomic_load(&w->state) != STOP) {
        if (move(w, OFFERED, TAKEN)) {
            w->work(w->job, w->index);
            atomic_store(&w->state, IDLE);
        }
        if (spin_while(w, IDLE)) continue;
        lock(&w->thread);
        atomic_store(&w->asleep, true);
        /* Once woken it spins again, even if the offer is gone: the next one may be close. */
        if (atomic_load(&w->state) == IDLE) doze(&w->thread);
        atomic_store(&w->asleep, false);
        unlock(&w->thread);
    }
    return 0;
}

static void post(worker *w, int state) {
    atomic_store(&w->state, state);
    if (!atomic_load(&w->asleep)) return;
    lock(&w->thread);
    unlock(&w->thread); /* so the worker is now waiting, or has seen the state */
    wake(&w->thread);
}

/* Starts as many as the system allows. */
static void start_workers(fastopt_pool *pool, int32_t wanted) {
    for (; pool->started < wanted; pool->started++) {
        worker *w = &pool->workers[pool->started];
        *w = (worker){.index = pool->started + 1};
        if (!start_thread(&w->thread, serve, w)) break;
    }
}

void fastopt_pool_run(void *context, fastopt_work work, void *job, int32_t count) {
    fastopt_pool *pool = context;
    int64_t process = process_id();
    bool acquired = pool && count > 1 && atomic_exchange(&pool->user, process) != process;
    int32_t helpers = 0;
    if (acquired) {
        if (pool->owner != process) pool->owner = process, pool->started = 0;
        int32_t wanted = (int32_t)smaller(count, FASTOPT_MAX_THREADS) - 1;
        if (pool->started < wanted) start_workers(pool, wanted);
        helpers = (int32_t)smaller(wanted, pool->started);
    }
    for (int32_t i = 0; i < helpers; i++) {
        pool->workers[i].work = work;
        pool->workers[i].job = job;
        post(&pool->workers[i], OFFERED);
    }
    for (int32_t index = 0; index < count; index++)
        if (index == 0 || index > helpers || move(&pool->workers[index - 1], OFFERED, IDLE))
            work(job, index);
    for (int32_t i = 0; i < helpers; i++)
        while (!spin_while(&pool->workers[i], TAKEN)) yield_core();
    if (acquired) atomic_store(&pool->user, 0);
}

/* Aligned by hand, because Windows has no aligned_alloc. */
fastopt_pool *fastopt_pool_create(void) {
    char *block = malloc(sizeof(fastopt_pool) + _Alignof(fastopt_pool));
    if (!block) return NULL;
    fastopt_pool *pool = (void *)(block + -(uintptr_t)block % _Alignof(fastopt_pool));
    atomic_init(&pool->user, 0);
    pool->owner = 0;
    pool->started = 0;
    pool->block = block;
    return pool;
}

void fastopt_pool_destroy(fastopt_pool *pool) {
    if (!pool) return;
    for (int32_t i = 0; pool->owner == process_id() && i < pool->started; i++) {
        post(&pool->workers[i], STOP);
        join_thread(&pool->workers[i].thread);
    }
    free(pool->block);
}
