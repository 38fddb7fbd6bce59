#define _POSIX_C_SOURCE 200809L
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <time.h>
#include <unistd.h>

#include "hooks.h"
#include "tensor.h"

enum { MOST = FASTOPT_MAX_THREADS + 40, PATIENCE_SECONDS = 120 };

static void count_visit(void *visits, int32_t index) { ((int *)visits)[index]++; }

static void run_each_index_once(fastopt_pool *pool, int32_t count) {
    int visits[MOST] = {0};
    fastopt_pool_run(pool, count_visit, visits, count);
    for (int i = 0; i < MOST; i++) CHECK(visits[i] == (i < count));
}

/* Returns only once two threads are inside it, so that the caller cannot take the work back. */
static void meet(void *arrived, int32_t index) {
    (void)index;
    ++*(atomic_int *)arrived;
    for (time_t start = time(NULL); *(atomic_int *)arrived < 2; sched_yield())
        CHECK(time(NULL) - start < PATIENCE_SECONDS);
}

static void run_on_two_threads(fastopt_pool *pool, fastopt_work work) {
    atomic_int arrived = 0;
    fastopt_pool_run(pool, work, &arrived, 2);
    CHECK(arrived == 2);
}

TEST(the_pool_runs_each_index_once) {
    fastopt_pool *pool = fastopt_pool_create();
    for (int i = 0; i < 2000; i++) run_each_index_once(pool, i % 7 - 1);
    run_each_index_once(pool, MOST);
    fastopt_pool_destroy(pool);
    run_each_index_once(NULL, 5);
    fastopt_pool_destroy(NULL);
}

TEST(the_pool_wakes_workers_that_are_falling_asleep) {
    fastopt_pool *pool = fastopt_pool_create();
    for (long pause = 0; pause < 200; pause++) {
        run_on_two_threads(pool, meet);
        nanosleep(&(struct timespec){.tv_nsec = pause * 500}, NULL);
    }
    fastopt_pool_destroy(pool);
}

TEST(the_pool_starts_threads_only_for_a_large_step) {
    int started = threads_started, held = allocations - frees;
    fastopt_pool *pool = fastopt_pool_create();
    fastopt_options options = {
        .parallel_for = fastopt_pool_run, .parallel_context = pool, .threads = 3};
    for (int64_t rows = 1; rows <= 1000; rows *= 1000) {
        fastopt_param p = make_param((recipe){FASTOPT_SGD, .rows = rows, .width = 1000});
        for (int i = 0; i < 2; i++) CHECK(fastopt_step(&p, 1, &options, NULL) == FASTOPT_OK);
        CHECK(threads_started - started == (rows == 1 ? 0 : 2));
    }
    fastopt_pool_destroy(pool);
    CHECK(allocations - frees == held);
}

TEST(the_pool_works_while_no_thread_can_start) {
    fastopt_pool *pool = fastopt_pool_create();
    thread_start_fails = true;
    run_each_index_once(pool, 4);
    thread_start_fails = false;
    run_on_two_threads(pool, meet);
    fastopt_pool_destroy(pool);
}

static void run_nested(void *pool, int32_t index) { run_each_index_once(pool, index + 2); }

TEST(the_pool_can_be_called_from_its_own_work) {
    fastopt_pool *pool = fastopt_pool_create();
    for (int i = 0; i < 100; i++) fastopt_pool_run(pool, run_nested, pool, 3);
    fastopt_pool_destroy(pool);
}

typedef struct {
    fastopt_param param;
    fastopt_pool *pool;
    pthread_t thread;
} trainer;

static trainer make_trainer(fastopt_pool *pool) {
    recipe r = {FASTOPT_NADAM, .rows = 70, .width = 1000};
    return (trainer){.param = make_param(r), .pool = pool};
}

static void *train(void *argument) {
    const trainer *t = argument;
    fastopt_options options = options_for(CLIP_NORM);
    options.parallel_for = fastopt_pool_run;
    options.parallel_context = t->pool;
    options.threads = 3;
    for (int i = 0; i < 10; i++) CHECK(fastopt_step(&t->param, 1, &options, NULL) == FASTOPT_OK);
    return NULL;
}

TEST(threads_may_share_a_pool_and_change_the_instruction_set) {
    fastopt_pool *pool = fastopt_pool_create();
    trainer alone = make_trainer(NULL), trainers[4];
    train(&alone);
    for (int i = 0; i < LENGTH(trainers); i++) trainers[i] = make_trainer(pool);
    for (int i = 0; i < LENGTH(trainers); i++)
        CHECK(pthread_create(&trainers[i].thread, NULL, train, &trainers[i]) == 0);
    for (int i = 0; i < 20; i++)
        ON_EVERY_ISA
            nanosleep(&(struct timespec){.tv_nsec = 50000}, NULL);
    for (int i = 0; i < LENGTH(trainers); i++) {
        pthread_join(trainers[i].thread, NULL);
        CHECK(hash_params(&trainers[i].param, 1) == hash_params(&alone.param, 1));
    }
    fastopt_pool_destroy(pool);
}

#if !defined(_WIN32) /* which has neither signal masks nor fork */
#include <sys/wait.h>

static void check_signal_mask(void *arrived, int32_t index) {
    meet(arrived, index);
    sigset_t blocked;
    pthread_sigmask(SIG_SETMASK, NULL, &blocked);
    CHECK(sigismember(&blocked, SIGINT) == (index != 0));
    CHECK(!sigismember(&blocked, SIGSEGV) && !sigismember(&blocked, SIGBUS));
}

TEST(the_pool_leaves_signals_to_the_host) {
    fastopt_pool *pool = fastopt_pool_create();
    run_on_two_threads(pool, check_signal_mask);
    fastopt_pool_destroy(pool);
}

static void use_in_child(fastopt_pool *pool, bool run) {
    pid_t child = fork();
    if (child == 0) {
        alarm(PATIENCE_SECONDS);
        if (run) run_on_two_threads(pool, meet);
        fastopt_pool_destroy(pool);
        _exit(0);
    }
    int status;
    CHECK(child > 0 && waitpid(child, &status, 0) == child && status == 0);
}

static void fork_from_work(void *pool, int32_t index) {
    if (index == 0) use_in_child(pool, true);
}

TEST(the_pool_survives_a_fork_even_during_a_call) {
    fastopt_pool *pool = fastopt_pool_create();
    run_on_two_threads(pool, meet);
    use_in_child(pool, false);
    use_in_child(pool, true);
    fastopt_pool_run(pool, fork_from_work, pool, 2);
    run_on_two_threads(pool, meet);
    fastopt_pool_destroy(pool);
}
#endif
