/* A small fork-aware thread pool. The caller works too, and never waits for a worker to wake: it
 * takes back whatever has not been started. */
#define _POSIX_C_SOURCE 200809L
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <time.h>
#include <unistd.h>

#include "internal.h"

/* Long enough to bridge back-to-back passes, short enough not to hold a core against the host. */
enum { SPIN_NANOSECONDS = 200000 };

/* The caller moves IDLE to OFFERED or STOP, and OFFERED back to IDLE. The worker moves OFFERED to
 * TAKEN, and TAKEN to IDLE. */
enum { IDLE, OFFERED, TAKEN, STOP };

typedef struct {
    _Alignas(64) atomic_int state;
    atomic_bool asleep;
    int32_t index;
    fastopt_work work; /* valid while OFFERED or TAKEN */
    void *job;
    pthread_t thread;
    pthread_mutex_t lock;
    pthread_cond_t wake;
} worker;

struct fastopt_pool {
    /* The process that is using the pool, or 0. A forked child ignores its parent's entry. */
    _Atomic pid_t user;
    pid_t owner; /* the process whose threads these are */
    int32_t started;
    worker workers[FASTOPT_MAX_THREADS - 1];
};

static int64_t nanoseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * (int64_t)1000000000 + now.tv_nsec;
}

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
        int64_t now = nanoseconds();
        if (!deadline) deadline = now + SPIN_NANOSECONDS;
        if (now > deadline) return false;
    }
    return true;
}

static bool move(worker *w, int from, int to) {
    return atomic_compare_exchange_strong(&w->state, &from, to);
}

static void *serve(void *argument) {
    worker *w = argument;
    while (atomic_load(&w->state) != STOP) {
        if (move(w, OFFERED, TAKEN)) {
            w->work(w->job, w->index);
            atomic_store(&w->state, IDLE);
        }
        if (spin_while(w, IDLE)) continue;
        pthread_mutex_lock(&w->lock);
        atomic_store(&w->asleep, true);
        /* Once woken it spins again, even if the offer is gone: the next one may be close. */
        if (atomic_load(&w->state) == IDLE) pthread_cond_wait(&w->wake, &w->lock);
        atomic_store(&w->asleep, false);
        pthread_mutex_unlock(&w->lock);
    }
    return NULL;
}

static void post(worker *w, int state) {
    atomic_store(&w->state, state);
    if (!atomic_load(&w->asleep)) return;
    pthread_mutex_lock(&w->lock);
    pthread_mutex_unlock(&w->lock); /* so the worker is now waiting, or has seen the state */
    pthread_cond_signal(&w->wake);
}

/* Starts as many as the system allows. Workers leave signals to the host's threads, except their
 * own memory faults: blocking those would end the process without running the host's handler. */
static void start_workers(fastopt_pool *pool, int32_t wanted) {
    sigset_t blocked, host;
    sigfillset(&blocked);
    sigdelset(&blocked, SIGSEGV);
    sigdelset(&blocked, SIGBUS);
    pthread_sigmask(SIG_SETMASK, &blocked, &host);
    for (; pool->started < wanted; pool->started++) {
        worker *w = &pool->workers[pool->started];
        *w = (worker){.index = pool->started + 1,
                      .lock = PTHREAD_MUTEX_INITIALIZER,
                      .wake = PTHREAD_COND_INITIALIZER};
        if (pthread_create(&w->thread, NULL, serve, w)) break;
    }
    pthread_sigmask(SIG_SETMASK, &host, NULL);
}

void fastopt_pool_run(void *context, fastopt_work work, void *job, int32_t count) {
    fastopt_pool *pool = context;
    pid_t process = getpid();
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
        while (!spin_while(&pool->workers[i], TAKEN)) sched_yield();
    if (acquired) atomic_store(&pool->user, 0);
}

fastopt_pool *fastopt_pool_create(void) {
    fastopt_pool *pool = aligned_alloc(_Alignof(fastopt_pool), sizeof *pool);
    if (!pool) return NULL;
    atomic_init(&pool->user, 0);
    pool->owner = 0;
    pool->started = 0;
    return pool;
}

void fastopt_pool_destroy(fastopt_pool *pool) {
    for (int32_t i = 0; pool && pool->owner == getpid() && i < pool->started; i++) {
        worker *w = &pool->workers[i];
        post(w, STOP);
        pthread_join(w->thread, NULL);
        pthread_cond_destroy(&w->wake);
        pthread_mutex_destroy(&w->lock);
    }
    free(pool);
}
