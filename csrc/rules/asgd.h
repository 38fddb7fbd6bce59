/* ASGD: SGD at a falling rate, with an average of the weights. State: ax. Carries: eta, mu. */
#pragma once

enum { ASGD_LAMBD, ASGD_T0 };

static const hyperparameter asgd_table[] = {
    FIELD(lr, 1e-2, AMOUNT),
    SLOT(ASGD_LAMBD, lambd, 1e-4, AMOUNT),
    FIELD(alpha, 0.75, ANY_NUMBER),
    SLOT(ASGD_T0, t0, 1e6, ANY_NUMBER),
    {0},
};

static void asgd_carry(const fastopt_rule *r, fastopt_clock *clock) {
    double t = step_number(*clock), slowdown = fmax(1, 1 + r->slots[ASGD_LAMBD] * r->lr * t);
    clock->carried[0] = r->lr / real_power(slowdown, r->alpha);
    clock->carried[1] = 1 / fmax(1, t - r->slots[ASGD_T0]);
}

static const rule_traits asgd_traits = {
    .name = "ASGD",
    .hyperparameters = asgd_table,
    .states = {{.is_signed = true, .starts_as_weights = true}},
    .state_count = 1,
    .returns_weight = true,
    .needs_dense = true,
    .carry = asgd_carry,
};

typedef struct {
    real eta, shrink, mu;
} asgd_constants;

static asgd_constants asgd_prepare(const fastopt_rule *r, fastopt_clock clock, double tiny) {
    (void)tiny;
    double eta = clock.step ? clock.carried[0] : r->lr, mu = clock.step ? clock.carried[1] : 1;
    return (asgd_constants){(real)eta, (real)(1 - r->slots[ASGD_LAMBD] * eta), (real)mu};
}

INLINE vec asgd_step(asgd_constants k, element *e) {
    vec weight = project(e, k.shrink * e->weight - k.eta * e->g), average = e->state[0];
    e->state[0] = k.mu == 1 ? weight : average + k.mu * (weight - average);
    return weight;
}
