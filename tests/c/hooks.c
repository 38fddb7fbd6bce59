#include "hooks.h"

#include <errno.h>
#include <pthread.h>
#include <stddef.h>
#include <stdint.h>

atomic_int allocations, frees, threads_started;
atomic_bool allocation_fails, thread_start_fails;

#define WRAP_ALLOCATOR(name, parameters, arguments) \
    void *__real_##name parameters;                 \
    void *__wrap_##name parameters {                \
        if (allocation_fails) return NULL;          \
        allocations++;                              \
        return __real_##name arguments;             \
    }
WRAP_ALLOCATOR(malloc, (size_t size), (size))
WRAP_ALLOCATOR(calloc, (size_t count, size_t size), (count, size))

void __real_free(void *memory);
void __wrap_free(void *memory) {
    frees += memory != NULL;
    __real_free(memory);
}

#if defined(_WIN32)
/* A function of a DLL is called through a pointer, and it is the pointer that is wrapped. */
typedef uintptr_t starter(void *, unsigned, unsigned (*)(void *), void *, unsigned, unsigned *);
extern starter *__real___imp__beginthreadex;

static uintptr_t start_thread(void *security, unsigned stack, unsigned (*start)(void *),
                              void *argument, unsigned flags, unsigned *id) {
    if (thread_start_fails) return 0;
    threads_started++;
    return __real___imp__beginthreadex(security, stack, start, argument, flags, id);
}
starter *__wrap___imp__beginthreadex = start_thread;
#endif

int __real_pthread_create(pthread_t *, const pthread_attr_t *, void *(*)(void *), void *);
int __wrap_pthread_create(pthread_t *thread, const pthread_attr_t *attributes,
                          void *(*start)(void *), void *argument) {
    if (thread_start_fails) return EAGAIN;
    threads_started++;
    return __real_pthread_create(thread, attributes, start, argument);
}
