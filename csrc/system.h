/* All that the library asks of the operating system: threads, a way to sleep, and a clock. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#if defined(_WIN32)
#define WIN32_LEAN_AND_MEAN
#include <process.h>
#include <windows.h>

#define THREAD_FUNCTION(name, argument) unsigned __stdcall name(void *argument)

typedef struct {
    HANDLE handle;
    SRWLOCK lock;
    CONDITION_VARIABLE wake;
} thread;

static inline bool start_thread(thread *t, THREAD_FUNCTION((*body), argument), void *argument) {
    InitializeSRWLock(&t->lock);
    InitializeConditionVariable(&t->wake);
    t->handle = (HANDLE)_beginthreadex(NULL, 0, body, argument, 0, NULL);
    return t->handle != NULL;
}

static inline void join_thread(thread *t) {
    WaitForSingleObject(t->handle, INFINITE);
    CloseHandle(t->handle);
}

static inline void lock(thread *t) { AcquireSRWLockExclusive(&t->lock); }
static inline void unlock(thread *t) { ReleaseSRWLockExclusive(&t->lock); }
static inline void doze(thread *t) { SleepConditionVariableSRW(&t->wake, &t->lock, INFINITE, 0); }
static inline void wake(thread *t) { WakeConditionVariable(&t->wake); }
static inline void yield_core(void) { SwitchToThread(); }
static inline int64_t process_id(void) { return GetCurrentProcessId(); }

static inline int64_t microseconds(void) {
    LARGE_INTEGER ticks, per_second;
    QueryPerformanceCounter(&ticks);
    QueryPerformanceFrequency(&per_second);
    int64_t whole = ticks.QuadPart / per_second.QuadPart;
    return whole * 1000000 + ticks.QuadPart % per_second.QuadPart * 1000000 / per_second.QuadPart;
}

#else
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <time.h>
#include <unistd.h>

/* Its result is unused, so it returns 0. */
#define THREAD_FUNCTION(name, argument) void *name(void *argument)

typedef struct {
    pthread_t handle;
    pthread_mutex_t lock;
    pthread_cond_t wake;
} thread;

/* The thread leaves signals to the host's threads, except its own memory faults: blocking those
 * would end the process without running the host's handler. */
static inline bool start_thread(thread *t, THREAD_FUNCTION((*body), argument), void *argument) {
    *t = (thread){.lock = PTHREAD_MUTEX_INITIALIZER, .wake = PTHREAD_COND_INITIALIZER};
    sigset_t blocked, host;
    sigfillset(&blocked);
    sigdelset(&blocked, SIGSEGV);
    sigdelset(&blocked, SIGBUS);
    pthread_sigmask(SIG_SETMASK, &blocked, &host);
    bool started = pthread_create(&t->handle, NULL, body, argument) == 0;
    pthread_sigmask(SIG_SETMASK, &host, NULL);
    return started;
}

static inline void join_thread(thread *t) {
    pthread_join(t->handle, NULL);
    pthread_cond_destroy(&t->wake);
    pthread_mutex_destroy(&t->lock);
}

static inline void lock(thread *t) { pthread_mutex_lock(&t->lock); }
static inline void unlock(thread *t) { pthread_mutex_unlock(&t->lock); }
/* Gives up the lock until `wake` is called, or for no reason, and takes it again. */
static inline void doze(thread *t) { pthread_cond_wait(&t->wake, &t->lock); }
static inline void wake(thread *t) { pthread_cond_signal(&t->wake); }
static inline void yield_core(void) { sched_yield(); }
static inline int64_t process_id(void) { return getpid(); }

static inline int64_t microseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * (int64_t)1000000 + now.tv_nsec / 1000;
}
#endif
