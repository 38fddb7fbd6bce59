/* Adamax: Adam under the infinity norm. State: exp_avg, exp_inf. */
#pragma once

static const hyperparameter adamax_table[] = {
    FIELD(lr, 2e-3, AMOUNT),
    FIELD(beta1, 0.9, FIRST_BETA),
    FIELD(beta2, 0.999, DECAY),
    FIELD(eps, 1e-8, AMOUNT),
    {0},
};

static const rule_traits adamax_traits = {
    .name = "Adamax",
    .hyperparameters = adamax_table,
    .states = {{.is_signed = true}, {.is_signed = false}},
    .state_count = 2,
};

typedef struct {
    mix m;
    real beta2, step_size, eps;
} adamax_constants;

static adamax_constants adamax_prepare(const fastopt_rule *r, fastopt_clock clock, double tiny) {
    return (adamax_constants){
        .m = decay_by(r->beta1),
        .beta2 = (real)r->beta2,
        .step_size = (real)(r->lr / bias_correction(r->beta1, clock)),
        .eps = (real)fmax(r->eps, sqrt(tiny)), /* so that u outlasts m */
    };
}

INLINE vec adamax_step(adamax_constants k, element *e) {
    vec m = e->state[0] = blend(k.m, e->state[0], e->g);
    vec u = e->state[1] = maximum(k.beta2 * e->state[1], absolute(e->g) + k.eps);
    return k.step_size * (m / u);
}
