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

/* Not __builtin_cpu_supports, whose runtime some linkers for macOS lack. `features` are of CPUID's
 * leaf 7, and `registers` are the bits of XCR0 that say which ones the system saves. */
static bool has_features(unsigned features, unsigned registers) {
    const unsigned basic = bit_OSXSAVE | bit_AVX | bit_FMA | bit_F16C;
    unsigned eax, ebx, ecx, edx;
    if (!__get_cpuid(1, &eax, &ebx, &ecx, &edx) || (ecx & basic) != basic) return false;
    __asm__ volatile("xgetbv" : "=a"(eax), "=d"(edx) : "c"(0));
    return (eax & registers) == registers && __get_cpuid_count(7, 0, &eax, &ebx, &ecx, &edx) &&
           (ebx & features) == features;
}

static bool has_avx2(void) { return has_features(bit_AVX2, 0x06); }

static bool has_avx512(void) {
    return has_features(bit_AVX512F | bit_AVX512BW | bit_AVX512DQ | bit_AVX512VL, 0xE6);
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
