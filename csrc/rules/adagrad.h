/* Adagrad. State: sum. */
#pragma once

static const rule_traits adagrad_traits = {
    .defaults = {.lr = 1e-2, .eps = 1e-10},
    .optional = {.lr_decay = 1,
                 .initial_accumulator_value = 1,
                 .eps_inside_sqrt = true,
                 .rowwise = true},
    .layout = one_accumulator,
    .fewest_states = 1,
    .most_states = 1,
    .optional_statistic = ROW_MEAN,
};

typedef struct {
    real lr;
    epsilon eps;
} adagrad_constants;

static adagrad_constants adagrad_prepare(const fastopt_rule *r, fastopt_clock clock) {
    double lr = r->lr / (1 + (double)clock.step * r->lr_decay);
    return (adagrad_constants){(real)lr, epsilon_of(r->eps, r->eps_inside_sqrt)};
}

INLINE vec adagrad_step(adagrad_constants k, element *e) {
    vec sum = e->state[0] += e->g2;
    return k.lr * (e->g / root(sum, k.eps));
}
