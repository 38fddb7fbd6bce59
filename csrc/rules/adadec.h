/* AdaDec: Adagrad that forgets, fed the sum of g^2 over a window of steps. State: sum. */
#pragma once

static const hyperparameter adadec_table[] = {
    FIELD(lr, 1e-2, AMOUNT),
    FIELD(gamma, 0.999, {.at_start = {0, 1}, .at_step = {0, DBL_MAX}}),
    FIELD(window, 1, INTEGER(1, FASTOPT_MAX_WINDOW)),
    FIELD(eps, 1, AMOUNT),
    {0},
};

static rule_needs adadec_needs(const fastopt_rule *r) {
    return (rule_needs){.state_count = 1,
                        .reductions = r->window > 1 ? WINDOW_SUM : 0,
                        .earlier_steps = r->window - 1};
}

static const rule_traits adadec_traits = {
    .name = "AdaDec",
    .hyperparameters = adadec_table,
    .states = {{.is_signed = false}},
    .state_count = 1,
    .reductions = WINDOW_SUM,
    .needs = adadec_needs,
};

typedef struct {
    real lr, gamma, eps;
} adadec_constants;

static adadec_constants adadec_prepare(const fastopt_rule *r, fastopt_clock clock, double tiny) {
    double lost = underflow(r->gamma, clock, tiny) * r->window;
    return (adadec_constants){(real)r->lr, (real)r->gamma, epsilon_of(r->eps, true, lost).inside};
}

INLINE vec adadec_step(adadec_constants k, element *e) {
    vec sum = e->state[0] = k.gamma * e->state[0] + e->g2;
    return k.lr * (e->g / square_root(k.eps + sum));
}
