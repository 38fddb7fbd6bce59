/* A step is a list of passes over the parameters: reductions, and then the update.
 *
 * A reduction has a pass of its own when the update must wait for other tasks' share of it, as for
 * the global norm. A row's mean and a window's sum lie within one task, so the update takes them
 * as it goes, while their data is in the cache: see loop/runs.h. */
#include <stdlib.h>

#include "float_mode.h"
#include "pass.h"

static const fastopt_options default_options;

static void measure_slice(void *sums, int task, const slice *s, preparation_cache *cache) {
    (void)cache;
    square_sum *sum = (square_sum *)sums + task;
    *sum = add_square_sums(*sum, fastopt_kernels(s->param->grad_dtype)->measure(s));
}

static square_sum measure(const call *call, float_mode host) {
    square_sum sums[MAX_TASKS] = {{0}}, total = {0};
    fastopt_run_pass(call, false, host, measure_slice, sums);
    for (int task = 0; task < MAX_TASKS; task++) total = add_square_sums(total, sums[task]);
    return total;
}

static double root_of(square_sum x) { return ldexp(sqrt(x.sum), x.exponent / 2); }

/* The parameter whose own gradient has a NaN or else the largest norm. For refused steps only. */
static int64_t find_culprit(const call *whole, float_mode host) {
    int64_t culprit = -1;
    double largest = 0;
    for (int64_t i = 0; i < whole->count; i++) {
        call one = {whole->params + i, 1, whole->rows ? whole->rows + i : NULL, whole->options, 0};
        double norm = root_of(measure(&one, host));
        if (!isfinite(norm)) return i;
        if (norm > largest) largest = norm, culprit = i;
    }
    return whole->options->squared_norm ? -1 : culprit;
}

/* A gradient this large, after clipping, could overflow state that holds its square. */
static double norm_limit(const call *call) {
    for (int64_t i = 0; i < call->count; i++)
        if (call->params[i].weight_dtype != FASTOPT_FLOAT64) return 0x1p63;
    return 0x1p511;
}

static void zero_gradients(const call *call) {
    for (int64_t i = 0; i < call->count; i++) {
        const fastopt_param *p = &call->params[i];
        if (!p->grad || p->size == 0) continue;
        int64_t length = p->sparse ? p->row_count * p->row_width : p->size;
        memset(p->grad, 0, (size_t)length * dtype_size(p->grad_dtype));
    }
}

/* What the passes of one step share. Each pass returns whether the step goes on. */
typedef struct {
    const call *call;
    float_mode host;
    step_extras extras;
    _Atomic(const fastopt_param *) culprit; /* the first in which the guard held an element back */
    fastopt_status status;
    fastopt_result *result;
} step_context;

/* Unscales and clips by the global norm, or ends a step whose norm shows a bad gradient. */
static bool norm_pass(step_context *step) {
    const call *call = step->call;
    const fastopt_options *o = call->options;
    double scale = o->grad_scale != 0 ? o->grad_scale : 1;
    step->extras.factor = 1 / scale;
    if (o->max_grad_norm == 0 && !o->skip_nonfinite && !o->squared_norm) return true;

    square_sum squares =
        o->squared_norm ? (square_sum){*o->squared_norm, 0} : measure(call, step->host);
    double norm = step->result->grad_norm = root_of(squares) / scale;
    double clip = o->max_grad_norm != 0 ? fmin(1, o->max_grad_norm / (norm + 1e-6)) : 1;
    double largest = o->max_grad_value != 0 ? fmin(norm * clip, o->max_grad_value) : norm * clip;
    step->extras.factor = clip / scale;
    if (isfinite(norm) && largest < norm_limit(call)) return true;

    if (!o->skip_nonfinite) {
        step->result->culprit = find_culprit(call, step->host);
        step->status = FASTOPT_NONFINITE_GRADIENT;
    }
    if (o->zero_grads) zero_gradients(call);
    return false;
}

static void update_slice(void *context, int task, const slice *s, preparation_cache *cache) {
    (void)task;
    step_context *step = context;
    if (!fastopt_kernels(s->param->weight_dtype)->update(s, &step->extras, cache)) return;
    const fastopt_param *first = step->culprit;
    while ((!first || s->param < first) &&
           !atomic_compare_exchange_weak(&step->culprit, &first, s->param)) {
    }
}

static bool update_pass(step_context *step) {
    const call *call = step->call;
    fastopt_run_pass(call, call->reductions & ROW_MEAN, step->host, update_slice, step);
    if (step->culprit) {
        step->result->culprit = step->culprit - call->params;
        step->status = FASTOPT_NONFINITE_GRADIENT;
    }
    return true;
}

static bool (*const passes[])(step_context *step) = {norm_pass, update_pass};

static void advance_clocks(const call *call) {
    for (int64_t i = 0; i < call->count; i++) {
        const fastopt_param *p = &call->params[i];
        if (!p->grad) continue;
        const rule_traits *traits = fastopt_traits(p->rule->kind);
        if (traits->next_product) p->clock->mu_product = traits->next_product(p->rule, *p->clock);
        p->clock->step++;
    }
    if (call->options->steps_taken) ++*call->options->steps_taken;
}

/* Not inlined, so that no arithmetic moves outside the kernels' float mode. */
NOINLINE fastopt_status take_step(const call *call, float_mode host, fastopt_result *result) {
    const fastopt_options *o = call->options;
    step_context step = {.call = call,
                         .host = host,
                         .extras = {1, o->max_grad_value, o->seed, o->zero_grads},
                         .result = result};
#pragma GCC unroll 8
    for (size_t i = 0; i < LENGTH(passes); i++)
        if (!passes[i](&step)) return step.status;
    advance_clocks(call);
    result->applied = true;
    return step.status;
}

fastopt_status fastopt_step(const fastopt_param *params, int64_t count,
                            const fastopt_options *options, fastopt_result *result) {
    fastopt_result unwanted;
    if (!result) result = &unwanted;
    if (!options) options = &default_options;
    *result = (fastopt_result){.grad_norm = -1, .culprit = -1};

    float_mode host = swap_float_mode(KERNEL_FLOAT_MODE);
    distinct_rows *rows = NULL;
    int reductions = 0;
    fastopt_status status = fastopt_check_options(options);
    if (!status)
        status = fastopt_check_params(params, count, options, &result->culprit, &reductions);
    if (!status) status = fastopt_find_distinct_rows(params, count, &rows);
    if (!status)
        status = take_step(&(call){params, count, rows, options, reductions}, host, result);
    if (rows) free(rows);
    swap_float_mode(host);
    return status;
}

fastopt_status fastopt_squared_norm(const fastopt_param *params, int64_t count,
                                    const fastopt_options *options, double *total) {
    if (!total) return FASTOPT_NULL_POINTER;
    if (!options) options = &default_options;

    float_mode host = swap_float_mode(KERNEL_FLOAT_MODE);
    distinct_rows *rows = NULL;
    int64_t culprit;
    fastopt_status status = fastopt_check_options(options);
    if (!status) status = fastopt_check_gradients(params, count, &culprit);
    if (!status) status = fastopt_find_distinct_rows(params, count, &rows);
    if (!status) {
        square_sum squares = measure(&(call){params, count, rows, options, 0}, host);
        *total = ldexp(squares.sum, squares.exponent);
    }
    free(rows);
    swap_float_mode(host);
    return status;
}
