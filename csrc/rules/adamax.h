/* Adamax: Adam under the infinity norm. State: exp_avg, exp_inf. */
#pragma once

#include "adam.h"

static const rule_traits adamax_traits = {
    .defaults = {.lr = 2e-3, ADAM_DEFAULTS},
    ADAM_STATE,
    .most_states = 2,
};

typedef struct {
    mix m;
    real beta2, step_size, eps;
} adamax_constants;

static adamax_constants adamax_prepare(const fastopt_rule *r, fastopt_clock clock) {
    return (adamax_constants){
        .m = decay_by(r->beta1),
        .beta2 = (real)r->beta2,
        .step_size = (real)(r->lr / bias_correction(r->beta1, clock)),
        .eps = epsilon_of(r->eps, false).outside,
    };
}

INLINE vec adamax_step(adamax_constants k, element *e) {
    vec m = e->state[0] = blend(k.m, e->state[0], e->g);
    vec u = e->state[1] = maximum(k.beta2 * e->state[1], absolute(e->g) + k.eps);
    return k.step_size * (m / u);
}
