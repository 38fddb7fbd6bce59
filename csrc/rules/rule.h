/* What a rule is written in. A rule called `name` defines:
 *
 *   name_traits     its hyperparameters, state arrays and reductions: see ../traits.h
 *   name_constants  what one step needs besides the element itself
 *   name_prepare    those constants, worked out in float64 once per parameter. `tiny` is the
 *                   smallest number that does not flush to zero.
 *   name_step       updates the element's state, and returns what to subtract from its weight;
 *                   or, under `returns_weight`, the new weight
 *
 * A rule with a `tensor_factor` runs twice. The first run sets `measured`, and its other results
 * are dropped. The second has the `factor` that follows from their norms over the tensor.
 *
 * A per-row state's new value may depend on g2, per-row state and constants, and nothing else. */
#pragma once

#include "powers.h"

typedef struct {
    vec weight;      /* under `returns_weight`, after any decoupled decay */
    vec g;           /* unscaled, clipped, and with any L2 decay added */
    vec g2;          /* g squared, or the rule's reduction of it */
    vec inverse_rms; /* under FACTORED. It may be infinite, and NaN past the last element. */
    vec state[FASTOPT_MAX_STATES];
    int state_count;
    vec measured[2];
    real factor;
    real lowest, highest; /* the weights' bounds */
} element;

/* The loop projects every new weight. A rule does so itself only if its state depends on that. */
INLINE vec project(const element *e, vec weight) {
    return minimum(splat(e->highest), maximum(splat(e->lowest), weight)); /* NaN stays NaN */
}

/* Of two norms. A tensor whose gradient has stopped would otherwise reach a factor past float32. */
INLINE double trust_ratio(double above, double below) { return fmin(above / below, 0x1p100); }

INLINE double own_decoupled_decay(const fastopt_rule *r) {
    return r->decoupled_weight_decay ? r->weight_decay : 0;
}

/* An exponential moving average. */
typedef struct {
    real old, fresh;
} mix;

INLINE mix decay_by(double beta) { return (mix){(real)beta, (real)(1 - beta)}; }
INLINE vec blend(mix k, vec average, vec sample) { return k.old * average + k.fresh * sample; }

INLINE double step_number(fastopt_clock clock) { return (double)clock.step + 1; }

/* Rises to 1 over so many steps. */
INLINE double warmed_up(fastopt_clock clock, double steps) {
    return step_number(clock) < steps ? step_number(clock) / steps : 1;
}

/* The most that flushing to zero can have taken from a sum of squares that decays by `beta`: at
 * each step, the new term and the decayed sum. */
INLINE double underflow(double beta, fastopt_clock clock, double tiny) {
    double t = step_number(clock);
    return 2 * tiny * (t * (1 - beta) > 1 ? 1 / (1 - beta) : t);
}

/* The epsilon of a divisor, inside its root and beside it. */
typedef struct {
    real inside, outside;
} epsilon;

/* The root gets back what its sum may have `lost`, unless eps is large enough to hide that. So
 * underflow never lengthens a step, and a zero gradient gives a zero step even when eps is 0. */
INLINE epsilon epsilon_of(double eps, bool inside_root, double lost) {
    if (eps < 0) eps = 0;
    if (inside_root) return (epsilon){.inside = (real)(eps + lost)};
    return (epsilon){eps * eps < 0x1p48 * lost ? (real)lost : 0, (real)eps};
}

/* For a divisor whose root is taken of `factor` times the quantity that eps was meant for. */
INLINE epsilon scaled_epsilon(double eps, bool inside_root, double lost, double factor) {
    if (inside_root) return epsilon_of(eps * factor, true, lost);
    return epsilon_of((real)eps * sqrt(factor), false, lost);
}

INLINE vec root(vec x, epsilon eps) { return square_root(x + eps.inside) + eps.outside; }
INLINE vec root_at_least(vec x, epsilon eps) {
    return maximum(splat(eps.outside), square_root(x + eps.inside));
}

INLINE double bias_correction(double beta, fastopt_clock clock) {
    if (step_number(clock) * (1 - fabs(beta)) > 40) return 1; /* the power is too small to show */
    return 1 - power(beta, (uint64_t)clock.step + 1);
}
