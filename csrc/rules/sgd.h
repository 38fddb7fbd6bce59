/* SGD, with momentum in its summed, averaged and Nesterov forms. State: momentum_buffer. */
#pragma once

static const hyperparameter sgd_table[] = {
    FIELD(lr, 1e-3, AMOUNT),
    FIELD(momentum, 0, AMOUNT),
    FIELD(dampening, 0, ANY_NUMBER),
    FIELD(nesterov, false, FLAG),
    FIELD(averaged_momentum, false, FLAG),
    {0},
};

static rule_needs sgd_needs(const fastopt_rule *r) {
    return (rule_needs){.state_count = r->momentum != 0};
}

static bool sgd_is_consistent(const fastopt_rule *r) {
    if (r->nesterov && r->momentum == 0) return false;
    return r->dampening == 0 || !(r->nesterov || r->averaged_momentum);
}

static const rule_traits sgd_traits = {
    .name = "SGD",
    .hyperparameters = sgd_table,
    .states = {{.is_signed = true}},
    .state_count = 1,
    .optional_states = 1,
    .needs = sgd_needs,
    .is_consistent = sgd_is_consistent,
};

typedef struct {
    real lr;
    mix m, ahead;
    bool nesterov;
} sgd_constants;

static sgd_constants sgd_prepare(const fastopt_rule *r, fastopt_clock clock, double tiny) {
    (void)tiny;
    double dampening = r->averaged_momentum ? r->momentum : clock.step == 0 ? 0 : r->dampening;
    mix m = {(real)r->momentum, (real)(1 - dampening)};
    return (sgd_constants){
        (real)r->lr, m, {m.old, r->averaged_momentum ? m.fresh : 1}, r->nesterov};
}

INLINE vec sgd_step(sgd_constants k, element *e) {
    if (e->state_count == 0) return k.lr * e->g;
    vec m = e->state[0] = blend(k.m, e->state[0], e->g);
    return k.lr * (k.nesterov ? blend(k.ahead, m, e->g) : m);
}
