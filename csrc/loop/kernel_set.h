/* Builds one instruction set's kernels for one arithmetic type, under the name KERNEL_SET. */
#pragma once

#include "../simd/common.h"

#include "../rules/all.h"
#include "narrow_rows.h"
#include "products.h"
#include "tensors.h"

/* A loop copies its inputs, so that stores cannot alias them. */
#define WITH_OWN_COPIES(name)               \
    name##_constants own;                   \
    memcpy(&own, shared->rule, sizeof own); \
    step_constants k = *shared;             \
    k.rule = &own;                          \
    operands arrays = *x;

/* Each rule's loops, to inline and to call. */
#define DEFINE_LOOP(name)                                                                       \
    INLINE vec name##_element(const void *k, element *e) {                                      \
        return name##_step(*(const name##_constants *)k, e);                                    \
    }                                                                                           \
    INLINE bool name##_inlined(int state_count, int reductions, const step_constants *shared,   \
                               const operands *x, int n) {                                      \
        WITH_OWN_COPIES(name)                                                                   \
        return update_in_shape(name##_element, &name##_traits, state_count, reductions, &k,     \
                               &arrays, n);                                                     \
    }                                                                                           \
    static bool name##_loop(int state_count, int reductions, const step_constants *k,           \
                            const operands *x, int n) {                                         \
        return name##_inlined(state_count, reductions, k, x, n);                                \
    }                                                                                           \
    static void name##_measure(int reductions, const step_constants *shared, const operands *x, \
                               int n, measurement *m) {                                         \
        WITH_OWN_COPIES(name)                                                                   \
        measure_in_shape(name##_element, &name##_traits, reductions, &k, &arrays, n, m);        \
    }                                                                                           \
    static void name##_prepare_into(preparation_cache *cache) {                                 \
        name##_constants own = name##_prepare(cache->rule, cache->clock, cache->tiny);          \
        _Static_assert(sizeof own <= sizeof cache->constants, "the cache is too small");        \
        memcpy(cache->constants, &own, sizeof own);                                             \
    }
#define DEFINE_NOTHING(name, formula)
EACH_RULE(DEFINE_LOOP, DEFINE_NOTHING)

#define TRAITS(name) &name##_traits,
#define OWN_TRAITS(name, formula) TRAITS(name)
static const rule_traits *const traits[] = {EACH_RULE(TRAITS, OWN_TRAITS)};

#define CODE(name) {name##_prepare_into, name##_loop, name##_measure},
#define SHARED_CODE(name, formula) CODE(formula)
static const struct {
    void (*prepare)(preparation_cache *cache);
    rule_loop loop;
    rule_measure measure;
} code[] = {EACH_RULE(CODE, SHARED_CODE)};

#include "pairings.h"

INLINE storage storage_of(const fastopt_param *p, rule_needs needs) {
    const rule_traits *own = traits[p->rule->kind];
    storage f = {
        .weights = p->weight_dtype,
        .grad = p->grad_dtype,
        .has_low_bits = p->low_bits != NULL,
        .shape = shape_of(own, needs.state_count, needs.reductions),
    };
    for (int s = 0; s < needs.state_count; s++) {
        f.state[s] = p->state_dtype[s];
        f.is_signed[s] = own->states[s].is_signed;
    }
    return f;
}

INLINE conditioning conditioning_of(const fastopt_rule *rule, const step_extras *extras) {
    double factor = rule->maximize ? -extras->factor : extras->factor;
    double first = extras->factor < 0x1p-100 ? 0x1p-64 : 1;
    bool is_l2 = !rule->decoupled_weight_decay && traits[rule->kind]->own_decay != OWN_L2;
    conditioning k = {
        .first_factor = (real)first,
        .second_factor = (real)(factor / first),
        .max_value = (real)extras->max_value,
        .l2 = is_l2 ? (real)rule->weight_decay : 0,
    };
    k.clips = extras->max_value != 0;
    k.decays = k.l2 != 0;
    k.needed = factor != 1 || k.clips || k.decays;
    return k;
}

/* Narrow state has float32's range, whatever the arithmetic. */
static bool has_float32_range(const fastopt_param *p) {
    if (REAL_BITS == 32) return true;
    bool narrow = false;
    rule_needs needs = needs_for_shape(needs_of(traits[p->rule->kind], p->rule), p);
    for (int s = 0; s < needs.state_count; s++) narrow |= p->state_dtype[s] != WIDE;
    return narrow;
}

static real_bits guard_margin(const preparation_cache *cache) {
    real limit = (real)(2 / cache->tiny); /* half of the largest float */
    return SIGN_BIT - ((bitvec)splat(limit))[0];
}

INLINE void refresh(preparation_cache *cache, const fastopt_param *p) {
    const fastopt_rule *rule = p->rule;
    double tiny = has_float32_range(p) ? 0x1p-126 : 0x1p-1022;
    if (cache->rule == rule && cache->dtype == WIDE && cache->tiny == tiny &&
        memcmp(&cache->clock, p->clock, sizeof *p->clock) == 0)
        return;
    cache->rule = rule;
    cache->dtype = WIDE;
    cache->tiny = tiny;
    cache->clock = *p->clock;
    cache->needs = needs_of(traits[rule->kind], rule);
    code[rule->kind].prepare(cache);
}

/* Bounds move inwards to values of the weights' type, so that rounding a weight cannot cross them.
 */
NOINLINE real rounded_up(double x, int dtype) {
    static const struct {
        int digits, finest; /* in bits */
    } types[] = {[FASTOPT_FLOAT32] = {24, -126},
                 [FASTOPT_FLOAT64] = {53, -1022},
                 [FASTOPT_FLOAT16] = {11, -24},
                 [FASTOPT_BFLOAT16] = {8, -126}};
    if (!isfinite(x)) return (real)x;
    int exponent;
    frexp(x, &exponent);
    double gap = fmax(ldexp(1, exponent - types[dtype].digits), ldexp(1, types[dtype].finest));
    return (real)(ceil(x / gap) * gap);
}

/* A tensor whose sums are not finite stays put: the guard sees NaN for each of its gradients. */
NOINLINE void take_tensor_factor(step_constants *k, const fastopt_param *p) {
    const totals *total = totals_of(p);
    tensor_norms norms = {total->size, {sqrt(total->squares[0]), sqrt(total->squares[1])}};
    k->factor = (real)traits[p->rule->kind]->tensor_factor(p->rule, *p->clock, norms);
    if (!isfinite(norms.norm[0] + norms.norm[1]))
        k->gradient.needed = true, k->gradient.first_factor = NAN;
}

INLINE prepared prepare(const fastopt_param *p, const storage *f, const step_extras *extras,
                        const preparation_cache *cache) {
    const fastopt_rule *rule = p->rule;
    bool shrinks = rule->decoupled_weight_decay && traits[rule->kind]->own_decay != OWN_DECOUPLED;
    bool bounded = has_bounds(rule);
    bool zeroes = extras->zero_grads && !p->offsets && !p->left; /* bags wait for the whole pass */
    int64_t step = p->clock->step + 1;
    double ema_noise = p->ema ? average_noise(extras->seed, p, step) : 0;
    return (prepared){
        .param = p,
        .k = {.gradient = conditioning_of(rule, extras),
              .decay = shrinks ? (real)(1 - rule->lr * rule->weight_decay) : 1,
              .lowest = bounded ? rounded_up(rule->bounds[0], p->weight_dtype) : -(real)INFINITY,
              .highest = bounded ? -rounded_up(-rule->bounds[1], p->weight_dtype) : (real)INFINITY,
              .has_bounds = bounded,
              .margin = guard_margin(cache),
              .rule = cache->constants},
        .noise =
            is_wide(f) ? (noise_phases){0} : phases_at(extras->seed, p, step, f->shape.state_count),
        .earlier_steps = cache->needs.earlier_steps,
        .prefetches = extras->prefetches,
        .extras = {.param = p->ema || p->copy || zeroes ? p : NULL,
                   .ema_rate = (real)(1 - rule->ema_decay),
                   .ema_dither = (real)ema_noise * EPSILON,
                   .zero_grads = zeroes},
    };
}

static bool update_slice(const slice *s, const step_extras *extras, preparation_cache *cache) {
    refresh(cache, s->param);
    storage own = storage_of(s->param, needs_for_shape(cache->needs, s->param)), *f = &own;
    prepared step = prepare(s->param, f, extras, cache);
    rule_loop loop = code[s->param->rule->kind].loop;
    if (traits[s->param->rule->kind]->tensor_factor) take_tensor_factor(&step.k, s->param);
    if (f->shape.reductions & FACTORED) return update_factored(loop, &step, f, s);
    if (has_narrow_rows(&step, f, s)) return update_narrow_rows(loop, any_rows, &step, f, s);
    if (s->rows || walks_rows(cache->needs)) return row_loop_for(loop, f)(loop, &step, f, s);

    bool held = false;
    int64_t at = s->begin;
    if (!is_wide(f) || has_extras(&step)) {
        at += (s->end - s->begin) / TILE * TILE;
        held = tile_loop_for(loop, f)(loop, &step, f, s->begin, at);
    }
    return held | update_run(loop, &step, f, at, s->end);
}

static void sum_bands(const slice *s, const step_extras *extras) {
    conditioning k = conditioning_of(s->param->rule, extras);
    if (k.needed || s->param->grad_dtype != WIDE)
        sum_bands_of(s, s->param->grad_dtype, k);
    else
        sum_bands_of(s, WIDE, (conditioning){0});
}

static void advance_factors(const fastopt_param *p) {
    double tiny = BY_REAL(FLT_MIN, DBL_MIN);
    advance_factors_by(p, traits[p->rule->kind]->factoring(p->rule, *p->clock, tiny), 2 / tiny);
}

static void sum_chunks(const slice *s, const step_extras *extras, preparation_cache *cache) {
    refresh(cache, s->param);
    storage own = storage_of(s->param, needs_for_shape(cache->needs, s->param)), *f = &own;
    prepared step = prepare(s->param, f, extras, cache);
    int kind = s->param->rule->kind;
    measure_chunks(code[kind].measure, traits[kind]->measures, &step, f, s);
}

static void widen_weights(const fastopt_param *p, void *copy) {
    for (int64_t at = 0; at < p->size; at += TILE) {
        int n = (int)smaller(TILE, p->size - at);
        tile t;
        write_floats(read_floats(&t, p->weights, p->weight_dtype, at, n), copy, WIDE, at, n);
    }
}

const kernel_set KERNEL_SET = {update_slice,       measure_slice, sum_bands,     sum_columns,
                               advance_factors,    sum_chunks,    widen_weights, pack_right,
                               multiply_rectangle, sum_gram,      traits,        LENGTH(traits)};
