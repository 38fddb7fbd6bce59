/* Adagrad. State: sum. */
#pragma once

static const hyperparameter adagrad_table[] = {
    FIELD(lr, 1e-2, AMOUNT),
    FIELD(lr_decay, 0, AMOUNT),
    FIELD(initial_accumulator_value, 0, AMOUNT),
    FIELD(eps, 1e-10, AMOUNT),
    FIELD(eps_inside_sqrt, false, FLAG),
    FIELD(rowwise, false, FLAG),
    {0},
};

static rule_needs adagrad_needs(const fastopt_rule *r) {
    return (rule_needs){.state_count = 1, .reductions = r->rowwise ? ROW_MEAN : 0};
}

static const rule_traits adagrad_traits = {
    .name = "Adagrad",
    .hyperparameters = adagrad_table,
    .states = {{.per_row = true, .starts_as = PLACE(initial_accumulator_value)}},
    .state_count = 1,
    .reductions = ROW_MEAN,
    .needs = adagrad_needs,
};

typedef struct {
    epsilon eps; /* first: where it straddles two registers, Clang passes it through memory */
    real lr;
} adagrad_constants;

static adagrad_constants adagrad_prepare(const fastopt_rule *r, fastopt_clock clock, double tiny) {
    double lr = r->lr / (1 + (double)clock.step * r->lr_decay);
    return (adagrad_constants){epsilon_of(r->eps, r->eps_inside_sqrt, underflow(1, clock, tiny)),
                               (real)lr};
}

INLINE vec adagrad_step(adagrad_constants k, element *e) {
    vec sum = e->state[0] += e->g2;
    return k.lr * (e->g / root(sum, k.eps));
}
