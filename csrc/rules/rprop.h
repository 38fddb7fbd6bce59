/* Rprop: steps that grow while the gradient keeps its sign. State: prev, step_size. */
#pragma once

enum { RPROP_SHRINK, RPROP_GROW, RPROP_SMALLEST, RPROP_LARGEST };

static const hyperparameter rprop_table[] = {
    FIELD(lr, 1e-2, AMOUNT),
    SLOT(RPROP_SHRINK, eta1, 0.5, AMOUNT),
    SLOT(RPROP_GROW, eta2, 1.2, AMOUNT),
    SLOT(RPROP_SMALLEST, step_size1, 1e-6, AMOUNT),
    SLOT(RPROP_LARGEST, step_size2, 50, AMOUNT),
    {0},
};

static bool rprop_is_consistent(const fastopt_rule *r) {
    const double *x = r->slots;
    return 0 < x[RPROP_SHRINK] && x[RPROP_SHRINK] < 1 && 1 < x[RPROP_GROW] &&
           x[RPROP_SMALLEST] <= x[RPROP_LARGEST];
}

static const rule_traits rprop_traits = {
    .name = "Rprop",
    .hyperparameters = rprop_table,
    .states = {{.is_signed = true}, {.is_signed = false}},
    .state_count = 2,
    .is_consistent = rprop_is_consistent,
};

typedef struct {
    real first, shrink, grow, smallest, largest;
} rprop_constants;

static rprop_constants rprop_prepare(const fastopt_rule *r, fastopt_clock clock, double tiny) {
    (void)clock;
    const double *x = r->slots;
    return (rprop_constants){(real)r->lr, (real)x[RPROP_SHRINK], (real)x[RPROP_GROW],
                             (real)fmax(x[RPROP_SMALLEST], tiny),
                             (real)fmax(x[RPROP_LARGEST], tiny)};
}

INLINE vec rprop_step(rprop_constants k, element *e) {
    vec trend = sign(e->g) * e->state[0]; /* a product of two gradients could underflow */
    bitvec kept = (bitvec)(trend > 0), turned = (bitvec)(trend < 0);
    vec size = choose((bitvec)(e->state[1] == 0), splat(k.first), e->state[1]);
    size *= choose(kept, splat(k.grow), choose(turned, splat(k.shrink), splat(1)));
    size = e->state[1] = minimum(splat(k.largest), maximum(splat(k.smallest), size));
    vec g = e->state[0] = e->g - choose(turned, e->g, splat(0)); /* which flushes a subnormal */
    return size * sign(g);
}
