/* What a rule is written in. A rule called `name` defines:
 *
 *   name_traits     its hyperparameters, state arrays and reductions: see ../traits.h
 *   name_constants  what one step needs besides the element itself
 *   name_prepare    those constants, worked out in float64 once per parameter. `tiny` is the
 *                   smallest number that does not flush to zero.
 *   name_step       updates the element's state, and returns what to subtract from its weight;
 *                   or, under `returns_weight`, the new weight
 *
 * A per-row state's new value may depend on g2, per-row state and constants, and nothing else. */
#pragma once

typedef struct {
    vec weight; /* under `returns_weight`, after any decoupled decay */
    vec g;      /* unscaled, clipped, and with any L2 decay added */
    vec g2;     /* g squared, or the rule's reduction of it */
    vec state[FASTOPT_MAX_STATES];
    int state_count;
} element;

/* An exponential moving average. */
typedef struct {
    real old, fresh;
} mix;

INLINE mix decay_by(double beta) { return (mix){(real)beta, (real)(1 - beta)}; }
INLINE vec blend(mix k, vec average, vec sample) { return k.old * average + k.fresh * sample; }

INLINE double step_number(fastopt_clock clock) { return (double)clock.step + 1; }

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

/* libm's pow rounds differently from one processor to the next, so powers are taken by squaring.
 * `low` carries the rounding errors, which fma gives exactly everywhere. */
static double power(double base, uint64_t exponent) {
    double high = 1, low = 0;
    for (int bit = 63 - __builtin_clzll(exponent | 1); bit >= 0; bit--) {
        double factor = exponent >> bit & 1 ? base : 1, square = high * high;
        low = fma(high, high, -square) + 2 * high * low;
        high = square * factor;
        low = fma(square, factor, -high) + low * factor;
    }
    return high + low;
}

INLINE double bias_correction(double beta, fastopt_clock clock) {
    if (step_number(clock) * (1 - fabs(beta)) > 40) return 1; /* the power is too small to show */
    return 1 - power(beta, (uint64_t)clock.step + 1);
}
