/* Lion: the sign of a blend of momentum and gradient. State: exp_avg. */
#pragma once

static state_layout lion_layout(const fastopt_rule *r) {
    (void)r;
    return (state_layout){.count = 1, .is_signed = {true}};
}

static const rule_traits lion_traits = {
    .defaults = {.lr = 1e-4, .beta1 = 0.9, .beta2 = 0.99, .decoupled_weight_decay = true},
    .layout = lion_layout,
    .fewest_states = 1,
    .most_states = 1,
};

typedef struct {
    real lr;
    mix direction, m;
} lion_constants;

static lion_constants lion_prepare(const fastopt_rule *r, fastopt_clock clock) {
    (void)clock;
    return (lion_constants){(real)r->lr, decay_by(r->beta1), decay_by(r->beta2)};
}

INLINE vec lion_step(lion_constants k, element *e) {
    vec direction = sign(blend(k.direction, e->state[0], e->g));
    e->state[0] = blend(k.m, e->state[0], e->g);
    return k.lr * direction;
}
