/* Schedule-free AdamW. The weights lie between the iterate z and its running average.
 * State: z, exp_avg_sq. Carries: lr_max, weight_sum. */
#pragma once

enum { SCHEDULE_FREE_WARMUP };

static const hyperparameter schedule_free_table[] = {
    FIELD(lr, 2.5e-3, AMOUNT),
    FIELD(beta1, 0.9, {{DBL_MIN, BELOW_ONE}, {DBL_MIN, BELOW_ONE}, false}),
    FIELD(beta2, 0.999, SECOND_BETA),
    FIELD(eps, 1e-8, AMOUNT),
    SLOT(SCHEDULE_FREE_WARMUP, warmup_steps, 0, STEP_COUNT),
    FIELD(decoupled_weight_decay, true, FLAG),
    {0},
};

INLINE double schedule_free_rate(const fastopt_rule *r, fastopt_clock clock) {
    return r->lr * warmed_up(clock, r->slots[SCHEDULE_FREE_WARMUP]);
}

static void schedule_free_carry(const fastopt_rule *r, fastopt_clock *clock) {
    double lr_max = fmax(schedule_free_rate(r, *clock), clock->step ? clock->carried[0] : 0);
    clock->carried[0] = lr_max;
    clock->carried[1] = (clock->step ? clock->carried[1] : 0) + lr_max * lr_max;
}

static const rule_traits schedule_free_traits = {
    .name = "ScheduleFreeAdamW",
    .hyperparameters = schedule_free_table,
    .states = {{.is_signed = true, .starts_as_weights = true}, {.is_signed = false}},
    .state_count = 2,
    .returns_weight = true,
    .needs_dense = true,
    .own_decay = OWN_DECOUPLED,
    .carry = schedule_free_carry,
};

typedef struct {
    mix v;
    real step_size, decay;
    real toward_z, along_z; /* how far the weights close in on z, and follow its move */
    epsilon eps;
    bool is_first;
} schedule_free_constants;

static schedule_free_constants schedule_free_prepare(const fastopt_rule *r, fastopt_clock clock,
                                                     double tiny) {
    fastopt_clock next = clock;
    schedule_free_carry(r, &next);
    double lr = schedule_free_rate(r, clock), v_bias = bias_correction(r->beta2, clock);
    double c = next.carried[1] > 0 ? next.carried[0] * next.carried[0] / next.carried[1] : 0;
    return (schedule_free_constants){
        .v = decay_by(r->beta2),
        .step_size = (real)(lr * sqrt(v_bias)),
        .decay = (real)(lr * own_decoupled_decay(r)),
        .toward_z = (real)c,
        .along_z = (real)(1 - r->beta1 * (1 - c)),
        .eps = scaled_epsilon(r->eps, false, underflow(r->beta2, clock, tiny), v_bias),
        .is_first = clock.step == 0,
    };
}

INLINE vec schedule_free_step(schedule_free_constants k, element *e) {
    vec z = k.is_first ? e->weight : e->state[0];
    vec v = e->state[1] = blend(k.v, e->state[1], e->g2);
    vec step = k.step_size * (e->g / root(v, k.eps)) + k.decay * e->weight;
    vec moved = e->state[0] = project(e, z - step);
    return e->weight + (k.toward_z * (z - e->weight) + k.along_z * (moved - z));
}
