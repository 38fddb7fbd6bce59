/* Adadelta. State: square_avg, acc_delta. */
#pragma once

static state_layout adadelta_layout(const fastopt_rule *r) {
    (void)r;
    /* Each step sets the size of the next, so int8's rounding errors would compound. */
    return (state_layout){.count = 2, .min_bytes = 2};
}

static const rule_traits adadelta_traits = {
    .defaults = {.lr = 1, .rho = 0.9, .eps = 1e-6},
    .layout = adadelta_layout,
    .fewest_states = 2,
    .most_states = 2,
};

typedef struct {
    real lr, eps;
    mix average;
} adadelta_constants;

static adadelta_constants adadelta_prepare(const fastopt_rule *r, fastopt_clock clock) {
    (void)clock;
    return (adadelta_constants){(real)r->lr, epsilon_of(r->eps, true).inside, decay_by(r->rho)};
}

INLINE vec adadelta_step(adadelta_constants k, element *e) {
    vec s = e->state[0] = blend(k.average, e->state[0], e->g2);
    vec delta = e->g / square_root(s + k.eps) * square_root(e->state[1] + k.eps);
    e->state[1] = blend(k.average, e->state[1], delta * delta);
    return k.lr * delta;
}
