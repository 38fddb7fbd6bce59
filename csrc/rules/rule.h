/* What a rule is written in. A rule called `name` defines:
 *
 *   name_traits     its hyperparameters, state arrays and reductions: see ../traits.h
 *   name_constants  what one step needs besides the element itself
 *   name_prepare    those constants, worked out in float64 once per parameter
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

/* The epsilon of a divisor. It never falls below what squaring loses to underflow, so that a zero
 * gradient gives a zero step even when eps is 0. */
typedef struct {
    real inside, outside;
} epsilon;

INLINE epsilon epsilon_of(double eps, bool inside_root) {
    double floor = inside_root ? BY_REAL(0x1p-126, 0x1p-1022) : BY_REAL(0x1p-63, 0x1p-511);
    real value = (real)(eps > floor ? eps : floor);
    return inside_root ? (epsilon){.inside = value} : (epsilon){.outside = value};
}

/* For a divisor whose root is taken of `factor` times the quantity that eps was meant for. */
INLINE epsilon scaled_epsilon(double eps, bool inside_root, double factor) {
    if (inside_root) return epsilon_of(eps * factor, true);
    return (epsilon){.outside = (real)(epsilon_of(eps, false).outside * sqrt(factor))};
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

INLINE double step_number(fastopt_clock clock) { return (double)clock.step + 1; }
INLINE double bias_correction(double beta, fastopt_clock clock) {
    if (step_number(clock) * (1 - fabs(beta)) > 40) return 1; /* the power is too small to show */
    return 1 - power(beta, (uint64_t)clock.step + 1);
}
