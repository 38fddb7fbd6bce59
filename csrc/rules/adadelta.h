/* Adadelta. State: square_avg, acc_delta. */
#pragma once

static const hyperparameter adadelta_table[] = {
    FIELD(lr, 1, AMOUNT),
    FIELD(rho, 0.9, FRACTION),
    FIELD(eps, 1e-6, AMOUNT),
    {0},
};

static const rule_traits adadelta_traits = {
    .name = "Adadelta",
    .hyperparameters = adadelta_table,
    /* Each step sets the size of the next, so int8's rounding errors would compound. */
    .states = {{.min_bytes = 2}, {.min_bytes = 2}},
    .state_count = 2,
};

typedef struct {
    real lr, s_eps, u_eps;
    mix average;
} adadelta_constants;

static adadelta_constants adadelta_prepare(const fastopt_rule *r, fastopt_clock clock,
                                           double tiny) {
    double lost = underflow(r->rho, clock, tiny);
    return (adadelta_constants){(real)r->lr, epsilon_of(r->eps, true, lost).inside,
                                epsilon_of(r->eps, true, 0).inside, decay_by(r->rho)};
}

INLINE vec adadelta_step(adadelta_constants k, element *e) {
    vec s = e->state[0] = blend(k.average, e->state[0], e->g2);
    vec delta = e->g / square_root(s + k.s_eps) * square_root(e->state[1] + k.u_eps);
    e->state[1] = blend(k.average, e->state[1], delta * delta);
    return k.lr * delta;
}
