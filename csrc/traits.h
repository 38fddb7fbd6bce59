/* How a rule declares its hyperparameters, its state and its reductions. Defaults, validation,
 * state layout, task cutting and the loops all follow from these declarations. */
#pragma once

#include <float.h>

#include "fastopt.h"

typedef struct {
    double low, high; /* both included */
} interval;

/* A hyperparameter must be sensible when state is made. At a step the formula need only be defined,
 * because schedulers overshoot. */
typedef struct {
    interval at_start, at_step;
    bool is_integer;
} range;

/* clang-format off */
#define BELOW_ONE (1 - 0x1p-53)
#define FINITE {-DBL_MAX, DBL_MAX}
#define ANY_NUMBER {FINITE, FINITE, false}
#define AMOUNT {{0, DBL_MAX}, FINITE, false}
#define PENALTY {{0, DBL_MAX}, {0, DBL_MAX}, false}
#define FRACTION {{0, 1}, {0, 1}, false}
#define DECAY {{0, BELOW_ONE}, FINITE, false}
#define FIRST_BETA {{0, BELOW_ONE}, {-BELOW_ONE, BELOW_ONE}, false} /* 1 - beta^t divides */
#define SECOND_BETA {{0, BELOW_ONE}, {0, BELOW_ONE}, false}         /* and a root is taken */
#define INTEGER(low, high) {{low, high}, {low, high}, true}
#define FLAG INTEGER(0, 1)
#define STEP_COUNT INTEGER(0, 0x1p53)

/* Where a hyperparameter lies in a fastopt_rule. Its size tells a double, an int32_t and a bool
 * apart. */
typedef struct {
    uint8_t offset, size;
} place;

#define PLACE(member) {offsetof(fastopt_rule, member), sizeof(((fastopt_rule *)0)->member)}

typedef struct {
    const char *name;
    place place;
    double default_value;
    range range;
} hyperparameter;

/* The entries of a rule's table, which ends with {0}. A hyperparameter that fastopt_rule
 * has a field for lies in that field. The others take slots, in the order of the rule's Python
 * declaration. */
#define FIELD(name, default_value, ...) {#name, PLACE(name), default_value, __VA_ARGS__}
#define SLOT(index, name, default_value, ...) {#name, PLACE(slots[index]), default_value, __VA_ARGS__}
/* clang-format on */

typedef struct {
    bool is_signed;
    uint8_t min_bytes; /* 2 keeps it out of int8, and 4 keeps it wide */
    bool per_row;      /* one value for each row while ROW_MEAN is in use; else one per element */
    /* It starts as zero, unless one of these is set. */
    bool starts_as_weights;
    place starts_as; /* a hyperparameter's value */
} state_array;

/* Each of these takes the place of the g^2 that a rule sees, so a rule has at most one of them. */
enum reduction {
    ROW_MEAN = 1,   /* the mean of g^2 over the element's row */
    WINDOW_SUM = 2, /* the sum of the element's g^2 over this step and earlier ones */
    FACTORED = 4,   /* a matrix's running mean of g^2, from those of its rows and columns. It takes
                     * the place of the rule's state. */
};

/* How a FACTORED estimate forgets, and the least that it divides by. */
typedef struct {
    double beta, least_mean;
} factoring;

/* A tensor's size, and the 2-norms of the two `measured` values of its elements. */
typedef struct {
    double size, norm[2];
} tensor_norms;

/* A weight decay that a rule's own formula applies. The loop applies any other. */
enum own_decay { OWN_L2 = 1, OWN_DECOUPLED };

/* The part of a rule's declarations that is in use under its present hyperparameters. */
typedef struct {
    uint8_t state_count; /* the first so many of its arrays */
    uint8_t min_bytes;   /* for all of them */
    uint8_t reductions;
    int32_t earlier_steps; /* in a WINDOW_SUM */
} rule_needs;

typedef struct {
    const char *name;
    /* Every rule also has weight_decay, decoupled_weight_decay, maximize and ema_decay, and lists
     * them only to give them a default other than zero. */
    const hyperparameter *hyperparameters;
    state_array states[FASTOPT_MAX_STATES];
    uint8_t state_count, optional_states; /* `needs` may leave out so many of the last arrays */
    uint8_t reductions;                   /* `needs` may leave them out too */
    bool returns_weight;                  /* its step returns the new weight */
    bool needs_dense;                     /* it has no meaning on sparse rows */
    uint8_t own_decay;
    uint8_t measures; /* how many `measured` values its step sets */

    /* These may be NULL. */
    rule_needs (*needs)(const fastopt_rule *rule);
    bool (*is_consistent)(const fastopt_rule *rule);               /* checked when state is made */
    void (*carry)(const fastopt_rule *rule, fastopt_clock *clock); /* before its step advances */
    /* `tiny` is the smallest number that does not flush to zero. */
    factoring (*factoring)(const fastopt_rule *rule, fastopt_clock clock, double tiny);
    /* Gives the `factor` of all of a tensor's elements. It costs a pass that measures them. */
    double (*tensor_factor)(const fastopt_rule *rule, fastopt_clock clock, tensor_norms norms);
} rule_traits;
