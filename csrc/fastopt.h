/* fastopt: gradient-descent update kernels on buffers that the caller owns.
 *
 *     fastopt_rule rule = fastopt_default_rule(FASTOPT_ADAM);
 *     fastopt_param param = {.rule = &rule, .size = n, .weights = w, .grad = g};
 *     size_t bytes;
 *     fastopt_state_size(&param, NULL, &bytes);
 *     fastopt_state_init(&param, NULL, malloc(bytes));
 *     for (...) { compute g; fastopt_step(&param, 1, NULL, NULL); }
 *
 * Calls are re-entrant, never print, exit or abort, and start no thread unless given a pool. A
 * dense step allocates nothing. A call that refuses its arguments has changed nothing. Results
 * have the same bits for any thread count, instruction set and floating-point mode of the host.
 * (A result that rounds up to the smallest normal number is kept by x86-64, and flushed by
 * AArch64.)
 *
 * Start every struct from zero: zero is each field's default. Later versions of one ABI give
 * meaning to the `reserved` fields, which must be zero until then, and never move a field. */
#ifndef FASTOPT_H
#define FASTOPT_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#if defined(__GNUC__) && !defined(_WIN32)
#define FASTOPT_API __attribute__((visibility("default")))
#else
#define FASTOPT_API
#endif

#ifdef __cplusplus
extern "C" {
#endif

/* BEGIN DECLARATIONS: cffi reads from here to the matching end. */

#define FASTOPT_ABI_VERSION 2
#define FASTOPT_MAX_STATES 4    /* state arrays per parameter */
#define FASTOPT_SLOTS 8         /* hyperparameters of one rule that have no field of their own */
#define FASTOPT_BLOCK 128       /* elements that share one scale in int8 state */
#define FASTOPT_MAX_WINDOW 1024 /* AdaDec */
#define FASTOPT_MAX_THREADS 256
#define FASTOPT_LARGE_BATCH 128 /* see fastopt_options.multiply */

typedef enum fastopt_status {
    FASTOPT_OK,
    /* A gradient was NaN, infinite or huge. `fastopt_result.applied` says what became of the step.
     */
    FASTOPT_NONFINITE_GRADIENT,
    FASTOPT_NULL_POINTER,
    FASTOPT_BAD_RULE,
    FASTOPT_BAD_HYPERPARAMETER,
    FASTOPT_BAD_OPTION,
    FASTOPT_BAD_SIZE,
    FASTOPT_BAD_DTYPE,
    FASTOPT_BAD_ALIGNMENT,
    FASTOPT_BAD_CLOCK,
    FASTOPT_BAD_ROW,
    FASTOPT_UNSUPPORTED_WITH_ROWS,
    FASTOPT_RESERVED_FIELD,
    FASTOPT_UNKNOWN_ISA,
    FASTOPT_OUT_OF_MEMORY,
    FASTOPT_SHARED_ARRAY,
    FASTOPT_BAD_OFFSETS
} fastopt_status;

enum fastopt_dtype {
    FASTOPT_FLOAT32,
    FASTOPT_FLOAT64,
    FASTOPT_FLOAT16,
    FASTOPT_BFLOAT16,
    FASTOPT_INT8 /* state only: one code per element and one float scale per block */
};

/* fastopt_kind_named finds every rule, those that are not listed here included. */
enum fastopt_kind {
    FASTOPT_SGD,
    FASTOPT_ADAGRAD,
    FASTOPT_RMSPROP,
    FASTOPT_ADADELTA,
    FASTOPT_ADADEC,
    FASTOPT_ADAM,
    FASTOPT_ADAMW,
    FASTOPT_ADAMAX,
    FASTOPT_NADAM,
    FASTOPT_RADAM,
    FASTOPT_LION,
    FASTOPT_ADEMAMIX,
    FASTOPT_ASGD,
    FASTOPT_RPROP,
    FASTOPT_FTRL,
    FASTOPT_SCHEDULEFREEADAMW,
    FASTOPT_LAMB,
    FASTOPT_LARS,
    FASTOPT_STABLEADAMW,
    FASTOPT_ADAFACTOR
};

/* Hyperparameters, under torch.optim's names. Start from fastopt_default_rule, then set fields or
 * call fastopt_set_hyperparameter. They may change between steps, except those that decide which
 * state exists: momentum to or from zero, centered, amsgrad, rowwise, window, and ema_decay to or
 * from zero.
 *
 * The two state calls require the usual ranges, such as lr >= 0. A step accepts any finite value
 * for which the rule's formula is defined, because schedulers overshoot. */
typedef struct fastopt_rule {
    int32_t kind;   /* enum fastopt_kind */
    int32_t window; /* AdaDec */
    double lr;
    double weight_decay;
    double eps;
    double beta1, beta2;              /* the Adam family, Lion */
    double momentum;                  /* SGD, RMSprop, LARS */
    double dampening;                 /* SGD */
    double lr_decay;                  /* Adagrad */
    double initial_accumulator_value; /* Adagrad */
    double alpha;                     /* RMSprop, AdEMAMix, ASGD */
    double rho;                       /* Adadelta */
    double gamma;                     /* AdaDec */
    double momentum_decay;            /* NAdam */
    double ema_decay;                 /* for parameters that have an `ema` array */
    bool maximize;
    bool decoupled_weight_decay;
    bool nesterov;               /* SGD */
    bool averaged_momentum;      /* SGD: m = momentum m + (1 - momentum) g */
    bool eps_inside_sqrt;        /* Adagrad, RMSprop, Adam, AdamW */
    bool rowwise;                /* Adagrad, Adam, AdamW: one sum of squares per row */
    bool centered;               /* RMSprop */
    bool amsgrad;                /* Adam, AdamW */
    double slots[FASTOPT_SLOTS]; /* the rule's other hyperparameters: reach them by name */
    double bounds[2]; /* the lowest and highest weight, either may be infinite; {0, 0} for none */
} fastopt_rule;

/* A parameter's own count of steps, which each call advances. All zero before the first. */
typedef struct fastopt_clock {
    int64_t step;
    /* What a rule carries from step to step, not read while step is 0. NAdam: mu_product. ASGD: eta
     * and mu. ScheduleFreeAdamW: lr_max and weight_sum. */
    double carried[2];
} fastopt_clock;

/* One contiguous array of weights, and everything that goes with it. Arithmetic is float64 for
 * float64 weights and float32 otherwise: "wide" below means that type. Arrays are aligned to their
 * element, and nothing that a step writes may overlap another array of the same call. A step
 * refuses two written arrays, or clocks, that start at one address. */
typedef struct fastopt_param {
    const fastopt_rule *rule;
    int64_t size; /* elements */
    void *weights;
    void *grad; /* NULL leaves the parameter alone. Written only under zero_grads. */
    void *copy; /* optional: receives the weights that the step updates */

    /* Sparse gradients: `grad` holds row_count rows of row_width elements, for the rows that `rows`
     * names in any order. Duplicates are summed first, in order. Other rows keep their bits.
     * Set `sparse` with them; without it, `rows` must be NULL. */
    const int64_t *rows;
    int64_t row_count; /* below 2^31 */
    int64_t row_width; /* also needed by a rule that has state for each row */

    /* Bags, with `rows`: `grad` holds bag_count rows, and rows[offsets[b]] up to, but not
     * including, rows[offsets[b + 1]] all get row b. Offsets start at 0, never fall, and end at
     * row_count. */
    const int64_t *offsets;
    int64_t bag_count;
    const void
        *row_weights; /* optional, a factor for each of `rows`: double if grad is, or float */

    /* With `sparse`, in the place of `rows`: `grad` is dense, and this has a byte for each of its
     * rows, of which there are below 2^31. Those whose byte is zero are neither read nor updated.
     */
    const uint8_t *mask;

    /* An outer product, without `sparse`: the gradient is the transpose of `left` times `grad`.
     * Both have grad_dtype and row_count rows, one for each sample. Those of `grad` have row_width
     * elements, and those of `left` have size / row_width. zero_grads leaves both alone. */
    const void *left;

    /* Adafactor, on two axes or more: how many matrices there are, and the rows and the columns of
     * each. Their product is `size`. All zero for a vector. */
    int64_t matrices, matrix_rows, matrix_columns;

    /* Stochastic rounding depends on these. Give each parameter its own id, and a shard the index
     * of its first element in the whole (a multiple of FASTOPT_BLOCK keeps int8 blocks the same).
     */
    int64_t id;
    int64_t offset;

    /* fastopt_state_init sets these. An engine may point them at arrays of its own instead. */
    fastopt_clock *clock;
    void *state[FASTOPT_MAX_STATES];
    float *scales[FASTOPT_MAX_STATES]; /* for int8 state */
    void *history;                     /* AdaDec: window - 1 wide planes of g^2, newest first */
    int16_t *low_bits;                 /* of 16-bit weights; NULL rounds stochastically */
    void *ema;                         /* optional, wide */
    void *row_var, *col_var;           /* Adafactor's matrices: wide, one per row and per column */
    double *sums;                      /* for a rule that sums over the tensor: see fastopt_phase */
    uint8_t state_dtype[FASTOPT_MAX_STATES];

    uint8_t weight_dtype, grad_dtype, copy_dtype; /* enum fastopt_dtype */
    bool sparse;
    uint64_t reserved[4];
} fastopt_param;

/* How fastopt_state_init stores state. */
typedef struct fastopt_storage {
    uint8_t state_dtype;      /* FASTOPT_BFLOAT16 or FASTOPT_INT8; zero keeps it wide */
    bool stochastic_rounding; /* for 16-bit weights, in place of low bits */
    uint64_t reserved[2];
} fastopt_storage;

/* Does what `for (int32_t i = 0; i < count; i++) work(job, i);` does, on any threads, in any order.
 */
typedef void (*fastopt_work)(void *job, int32_t index);
typedef void (*fastopt_parallel_for)(void *context, fastopt_work work, void *job, int32_t count);

/* Sets out[i * stride + j] to the sum over b < batch of left[b * left_stride + i] times
 * right[b * stride + j], for i < rows and j < columns, in float32 or float64: BLAS's gemm, with its
 * first matrix transposed. Several threads call it at once, so it should start none itself. */
typedef struct fastopt_product {
    const void *left, *right;
    void *out;
    int64_t rows, columns, batch, left_stride, stride, dtype;
} fastopt_product;
typedef void (*fastopt_multiply)(const fastopt_product *product);

/* LAMB, LARS, StableAdamW and Adafactor sum over each tensor before they update it. Where a tensor
 * is cut into shards, call fastopt_step once for each phase, and in between replace each shard's
 * partial sums by their total over the shards. The rest of `sums` is scratch. */
enum fastopt_phase {
    FASTOPT_WHOLE_STEP,
    FASTOPT_SUM_COLUMNS, /* Adafactor, for one matrix cut between rows: sums[3 to 3 + columns] */
    FASTOPT_SUM_TENSORS, /* sums[0 to 2] */
    FASTOPT_UPDATE       /* only this phase applies the step, or reports a bad gradient */
};

typedef struct fastopt_options {
    double grad_scale;     /* gradients are divided by this; 0 for none */
    double max_grad_norm;  /* clip by global L2 norm; 0 for none */
    double max_grad_value; /* clip each element; 0 for none */

    /* For a step made of several calls: fastopt_squared_norm summed over all of them. With NULL,
     * a call that clips by norm or skips measures its own gradients. */
    const double *squared_norm;

    uint64_t seed;
    int64_t *steps_taken; /* optional: goes up by one when the step is applied */

    /* With no parallel_for, all work stays on the calling thread. */
    fastopt_parallel_for parallel_for;
    void *parallel_context;
    int32_t threads; /* upper bound on parallel_for's count */

    bool skip_nonfinite; /* read all gradients first, and drop the whole step if one is bad */
    bool zero_grads;
    uint8_t phase; /* enum fastopt_phase */

    /* Optional: takes the outer products of FASTOPT_LARGE_BATCH samples or more, whose bits are
     * then its own. */
    fastopt_multiply multiply;
    uint64_t reserved[4];
} fastopt_options;

typedef struct fastopt_result {
    double grad_norm; /* unscaled, before clipping; -1 if none was needed */
    int64_t culprit;  /* index of the first parameter at fault; -1 if none, or if unknown */
    bool applied;     /* weights, state and clocks moved */
    uint64_t reserved[2];
} fastopt_result;

/* Compare with FASTOPT_ABI_VERSION before using a shared library. */
FASTOPT_API int32_t fastopt_abi_version(void);

FASTOPT_API const char *fastopt_status_message(int32_t status);

/* torch.optim's defaults. An unknown kind gives a rule that every call refuses. */
FASTOPT_API fastopt_rule fastopt_default_rule(int32_t kind);

/* The kind of the rule with this Python class name, such as "AdamW"; or -1. */
FASTOPT_API int32_t fastopt_kind_named(const char *name);

/* Any hyperparameter of a rule by its name, such as "beta1". A flag is 0 or 1. A name that the rule
 * lacks gives FASTOPT_BAD_RULE, and a value that a step would refuse FASTOPT_BAD_HYPERPARAMETER. */
FASTOPT_API fastopt_status fastopt_set_hyperparameter(fastopt_rule *rule, const char *name,
                                                      double value);
FASTOPT_API fastopt_status fastopt_get_hyperparameter(const fastopt_rule *rule, const char *name,
                                                      double *value);

/* Bytes that fastopt_state_init needs. Reads the rule, weight_dtype, and the fields that give
 * the shape. `storage` may be NULL. */
FASTOPT_API fastopt_status fastopt_state_size(const fastopt_param *param,
                                              const fastopt_storage *storage, size_t *bytes);

/* Lays fresh state out in `memory` (8-byte aligned; 64 is faster) and points `param` at it. The
 * average, kept if ema_decay is above zero, starts from the weights, as some rules' state does. The
 * memory holds no pointers: to checkpoint, write it out; to resume, call this and then read it
 * back. */
FASTOPT_API fastopt_status fastopt_state_init(fastopt_param *param, const fastopt_storage *storage,
                                              void *memory);

/* One step on `count` parameters. `options` and `result` may be NULL.
 *
 * Bad gradients never reach weights or state. With skip_nonfinite the step is dropped and the
 * status is FASTOPT_OK. Otherwise the status is FASTOPT_NONFINITE_GRADIENT: when a norm was needed
 * the step is dropped too, and when not, the bad elements stay put, with any row or tensor that
 * shares a statistic with them. zero_grads zeroes in all three. */
FASTOPT_API fastopt_status fastopt_step(const fastopt_param *params, int64_t count,
                                        const fastopt_options *options, fastopt_result *result);

/* The squared L2 norm of the gradients as they are stored, before any grad_scale. Reads only the
 * fields that describe gradients, and the thread fields and `multiply` of `options`. */
FASTOPT_API fastopt_status fastopt_squared_norm(const fastopt_param *params, int64_t count,
                                                const fastopt_options *options, double *total);

/* A pool starts its threads on first need, and again after a fork. A call that finds it busy runs
 * on its own thread. Set parallel_for = fastopt_pool_run and parallel_context = the pool. */
typedef struct fastopt_pool fastopt_pool;
FASTOPT_API fastopt_pool *fastopt_pool_create(void); /* NULL when out of memory */
FASTOPT_API void fastopt_pool_destroy(fastopt_pool *pool);
FASTOPT_API void fastopt_pool_run(void *pool, fastopt_work work, void *job, int32_t count);

/* The instruction set in use: "avx512", "avx2", "neon" or "baseline". The best that the processor
 * has is the default. Setting it holds for the whole process; NULL returns to the default. */
FASTOPT_API const char *fastopt_isa(void);
FASTOPT_API fastopt_status fastopt_set_isa(const char *name);

/* END DECLARATIONS */

#ifdef __cplusplus
}
#endif
#endif
