/* RAdam: momentum SGD until the variance of Adam's rate is bounded, then Adam, rectified.
 * State: exp_avg, exp_avg_sq. */
#pragma once

#include "adam.h"

static const hyperparameter radam_table[] = {
    FIELD(lr, 1e-3, AMOUNT),
    BETAS_AND_EPS,
    {0},
};

static const rule_traits radam_traits = {
    .name = "RAdam",
    .hyperparameters = radam_table,
    .states = {{.is_signed = true}, {.is_signed = false}},
    .state_count = 2,
};

typedef struct {
    mix m, v;
    real step_size;
    epsilon eps;
    bool adaptive;
} radam_constants;

static radam_constants radam_prepare(const fastopt_rule *r, fastopt_clock clock, double tiny) {
    double t = step_number(clock), v_bias = bias_correction(r->beta2, clock);
    double limit = 2 / (1 - r->beta2) - 1;
    double rho = limit - 2 * t * power(r->beta2, (uint64_t)clock.step + 1) / v_bias;
    double step_size = r->lr / bias_correction(r->beta1, clock);
    if (rho > 5)
        step_size *=
            sqrt(v_bias * (rho - 4) * (rho - 2) * limit / ((limit - 4) * (limit - 2) * rho));
    return (radam_constants){decay_by(r->beta1), decay_by(r->beta2), (real)step_size,
                             epsilon_of(r->eps, false, underflow(r->beta2, clock, tiny)), rho > 5};
}

INLINE vec radam_step(radam_constants k, element *e) {
    vec m = e->state[0] = blend(k.m, e->state[0], e->g);
    vec v = e->state[1] = blend(k.v, e->state[1], e->g2);
    return k.step_size * (k.adaptive ? m / root(v, k.eps) : m);
}
