/* StableAdamW: AdamW that slows down while a tensor's v is out of date. State: exp_avg, exp_avg_sq.
 */
#pragma once

#include "adam.h"

static const hyperparameter stable_adamw_table[] = {
    FIELD(lr, 1e-3, AMOUNT),
    FIELD(beta1, 0.9, FIRST_BETA),
    FIELD(beta2, 0.99, SECOND_BETA),
    FIELD(eps, 1e-6, AMOUNT),
    FIELD(weight_decay, 1e-2, AMOUNT),
    FIELD(decoupled_weight_decay, true, FLAG),
    {0},
};

static double stable_adamw_rate(const fastopt_rule *r, fastopt_clock clock, tensor_norms x) {
    (void)clock;
    return r->lr / fmax(1, x.norm[0] / sqrt(x.size));
}

static const rule_traits stable_adamw_traits = {
    .name = "StableAdamW",
    .hyperparameters = stable_adamw_table,
    .states = {{.is_signed = true}, {.is_signed = false}},
    .state_count = 2,
    .returns_weight = true,
    .own_decay = OWN_DECOUPLED,
    .measures = 1,
    .tensor_factor = stable_adamw_rate,
};

typedef struct {
    adam_constants adam;
    real decay, root_bias;
} stable_adamw_constants;

static stable_adamw_constants stable_adamw_prepare(const fastopt_rule *r, fastopt_clock clock,
                                                   double tiny) {
    return (stable_adamw_constants){adam_at_rate(1, r, clock, tiny), (real)own_decoupled_decay(r),
                                    (real)sqrt(bias_correction(r->beta2, clock))};
}

INLINE vec stable_adamw_step(stable_adamw_constants k, element *e) {
    vec direction = adam_step(k.adam, e);
    e->measured[0] = k.root_bias * (e->g / root_at_least(e->state[1], k.adam.eps));
    return e->weight * (1 - e->factor * k.decay) - e->factor * direction;
}
