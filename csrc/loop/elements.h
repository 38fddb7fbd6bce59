/* The innermost loop: gradient conditioning, the rule, weight decay and the guard, on wide data. */
#pragma once

#include "../rules/rule.h"

/* What turns a stored gradient into the one that the rule sees. */
typedef struct {
    bool needed, clips, decays;
    /* Two factors, because a huge norm's inverse is below the normal range. They carry maximize. */
    real first_factor, second_factor;
    real max_value, l2;
} conditioning;

typedef struct {
    conditioning gradient;
    real decay;  /* 1 - lr * decoupled weight decay */
    real factor; /* the tensor's, if the rule has one */
    real lowest, highest;
    bool has_bounds;
    real_bits margin; /* see out_of_range */
    const void *rule; /* the rule's own constants */
} step_constants;

/* Wide arrays for one run of elements: the caller's own, or decoded tiles. */
typedef struct {
    real *weights;
    const real *grad;
    real *state[FASTOPT_MAX_STATES];
    real *history; /* WINDOW_SUM: `planes` arrays, `plane_size` apart */
    int64_t planes, plane_size;
    real row_factor; /* FACTORED: their products are the elements' inverse_rms */
    const real *column_factors;
    /* ROW_MEAN: a per-row array's value before the step. `state` points at that row's place. */
    real row_mean, row_state[FASTOPT_MAX_STATES];
    bool prefetches; /* the arrays are the caller's own, and unlikely to be in the cache */
} operands;

/* What a loop is compiled for. */
typedef struct {
    uint8_t state_count, reductions;
    uint8_t row_states; /* a bit for each array that has one value per row */
    bool returns_weight;
} loop_shape;

INLINE loop_shape shape_of(const rule_traits *traits, int state_count, int reductions) {
    int row_states = 0;
#pragma GCC unroll 4
    for (int s = 0; s < FASTOPT_MAX_STATES; s++)
        if (reductions & ROW_MEAN && s < state_count && traits->states[s].per_row)
            row_states |= 1 << s;
    return (loop_shape){(uint8_t)state_count, (uint8_t)reductions, (uint8_t)row_states,
                        traits->returns_weight};
}

INLINE bool is_per_row(loop_shape shape, int s) { return shape.row_states >> s & 1; }

/* The constant bound lets Clang unroll it before it inlines, and so keep state in registers. */
#define EACH_STATE(s, shape)                                        \
    _Pragma("GCC unroll 4") for (int s = 0; s < FASTOPT_MAX_STATES; \
                                 s++) if (s < (shape).state_count)

typedef vec (*element_rule)(const void *constants, element *e);

INLINE vec condition(conditioning k, vec g, vec weight) {
    if (!UNLIKELY(k.needed)) return g;
    g = g * k.first_factor * k.second_factor;
    /* Adding g - g keeps clipping from hiding an infinity. */
    if (UNLIKELY(k.clips))
        g = minimum(maximum(g, splat(-k.max_value)), splat(k.max_value)) + (g - g);
    return UNLIKELY(k.decays) ? g + k.l2 * weight : g;
}

/* Stored values stay below half of the largest float, so that no rounding reaches infinity.
 * This sets the top bit of lanes that are beyond that, or NaN. */
INLINE bitvec out_of_range(vec x, real_bits margin) { return (bitvec)absolute(x) + margin; }
INLINE bitvec top_bit_mask(bitvec x) { return -(x >> (REAL_BITS - 1)); }

INLINE vec window_sum(const operands *x, vec square, int64_t i, int64_t left) {
    for (int64_t plane = 0; plane < x->planes; plane++)
        square += load_real(x->history + plane * x->plane_size + i, left);
    return square;
}

INLINE void shift_window(const operands *x, vec newer, bitvec held, int64_t i, int64_t left) {
    for (int64_t plane = 0; plane < x->planes; plane++) {
        real *slot = x->history + plane * x->plane_size + i;
        vec older = load_real(slot, left);
        store_real(slot, choose(held, older, newer), left);
        newer = older;
    }
}

INLINE vec old_state(loop_shape shape, const operands *x, int s, int64_t i, int64_t left) {
    return is_per_row(shape, s) ? splat(x->row_state[s]) : load_real(x->state[s] + i, left);
}

INLINE element load_element(loop_shape shape, const step_constants *k, const operands *x, int64_t i,
                            int64_t left) {
    vec weight = load_real(x->weights + i, left);
    vec g = condition(k->gradient, load_real(x->grad + i, left), weight);
    element e = {.weight = shape.returns_weight ? weight * k->decay : weight,
                 .g = g,
                 .g2 = shape.reductions & ROW_MEAN ? splat(x->row_mean) : g * g,
                 .state_count = shape.state_count,
                 .factor = k->factor,
                 .lowest = k->lowest,
                 .highest = k->highest};
    if (shape.reductions & WINDOW_SUM) e.g2 = window_sum(x, e.g2, i, left);
    if (shape.reductions & FACTORED)
        e.inverse_rms = x->row_factor * load_real(x->column_factors + i, left);
    EACH_STATE (s, shape) e.state[s] = old_state(shape, x, s, i, left);
    return e;
}

INLINE vec within_bounds(const step_constants *k, vec weight) {
    element e = {.lowest = k->lowest, .highest = k->highest};
    return UNLIKELY(k->has_bounds) ? project(&e, weight) : weight;
}

/* A sum of squares is a cheap sign that all of them are in range. */
INLINE bool is_surely_in_range(vec squares) { return all_below(squares, 0x1p127f); }

/* Updates the vector at `i`. Returns whether the guard held any of its lanes back. */
INLINE bool update_vector(element_rule rule, loop_shape shape, const step_constants *k,
                          const operands *x, int64_t i, int64_t left) {
    element e = load_element(shape, k, x, i, left);
    vec weight = load_real(x->weights + i, left), g = e.g, result = rule(k->rule, &e);
    vec unbounded = shape.returns_weight ? result : weight * k->decay - result;
    vec moved = within_bounds(k, unbounded), squares = {0};
    /* A rule that returns the weight may have clamped a bad gradient out of sight. */
    if (shape.returns_weight) squares = add_square(squares, g);
    EACH_STATE (s, shape) squares = add_square(squares, e.state[s]);
    squares = add_square(squares, unbounded); /* last, since it waits for any division */

    bitvec held = {0};
    bool any_held = false;
    if (UNLIKELY(!is_surely_in_range(squares))) {
        bitvec bad_state = {0}, bad_row = {0};
        EACH_STATE (s, shape) {
            bad_state |= out_of_range(e.state[s], k->margin);
            if (is_per_row(shape, s)) bad_row |= out_of_range(e.state[s], k->margin);
        }
        /* A weight that was out of range already, such as a mask of -inf, is not the step's fault.
         */
        bitvec bad_weight = out_of_range(moved, k->margin) & ~out_of_range(weight, k->margin);
        held = top_bit_mask(bad_state | bad_weight) | (bitvec)(g - g != 0);
        any_held = any_top_bit(held);
        moved = choose(held, weight, moved);
        EACH_STATE (s, shape) {
            bitvec kept = is_per_row(shape, s) ? top_bit_mask(bad_row) : held;
            e.state[s] = choose(kept, old_state(shape, x, s, i, left), e.state[s]);
        }
    }

    store_real(x->weights + i, moved, left);
    EACH_STATE (s, shape) {
        if (is_per_row(shape, s))
            *x->state[s] = e.state[s][0];
        else
            store_real(x->state[s] + i, e.state[s], left);
    }
    if (shape.reductions & WINDOW_SUM) shift_window(x, g * g, held, i, left);
    return any_held;
}

/* A processor's own prefetcher falls behind on several streams at once. The address may lie past
 * the array's end, where a prefetch does no harm. */
INLINE void prefetch_after(const real *at) {
    enum { BYTES_AHEAD = 1024 };
    __builtin_prefetch((void *)((uintptr_t)at + BYTES_AHEAD));
}

INLINE void prefetch_operands(loop_shape shape, const operands *x, int64_t i) {
    prefetch_after(x->weights + i), prefetch_after(x->grad + i);
    EACH_STATE (s, shape) prefetch_after(x->state[s] + i);
}

INLINE bool update_elements(element_rule rule, loop_shape shape, const step_constants *k,
                            const operands *x, int n) {
    bool held = false;
    int whole = n & -LANES;
    if (__builtin_constant_p(n)) {
        EACH_VECTOR (i, whole, LANES) held |= update_vector(rule, shape, k, x, i, LANES);
    } else {
        for (int64_t i = 0; i < whole; i += LANES) {
            if (UNLIKELY(x->prefetches)) prefetch_operands(shape, x, i);
            held |= update_vector(rule, shape, k, x, i, LANES);
        }
    }
    if (whole < n) held |= update_vector(rule, shape, k, x, whole, n & (LANES - 1));
    return held;
}

INLINE bool update_with_states(element_rule rule, const rule_traits *traits, int state_count,
                               int reductions, const step_constants *k, const operands *x, int n) {
#define WITH_STATES(count)                                                                       \
    if (count >= traits->state_count - traits->optional_states && count < traits->state_count && \
        count == state_count)                                                                    \
        return update_elements(rule, shape_of(traits, count, reductions), k, x, n);
    WITH_STATES(0)
    WITH_STATES(1)
    WITH_STATES(2)
    WITH_STATES(3)
#undef WITH_STATES
    return update_elements(rule, shape_of(traits, traits->state_count, reductions), k, x, n);
}

/* Picks a loop whose shape is a compile-time constant. The traits rule out those that a rule never
 * needs. */
INLINE bool update_in_shape(element_rule rule, const rule_traits *traits, int state_count,
                            int reductions, const step_constants *k, const operands *x, int n) {
    if (traits->reductions && (reductions || !traits->needs))
        return update_with_states(rule, traits, state_count, traits->reductions, k, x, n);
    return update_with_states(rule, traits, state_count, 0, k, x, n);
}

/* Running sums of the squares of a rule's `measured` values, each times its scale. */
typedef struct {
    lane_sums squares[2];
    vec largest_square; /* of a gradient */
    real scale[2];
} measurement;

/* Vector by vector, since GCC keeps a struct that is copied whole out of the registers. */
INLINE void copy_sums(measurement *to, const measurement *from) {
    EACH_VECTOR (part, SUM_VECTORS, 1) {
        to->squares[0].part[part] = from->squares[0].part[part];
        to->squares[1].part[part] = from->squares[1].part[part];
    }
    to->largest_square = from->largest_square;
}

/* Runs the rule on up to SUM_LANES elements, and drops all its results but `measured`. */
INLINE void measure_group(element_rule rule, loop_shape shape, const step_constants *k,
                          const operands *x, int start, int left, measurement *sums) {
    EACH_VECTOR (i, SUM_LANES, LANES) {
        if (i >= left) break;
        element e = load_element(shape, k, x, start + i, left - i);
        sums->largest_square = maximum(e.g * e.g, sums->largest_square);
        rule(k->rule, &e);
        vec first = e.measured[0] * sums->scale[0], second = e.measured[1] * sums->scale[1];
        sums->squares[0].part[i / LANES] += first * first;
        sums->squares[1].part[i / LANES] += second * second;
    }
}

INLINE void measure_elements(element_rule rule, loop_shape shape, const step_constants *k,
                             const operands *x, int n, measurement *m) {
    measurement sums = {.scale = {m->scale[0], m->scale[1]}};
    copy_sums(&sums, m);
    int whole = n & -SUM_LANES;
    for (int i = 0; i < whole; i += SUM_LANES) {
        if (x->prefetches) prefetch_operands(shape, x, i);
        measure_group(rule, shape, k, x, i, SUM_LANES, &sums);
    }
    if (whole < n) measure_group(rule, shape, k, x, whole, n - whole, &sums);
    copy_sums(m, &sums);
}

INLINE void measure_in_shape(element_rule rule, const rule_traits *traits, int reductions,
                             const step_constants *k, const operands *x, int n, measurement *m) {
    if (traits->reductions & reductions & FACTORED)
        measure_elements(rule, shape_of(traits, 0, FACTORED), k, x, n, m);
    else if (traits->tensor_factor)
        measure_elements(rule, shape_of(traits, traits->state_count, 0), k, x, n, m);
}
