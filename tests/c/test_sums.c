/* Rules that sum over a tensor: the same result whole, beside others, or cut into shards. */
#include <math.h>
#include <string.h>

#include "tensor.h"

static const int summing[] = {FASTOPT_LAMB, FASTOPT_LARS, FASTOPT_STABLEADAMW, FASTOPT_ADAFACTOR};
enum { FLOAT64 = 1, ROWS = 200, WIDTH = 131 };

static recipe matrix_for(int kind, int form, int64_t rows) {
    return (recipe){kind, form, .rows = rows, .width = WIDTH, .seed = 2};
}

TEST(a_tensors_sums_depend_on_neither_threads_nor_neighbours) {
    fastopt_pool *pool = fastopt_pool_create();
    for (int i = 0; i < LENGTH(summing); i++)
        for (int form = 0; form < 2; form++) {
            recipe r = matrix_for(summing[i], form, 2 * ROWS);
            describe_recipe(r);
            fastopt_param alone = make_param(r);
            CHECK(fastopt_step(&alone, 1, NULL, NULL) == FASTOPT_OK);
            record(hash_results(&alone));
            fastopt_options options = {.parallel_for = fastopt_pool_run, .parallel_context = pool};
            options.threads = 1;
            ON_EVERY_ISA {
                fastopt_param params[] = {make_param(matrix_for(i, form, 7)), make_param(r)};
                options.threads++;
                CHECK(fastopt_step(params, 2, &options, NULL) == FASTOPT_OK);
                CHECK(hash_results(&params[1]) == hash_results(&alone));
            }
            release_buffers();
        }
    fastopt_pool_destroy(pool);
}

static void add_up(fastopt_param *shards, int count, int first, int length) {
    for (int at = first; at < first + length; at++) {
        double total = 0;
        for (int i = 0; i < count; i++) total += shards[i].sums[at];
        for (int i = 0; i < count; i++) shards[i].sums[at] = total;
    }
}

static void step_in_phases(fastopt_param *shards, int count) {
    for (int phase = FASTOPT_SUM_COLUMNS; phase <= FASTOPT_UPDATE; phase++) {
        for (int i = 0; i < count; i++) {
            fastopt_options options = {.phase = (uint8_t)phase};
            fastopt_result result;
            CHECK(fastopt_step(&shards[i], 1, &options, &result) == FASTOPT_OK);
            CHECK(result.applied == (phase == FASTOPT_UPDATE));
        }
        if (phase == FASTOPT_SUM_COLUMNS && shards->matrices) add_up(shards, count, 3, 1 + WIDTH);
        if (phase == FASTOPT_SUM_TENSORS) add_up(shards, count, 0, 3);
    }
}

TEST(shards_that_add_their_sums_step_as_the_whole_does) {
    const int64_t cuts[] = {0, 70, ROWS, ROWS}; /* the last shard is empty */
    for (int i = 0; i < LENGTH(summing); i++) {
        describe("rule %d", summing[i]);
        fastopt_param whole = make_param(matrix_for(summing[i], FLOAT64, ROWS)), shards[3];
        for (int s = 0; s < LENGTH(shards); s++) {
            shards[s] = make_param(matrix_for(summing[i], FLOAT64, cuts[s + 1] - cuts[s]));
            size_t bytes = (size_t)shards[s].size * sizeof(double);
            memcpy(shards[s].weights, (double *)whole.weights + cuts[s] * WIDTH, bytes);
            memcpy(shards[s].grad, (double *)whole.grad + cuts[s] * WIDTH, bytes);
        }
        for (int step = 0; step < 3; step++) {
            CHECK(fastopt_step(&whole, 1, NULL, NULL) == FASTOPT_OK);
            step_in_phases(shards, LENGTH(shards));
        }
        for (int s = 0; s < LENGTH(shards); s++) {
            const double *own = shards[s].weights,
                         *wanted = (double *)whole.weights + cuts[s] * WIDTH;
            for (int64_t at = 0; at < shards[s].size; at++)
                CHECK(fabs(own[at] - wanted[at]) < 1e-14);
            CHECK(shards[s].clock->step == 3);
            for (int at = 0; whole.col_var && at < WIDTH; at++)
                CHECK(fabs(((double *)shards[s].col_var)[at] - ((double *)whole.col_var)[at]) <
                      1e-14);
        }
        release_buffers();
    }
}

TEST(a_bad_gradient_holds_its_whole_tensor_and_no_other) {
    for (int i = 0; i < LENGTH(summing); i++) {
        describe("rule %d", summing[i]);
        recipe r = matrix_for(summing[i], FLOAT64, ROWS);
        fastopt_param params[] = {make_param(r), make_param(r)}, clean = make_param(r);
        ((double *)params[0].grad)[9000] = (double)NAN;
        params[0].clock->step++;
        uint64_t counted_but_unmoved = hash_results(&params[0]);
        params[0].clock->step--;
        fastopt_result result;
        CHECK(fastopt_step(params, 2, NULL, &result) == FASTOPT_NONFINITE_GRADIENT);
        CHECK(result.applied && result.culprit == 0);
        CHECK(hash_results(&params[0]) == counted_but_unmoved);
        CHECK(fastopt_step(&clean, 1, NULL, NULL) == FASTOPT_OK);
        CHECK(hash_results(&params[1]) == hash_results(&clean));
        release_buffers();
    }
}
