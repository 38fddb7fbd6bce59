/* Spoils good calls at random. Buffers always have the size that the spoilt description claims, as
 * no library can check that, and the rest is up to the argument checks. */
#include <math.h>
#include <string.h>

#include "tensor.h"

static uint64_t seed;

#define ONE_OF(type, ...) \
    (const type[]){__VA_ARGS__}[draw_below(&seed, LENGTH(((const type[]){__VA_ARGS__})))]

static double any_number(void) {
    return ONE_OF(double, 0, -0.0, 5e-324, 1e-300, 1e-40, 0.5, 1 - 0x1p-53, 1, 2, 1e38, 1e308, -1,
                  (double)INFINITY, (double)NAN);
}

static int64_t any_integer(void) {
    return ONE_OF(int64_t, 0, 1, 2, 3, 4, 6, 12, 127, 129, -1, INT64_MIN, INT64_MAX - 1, INT64_MAX,
                  ((int64_t)1 << 48) + 1);
}

static uint8_t any_dtype(void) { return ONE_OF(uint8_t, 0, 1, 2, 3, 4, 5, 255); }

/* C leaves open which side of an assignment is evaluated first, and both sides draw. */
#define SPOIL(type, value, ...)                                  \
    do {                                                         \
        type *const fields[] = {__VA_ARGS__};                    \
        type *field = fields[draw_below(&seed, LENGTH(fields))]; \
        *field = (value);                                        \
    } while (0)

static void spoil_description(fastopt_param *p, fastopt_rule *r, fastopt_options *o) {
    int choice = draw_below(&seed, 16);
    if (choice < 3)
        SPOIL(double, any_number(), &r->lr, &r->weight_decay, &r->eps, &r->beta1, &r->beta2,
              &r->momentum, &r->dampening, &r->lr_decay, &r->initial_accumulator_value, &r->alpha,
              &r->rho, &r->gamma, &r->momentum_decay, &r->ema_decay, &r->slots[0], &r->slots[1],
              &r->bounds[0], &r->bounds[1], &p->clock->carried[0], &p->clock->carried[1],
              &o->grad_scale, &o->max_grad_norm, &o->max_grad_value);
    else if (choice < 8)
        SPOIL(int64_t, any_integer(), &p->size, &p->row_count, &p->row_width, &p->id, &p->offset,
              &p->matrices, &p->matrix_rows, &p->matrix_columns, &p->clock->step,
              p->rows ? (int64_t *)p->rows : &p->size);
    else if (choice < 11)
        SPOIL(uint8_t, any_dtype(), &p->weight_dtype, &p->grad_dtype, &p->copy_dtype,
              &p->state_dtype[0], &p->state_dtype[1], &p->state_dtype[2], &o->phase);
    else if (choice < 13)
        SPOIL(bool, !*field, &r->maximize, &r->decoupled_weight_decay, &r->nesterov,
              &r->averaged_momentum, &r->eps_inside_sqrt, &r->rowwise, &r->centered, &r->amsgrad,
              &p->sparse);
    else if (choice < 15)
        SPOIL(int32_t,
              ONE_OF(int32_t, 0, 1, 2, 4, 5, 8, FASTOPT_LAMB, KINDS - 1, KINDS,
                     FASTOPT_MAX_WINDOW + 1, -1, INT32_MIN),
              &r->kind, &r->window, &o->threads);
    else
        SPOIL(uint64_t, 1, &p->reserved[1], &o->reserved[1]);
}

static void spoil_array(fastopt_param *p) {
    array arrays[MAX_ARRAYS];
    array a = arrays[draw_below(&seed, list_arrays(p, arrays))];
    int choice = draw_below(&seed, 3);
    if (choice == 0) set_array(p, a, NULL);
    if (choice == 1) set_array(p, a, memcpy(new_buffer(a.bytes, 1), a.data, a.bytes));
    for (size_t i = 0; choice == 2 && i < a.bytes; i++) a.data[i] = (char)draw(&seed);
}

static fastopt_param spoilt_param(fastopt_options *options) {
    const fastopt_param good = make_param(draw_recipe(&seed, 4, 40));
    fastopt_param p = good;
    fastopt_rule *rule = new_buffer(sizeof *rule, 0);
    *rule = *good.rule;
    p.rule = rule;
    for (int i = draw_below(&seed, 4); i > 0; i--) spoil_description(&p, rule, options);
    move_arrays(&p, &good, 0);
    if (draw_below(&seed, 4) == 0) spoil_array(&p);
    return p;
}

TEST(a_refused_step_changes_nothing_and_an_accepted_one_stays_inside_its_buffers) {
    int outcomes[FASTOPT_SHARED_ARRAY + 1] = {0};
    for (uint64_t i = 0; i < 10000; i++)
        ON_EVERY_ISA {
            describe("case %d", (int)i);
            seed = i << 32;
            fastopt_options options = options_for(draw_below(&seed, ALL_EXTRAS + 1));
            fastopt_param params[2];
            params[0] = make_param(draw_recipe(&seed, 2, 5));
            params[1] = spoilt_param(&options);
            uint64_t before = hash_params(params, 2);
            uint64_t results = mix(hash_results(params), hash_results(params + 1));

            double total;
            fastopt_squared_norm(params, 2, &options, &total);
            CHECK(hash_params(params, 2) == before);

            fastopt_result result;
            fastopt_status status = fastopt_step(params, 2, &options, &result);
            if (status > FASTOPT_NONFINITE_GRADIENT) CHECK(!result.applied && result.culprit != 0);
            bool zeroed = status == FASTOPT_NONFINITE_GRADIENT && options.zero_grads;
            if (status != FASTOPT_OK && !result.applied)
                CHECK(zeroed ? mix(hash_results(params), hash_results(params + 1)) == results
                             : hash_params(params, 2) == before);
            outcomes[status]++;
            release_buffers();
        }
    for (int status = 0; status <= FASTOPT_RESERVED_FIELD; status++) {
        describe("the fuzz never reached status %d", status);
        CHECK(outcomes[status] > 0);
    }
}

TEST(state_init_refuses_or_stays_inside_the_size_it_asked_for) {
    for (uint64_t i = 0; i < 10000; i++) {
        describe("case %d", (int)i);
        seed = i << 32;
        fastopt_param p = spoilt_param(&(fastopt_options){0}), before;
        memcpy(&before, &p, sizeof p);
        fastopt_storage storage = {.state_dtype = any_dtype(), .stochastic_rounding = i % 2};
        size_t bytes = 0;
        fastopt_status sized = fastopt_state_size(&p, &storage, &bytes);
        char *memory = new_buffer(bytes, 0);
        fastopt_status status = fastopt_state_init(&p, &storage, memory);
        CHECK(status == sized || (status == FASTOPT_NULL_POINTER && !p.weights));
        if (status != FASTOPT_OK) {
            CHECK(memcmp(&p, &before, sizeof p) == 0);
        } else {
            p.weights = p.grad = p.copy = NULL;
            p.rows = NULL;
            array arrays[MAX_ARRAYS];
            for (int a = list_arrays(&p, arrays); a-- > 0;)
                CHECK(arrays[a].data >= memory &&
                      arrays[a].data + arrays[a].bytes <= memory + bytes);
        }
        record(mix(status, bytes));
        release_buffers();
    }
}
