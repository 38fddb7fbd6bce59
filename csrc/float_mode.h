/* Kernels round to nearest, mask exceptions, and flush subnormals to zero, which would otherwise
 * slow a step severalfold once moments have decayed. The host's mode is put back afterwards. */
#pragma once

#include "internal.h"

#if defined(__x86_64__)

typedef uint32_t float_mode;
enum { KERNEL_FLOAT_MODE = 0x9FC0 }; /* MXCSR: flush to zero, denormals are zero, all masked */

INLINE float_mode swap_float_mode(float_mode mode) {
    float_mode old;
    __asm__ volatile("stmxcsr %0\n\tldmxcsr %1" : "=m"(old) : "m"(mode) : "memory");
    return old;
}

#elif defined(__aarch64__)

typedef uint64_t float_mode;
enum { KERNEL_FLOAT_MODE = 1 << 24 }; /* FPCR: flush to zero */

INLINE float_mode swap_float_mode(float_mode mode) {
    float_mode old;
    __asm__ volatile("mrs %0, fpcr\n\tmsr fpcr, %1" : "=&r"(old) : "r"(mode) : "memory");
    return old;
}

#else
#error "libfastopt supports x86-64 and AArch64"
#endif

/* From the kernels' mode. Threads that the host starts in here inherit the mode, so it is the
 * host's. */
INLINE void run_on_threads(const fastopt_options *options, float_mode host, fastopt_work work,
                           void *job, int threads) {
    swap_float_mode(host);
    options->parallel_for(options->parallel_context, work, job, threads);
    swap_float_mode(KERNEL_FLOAT_MODE);
}
