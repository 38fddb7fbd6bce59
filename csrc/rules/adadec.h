/* AdaDec: Adagrad that forgets, fed the sum of g^2 over a window of steps. State: sum. */
#pragma once

static const rule_traits adadec_traits = {
    .defaults = {.lr = 1e-2, .gamma = 0.999, .window = 1, .eps = 1},
    .layout = one_accumulator,
    .fewest_states = 1,
    .most_states = 1,
    .optional_statistic = WINDOW_SUM,
};

typedef struct {
    real lr, gamma, eps;
} adadec_constants;

static adadec_constants adadec_prepare(const fastopt_rule *r, fastopt_clock clock) {
    (void)clock;
    return (adadec_constants){(real)r->lr, (real)r->gamma, epsilon_of(r->eps, true).inside};
}

INLINE vec adadec_step(adadec_constants k, element *e) {
    vec sum = e->state[0] = k.gamma * e->state[0] + e->g2;
    return k.lr * (e->g / square_root(k.eps + sum));
}
