/* Adam and AdamW. State: exp_avg, exp_avg_sq, and max_exp_avg_sq under amsgrad. */
#pragma once

#define ADAM_DEFAULTS .beta1 = 0.9, .beta2 = 0.999, .eps = 1e-8
#define ADAM_STATE .layout = two_moments, .fewest_states = 2

static const rule_traits adam_traits = {
    .defaults = {.lr = 1e-3, ADAM_DEFAULTS},
    .optional = {.amsgrad = true, .eps_inside_sqrt = true},
    ADAM_STATE,
    .most_states = 3,
};

static const rule_traits adamw_traits = {
    .defaults = {.lr = 1e-3, ADAM_DEFAULTS, .weight_decay = 1e-2, .decoupled_weight_decay = true},
    .optional = {.amsgrad = true, .eps_inside_sqrt = true},
    ADAM_STATE,
    .most_states = 3,
};

typedef struct {
    mix m, v;
    real step_size;
    epsilon eps;
} adam_constants;

static adam_constants adam_prepare(const fastopt_rule *r, fastopt_clock clock) {
    /* v's bias correction moves out of the root, into the step size and epsilon. */
    double v_bias = bias_correction(r->beta2, clock);
    return (adam_constants){
        .m = decay_by(r->beta1),
        .v = decay_by(r->beta2),
        .step_size = (real)(r->lr * sqrt(v_bias) / bias_correction(r->beta1, clock)),
        .eps = scaled_epsilon(r->eps, r->eps_inside_sqrt, v_bias),
    };
}

INLINE vec adam_step(adam_constants k, element *e) {
    vec m = e->state[0] = blend(k.m, e->state[0], e->g);
    vec v = e->state[1] = blend(k.v, e->state[1], e->g2);
    if (e->state_count == 3) v = e->state[2] = maximum(v, e->state[2]);
    return k.step_size * (m / root(v, k.eps));
}
