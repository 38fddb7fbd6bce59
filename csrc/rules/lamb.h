/* LAMB: Adam's direction, at a length that follows the tensor's own. State: exp_avg, exp_avg_sq. */
#pragma once

#include "adam.h"

static const hyperparameter lamb_table[] = {
    FIELD(lr, 1e-3, AMOUNT),
    FIELD(beta1, 0.9, FIRST_BETA),
    FIELD(beta2, 0.999, SECOND_BETA),
    FIELD(eps, 1e-6, AMOUNT),
    FIELD(decoupled_weight_decay, true, FLAG),
    {0},
};

static double lamb_rate(const fastopt_rule *r, fastopt_clock clock, tensor_norms x) {
    (void)clock;
    double weights = x.norm[0], direction = x.norm[1];
    return weights > 0 && direction > 0 ? r->lr * trust_ratio(weights, direction) : r->lr;
}

static const rule_traits lamb_traits = {
    .name = "LAMB",
    .hyperparameters = lamb_table,
    .states = {{.is_signed = true}, {.is_signed = false}},
    .state_count = 2,
    .own_decay = OWN_DECOUPLED,
    .measures = 2,
    .tensor_factor = lamb_rate,
};

typedef struct {
    adam_constants adam;
    real decay;
} lamb_constants;

static lamb_constants lamb_prepare(const fastopt_rule *r, fastopt_clock clock, double tiny) {
    return (lamb_constants){adam_at_rate(1, r, clock, tiny), (real)own_decoupled_decay(r)};
}

INLINE vec lamb_step(lamb_constants k, element *e) {
    vec direction = adam_step(k.adam, e) + k.decay * e->weight;
    e->measured[0] = e->weight, e->measured[1] = direction;
    return e->factor * direction;
}
