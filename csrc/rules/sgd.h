/* SGD, with momentum in its summed, averaged and Nesterov forms. State: momentum_buffer. */
#pragma once

static state_layout sgd_layout(const fastopt_rule *r) {
    return (state_layout){.count = r->momentum != 0, .is_signed = {true}};
}

static const rule_traits sgd_traits = {
    .defaults = {.lr = 1e-3},
    .optional = {.momentum = 1, .dampening = 1, .nesterov = true, .averaged_momentum = true},
    .layout = sgd_layout,
    .fewest_states = 0,
    .most_states = 1,
};

typedef struct {
    real lr;
    mix m;
    bool nesterov;
} sgd_constants;

static sgd_constants sgd_prepare(const fastopt_rule *r, fastopt_clock clock) {
    double dampening = r->averaged_momentum ? r->momentum : clock.step == 0 ? 0 : r->dampening;
    return (sgd_constants){(real)r->lr, {(real)r->momentum, (real)(1 - dampening)}, r->nesterov};
}

INLINE vec sgd_step(sgd_constants k, element *e) {
    if (e->state_count == 0) return k.lr * e->g;
    vec m = e->state[0] = blend(k.m, e->state[0], e->g);
    return k.lr * (k.nesterov ? blend(k.m, m, e->g) : m);
}
