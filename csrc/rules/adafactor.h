/* Adafactor. State: variance for a vector; a matrix's is factored into row_var and col_var. */
#pragma once

enum {
    ADAFACTOR_DECAY,
    ADAFACTOR_EPS1,
    ADAFACTOR_EPS2,
    ADAFACTOR_D,
    ADAFACTOR_RELATIVE,
    ADAFACTOR_SCALED
};

static const hyperparameter adafactor_table[] = {
    FIELD(lr, 1e-2, AMOUNT),
    SLOT(ADAFACTOR_DECAY, beta2_decay, -0.8, {{-DBL_MAX, 0}, {-DBL_MAX, 0}, false}),
    SLOT(ADAFACTOR_EPS1, eps1, -1, ANY_NUMBER), /* below zero: the arithmetic's own epsilon */
    SLOT(ADAFACTOR_EPS2, eps2, 1e-3, AMOUNT),
    SLOT(ADAFACTOR_D, d, 1, {{1, DBL_MAX}, {1, DBL_MAX}, false}),
    SLOT(ADAFACTOR_RELATIVE, relative_step, true, FLAG),
    SLOT(ADAFACTOR_SCALED, scale_parameter, true, FLAG),
    FIELD(decoupled_weight_decay, true, FLAG),
    {0},
};

static factoring adafactor_factoring(const fastopt_rule *r, fastopt_clock clock, double tiny) {
    double eps = r->slots[ADAFACTOR_EPS1] < 0 ? EPSILON : r->slots[ADAFACTOR_EPS1];
    return (factoring){1 - real_power(step_number(clock), r->slots[ADAFACTOR_DECAY]),
                       fmax(eps, tiny)};
}

static double adafactor_rate(const fastopt_rule *r, fastopt_clock clock, tensor_norms x) {
    double weights_rms = x.norm[0] / sqrt(x.size), update_rms = x.norm[1] / sqrt(x.size);
    double rate = r->lr;
    if (r->slots[ADAFACTOR_RELATIVE] != 0) rate = fmin(rate, 1 / sqrt(step_number(clock)));
    if (r->slots[ADAFACTOR_SCALED] != 0) rate *= fmax(r->slots[ADAFACTOR_EPS2], weights_rms);
    return rate / fmax(1, update_rms / r->slots[ADAFACTOR_D]);
}

static rule_needs adafactor_needs(const fastopt_rule *r) {
    (void)r;
    return (rule_needs){.state_count = 1, .reductions = FACTORED};
}

static const rule_traits adafactor_traits = {
    .name = "Adafactor",
    .hyperparameters = adafactor_table,
    .states = {{.min_bytes = 4}},
    .state_count = 1,
    .optional_states = 1,
    .reductions = FACTORED,
    .needs = adafactor_needs,
    .factoring = adafactor_factoring,
    .measures = 2,
    .tensor_factor = adafactor_rate,
};

typedef struct {
    mix v;
    real largest_inverse;
} adafactor_constants;

static adafactor_constants adafactor_prepare(const fastopt_rule *r, fastopt_clock clock,
                                             double tiny) {
    factoring f = adafactor_factoring(r, clock, tiny);
    double lost = underflow(f.beta, clock, tiny);
    return (adafactor_constants){decay_by(f.beta), (real)(1 / fmax(f.least_mean, sqrt(lost)))};
}

INLINE vec adafactor_step(adafactor_constants k, element *e) {
    if (e->state_count)
        e->inverse_rms = 1 / square_root(e->state[0] = blend(k.v, e->state[0], e->g2));
    vec update = e->g * minimum(e->inverse_rms, splat(k.largest_inverse));
    e->measured[0] = e->weight, e->measured[1] = update;
    return e->factor * update;
}
