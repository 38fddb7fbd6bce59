/* A step is a list of passes over the parameters: reductions, and then the update.
 *
 * A reduction has a pass of its own when the update must wait for other tasks' share of it, as for
 * the global norm or a tensor's. A row's mean and a window's sum lie within one task, so the update
 * takes them as it goes, while their data is in the cache: see loop/rows.h. */
#include <stdlib.h>

#include "pass.h"
#include "sums.h"

static const fastopt_options default_options;

static void measure_slice(void *sums, int task, const slice *s, preparation_cache *cache) {
    (void)cache;
    square_sum *sum = (square_sum *)sums + task;
    *sum = add_square_sums(*sum, fastopt_kernels(s->param->grad_dtype)->measure(s));
}

static square_sum measure(const call *call, float_mode host) {
    square_sum sums[MAX_TASKS] = {{0}}, total = {0};
    fastopt_run_pass(call, NORM_PASS, host, measure_slice, sums);
    for (int task = 0; task < MAX_TASKS; task++) total = add_square_sums(total, sums[task]);
    for (int64_t i = 0; call->sources && i < call->count; i++) {
        if (!has_gradient(&call->params[i]) || !call->params[i].left) continue;
        double known = call->sources[i].product.squared_norm;
        if (known >= 0) total = add_square_sums(total, (square_sum){known, 0});
    }
    return total;
}

static call part_of(const call *whole, int64_t first, int64_t count) {
    call part = *whole;
    part.params += first, part.count = count;
    if (part.sources) part.sources += first;
    return part;
}

static double root_of(square_sum x) { return ldexp(sqrt(x.sum), x.exponent / 2); }

/* The parameter whose own gradient has a NaN or else the largest norm. For refused steps only. */
static int64_t find_culprit(const call *whole, float_mode host) {
    int64_t culprit = -1;
    double largest = 0;
    for (int64_t i = 0; i < whole->count; i++) {
        call one = part_of(whole, i, 1);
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

static void zero_gradient(const fastopt_param *p) {
    if (!has_gradient(p) || p->left) return;
    int64_t width = p->row_width, rows = p->offsets ? p->bag_count : p->row_count;
    size_t size = dtype_size(p->grad_dtype);
    if (!p->mask) memset(p->grad, 0, (size_t)(p->sparse ? rows * width : p->size) * size);
    for (int64_t row = 0; p->mask && row < height_of(p); row++)
        if (p->mask[row])
            memset(element_at(p->grad, p->grad_dtype, row * width), 0, (size_t)width * size);
}

/* What the passes of one step share. */
typedef struct {
    const call *call, *wave;
    float_mode host;
    step_extras extras;
    _Atomic(const fastopt_param *) culprit; /* the first in which the guard held an element back */
    fastopt_status status;
    fastopt_result *result;
} step_context;

INLINE bool has_phase(const call *call, enum fastopt_phase phase) {
    return call->options->phase == FASTOPT_WHOLE_STEP || call->options->phase == phase;
}

/* Unscales and clips by the global norm. Returns false if that shows a bad gradient. */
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

    if (!has_phase(call, FASTOPT_UPDATE)) return false;
    if (!o->skip_nonfinite) {
        step->result->culprit = find_culprit(call, step->host);
        step->status = FASTOPT_NONFINITE_GRADIENT;
    }
    for (int64_t i = 0; o->zero_grads && i < call->count; i++) zero_gradient(&call->params[i]);
    return false;
}

static void sum_bands(void *step, int task, const slice *s, preparation_cache *cache) {
    (void)task, (void)cache;
    fastopt_kernels(s->param->weight_dtype)->sum_bands(s, &((step_context *)step)->extras);
}

static void columns_pass(step_context *step, const call *call) {
    fastopt_run_pass(call, BANDS_PASS, step->host, sum_bands, step);
    for (const fastopt_param *p = call->params; p < call->params + call->count; p++)
        if (p->grad && is_matrix(p)) fastopt_kernels(p->weight_dtype)->sum_columns(p);
}

static void sum_chunks(void *step, int task, const slice *s, preparation_cache *cache) {
    (void)task;
    fastopt_kernels(s->param->weight_dtype)->sum_chunks(s, &((step_context *)step)->extras, cache);
}

static void add_up_chunks(const fastopt_param *p) {
    totals *total = totals_of(p);
    double start = is_matrix(p) ? total->rows * 0 : 0; /* which passes a NaN on */
    total->size = (double)p->size;
    total->squares[0] = total->squares[1] = start;
    scratch_layout at = scratch_of(p);
    for (int64_t i = at.chunks; i < at.rows; i += 2)
        total->squares[0] += p->sums[i], total->squares[1] += p->sums[i + 1];
}

static void tensors_pass(step_context *step, const call *call) {
    const fastopt_param *end = call->params + call->count;
    for (const fastopt_param *p = call->params; p < end; p++)
        if (p->grad && is_matrix(p)) fastopt_kernels(p->weight_dtype)->advance_factors(p);
    fastopt_run_pass(call, CHUNKS_PASS, step->host, sum_chunks, step);
    for (const fastopt_param *p = call->params; p < end; p++)
        if (p->grad && fastopt_traits(p->rule->kind)->tensor_factor) add_up_chunks(p);
}

static void update_slice(void *context, int task, const slice *s, preparation_cache *cache) {
    (void)task;
    step_context *step = context;
    if (!fastopt_kernels(s->param->weight_dtype)->update(s, &step->extras, cache)) return;
    const fastopt_param *first = step->culprit, *own = &step->wave->params[s->index];
    while ((!first || own < first) && !atomic_compare_exchange_weak(&step->culprit, &first, own)) {
    }
}

/* The parameters from `first` on that are enough work for all threads, and no more. Taking all of
 * a wave's passes before the next wave's keeps its data in the cache. */
static call wave_from(const call *whole, int64_t first) {
    enum { ELEMENTS_PER_THREAD = 1 << 15 };
    const fastopt_options *o = whole->options;
    int64_t enough =
        ELEMENTS_PER_THREAD * (int64_t)(o->parallel_for && o->threads ? o->threads : 1);
    call wave = part_of(whole, first, 0);
    for (int64_t size = 0; size < enough && first + wave.count < whole->count; wave.count++)
        if (wave.params[wave.count].grad) size += wave.params[wave.count].size;
    return wave;
}

INLINE void run_passes(step_context *step, const call *call) {
    step->wave = call;
    if (call->reductions & FACTORED && has_phase(call, FASTOPT_SUM_COLUMNS))
        columns_pass(step, call);
    if (call->reductions & TENSOR_NORMS && has_phase(call, FASTOPT_SUM_TENSORS))
        tensors_pass(step, call);
    if (has_phase(call, FASTOPT_UPDATE))
        fastopt_run_pass(call, UPDATE_PASS, step->host, update_slice, step);
}

NOINLINE void run_in_waves(step_context *step) {
    for (int64_t first = 0; first < step->call->count;) {
        call wave = wave_from(step->call, first);
        run_passes(step, &wave);
        first += wave.count;
    }
}

static void advance_clocks(const call *call) {
    for (int64_t i = 0; i < call->count; i++) {
        const fastopt_param *p = &call->params[i];
        if (!p->grad) continue;
        const rule_traits *traits = fastopt_traits(p->rule->kind);
        if (traits->carry) traits->carry(p->rule, p->clock);
        p->clock->step++;
    }
    if (call->options->steps_taken) ++*call->options->steps_taken;
}

/* On data that is in a core's own cache, prefetching only costs time. */
static bool exceeds_cache(const call *call) {
    int64_t room = 1 << 19; /* elements */
    for (int64_t i = 0; i < call->count && room > 0; i++)
        if (call->params[i].grad) room -= call->params[i].size;
    return room <= 0;
}

/* Not inlined, so that no arithmetic moves outside the kernels' float mode. */
NOINLINE fastopt_status take_step(const call *call, float_mode host, fastopt_result *result) {
    const fastopt_options *o = call->options;
    step_context step = {
        .call = call,
        .host = host,
        .extras = {1, o->max_grad_value, o->seed, o->zero_grads, exceeds_cache(call)},
        .result = result};
    if (!norm_pass(&step)) return step.status;
    if (call->reductions & TENSOR_NORMS)
        run_in_waves(&step);
    else
        run_passes(&step, call);
    if (!has_phase(call, FASTOPT_UPDATE)) return FASTOPT_OK;
    for (int64_t i = 0; o->zero_grads && call->sources && i < call->count; i++)
        if (call->params[i].offsets) zero_gradient(&call->params[i]);
    advance_clocks(call);
    result->applied = true;
    if (step.culprit) result->culprit = step.culprit - call->params;
    return step.culprit ? FASTOPT_NONFINITE_GRADIENT : FASTOPT_OK;
}

fastopt_status fastopt_step(const fastopt_param *params, int64_t count,
                            const fastopt_options *options, fastopt_result *result) {
    fastopt_result unwanted;
    if (!result) result = &unwanted;
    if (!options) options = &default_options;
    *result = (fastopt_result){.grad_norm = -1, .culprit = -1};

    float_mode host = swap_float_mode(KERNEL_FLOAT_MODE);
    gradient_source *sources = NULL;
    int reductions = 0;
    fastopt_status status = fastopt_check_options(options);
    if (!status)
        status = fastopt_check_params(params, count, options, &result->culprit, &reductions);
    if (!status) {
        bool measures =
            (options->max_grad_norm != 0 || options->skip_nonfinite) && !options->squared_norm;
        status = fastopt_open_sources(params, count, options, host, measures, &sources);
    }
    if (!status)
        status = take_step(&(call){params, count, sources, options, reductions}, host, result);
    if (sources) free(sources);
    swap_float_mode(host);
    return status;
}

fastopt_status fastopt_squared_norm(const fastopt_param *params, int64_t count,
                                    const fastopt_options *options, double *total) {
    if (!total) return FASTOPT_NULL_POINTER;
    if (!options) options = &default_options;

    float_mode host = swap_float_mode(KERNEL_FLOAT_MODE);
    gradient_source *sources = NULL;
    int64_t culprit;
    fastopt_status status = fastopt_check_options(options);
    if (!status) status = fastopt_check_gradients(params, count, &culprit);
    if (!status) status = fastopt_open_sources(params, count, options, host, true, &sources);
    if (!status) {
        square_sum squares = measure(&(call){params, count, sources, options, 0}, host);
        *total = ldexp(squares.sum, squares.exponent);
    }
    free(sources);
    swap_float_mode(host);
    return status;
}
