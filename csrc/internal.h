/* What the driver, which is compiled once, shares with the kernels, compiled per instruction set.
 */
#pragma once

#include <math.h>
#include <string.h>

#include "traits.h"

#if defined(__FAST_MATH__) || __FINITE_MATH_ONLY__ || defined(__ASSOCIATIVE_MATH__) || \
    defined(__RECIPROCAL_MATH__)
#error "fastopt needs IEEE arithmetic: compile it without -ffast-math"
#endif

#define INLINE static inline __attribute__((always_inline, unused))
#define NOINLINE static __attribute__((noinline, unused))
#define UNLIKELY(condition) __builtin_expect(!!(condition), 0)
#define ASSUME(condition) ((condition) ? (void)0 : __builtin_unreachable())
#define LENGTH(array) (sizeof(array) / sizeof *(array))

/* The norm is summed in chunks of this many elements, counted from each parameter's start. */
enum { NORM_CHUNK = 2048 };

INLINE int64_t smaller(int64_t a, int64_t b) { return a < b ? a : b; }
INLINE int64_t larger(int64_t a, int64_t b) { return a > b ? a : b; }
INLINE int64_t divide_up(int64_t a, int64_t b) { return (a + b - 1) / b; }

INLINE size_t dtype_size(int dtype) {
    return dtype == FASTOPT_FLOAT64   ? 8
           : dtype == FASTOPT_FLOAT32 ? 4
           : dtype == FASTOPT_INT8    ? 1
                                      : 2;
}

INLINE void *element_at(const void *array, int dtype, int64_t index) {
    return (char *)array + index * (int64_t)dtype_size(dtype);
}

INLINE int wide_dtype(const fastopt_param *param) {
    return param->weight_dtype == FASTOPT_FLOAT64 ? FASTOPT_FLOAT64 : FASTOPT_FLOAT32;
}

/* `bytes` is a multiple of 8. */
INLINE bool all_zero(const void *memory, size_t bytes) {
    uint64_t any = 0, word;
#pragma GCC unroll 16
    for (size_t i = 0; i < bytes; i += sizeof word) {
        memcpy(&word, (const char *)memory + i, sizeof word);
        any |= word;
    }
    return any == 0;
}

INLINE double read_place(const fastopt_rule *rule, place at) {
    const void *member = (const char *)rule + at.offset;
    if (at.size == sizeof(double)) return *(const double *)member;
    return at.size == sizeof(int32_t) ? *(const int32_t *)member : *(const bool *)member;
}

INLINE rule_needs needs_of(const rule_traits *traits, const fastopt_rule *rule) {
    if (traits->needs) return traits->needs(rule);
    return (rule_needs){.state_count = traits->state_count, .reductions = traits->reductions};
}

INLINE bool is_matrix(const fastopt_param *p) {
    return p->matrices | p->matrix_rows | p->matrix_columns;
}

/* What is left of a rule's needs for a parameter of this shape. */
INLINE rule_needs needs_for_shape(rule_needs needs, const fastopt_param *p) {
    if (UNLIKELY(needs.reductions & FACTORED)) {
        if (is_matrix(p)) needs.state_count = 0;
        if (!is_matrix(p)) needs.reductions = 0;
    }
    return needs;
}

/* Then `grad` has no elements, and may point anywhere. */
INLINE bool has_no_values(const fastopt_param *p) {
    return (p->sparse || p->left) && !p->mask && (p->offsets ? p->bag_count : p->row_count) == 0;
}

INLINE bool has_bounds(const fastopt_rule *rule) { return rule->bounds[0] < rule->bounds[1]; }

INLINE bool walks_rows(rule_needs needs) { return needs.reductions & ROW_MEAN; }

/* State for a row, or that starts as the weights, is wide. Rows would cut through int8's blocks. */
INLINE size_t min_bytes_of(const state_array *state, rule_needs needs) {
    if (state->starts_as_weights || (state->per_row && walks_rows(needs))) return 4;
    size_t declared = state->min_bytes > needs.min_bytes ? state->min_bytes : needs.min_bytes;
    bool rules_out_int8 = walks_rows(needs) || (state->is_signed && state->starts_as.size);
    return rules_out_int8 && declared < 2 ? 2 : declared;
}

/* A sparse gradient's distinct rows, as positions in `rows` or in `mask`. */
typedef struct {
    int64_t count;
    int32_t *first; /* each distinct row's first position, ascending */
    int32_t *next;  /* by position: where the same row comes again, or 0. NULL under a mask. */
    int32_t *bag;   /* by position; NULL with no bags */
} distinct_rows;

/* Part of a parameter: elements; or rows, where the gradient is sparse or the rule walks rows; or
 * bands, in the pass that sums columns. */
typedef struct {
    const fastopt_param *param; /* for an outer product, a copy whose `grad` is multiplied out */
    int64_t index;              /* among the call's parameters */
    const distinct_rows *rows;  /* NULL when dense */
    int64_t begin, end;
} slice;

/* Some rows and columns of an outer product, and where the first of those elements goes. */
typedef struct {
    int64_t row, rows, column, columns;
    void *out;
} rectangle;

/* Kernels multiply whole strips of columns, so they may write this far outside a rectangle's row.
 */
enum { WIDEST_STRIP = 32 };
enum { PACKED_ROWS = 32 }; /* of the left factor, which a thread's scratch holds at once */

INLINE int64_t height_of(const fastopt_param *p) { return p->size / p->row_width; }

/* What one step does to every gradient. */
typedef struct {
    double factor; /* unscaling and clipping by norm */
    double max_value;
    uint64_t seed;
    bool zero_grads;
    bool prefetches; /* the step's arrays are unlikely to be in a core's own cache */
} step_extras;

/* sum * 2^exponent: squares of float64 gradients outgrow a double. */
typedef struct {
    double sum;
    int exponent;
} square_sum;

INLINE square_sum add_square_sums(square_sum a, square_sum b) {
    if (a.exponent == b.exponent) return (square_sum){a.sum + b.sum, a.exponent};
    if (a.sum == 0 || b.sum == 0) return a.sum == 0 ? b : a;
    int top = a.exponent > b.exponent ? a.exponent : b.exponent;
    return (square_sum){ldexp(a.sum, a.exponent - top) + ldexp(b.sum, b.exponent - top), top};
}

/* Lets a run of parameters with one rule and one step count share their preparation. */
typedef struct {
    const fastopt_rule *rule; /* NULL when empty */
    fastopt_clock clock;
    int dtype;
    double tiny; /* the smallest normal number that arithmetic and state both hold */
    rule_needs needs;
    double constants[24];
} preparation_cache;

/* One instruction set's code for one arithmetic type. */
typedef struct {
    /* Returns whether the guard held any element back. */
    bool (*update)(const slice *slice, const step_extras *extras, preparation_cache *cache);
    square_sum (*measure)(const slice *slice);
    /* These fill a parameter's `sums`, in this order: see sums.h. */
    void (*sum_bands)(const slice *slice, const step_extras *extras);
    void (*sum_columns)(const fastopt_param *param);
    void (*advance_factors)(const fastopt_param *param);
    void (*sum_chunks)(const slice *slice, const step_extras *extras, preparation_cache *cache);
    void (*widen_weights)(const fastopt_param *param, void *copy);
    /* For outer products: see loop/products.h. */
    void (*pack_right)(const fastopt_param *param, void *packed);
    void (*multiply)(const fastopt_param *param, const void *right, void *scratch, rectangle part);
    void (*sum_gram)(const void *factor, int dtype, int64_t batch, int64_t length, void *gram,
                     void *scratch);
    const rule_traits *const *rules; /* by kind */
    int rule_count;
} kernel_set;

/* isa.c */
const kernel_set *fastopt_kernels(int dtype);
const rule_traits *fastopt_traits(int32_t kind); /* NULL if unknown */

/* hyperparameters.c */
fastopt_status fastopt_check_rule(const fastopt_rule *rule, bool at_step);

/* validate.c. fastopt_check_params also gathers the `reductions` of all the rules, and adds
 * TENSOR_NORMS if one has a tensor_factor. */
enum { TENSOR_NORMS = 256 };
fastopt_status fastopt_check_description(const fastopt_param *param);
fastopt_status fastopt_check_options(const fastopt_options *options);
fastopt_status fastopt_check_gradients(const fastopt_param *params, int64_t count,
                                       int64_t *culprit);
fastopt_status fastopt_check_params(const fastopt_param *params, int64_t count,
                                    const fastopt_options *options, int64_t *culprit,
                                    int *reductions);

/* sharing.c: a parameter that repeats an array or a clock, or -1. Expects valid parameters. */
int64_t fastopt_find_shared_array(const fastopt_param *params, int64_t count,
                                  const fastopt_options *options);
