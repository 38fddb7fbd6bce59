/* What the library asks of its host, and leaves as it was. */
#include <math.h>

#include "hooks.h"
#include "tensor.h"

static const recipe large = {FASTOPT_ADAMW, .rows = 100, .width = 1000};

TEST(a_dense_step_allocates_nothing_and_starts_no_thread) {
    uint64_t seed = 0;
    int allocated = allocations, started = threads_started;
    for (int i = 0; i < 200; i++) {
        recipe r = i == 0 ? large : draw_recipe(&seed, 4, 200);
        r.sparse = false;
        fastopt_param p = make_param(r);
        fastopt_options options = options_for(r.extras);
        options.threads = 8;
        double total;
        CHECK(fastopt_squared_norm(&p, 1, &options, &total) == FASTOPT_OK);
        CHECK(fastopt_step(&p, 1, &options, NULL) == FASTOPT_OK);
        release_buffers();
    }
    CHECK(allocations == allocated && threads_started == started);
}

TEST(a_failed_allocation_changes_nothing_and_a_good_one_is_freed) {
    recipe r = {FASTOPT_ADAM, .rows = 9, .width = 9, .sparse = true};
    fastopt_param params[] = {make_param(large), make_param(r)};
    uint64_t before = hash_params(params, 2);
    int held = allocations - frees;
    fastopt_result result;
    double total = 5;

    allocation_fails = true;
    CHECK(fastopt_step(params, 2, NULL, &result) == FASTOPT_OUT_OF_MEMORY && !result.applied);
    CHECK(fastopt_squared_norm(params, 2, NULL, &total) == FASTOPT_OUT_OF_MEMORY && total == 5);
    CHECK(fastopt_pool_create() == NULL);
    allocation_fails = false;
    CHECK(hash_params(params, 2) == before);

    CHECK(fastopt_squared_norm(params, 2, NULL, &total) == FASTOPT_OK);
    CHECK(fastopt_step(params, 2, NULL, NULL) == FASTOPT_OK);
    CHECK(allocations - frees == held);
}

#if defined(__x86_64__)
/* MXCSR: the default, three other roundings, flushing, and every exception but inexact unmasked. */
static const uint64_t modes[] = {0x1F80, 0x3F80, 0x5F80, 0x7F80, 0x9FC0, 0x1000};
static uint64_t float_mode(void) { return __builtin_ia32_stmxcsr(); }
static void set_float_mode(uint64_t mode) { __builtin_ia32_ldmxcsr((unsigned)mode); }
#else
/* FPCR: the default, three other roundings, flushing, and default NaN with the other float16. */
static const uint64_t modes[] = {0, 1 << 22, 2 << 22, 3 << 22, 1 << 24, 3 << 25};
static uint64_t float_mode(void) {
    uint64_t mode;
    __asm__ volatile("mrs %0, fpcr" : "=r"(mode));
    return mode;
}
static void set_float_mode(uint64_t mode) { __asm__ volatile("msr fpcr, %0" : : "r"(mode)); }
#endif

static void run_in_host_mode(void *mode, fastopt_work work, void *job, int32_t count) {
    for (int32_t i = 0; i < count; i++) {
        CHECK(float_mode() == *(uint64_t *)mode);
        work(job, i);
    }
}

static uint64_t hash_in_mode(recipe r, uint64_t mode) {
    fastopt_options options = options_for(r.extras);
    options.parallel_for = run_in_host_mode;
    options.parallel_context = &mode;
    options.threads = 2;
    set_float_mode(mode);
    fastopt_param p = make_param(r);
    double total;
    CHECK(fastopt_squared_norm(&p, 1, &options, &total) == FASTOPT_OK);
    uint64_t hash = fastopt_step(&p, 1, &options, NULL);
    CHECK(float_mode() == mode);
    set_float_mode(modes[0]);
    hash = mix(hash_bytes(hash, &total, sizeof total), hash_params(&p, 1));
    release_buffers();
    return hash;
}

TEST(the_float_mode_changes_no_result_and_is_restored) {
    uint64_t seed = 0;
    for (int i = 0; i < 300; i++) {
        recipe r = i == 0 ? large : draw_recipe(&seed, 3, 40);
        r.extreme = i % 2;
        describe_recipe(r);
        uint64_t expected = hash_in_mode(r, modes[0]);
        for (int m = 1; m < LENGTH(modes); m++) CHECK(hash_in_mode(r, modes[m]) == expected);
    }
}

TEST(refusing_a_nan_raises_no_float_exception) {
    fastopt_rule rule = fastopt_default_rule(FASTOPT_SGD);
    rule.lr = (double)NAN;
    float one = 1;
    fastopt_param p = {.rule = &rule, .size = 1, .weights = &one, .grad = &one};
    size_t bytes;
    uint64_t strict = modes[LENGTH(modes) - 1];
    set_float_mode(strict);
    CHECK(fastopt_state_size(&p, NULL, &bytes) == FASTOPT_BAD_HYPERPARAMETER);
    CHECK(fastopt_state_init(&p, NULL, &bytes) == FASTOPT_BAD_HYPERPARAMETER);
    CHECK(fastopt_step(&p, 1, NULL, NULL) == FASTOPT_BAD_HYPERPARAMETER);
    CHECK(float_mode() == strict);
    set_float_mode(modes[0]);
}
