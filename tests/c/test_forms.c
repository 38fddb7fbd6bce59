/* Outer products, masks and bags give the step of the plain gradient that they stand for. */
#include <math.h>
#include <string.h>

#include "tensor.h"

static bool is_wide(const fastopt_param *p) { return dtype_bytes(p->grad_dtype) > 2; }

/* Random values of the parameter's gradient type, in a buffer of their exact size. */
static void *draw_values(recipe r, int64_t rows, int64_t width) {
    return make_param(
               (recipe){FASTOPT_SGD, r.format, .rows = rows, .width = width, .seed = ~r.seed})
        .grad;
}

static void multiply_in_order(const fastopt_product *x) {
    for (int64_t i = 0; i < x->rows; i++)
        for (int64_t j = 0; j < x->columns; j++) {
#define SUM(type)                                                                    \
    type sum = 0;                                                                    \
    for (int64_t b = 0; b < x->batch; b++)                                           \
        sum = (type)(sum + (double)((const type *)x->left)[b * x->left_stride + i] * \
                               ((const type *)x->right)[b * x->stride + j]);         \
    ((type *)x->out)[i * x->stride + j] = sum;
            if (x->dtype == FASTOPT_FLOAT64) {
                SUM(double)
            } else {
                SUM(float)
            }
        }
}

static fastopt_param make_outer(recipe r, int64_t batch) {
    fastopt_param p = make_param(r);
    p.left = draw_values(r, batch, r.rows), p.grad = draw_values(r, batch, r.width);
    p.row_count = batch, p.row_width = r.width;
    return p;
}

/* The step's outcome, and all that it wrote but the gradient. */
static uint64_t hash_step(fastopt_param p, fastopt_options options) {
    fastopt_result result;
    CHECK(fastopt_step(&p, 1, &options, &result) == FASTOPT_OK);
    p.rows = NULL, p.grad = NULL;
    return hash_results(&p);
}

TEST(an_outer_product_gives_the_step_of_its_elements) {
    uint64_t seed = 0;
    for (int i = 0; i < 400; i++) {
        recipe r = draw_recipe(&seed, i % 8 ? 9 : 70, i % 8 ? 40 : 300);
        r.sparse = false, r.extras &= ~CLIP_NORM;
        if (r.rows * r.width == 0) continue;
        describe_recipe(r);
        int64_t batch = i % 50 ? draw_below(&seed, 6) : FASTOPT_LARGE_BATCH;
        fastopt_options options = options_for(r.extras);
        fastopt_param plain = make_param(r), p = make_outer(r, batch);
        uint64_t hash = hash_step(p, options);
        record(hash);
        options.multiply = multiply_in_order;
        ON_EVERY_ISA
            CHECK(hash_step(make_outer(r, batch), options) == hash);

        /* A tensor's sums are cut between panels, and so may round in another way. */
        if (is_wide(&p) && (!p.sums || p.size < 2048)) {
            multiply_in_order(&(fastopt_product){p.left, p.grad, plain.grad, r.rows, r.width, batch,
                                                 r.rows, r.width, p.grad_dtype});
            CHECK(hash_step(plain, options) == hash);
        }
        release_buffers();
    }
}

/* The sums lie 2^-57 above one tie and 2^-70 below another, which float64 alone would lose. */
TEST(an_outer_product_rounds_each_term_once) {
    ON_EVERY_ISA {
        float left[] = {1, 1, 0x1.002p-24f, 0x1.000002p-24f}, weights[4] = {0};
        float right[] = {1, 0x1.000002p0f, 1 - 0x1p-11f + 0x1p-22f, 1 - 0x1p-23f};
        fastopt_rule rule = fastopt_default_rule(FASTOPT_SGD);
        rule.lr = 1;
        fastopt_clock clock = {0};
        fastopt_param p = {.rule = &rule,
                           .size = 4,
                           .weights = weights,
                           .grad = right,
                           .left = left,
                           .row_count = 2,
                           .row_width = 2,
                           .clock = &clock};
        CHECK(fastopt_step(&p, 1, NULL, NULL) == FASTOPT_OK);
        CHECK(weights[0] == -0x1.000002p0f && weights[3] == -0x1.000002p0f);
    }
}

TEST(an_infinite_product_beside_a_tie_stays_infinite) {
    ON_EVERY_ISA {
        float left[] = {1, 1}, right[] = {1, INFINITY, 0x1p-24f, 1};
        fastopt_param p = {.size = 2, .grad = right, .left = left, .row_count = 2, .row_width = 2};
        double total;
        CHECK(fastopt_squared_norm(&p, 1, NULL, &total) == FASTOPT_OK && total > 0);
    }
}

TEST(an_outer_product_has_the_same_bits_on_any_thread_count) {
    fastopt_pool *pool = fastopt_pool_create();
    static const int rules[] = {FASTOPT_ADAMW, FASTOPT_LAMB, FASTOPT_ADAFACTOR};
    for (int i = 0; i < 6; i++) {
        recipe r = {rules[i % 3], i, CLIP_NORM, .rows = i % 2 ? 3 : 301,
                    .width = i % 2 ? 20011 : 257};
        describe_recipe(r);
        fastopt_options options = options_for(r.extras);
        uint64_t serial = hash_step(make_outer(r, 3), options);
        record(serial);
        options.parallel_for = fastopt_pool_run, options.parallel_context = pool;
        options.threads = 1;
        ON_EVERY_ISA {
            options.threads++;
            CHECK(hash_step(make_outer(r, 3), options) == serial);
        }
        release_buffers();
    }
    fastopt_pool_destroy(pool);
}

static recipe draw_sparse(uint64_t *seed) {
    for (;;) {
        recipe r = draw_recipe(seed, 12, 140);
        if (r.sparse && r.rows * r.width > 0) return r;
    }
}

/* The same parameter, whose gradient has `count` rows, gathered from `values`. */
static fastopt_param gathered(recipe r, const int64_t *rows, const int64_t *from, int64_t count,
                              const char *values) {
    fastopt_param p = make_param(r);
    size_t bytes = (size_t)r.width * dtype_bytes(p.grad_dtype);
    char *grad = p.grad = new_buffer((size_t)count * bytes, 0);
    for (int64_t i = 0; i < count; i++)
        memcpy(grad + (size_t)i * bytes, values + (size_t)from[i] * bytes, bytes);
    p.rows = rows, p.row_count = count;
    return p;
}

TEST(a_mask_gives_the_step_of_its_rows) {
    uint64_t seed = 1;
    for (int i = 0; i < 300; i++) {
        recipe r = draw_sparse(&seed);
        describe_recipe(r);
        uint8_t *mask = new_buffer((size_t)r.rows, 0);
        int64_t rows[16], count = 0;
        for (int64_t row = 0; row < r.rows; row++)
            if ((mask[row] = (uint8_t)draw_below(&seed, 3))) rows[count++] = row;
        fastopt_param p = make_param(r);
        p.rows = NULL, p.row_count = 0, p.mask = mask, p.grad = draw_values(r, r.rows, r.width);
        fastopt_param plain = gathered(r, rows, rows, count, p.grad);
        CHECK(hash_step(p, options_for(r.extras)) == hash_step(plain, options_for(r.extras)));
        release_buffers();
    }
}

TEST(bags_give_the_step_of_their_rows) {
    uint64_t seed = 2;
    for (int i = 0; i < 300; i++) {
        recipe r = draw_sparse(&seed);
        describe_recipe(r);
        int64_t bags = draw_below(&seed, 5), rows[16], from[16], count = 0;
        int64_t *offsets = new_buffer((size_t)(bags + 1) * sizeof *offsets, 0);
        for (int64_t b = offsets[0] = 0; b < bags; offsets[++b] = count)
            for (int n = draw_below(&seed, 5); n > 0; n--)
                rows[count] = draw_below(&seed, (int)r.rows), from[count++] = b;
        fastopt_param p = make_param(r);
        p.rows = rows, p.row_count = count, p.offsets = offsets, p.bag_count = bags;
        p.grad = draw_values(r, bags, r.width);
        if (i % 2) { /* weights of 1 change nothing, but are read */
            bool is_double = p.grad_dtype == FASTOPT_FLOAT64;
            void *ones = new_buffer((size_t)count * (is_double ? 8 : 4), 0);
            for (int64_t k = 0; k < count; k++)
                if (is_double)
                    ((double *)ones)[k] = 1;
                else
                    ((float *)ones)[k] = 1;
            p.row_weights = ones;
        }
        fastopt_param plain = gathered(r, rows, from, count, p.grad);
        CHECK(hash_step(p, options_for(r.extras)) == hash_step(plain, options_for(r.extras)));
        release_buffers();
    }
}

#define REFUSED(good, change, status)                       \
    do {                                                    \
        fastopt_param p = good;                             \
        change;                                             \
        CHECK(fastopt_step(&p, 1, NULL, NULL) == (status)); \
        CHECK(p.clock->step == 0);                          \
    } while (0)

TEST(forms_that_make_no_sense_are_refused) {
    recipe r = {FASTOPT_ADAM, .rows = 4, .width = 3};
    const fastopt_param outer = make_outer(r, 2);
    const uint8_t mask[] = {1, 0, 1, 1};
    const int64_t rows[] = {0, 1, 2}, falling[] = {0, 4, 3}, overrun[] = {0, 2, 4},
                  late[] = {1, 2, 3};
    REFUSED(outer, p.sparse = true, FASTOPT_BAD_ROW);
    REFUSED(outer, p.rows = rows, FASTOPT_BAD_ROW);
    REFUSED(outer, p.row_count = -1, FASTOPT_BAD_SIZE);
    REFUSED(outer, p.row_width = 5, FASTOPT_BAD_SIZE);
    REFUSED(outer, p.left = (const char *)p.left + 1, FASTOPT_BAD_ALIGNMENT);
    REFUSED(outer, p.left = p.weights, FASTOPT_SHARED_ARRAY);

    fastopt_param bags = make_param(r);
    REFUSED(bags, p.mask = mask, FASTOPT_BAD_ROW);
    REFUSED(bags, p.offsets = late, FASTOPT_BAD_ROW);
    bags.sparse = true, bags.rows = rows, bags.row_count = 3, bags.row_width = 3,
    bags.bag_count = 2;
    REFUSED(bags, p.mask = mask, FASTOPT_BAD_ROW);
    REFUSED(bags, p.offsets = NULL, FASTOPT_NULL_POINTER);
    REFUSED(bags, p.offsets = falling, FASTOPT_BAD_OFFSETS);
    REFUSED(bags, p.offsets = overrun, FASTOPT_BAD_OFFSETS);
    REFUSED(bags, p.offsets = late, FASTOPT_BAD_OFFSETS);
}
