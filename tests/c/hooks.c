#include "hooks.h"

#include <errno.h>
#include <pthread.h>
#include <stddef.h>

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
WRAP_ALLOCATOR(aligned_alloc, (size_t alignment, size_t size), (alignment, size))

void __real_free(void *memory);
void __wrap_free(void *memory) {
    frees += memory != NULL;
    __real_free(memory);
}

int __real_pthread_create(pthread_t *, const pthread_attr_t *, void *(*)(void *), void *);
int __wrap_pthread_create(pthread_t *thread, const pthread_attr_t *attributes,
                          void *(*start)(void *), void *argument) {
    if (thread_start_fails) return EAGAIN;
    threads_started++;
    return __real_pthread_create(thread, attributes, start, argument);
}
