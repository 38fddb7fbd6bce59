/* Steps that are described in different ways, and must come to the same thing. */
#include <math.h>
#include <string.h>

#include "tensor.h"

#define STEP(param, options) CHECK(fastopt_step(param, 1, options, NULL) == FASTOPT_OK)

TEST(adam_follows_its_formula) {
    recipe r = {FASTOPT_ADAM, .format = 1, .rows = 1, .width = 37};
    ON_EVERY_ISA {
        fastopt_param p = make_param(r);
        const double *weights = p.weights, *g = p.grad;
        double expected[37], m[37] = {0}, v[37] = {0};
        memcpy(expected, weights, sizeof expected);
        for (int t = 1; t <= 20; t++) {
            draw_gradient(&p, r, t);
            STEP(&p, NULL);
            for (int i = 0; i < LENGTH(expected); i++) {
                m[i] = 0.9 * m[i] + 0.1 * g[i];
                v[i] = 0.999 * v[i] + 0.001 * g[i] * g[i];
                double m_hat = m[i] / (1 - pow(0.9, t)), v_hat = v[i] / (1 - pow(0.999, t));
                expected[i] -= 1e-3 * m_hat / (sqrt(v_hat) + 1e-8);
                CHECK(fabs(weights[i] - expected[i]) < 1e-14);
            }
        }
    }
}

/* Elements [begin, end) of a dense parameter that has neither row-wise state nor a window. */
static fastopt_param shard_of(const fastopt_param *p, int64_t begin, int64_t end,
                              fastopt_clock *clock) {
    fastopt_param shard = *p;
    array arrays[MAX_ARRAYS];
    for (int a = list_arrays(p, arrays); a-- > 0;)
        set_array(&shard, arrays[a], arrays[a].data + (size_t)begin * arrays[a].element_size);
    for (int s = 0; s < FASTOPT_MAX_STATES; s++)
        shard.scales[s] = p->scales[s] ? p->scales[s] + begin / FASTOPT_BLOCK : NULL;
    shard.size = end - begin;
    shard.offset = begin;
    shard.clock = clock;
    return shard;
}

/* Cutting anywhere moves elements between a vector loop's body and its tail. */
/* test_sums.c has the rules whose shards must add up their sums. */
TEST(shards_equal_the_whole) {
    uint64_t seed = 1;
    for (int i = 0; i < 1500; i++) {
        recipe r = draw_recipe(&seed, 1, 300);
        fastopt_rule rule = rule_variant(r.rule);
        if (r.sparse || rule.rowwise || rule.window > 1 || rule.kind >= FASTOPT_LAMB) continue;
        describe_recipe(r);
        fastopt_param whole = make_param(r), cut = make_param(r);
        int64_t at = draw_below(&seed, (int)r.width);
        if (cut.scales[0] || cut.scales[1]) at -= at % FASTOPT_BLOCK;
        fastopt_clock second_clock = {0};
        fastopt_param shards[] = {shard_of(&cut, 0, at, cut.clock),
                                  shard_of(&cut, at, cut.size, &second_clock)};
        fastopt_options options = options_for(r.extras & ~CLIP_NORM);
        ON_EVERY_ISA {
            STEP(&whole, &options);
            CHECK(fastopt_step(shards, 2, &options, NULL) == FASTOPT_OK);
            CHECK(hash_params(&whole, 1) == hash_params(&cut, 1));
        }
        release_buffers();
    }
}

TEST(naming_every_row_equals_a_dense_step) {
    uint64_t seed = 2;
    for (int i = 0; i < 1500; i++) {
        recipe r = draw_recipe(&seed, 12, 140);
        if (!r.sparse) continue;
        describe_recipe(r);
        fastopt_param sparse = make_param(r), dense = make_param(r);
        dense.sparse = false, dense.rows = NULL, dense.row_count = 0;
        size_t row_bytes = (size_t)r.width * dtype_bytes(dense.grad_dtype);
        for (int64_t position = 0; position < r.rows; position++) {
            int64_t row = ((int64_t *)sparse.rows)[position] = r.rows - 1 - position;
            memcpy((char *)sparse.grad + (size_t)position * row_bytes,
                   (char *)dense.grad + (size_t)row * row_bytes, row_bytes);
        }
        fastopt_options options = options_for(r.extras & ~CLIP_NORM);
        ON_EVERY_ISA {
            STEP(&sparse, &options);
            STEP(&dense, &options);
            CHECK(hash_results(&sparse) == hash_results(&dense));
        }
        release_buffers();
    }
}

TEST(duplicate_rows_are_summed_and_other_rows_keep_their_bits) {
    for (int rule = 0; rule < RULES; rule++) {
        recipe r = {rule, .rows = 4, .width = 21, .sparse = true};
        if (!is_supported(r)) continue;
        describe_recipe(r);
        fastopt_param twice = make_param(r), once = make_param(r), before = make_param(r);
        twice.rows = once.rows = (const int64_t[]){3, 1, 3};
        twice.row_count = 3;
        once.row_count = 2;
        float *g = once.grad;
        for (int i = 0; i < r.width; i++) g[i] += g[2 * r.width + i];
        STEP(&twice, NULL);
        STEP(&once, NULL);
        CHECK(hash_results(&twice) == hash_results(&once));
        for (int64_t at = 0; at < twice.size; at++) {
            bool kept = ((float *)twice.weights)[at] == ((float *)before.weights)[at];
            CHECK(kept == (at / r.width % 2 == 0));
        }
        release_buffers();
    }
}

TEST(buckets_equal_one_whole_step) {
    uint64_t seed = 3;
    for (int i = 0; i < 200; i++) {
        describe("model %d", i);
        fastopt_param whole[6], bucketed[6];
        for (int p = 0; p < LENGTH(whole); p++) {
            recipe r = draw_recipe(&seed, 8, 400);
            whole[p] = make_param(r);
            bucketed[p] = make_param(r);
        }
        fastopt_options options = options_for(draw_below(&seed, ALL_EXTRAS + 1) | CLIP_NORM);
        double total, sum = 0;
        CHECK(fastopt_squared_norm(whole, 6, NULL, &total) == FASTOPT_OK);
        for (int start = 0; start < 6; start += 2) {
            double part;
            CHECK(fastopt_squared_norm(bucketed + start, 2, NULL, &part) == FASTOPT_OK);
            sum += part;
        }
        CHECK(fabs(sum - total) <= 1e-14 * total); /* the same terms, added in another order */

        fastopt_result expected, result;
        CHECK(fastopt_step(whole, 6, &options, &expected) == FASTOPT_OK);
        options.squared_norm = &total;
        for (int start = 4; start >= 0; start -= 2) {
            CHECK(fastopt_step(bucketed + start, 2, &options, &result) == FASTOPT_OK);
            CHECK(result.applied && result.grad_norm == expected.grad_norm);
        }
        CHECK(hash_params(whole, 6) == hash_params(bucketed, 6));
        release_buffers();
    }
}

TEST(a_bad_gradient_in_one_bucket_skips_them_all) {
    recipe r = {FASTOPT_ADAMW, .rows = 1, .width = 50};
    fastopt_param params[] = {make_param(r), make_param(r)};
    ((float *)params[1].grad)[49] = NAN;
    double total;
    CHECK(fastopt_squared_norm(params, 2, NULL, &total) == FASTOPT_OK);
    uint64_t before = hash_params(params, 2);
    int64_t steps_taken = 0;
    fastopt_options options = {
        .skip_nonfinite = true, .squared_norm = &total, .steps_taken = &steps_taken};
    for (int i = 0; i < 2; i++) {
        fastopt_result result;
        CHECK(fastopt_step(params + i, 1, &options, &result) == FASTOPT_OK && !result.applied);
    }
    CHECK(hash_params(params, 2) == before && steps_taken == 0);
}

TEST(a_bad_gradient_is_named_and_never_reaches_the_weights) {
    for (int rule = 0; rule < RULES; rule++)
        for (int extras = 0; extras <= CLIP_NORM; extras += CLIP_NORM) {
            recipe r = {rule, .rows = 2, .width = 19};
            describe_recipe(r);
            fastopt_param params[] = {make_param(r), make_param(r)};
            float *weights = params[1].weights, old = weights[37];
            ((float *)params[1].grad)[37] = rule % 2 ? NAN : INFINITY;
            uint64_t before = hash_params(params, 2);
            fastopt_options options = options_for(extras);
            fastopt_result result;
            CHECK(fastopt_step(params, 2, &options, &result) == FASTOPT_NONFINITE_GRADIENT);
            CHECK(result.culprit == 1 && result.applied == !extras && weights[37] == old);
            CHECK((hash_params(params, 2) != before) == result.applied);
            release_buffers();
        }
}

TEST(a_step_that_its_norm_refuses_still_zeroes_the_gradients) {
    recipe r = {FASTOPT_ADAM, .rows = 2, .width = 19};
    fastopt_param params[] = {make_param(r), make_param(r)};
    ((float *)params[1].grad)[37] = NAN;
    uint64_t before = mix(hash_results(params), hash_results(params + 1));
    fastopt_options options = options_for(CLIP_NORM | ZERO_GRADS);
    fastopt_result result;
    CHECK(fastopt_step(params, 2, &options, &result) == FASTOPT_NONFINITE_GRADIENT);
    CHECK(result.culprit == 1 && !result.applied);
    CHECK(mix(hash_results(params), hash_results(params + 1)) == before);
    CHECK(fastopt_step(params, 2, &options, &result) == FASTOPT_OK && result.grad_norm == 0);
}

TEST(a_copy_of_the_state_memory_resumes_bit_for_bit) {
    uint64_t seed = 4;
    for (int i = 0; i < 300; i++) {
        recipe r = draw_recipe(&seed, 3, 100);
        describe_recipe(r);
        fastopt_storage storage = format_variant(r.format).storage;
        fastopt_param first = make_param(r), resumed = make_param(r);
        size_t bytes;
        CHECK(fastopt_state_size(&first, &storage, &bytes) == FASTOPT_OK);
        void *saved = new_buffer(bytes, 0), *loaded = new_buffer(bytes, 8);
        CHECK(fastopt_state_init(&first, &storage, saved) == FASTOPT_OK);
        STEP(&first, NULL);

        CHECK(fastopt_state_init(&resumed, &storage, loaded) == FASTOPT_OK);
        memcpy(loaded, saved, bytes);
        memcpy(resumed.weights, first.weights,
               (size_t)first.size * dtype_bytes(first.weight_dtype));
        STEP(&first, NULL);
        STEP(&resumed, NULL);
        CHECK(hash_results(&first) == hash_results(&resumed));
        release_buffers();
    }
}
