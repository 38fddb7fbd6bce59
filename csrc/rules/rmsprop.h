/* RMSprop. State: square_avg, grad_avg if centered, momentum_buffer if there is momentum. */
#pragma once

static const hyperparameter rmsprop_table[] = {
    FIELD(lr, 1e-2, AMOUNT),
    FIELD(alpha, 0.99, FRACTION),
    FIELD(eps, 1e-8, AMOUNT),
    FIELD(momentum, 0, AMOUNT),
    FIELD(centered, false, FLAG),
    FIELD(eps_inside_sqrt, false, FLAG),
    {0},
};

static rule_needs rmsprop_needs(const fastopt_rule *r) {
    /* The centered variance is a small difference of large numbers, which rounding would swamp. */
    return (rule_needs){.state_count = (uint8_t)(1 + r->centered + (r->momentum > 0)),
                        .min_bytes = r->centered ? 4 : 1};
}

static const rule_traits rmsprop_traits = {
    .name = "RMSprop",
    .hyperparameters = rmsprop_table,
    .states = {{.is_signed = false}, {.is_signed = true}, {.is_signed = true}},
    .state_count = 3,
    .optional_states = 2,
    .needs = rmsprop_needs,
};

typedef struct {
    real lr, momentum;
    mix average;
    epsilon eps;
    bool centered;
} rmsprop_constants;

static rmsprop_constants rmsprop_prepare(const fastopt_rule *r, fastopt_clock clock, double tiny) {
    double lost = underflow(r->alpha, clock, tiny);
    return (rmsprop_constants){(real)r->lr, (real)r->momentum, decay_by(r->alpha),
                               epsilon_of(r->eps, r->eps_inside_sqrt, lost), r->centered};
}

INLINE vec rmsprop_step(rmsprop_constants k, element *e) {
    bool centered = e->state_count > 1 && k.centered;
    vec variance = e->state[0] = blend(k.average, e->state[0], e->g2);
    if (centered) {
        vec mean = e->state[1] = blend(k.average, e->state[1], e->g);
        variance = maximum(variance - mean * mean, splat(0));
    }
    vec direction = e->g / root(variance, k.eps);
    int last = e->state_count - 1;
    if (last > centered) direction = e->state[last] = k.momentum * e->state[last] + direction;
    return k.lr * direction;
}
