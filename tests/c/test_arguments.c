/* Each kind of mistake gets its own status, names its parameter, and changes nothing. */
#include <math.h>
#include <string.h>

#include "tensor.h"

/* A good call on two parameters, of which a test spoils the second. */
static fastopt_param params[2], *const p = &params[1];
static fastopt_rule *rule;
static fastopt_options options;

static void start(int kind, bool sparse) {
    release_buffers();
    params[0] = make_param((recipe){FASTOPT_SGD, .rows = 1, .width = 9});
    params[1] = make_param((recipe){kind, .rows = 4, .width = 6, .sparse = sparse});
    rule = (fastopt_rule *)p->rule;
    options = (fastopt_options){.zero_grads = true};
}

static void expect(fastopt_status status, int64_t culprit) {
    uint64_t before = hash_params(params, 1);
    fastopt_result result;
    CHECK(fastopt_step(params, 2, &options, &result) == status);
    CHECK(result.culprit == culprit && !result.applied && hash_params(params, 1) == before);
}

#define REFUSED(kind, sparse, mistake, status, culprit)                  \
    (describe("%s", #mistake), start(FASTOPT_##kind, sparse), (mistake), \
     expect(FASTOPT_##status, culprit))
#define DENSE(kind, mistake, status) REFUSED(kind, false, mistake, status, 1)
#define SPARSE(mistake, status) REFUSED(ADAM, true, mistake, status, 1)
#define OPTION(mistake, status) REFUSED(ADAM, false, mistake, status, -1)

TEST(bad_rules_are_refused) {
    DENSE(ADAM, p->rule = NULL, NULL_POINTER);
    DENSE(ADAM, rule->kind = 1000, BAD_RULE);
    DENSE(ADAM, *rule = fastopt_default_rule(-1), BAD_RULE);
    DENSE(ADAM, rule->slots[FASTOPT_SLOTS - 1] = 1, RESERVED_FIELD);
    DENSE(ADAM, rule->beta1 = -1, BAD_HYPERPARAMETER);
    DENSE(ADAM, rule->lr = (double)INFINITY, BAD_HYPERPARAMETER);
    DENSE(ADAM, rule->eps = (double)NAN, BAD_HYPERPARAMETER);
    DENSE(ADAM, rule->beta2 = 1, BAD_HYPERPARAMETER);
    DENSE(ADAM, rule->bounds[0] = 1, BAD_HYPERPARAMETER);
    DENSE(ADAM, rule->bounds[1] = (double)NAN, BAD_HYPERPARAMETER);
    DENSE(ADADEC, rule->window = 0, BAD_HYPERPARAMETER);
    DENSE(ADADEC, rule->window = FASTOPT_MAX_WINDOW + 1, BAD_HYPERPARAMETER);
}

static void expect_only_a_step_to_accept(void) {
    size_t bytes;
    CHECK(fastopt_state_size(p, NULL, &bytes) == FASTOPT_BAD_HYPERPARAMETER);
    CHECK(fastopt_state_init(p, NULL, new_buffer(4096, 0)) == FASTOPT_BAD_HYPERPARAMETER);
    for (int step = 0; step < 3; step++) CHECK(fastopt_step(params, 2, NULL, NULL) == FASTOPT_OK);
}

#define ONLY_AT_A_STEP(kind, edit) \
    (describe("%s", #edit), start(FASTOPT_##kind, false), (edit), expect_only_a_step_to_accept())

TEST(a_step_accepts_what_a_scheduler_may_give) {
    ONLY_AT_A_STEP(ADAM, rule->lr = -1);
    ONLY_AT_A_STEP(ADAM, rule->weight_decay = -4e-21);
    ONLY_AT_A_STEP(ADAM, rule->eps = -4e-21);
    ONLY_AT_A_STEP(NADAM, rule->beta1 = -0.5);
    ONLY_AT_A_STEP(NADAM, rule->momentum_decay = -0.1);
    ONLY_AT_A_STEP(ADAGRAD, rule->lr_decay = -0.1);
    ONLY_AT_A_STEP(SGD, rule->nesterov = true);
}

TEST(rules_and_hyperparameters_are_reached_by_name) {
    CHECK(fastopt_kind_named("SGD") == FASTOPT_SGD && fastopt_kind_named("Lion") == FASTOPT_LION);
    CHECK(fastopt_kind_named("Eve") == -1 && fastopt_kind_named(NULL) == -1);
    fastopt_rule r = fastopt_default_rule(fastopt_kind_named("AdaDec"));
    double value;
    CHECK(fastopt_get_hyperparameter(&r, "gamma", &value) == FASTOPT_OK && value == 0.999);
    CHECK(fastopt_set_hyperparameter(&r, "lr", 0.5) == FASTOPT_OK && r.lr == 0.5);
    CHECK(fastopt_set_hyperparameter(&r, "window", 7) == FASTOPT_OK && r.window == 7);
    CHECK(fastopt_set_hyperparameter(&r, "maximize", 1) == FASTOPT_OK && r.maximize);
    CHECK(fastopt_get_hyperparameter(&r, "window", &value) == FASTOPT_OK && value == 7);

    fastopt_rule before = r;
    CHECK(fastopt_set_hyperparameter(&r, "beta1", 0.5) == FASTOPT_BAD_RULE);
    CHECK(fastopt_get_hyperparameter(&r, "beta1", &value) == FASTOPT_BAD_RULE);
    CHECK(fastopt_set_hyperparameter(&r, "window", 2.5) == FASTOPT_BAD_HYPERPARAMETER);
    CHECK(fastopt_set_hyperparameter(&r, "maximize", 2) == FASTOPT_BAD_HYPERPARAMETER);
    CHECK(fastopt_set_hyperparameter(&r, "lr", (double)NAN) == FASTOPT_BAD_HYPERPARAMETER);
    CHECK(fastopt_set_hyperparameter(&r, NULL, 0) == FASTOPT_NULL_POINTER);
    CHECK(fastopt_get_hyperparameter(&r, "lr", NULL) == FASTOPT_NULL_POINTER);
    CHECK(memcmp(&r, &before, sizeof r) == 0);
}

TEST(an_option_of_another_rule_is_refused) {
    DENSE(NADAM, rule->rowwise = true, BAD_RULE);
    DENSE(ADAM, rule->window = 2, BAD_RULE);
    DENSE(NADAM, rule->amsgrad = true, BAD_RULE);
    DENSE(ADAGRAD, rule->momentum = 0.9, BAD_RULE);
    DENSE(LION, rule->eps = 1e-8, BAD_RULE);
}

TEST(state_that_an_edited_rule_lacks_is_refused) {
    DENSE(SGD, rule->momentum = 0.9, NULL_POINTER);
    DENSE(ADAM, rule->amsgrad = true, NULL_POINTER);
    DENSE(ADADEC, rule->window = 2, NULL_POINTER);
}

TEST(what_a_rule_with_sums_lacks_is_refused) {
    DENSE(LAMB, p->sums = NULL, NULL_POINTER);
    DENSE(LAMB, p->sparse = true, UNSUPPORTED_WITH_ROWS);
    DENSE(ASGD, p->sparse = true, UNSUPPORTED_WITH_ROWS);
    DENSE(LAMB, (p->matrices = 1, p->matrix_rows = 4, p->matrix_columns = 6), BAD_SIZE);
    DENSE(ADAFACTOR, (p->matrices = 1, p->matrix_rows = 4, p->matrix_columns = 5), BAD_SIZE);
    DENSE(ADAFACTOR, (p->matrices = 1, p->matrix_rows = 4, p->matrix_columns = 6), NULL_POINTER);
    OPTION(options.phase = FASTOPT_UPDATE + 1, BAD_OPTION);
}

TEST(bad_arrays_are_refused) {
    DENSE(ADAM, p->size = -1, BAD_SIZE);
    DENSE(ADAM, p->size = INT64_MAX, BAD_SIZE);
    DENSE(ADAM, p->weights = NULL, NULL_POINTER);
    DENSE(ADAM, p->clock = NULL, NULL_POINTER);
    DENSE(ADAM, p->state_dtype[1] = FASTOPT_INT8, NULL_POINTER);
    DENSE(ADAM, p->weight_dtype = FASTOPT_INT8, BAD_DTYPE);
    DENSE(ADAM, p->grad_dtype = 200, BAD_DTYPE);
    DENSE(ADAM, p->state_dtype[0] = FASTOPT_FLOAT16, BAD_DTYPE);
    DENSE(ADADELTA, p->state_dtype[0] = FASTOPT_INT8, BAD_DTYPE);
    DENSE(ADAM, p->low_bits = new_buffer(48, 0), BAD_DTYPE);
    DENSE(ADAM, p->grad = (char *)p->grad + 2, BAD_ALIGNMENT);
    DENSE(ADAM, p->clock->step = -1, BAD_CLOCK);
    DENSE(ADAM, p->clock->step = INT64_MAX, BAD_CLOCK);
    DENSE(ADAM, p->reserved[0] = 1, RESERVED_FIELD);
}

TEST(bad_rows_are_refused) {
    SPARSE(((int64_t *)p->rows)[3] = 4, BAD_ROW);
    SPARSE(((int64_t *)p->rows)[0] = -1, BAD_ROW);
    SPARSE(((int64_t *)p->rows)[1] = INT64_MIN, BAD_ROW);
    SPARSE(p->size = 0, BAD_ROW);
    SPARSE(p->rows = NULL, NULL_POINTER);
    SPARSE(p->row_width = 5, BAD_SIZE);
    SPARSE(p->row_width = 0, BAD_SIZE);
    SPARSE(p->row_count = INT32_MAX + (int64_t)1, BAD_SIZE);
    SPARSE(p->ema = new_buffer(96, 0), UNSUPPORTED_WITH_ROWS);
    SPARSE((p->state_dtype[0] = FASTOPT_INT8, p->scales[0] = new_buffer(4, 0)),
           UNSUPPORTED_WITH_ROWS);
}

TEST(rows_without_sparse_are_refused) {
    SPARSE(p->sparse = false, BAD_ROW);
    SPARSE((p->sparse = false, p->rows = NULL), BAD_ROW);
    SPARSE((p->sparse = false, p->row_count = 0), BAD_ROW);
}

TEST(an_array_or_a_clock_given_twice_is_refused) {
    DENSE(ADAM, p->clock = params[0].clock, SHARED_ARRAY);
    DENSE(ADAM, (p->clock = params[0].clock, p->size = 0), SHARED_ARRAY);
    DENSE(ADAM, options.steps_taken = &p->clock->step, SHARED_ARRAY);
    DENSE(ADAM, *p = params[0], SHARED_ARRAY);
    DENSE(ADAM, p->weights = params[0].weights, SHARED_ARRAY);
    DENSE(ADAM, p->state[1] = p->state[0], SHARED_ARRAY);
    DENSE(ADAM, p->state[0] = p->weights, SHARED_ARRAY);
    DENSE(ADAM, p->ema = p->weights, SHARED_ARRAY);
    DENSE(ADAM, p->copy = p->state[1], SHARED_ARRAY);
    DENSE(ADAM, p->grad = params[0].grad, SHARED_ARRAY); /* which the step would zero */
    DENSE(ADAM, (p->grad = p->weights, options.zero_grads = false), SHARED_ARRAY);
    DENSE(ADAM, (p->grad = p->state[1], options.zero_grads = false), SHARED_ARRAY);
}

TEST(what_a_step_does_not_write_may_be_shared) {
    recipe r = {FASTOPT_ADAM, .rows = 1, .width = 9};
    fastopt_param all[] = {make_param(r), make_param(r), make_param(r), make_param(r)};
    all[1].grad = all[0].grad;
    all[2] = all[0], all[2].grad = NULL;
    all[3].size = 0, all[3].weights = all[0].weights;
    CHECK(fastopt_step(all, 4, NULL, NULL) == FASTOPT_OK);
    CHECK(fastopt_step(all, 4, &(fastopt_options){.zero_grads = true}, NULL) ==
          FASTOPT_SHARED_ARRAY);
}

TEST(tied_weights_are_found_however_far_apart_and_after_good_steps) {
    enum { COUNT = 3000 };
    static fastopt_param all[COUNT];
    static fastopt_clock clocks[COUNT];
    static float weights[COUNT], grad = 1;
    fastopt_rule sgd = fastopt_default_rule(FASTOPT_SGD);
    for (int i = 0; i < COUNT; i++)
        all[i] = (fastopt_param){
            .rule = &sgd, .size = 1, .weights = &weights[i], .grad = &grad, .clock = &clocks[i]};
    uint64_t seed = 5;
    for (int i = 0; i < 100; i++) {
        CHECK(fastopt_step(all, COUNT, NULL, NULL) == FASTOPT_OK);
        int later = 1 + draw_below(&seed, COUNT - 1);
        all[later].weights = &weights[draw_below(&seed, later)];
        fastopt_result result;
        CHECK(fastopt_step(all, COUNT, NULL, &result) == FASTOPT_SHARED_ARRAY);
        CHECK(result.culprit == later && clocks[0].step == i + 1);
        all[later].weights = &weights[later];
    }
}

TEST(bad_options_are_refused) {
    static double negative = -1;
    static int64_t full = INT64_MAX;
    OPTION(options.grad_scale = (double)INFINITY, BAD_OPTION);
    OPTION(options.max_grad_norm = (double)NAN, BAD_OPTION);
    OPTION(options.max_grad_value = -1, BAD_OPTION);
    OPTION(options.threads = -1, BAD_OPTION);
    OPTION(options.squared_norm = &negative, BAD_OPTION);
    OPTION(options.steps_taken = &full, BAD_CLOCK);
    OPTION(options.reserved[0] = 1, RESERVED_FIELD);
}

TEST(bad_calls_are_refused) {
    start(FASTOPT_ADAM, false);
    size_t bytes;
    CHECK(fastopt_step(NULL, 0, NULL, NULL) == FASTOPT_OK);
    CHECK(fastopt_step(NULL, 1, NULL, NULL) == FASTOPT_NULL_POINTER);
    CHECK(fastopt_step(params, -1, NULL, NULL) == FASTOPT_BAD_SIZE);
    CHECK(fastopt_squared_norm(params, 1, NULL, NULL) == FASTOPT_NULL_POINTER);
    CHECK(fastopt_state_size(NULL, NULL, &bytes) == FASTOPT_NULL_POINTER);
    CHECK(fastopt_state_size(p, NULL, NULL) == FASTOPT_NULL_POINTER);
    CHECK(fastopt_state_size(p, &(fastopt_storage){.state_dtype = FASTOPT_FLOAT16}, &bytes) ==
          FASTOPT_BAD_DTYPE);
    CHECK(fastopt_state_init(p, NULL, NULL) == FASTOPT_NULL_POINTER);
    CHECK(fastopt_state_init(p, NULL, new_buffer(4, 0)) == FASTOPT_BAD_ALIGNMENT);
    const char *isa = fastopt_isa();
    CHECK(fastopt_set_isa("sse9") == FASTOPT_UNKNOWN_ISA && strcmp(fastopt_isa(), isa) == 0);
}

TEST(every_status_has_its_own_message) {
    for (int32_t status = 0; status <= FASTOPT_SHARED_ARRAY; status++)
        for (int32_t other = -1; other < status; other++)
            CHECK(strcmp(fastopt_status_message(status), fastopt_status_message(other)) != 0);
    CHECK(strcmp(fastopt_status_message(INT32_MAX), "unknown status") == 0);
}
