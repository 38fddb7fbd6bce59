/* Results are the same on every instruction set and thread count. Their digests carry that on to
 * other compilers and processors. Python's tests hold the results themselves to the reference. */
#include "tensor.h"

static uint64_t hash_step(const fastopt_param *params, int count, const fastopt_options *options) {
    fastopt_result result;
    fastopt_status status = fastopt_step(params, count, options, &result);
    CHECK(status == FASTOPT_OK || status == FASTOPT_NONFINITE_GRADIENT);
    double norm =
        result.grad_norm == result.grad_norm ? result.grad_norm : -2; /* NaN's bits vary */
    uint64_t hash = mix(mix(mix(0, status), result.applied), (uint64_t)result.culprit);
    return mix(hash_bytes(hash, &norm, sizeof norm), hash_params(params, count));
}

static uint64_t train(recipe r, int steps) {
    fastopt_param p = make_param(r);
    fastopt_options options = options_for(r.extras);
    uint64_t hash = 0;
    for (int step = 0; step < steps; step++) {
        if (step > 0) draw_gradient(&p, r, step);
        hash = mix(hash, hash_step(&p, 1, &options));
    }
    CHECK(r.extreme || p.clock->step == steps);
    release_buffers();
    return hash;
}

static uint64_t agree_on_every_isa(recipe r, int steps) {
    describe_recipe(r);
    uint64_t first = 0;
    ON_EVERY_ISA {
        uint64_t hash = train(r, steps);
        if (!first) first = hash;
        CHECK(hash == first);
    }
    return first;
}

TEST(every_length_gives_the_same_bits) {
    uint64_t seed = 0;
    for (int rule = 0; rule < RULES; rule++)
        for (int form = 0; form < PLAIN_FORMATS; form++)
            for (int length = 0; length <= 130; length++) {
                recipe r = {rule, form, .rows = 1, .width = length, .seed = seed++};
                if (draw_below(&seed, 4) == 0) r.extras = ALL_EXTRAS;
                record(agree_on_every_isa(r, 2));
            }
}

TEST(every_rule_format_and_extra_gives_the_same_bits) {
    static const int extras[] = {0,          UNSCALE, CLIP_NORM, CLIP_VALUE, SKIP,
                                 ZERO_GRADS, AVERAGE, COPY,      ALL_EXTRAS};
    uint64_t seed = 0;
    for (int rule = 0; rule < RULES; rule++)
        for (int form = 0; form < FORMATS; form++)
            for (int i = 0; i < 2 * LENGTH(extras); i++) {
                recipe r = {rule, form, extras[i / 2], .rows = 3, .sparse = i % 2, .seed = seed};
                r.width = 1 + draw_below(&seed, 140);
                if (is_supported(r)) record(agree_on_every_isa(r, 2));
            }
}

TEST(extreme_values_give_the_same_bits) {
    uint64_t seed = 0;
    for (int i = 0; i < 8000; i++) {
        recipe r = draw_recipe(&seed, 3, i % 2 ? 100 : 8);
        r.extreme = true;
        if (i % 2) r.extras &= ~(CLIP_NORM | SKIP); /* which would refuse nearly every step */
        record(agree_on_every_isa(r, 4));

        /* These can give results that round up to the smallest normal number, which x86 keeps and
         * AArch64 flushes to zero. So they agree on one processor, but stay out of the digest. */
        r.exact_powers = true;
        agree_on_every_isa(r, 4);
    }
}

/* The baseline guards each vector, where the others check a whole tile of Adam's at once. */
TEST(one_bad_value_in_a_whole_tile_gives_the_same_bits) {
    static const uint16_t top_bits[] = {0x7FC0, 0xFFC0, 0x7F80, 0xFF80, 0x7F00, 0xDF80, 0x5E00};
    for (int i = 0; i < PLAIN_FORMATS * LENGTH(top_bits) * 4; i++) {
        recipe r = {FASTOPT_ADAMW, i / 4 % PLAIN_FORMATS,  i & 1 ? AVERAGE : 0,
                    .rows = 3,     .width = FASTOPT_BLOCK, .seed = (uint64_t)i};
        describe_recipe(r);
        uint64_t first = 0;
        ON_EVERY_ISA {
            fastopt_param p = make_param(r);
            uint16_t *halves = i & 2 ? p.grad : p.weights;
            size_t element = (size_t)i * 37 % (size_t)p.size;
            halves[(element + 1) * dtype_bytes(p.grad_dtype) / 2 - 1] =
                top_bits[i / 4 / PLAIN_FORMATS];
            uint64_t hash = hash_step(&p, 1, NULL);
            if (!first) first = hash;
            CHECK(hash == first);
            release_buffers();
        }
    }
}

/* Bias corrections take powers, which a system's maths library may round in its own way. */
TEST(long_runs_give_the_same_bits) {
    for (int rule = 0; rule < RULES; rule++)
        record(agree_on_every_isa((recipe){rule, .format = 1, .rows = 1, .width = 3}, 3000));
}

static void run_backwards(void *context, fastopt_work work, void *job, int32_t count) {
    *(int32_t *)context = count;
    while (count-- > 0) work(job, count);
}

static uint64_t train_model(uint64_t seed, fastopt_options options) {
    fastopt_param params[5];
    for (int i = 0; i < LENGTH(params); i++) {
        recipe r = draw_recipe(&seed, 3, 300);
        if (i % 2) r.rows += 200, r.width += 100;
        params[i] = make_param(r);
    }
    uint64_t hash = hash_step(params, LENGTH(params), &options);
    release_buffers();
    return hash;
}

TEST(every_thread_count_gives_the_same_bits) {
    fastopt_pool *pool = fastopt_pool_create();
    for (uint64_t model = 0; model < 12; model++) {
        describe("model %d", (int)model);
        uint64_t seed = model << 32;
        fastopt_options options = options_for(draw_below(&seed, ALL_EXTRAS + 1));
        uint64_t serial = train_model(seed, options);
        record(serial);

        options.parallel_for = fastopt_pool_run;
        options.parallel_context = pool;
        options.threads = 1;
        ON_EVERY_ISA {
            options.threads += 1 + (int)model % 3;
            CHECK(train_model(seed, options) == serial);
        }

        int32_t count = 0;
        options.parallel_for = run_backwards;
        options.parallel_context = &count;
        options.threads = model % 2 ? 2 : INT32_MAX;
        CHECK(train_model(seed, options) == serial);
        CHECK(count >= 2 && count <= options.threads);
    }
    fastopt_pool_destroy(pool);
}

static uint64_t train_tables(fastopt_options options) {
    fastopt_param params[6];
    for (int i = 0; i < LENGTH(params); i++)
        params[i] = make_param((recipe){
            .rows = 1500 + 700 * i, .width = 1 + i, .sparse = i != 2, .seed = (uint64_t)i});
    uint64_t hash = hash_step(params, LENGTH(params), &options);
    release_buffers();
    return hash;
}

TEST(threads_that_list_the_rows_of_several_tables_give_the_same_bits) {
    fastopt_options options = {.max_grad_norm = 1};
    uint64_t serial = train_tables(options);
    record(serial);

    options.parallel_for = fastopt_pool_run;
    options.parallel_context = fastopt_pool_create();
    for (options.threads = 2; options.threads < 8; options.threads++)
        CHECK(train_tables(options) == serial);
    fastopt_pool_destroy(options.parallel_context);
}
