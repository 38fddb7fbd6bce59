/* AdEMAMix: Adam plus a slow average of the gradient. State: exp_avg, exp_avg_sq, exp_avg_slow. */
#pragma once

#include "adam.h"

enum { ADEMAMIX_BETA3, ADEMAMIX_WARMUP };

static const hyperparameter ademamix_table[] = {
    FIELD(lr, 1e-3, AMOUNT),
    FIELD(beta1, 0.9, SECOND_BETA),
    FIELD(beta2, 0.999, SECOND_BETA),
    SLOT(ADEMAMIX_BETA3, beta3, 0.9999, SECOND_BETA),
    FIELD(alpha, 5, AMOUNT),
    FIELD(eps, 1e-8, AMOUNT),
    SLOT(ADEMAMIX_WARMUP, warmup_steps, 0, STEP_COUNT),
    FIELD(decoupled_weight_decay, true, FLAG),
    {0},
};

static const rule_traits ademamix_traits = {
    .name = "AdEMAMix",
    .hyperparameters = ademamix_table,
    .states = {{.is_signed = true}, {.is_signed = false}, {.is_signed = true, .min_bytes = 2}},
    .state_count = 3,
};

typedef struct {
    mix m, v, slow;
    mix step; /* the shares of m and of the slow average */
    epsilon eps;
} ademamix_constants;

static ademamix_constants ademamix_prepare(const fastopt_rule *r, fastopt_clock clock,
                                           double tiny) {
    double f = warmed_up(clock, r->slots[ADEMAMIX_WARMUP]), beta3 = r->slots[ADEMAMIX_BETA3];
    if (f < 1) beta3 = exponential(1 / ((1 - f) / logarithm(r->beta1) + f / logarithm(beta3)));
    adam_constants adam = adam_at_rate(r->lr, r, clock, tiny);
    double slow_share = r->lr * sqrt(bias_correction(r->beta2, clock)) * f * r->alpha;
    return (ademamix_constants){
        adam.m, adam.v, decay_by(beta3), {adam.step_size, (real)slow_share}, adam.eps};
}

INLINE vec ademamix_step(ademamix_constants k, element *e) {
    vec m = e->state[0] = blend(k.m, e->state[0], e->g);
    vec v = e->state[1] = blend(k.v, e->state[1], e->g2);
    vec slow = e->state[2] = blend(k.slow, e->state[2], e->g);
    return blend(k.step, m, slow) / root(v, k.eps);
}
