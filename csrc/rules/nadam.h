/* NAdam: Adam with Nesterov momentum on a schedule. State: exp_avg, exp_avg_sq. */
#pragma once

#include "adam.h"

/* 0.96^x, with the fraction of x from the exponential's series. */
static double nadam_decay(double x) {
    if (x < 0) return 1 / nadam_decay(-x);
    if (x > 16384) return 0; /* near underflow */
    uint64_t whole = (uint64_t)x;
    double y = (x - (double)whole) * -0.040821994520255166, series = 1; /* log(0.96) */
    for (int term = 9; term > 0; term--) series = 1 + series * (y / term);
    return power(0.96, whole) * series;
}

static double nadam_momentum(const fastopt_rule *r, double t) {
    return r->beta1 * (1 - 0.5 * nadam_decay(t * r->momentum_decay));
}

static double nadam_product(const fastopt_rule *r, fastopt_clock clock) {
    return (clock.step == 0 ? 1 : clock.carried[0]) * nadam_momentum(r, step_number(clock));
}

static void nadam_carry(const fastopt_rule *r, fastopt_clock *clock) {
    clock->carried[0] = nadam_product(r, *clock);
}

static const hyperparameter nadam_table[] = {
    FIELD(lr, 2e-3, AMOUNT),
    BETAS_AND_EPS,
    FIELD(momentum_decay, 4e-3, AMOUNT),
    {0},
};

static const rule_traits nadam_traits = {
    .name = "NAdam",
    .hyperparameters = nadam_table,
    .states = {{.is_signed = true}, {.is_signed = false}},
    .state_count = 2,
    .carry = nadam_carry,
};

typedef struct {
    mix m, v, ahead;
    real lr, v_correction;
    epsilon eps;
} nadam_constants;

static nadam_constants nadam_prepare(const fastopt_rule *r, fastopt_clock clock, double tiny) {
    double t = step_number(clock), product = nadam_product(r, clock);
    double mu = nadam_momentum(r, t), mu_next = nadam_momentum(r, t + 1);
    double v_correction = 1 / bias_correction(r->beta2, clock);
    return (nadam_constants){
        .m = decay_by(r->beta1),
        .v = decay_by(r->beta2),
        .ahead = {(real)(mu_next / (1 - product * mu_next)), (real)((1 - mu) / (1 - product))},
        .lr = (real)r->lr,
        .v_correction = (real)v_correction,
        .eps = epsilon_of(r->eps, false, underflow(r->beta2, clock, tiny) * v_correction),
    };
}

INLINE vec nadam_step(nadam_constants k, element *e) {
    vec m = e->state[0] = blend(k.m, e->state[0], e->g);
    vec v = e->state[1] = blend(k.v, e->state[1], e->g2);
    return k.lr * (blend(k.ahead, m, e->g) / root(v * k.v_correction, k.eps));
}
