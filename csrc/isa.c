/* Which instruction sets the processor has, and which is in use. */
#include <stdatomic.h>

#include "internal.h"

typedef struct {
    const char *name;
    bool (*is_supported)(void);
    const kernel_set *f32, *f64;
} isa;

static bool always(void) { return true; }

#if defined(__x86_64__)
#include <cpuid.h>

/* __builtin_cpu_supports also asks whether the operating system saves the wide registers. */
static bool has_avx2(void) {
    __builtin_cpu_init();
    unsigned eax, ebx, ecx, edx;
    return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") &&
           __get_cpuid(1, &eax, &ebx, &ecx, &edx) && ecx & bit_F16C;
}

static bool has_avx512(void) {
    __builtin_cpu_init();
    return __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
           __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
}

#define EACH_ISA(X) X(avx512, has_avx512) X(avx2, has_avx2) X(baseline, always)
#else
#define EACH_ISA(X) X(neon, always) X(baseline, always)
#endif

#define DECLARE(name, test) extern const kernel_set fastopt_##name##_f32, fastopt_##name##_f64;
EACH_ISA(DECLARE)

#define LIST(name, test) {#name, test, &fastopt_##name##_f32, &fastopt_##name##_f64},
static const isa best_first[] = {EACH_ISA(LIST)};

static const isa *_Atomic chosen;

static const isa *find(const char *name) {
    for (const isa *each = best_first; each < best_first + LENGTH(best_first); each++)
        if ((!name || strcmp(name, each->name) == 0) && each->is_supported()) return each;
    return NULL;
}

fastopt_status fastopt_set_isa(const char *name) {
    const isa *found = find(name);
    if (!found) return FASTOPT_UNKNOWN_ISA;
    chosen = found;
    return FASTOPT_OK;
}

static const isa *current(void) {
    const isa *none = NULL; /* the default must not replace another thread's choice */
    if (UNLIKELY(!chosen)) atomic_compare_exchange_strong(&chosen, &none, find(NULL));
    return chosen;
}

const char *fastopt_isa(void) { return current()->name; }

const kernel_set *fastopt_kernels(int dtype) {
    return dtype == FASTOPT_FLOAT64 ? current()->f64 : current()->f32;
}

const rule_traits *fastopt_traits(int32_t kind) {
    return kind >= 0 && kind < fastopt_baseline_f32.rule_count ? fastopt_baseline_f32.rules[kind]
                                                               : NULL;
}
