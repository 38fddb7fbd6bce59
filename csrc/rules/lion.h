/* Lion: the sign of a blend of momentum and gradient. State: exp_avg. */
#pragma once

static const hyperparameter lion_table[] = {
    FIELD(lr, 1e-4, AMOUNT),
    FIELD(beta1, 0.9, DECAY),
    FIELD(beta2, 0.99, DECAY),
    FIELD(decoupled_weight_decay, true, FLAG),
    {0},
};

static const rule_traits lion_traits = {
    .name = "Lion",
    .hyperparameters = lion_table,
    .states = {{.is_signed = true}},
    .state_count = 1,
};

typedef struct {
    real lr;
    mix direction, m;
} lion_constants;

static lion_constants lion_prepare(const fastopt_rule *r, fastopt_clock clock, double tiny) {
    (void)clock, (void)tiny;
    return (lion_constants){(real)r->lr, decay_by(r->beta1), decay_by(r->beta2)};
}

INLINE vec lion_step(lion_constants k, element *e) {
    vec direction = sign(blend(k.direction, e->state[0], e->g));
    e->state[0] = blend(k.m, e->state[0], e->g);
    return k.lr * direction;
}
