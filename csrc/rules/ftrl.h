/* FTRL-Proximal: Adagrad with exact L1 and L2 penalties. State: sum, slope.
 *
 * `slope` is the usual z plus weight * root / lr, which is minus the penalties' slope at the
 * weight. Unlike z it depends on neither the rate nor the starting weights. */
#pragma once

enum { FTRL_BETA, FTRL_L1, FTRL_L2 };

static const hyperparameter ftrl_table[] = {
    FIELD(lr, 0.1, AMOUNT),
    SLOT(FTRL_BETA, beta, 1, AMOUNT),
    SLOT(FTRL_L1, l1, 0, PENALTY),
    SLOT(FTRL_L2, l2, 0, PENALTY),
    {0},
};

static const rule_traits ftrl_traits = {
    .name = "FTRL",
    .hyperparameters = ftrl_table,
    .states = {{.is_signed = false}, {.is_signed = true}},
    .state_count = 2,
    .returns_weight = true,
};

typedef struct {
    real lr, inverse_lr, l1, l2;
    epsilon beta;
} ftrl_constants;

static ftrl_constants ftrl_prepare(const fastopt_rule *r, fastopt_clock clock, double tiny) {
    return (ftrl_constants){(real)fmax(r->lr, 0), (real)(1 / fmax(r->lr, 0x1p-60)),
                            (real)r->slots[FTRL_L1], (real)r->slots[FTRL_L2],
                            epsilon_of(r->slots[FTRL_BETA], false, underflow(1, clock, tiny))};
}

INLINE vec ftrl_step(ftrl_constants k, element *e) {
    vec scale = root(e->state[0] += e->g2, k.beta), push = e->state[1] + e->g;
    vec pull = e->weight * scale * k.inverse_lr - push;
    vec l1_slope = minimum(splat(k.l1), maximum(splat(-k.l1), pull));
    vec step = k.lr * ((push + l1_slope + k.l2 * e->weight) / (scale + k.lr * k.l2));
    vec weight = project(e, choose((bitvec)(absolute(pull) < k.l1), splat(0), e->weight - step));
    e->state[1] = -l1_slope - k.l2 * weight;
    return weight;
}
