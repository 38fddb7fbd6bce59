/* Adam and AdamW. State: exp_avg, exp_avg_sq, and max_exp_avg_sq under amsgrad. */
#pragma once

enum { ADAM_EPS_BEFORE_CORRECTION };

#define BETAS_AND_EPS \
    FIELD(beta1, 0.9, FIRST_BETA), FIELD(beta2, 0.999, SECOND_BETA), FIELD(eps, 1e-8, AMOUNT)
#define ADAM_TABLE                                                        \
    FIELD(lr, 1e-3, AMOUNT), BETAS_AND_EPS, FIELD(amsgrad, false, FLAG),  \
        FIELD(eps_inside_sqrt, false, FLAG), FIELD(rowwise, false, FLAG), \
        SLOT(ADAM_EPS_BEFORE_CORRECTION, eps_before_correction, false, FLAG)
#define ADAM_STATE                                                                           \
    .states = {{.is_signed = true}, {.per_row = true}, {.per_row = true}}, .state_count = 3, \
    .optional_states = 1, .reductions = ROW_MEAN, .needs = adam_needs

static const hyperparameter adam_table[] = {ADAM_TABLE, {0}};

static const hyperparameter adamw_table[] = {
    ADAM_TABLE,
    FIELD(weight_decay, 1e-2, AMOUNT),
    FIELD(decoupled_weight_decay, true, FLAG),
    {0},
};

static rule_needs adam_needs(const fastopt_rule *r) {
    return (rule_needs){.state_count = r->amsgrad ? 3 : 2, .reductions = r->rowwise ? ROW_MEAN : 0};
}

static const rule_traits adam_traits = {.name = "Adam", .hyperparameters = adam_table, ADAM_STATE};
static const rule_traits adamw_traits = {
    .name = "AdamW", .hyperparameters = adamw_table, ADAM_STATE};

typedef struct {
    mix m, v;
    real step_size;
    epsilon eps;
} adam_constants;

/* For the rules that build on Adam, and bring a rate of their own. */
static adam_constants adam_at_rate(double lr, const fastopt_rule *r, fastopt_clock clock,
                                   double tiny) {
    /* v's bias correction moves out of the root, into the step size and epsilon. */
    double v_bias = bias_correction(r->beta2, clock), lost = underflow(r->beta2, clock, tiny);
    return (adam_constants){
        .m = decay_by(r->beta1),
        .v = decay_by(r->beta2),
        .step_size = (real)(lr * sqrt(v_bias) / bias_correction(r->beta1, clock)),
        .eps = scaled_epsilon(r->eps, r->eps_inside_sqrt, lost, v_bias),
    };
}

static adam_constants adam_prepare(const fastopt_rule *r, fastopt_clock clock, double tiny) {
    adam_constants k = adam_at_rate(r->lr, r, clock, tiny);
    if (r->slots[ADAM_EPS_BEFORE_CORRECTION] != 0)
        k.eps = epsilon_of(r->eps, r->eps_inside_sqrt, underflow(r->beta2, clock, tiny));
    return k;
}

/* Updates the moments, and returns what divides the first of them. */
INLINE vec adam_divisor(adam_constants k, element *e) {
    e->state[0] = blend(k.m, e->state[0], e->g);
    vec v = e->state[1] = blend(k.v, e->state[1], e->g2);
    if (e->state_count == 3) v = e->state[2] = maximum(v, e->state[2]);
    return root(v, k.eps);
}

INLINE vec adam_move(adam_constants k, vec m, vec divisor) { return k.step_size * (m / divisor); }

INLINE vec adam_step(adam_constants k, element *e) {
    vec divisor = adam_divisor(k, e);
    return adam_move(k, e->state[0], divisor);
}
