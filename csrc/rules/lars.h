/* LARS: momentum on a gradient that is scaled to the tensor's length. State: momentum_buffer. */
#pragma once

enum { LARS_TRUST };

static const hyperparameter lars_table[] = {
    FIELD(lr, 1, AMOUNT),
    FIELD(momentum, 0.9, AMOUNT),
    SLOT(LARS_TRUST, trust_coefficient, 1e-3, AMOUNT),
    FIELD(eps, 1e-8, AMOUNT),
    {0},
};

INLINE double lars_decay(const fastopt_rule *r) {
    return r->decoupled_weight_decay ? 0 : r->weight_decay;
}

static double lars_ratio(const fastopt_rule *r, fastopt_clock clock, tensor_norms x) {
    (void)clock;
    double weights = x.norm[0], gradient = x.norm[1];
    if (weights == 0 || gradient == 0) return 1;
    return r->slots[LARS_TRUST] * trust_ratio(weights, gradient + lars_decay(r) * weights + r->eps);
}

static const rule_traits lars_traits = {
    .name = "LARS",
    .hyperparameters = lars_table,
    .states = {{.is_signed = true}},
    .state_count = 1,
    .own_decay = OWN_L2,
    .measures = 2,
    .tensor_factor = lars_ratio,
};

typedef struct {
    real lr, momentum, decay;
} lars_constants;

static lars_constants lars_prepare(const fastopt_rule *r, fastopt_clock clock, double tiny) {
    (void)clock, (void)tiny;
    return (lars_constants){(real)r->lr, (real)r->momentum, (real)lars_decay(r)};
}

INLINE vec lars_step(lars_constants k, element *e) {
    e->measured[0] = e->weight, e->measured[1] = e->g;
    vec m = e->state[0] = k.momentum * e->state[0] + e->factor * (e->g + k.decay * e->weight);
    return k.lr * m;
}
