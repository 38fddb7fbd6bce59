#include "pass.h"

#include "sums.h"

enum {
    TASK_COST = 8192,      /* the least work worth a task, in dense elements */
    THREAD_TASKS = 2,      /* the fewest tasks worth waking a thread for */
    SPARSE_ROW_COST = 128, /* a cache miss, beyond the row's own elements */
    SAMPLES_PER_COST = 16, /* of an outer product, which cost as much as an element's update */
};

/* A parameter's work, in the units that it is cut between: chunks of elements, or rows. */
typedef struct {
    int64_t length; /* in a slice's terms */
    int64_t unit, unit_cost;
    int64_t elements; /* in one of those rows or bands; 0 if the terms are elements */
} extent;

typedef struct {
    int64_t param, at;
} position;

/* A thread's own tasks. It takes them first, so that it finds the same data in its cache at every
 * step, and then helps the others. */
typedef struct {
    _Alignas(64) atomic_int next;
    int begin, end;
} share;

typedef struct {
    const call *call;
    enum pass_kind kind;
    slice_visitor visit;
    void *context;
    int threads;
    position start[MAX_TASKS + 1];
    share shares[MAX_TASKS / THREAD_TASKS];
} pass;

INLINE extent dense_extent(const pass *pass, const fastopt_param *p) {
    if (UNLIKELY(pass->kind == BANDS_PASS)) {
        int64_t band = smaller(p->matrix_rows, BAND_ROWS) * p->matrix_columns;
        return (extent){p->matrices * bands_of_matrix(p), 1, band, band};
    }
    if (UNLIKELY(pass->kind == CHUNKS_PASS))
        return (extent){fastopt_traits(p->rule->kind)->tensor_factor ? p->size : 0, SUM_CHUNK, 1,
                        0};
    if (pass->kind == UPDATE_PASS && pass->call->reductions & ROW_MEAN &&
        walks_rows(needs_of(fastopt_traits(p->rule->kind), p->rule)))
        return (extent){height_of(p), 1, p->row_width, p->row_width};
    return (extent){p->size, NORM_CHUNK, 1, 0};
}

/* A task that ends within a panel multiplies less efficiently, so tasks are a panel or more. */
NOINLINE extent product_extent(const pass *pass, const fastopt_param *p, const outer_product *x) {
    extent e = dense_extent(pass, p);
    if (pass->kind == NORM_PASS && x->squared_norm >= 0) e.length = 0;
    while (e.length && e.unit * e.unit_cost < x->panel) e.unit *= 2;
    e.unit_cost *= 1 + smaller(p->row_count, 1024) / SAMPLES_PER_COST;
    return e;
}

INLINE extent extent_of(const pass *pass, int64_t index) {
    const fastopt_param *p = &pass->call->params[index];
    if (!has_gradient(p)) return (extent){0, 1, 1, 0};
    if (UNLIKELY(p->left)) return product_extent(pass, p, &pass->call->sources[index].product);
    if (!p->sparse || pass->kind == BANDS_PASS || pass->kind == CHUNKS_PASS)
        return dense_extent(pass, p);
    return (extent){pass->call->sources[index].rows.count, 1, p->row_width + SPARSE_ROW_COST, 0};
}

/* Fills `start` with tasks of about equal cost, and returns their number. */
static int cut_into_tasks(pass *pass) {
    int64_t count = pass->call->count, total = 0;
    for (int64_t i = 0; i < count; i++) {
        extent e = extent_of(pass, i);
        total += e.length * e.unit_cost;
    }
    int wanted = (int)smaller(total / TASK_COST, MAX_TASKS), tasks = 1;
    int64_t task_cost = wanted > 1 ? total / wanted : 0, done = 0;
    pass->start[0] = (position){0, 0};
    for (int64_t i = 0; i < count && tasks < wanted; i++) {
        extent e = extent_of(pass, i);
        for (; tasks < wanted && tasks * task_cost < done + e.length * e.unit_cost; tasks++) {
            int64_t at = (tasks * task_cost - done) / e.unit_cost;
            pass->start[tasks] = (position){i, at & -e.unit};
        }
        done += e.length * e.unit_cost;
    }
    pass->start[tasks] = (position){count, 0};
    return tasks;
}

/* Visits a slice of an outer product as dense slices, one for each panel. */
NOINLINE void visit_panels(const pass *pass, int task, int thread, slice s,
                           preparation_cache *cache) {
    const fastopt_param *p = s.param;
    const outer_product *product = &pass->call->sources[s.index].product;
    int64_t per_unit = dense_extent(pass, p).elements, scale = larger(per_unit, 1);
    fastopt_param dense = *p;
    dense.grad_dtype = p->grad_dtype == FASTOPT_FLOAT64 ? FASTOPT_FLOAT64 : FASTOPT_FLOAT32;
    s.param = &dense;
    for (int64_t end = s.end; s.begin < end; s.begin = s.end) {
        s.end = smaller(end, per_unit ? s.begin + larger(product->panel / per_unit, 1)
                                      : fastopt_panel_end(p, product, s.begin));
        dense.grad = fastopt_fill_panel(p, product, thread, s.begin * scale,
                                        smaller(s.end * scale, p->size));
        pass->visit(pass->context, task, &s, cache);
    }
}

static void run_task(const pass *pass, int task, int thread, preparation_cache *cache) {
    const call *call = pass->call;
    position from = pass->start[task], to = pass->start[task + 1];
    for (int64_t i = from.param; i < to.param + (to.at > 0); i++) {
        slice s = {.param = &call->params[i],
                   .index = i,
                   .begin = i == from.param ? from.at : 0,
                   .end = i == to.param ? to.at : extent_of(pass, i).length};
        if (s.begin == s.end) continue;
        if (s.param->sparse) s.rows = &call->sources[i].rows;
        if (UNLIKELY(s.param->left))
            visit_panels(pass, task, thread, s, cache);
        else
            pass->visit(pass->context, task, &s, cache);
    }
}

/* This pass lies between two others over the same data. It goes backwards, so that each starts on
 * what the one before left in the cache. */
INLINE int in_turn(const pass *pass, const share *share, int task) {
    return pass->kind == CHUNKS_PASS ? share->begin + share->end - 1 - task : task;
}

static void work(void *job, int32_t thread) {
    pass *pass = job;
    float_mode host = swap_float_mode(KERNEL_FLOAT_MODE);
    preparation_cache cache;
    cache.rule = NULL;
    for (int i = 0; i < pass->threads; i++) {
        share *share = &pass->shares[(thread + i) % pass->threads];
        while (atomic_load_explicit(&share->next, memory_order_relaxed) < share->end) {
            int task = atomic_fetch_add_explicit(&share->next, 1, memory_order_relaxed);
            if (task < share->end) run_task(pass, in_turn(pass, share, task), thread, &cache);
        }
    }
    swap_float_mode(host);
}

void fastopt_run_pass(const call *call, enum pass_kind kind, float_mode host, slice_visitor visit,
                      void *context) {
    pass pass; /* mostly unused by a small step, so left uninitialised */
    pass.call = call;
    pass.kind = kind;
    pass.visit = visit;
    pass.context = context;
    int tasks = cut_into_tasks(&pass);
    const fastopt_options *options = call->options;
    pass.threads = options->parallel_for ? (int)smaller(options->threads, tasks / THREAD_TASKS) : 1;
    if (pass.threads <= 1) {
        preparation_cache cache;
        cache.rule = NULL;
        for (int task = 0; task < tasks; task++)
            run_task(&pass, in_turn(&pass, &(share){.end = tasks}, task), 0, &cache);
        return;
    }
    for (int i = 0; i < pass.threads; i++) {
        pass.shares[i].begin = tasks * i / pass.threads;
        atomic_init(&pass.shares[i].next, pass.shares[i].begin);
        pass.shares[i].end = tasks * (i + 1) / pass.threads;
    }
    run_on_threads(options, host, work, &pass, pass.threads);
}
