/* Builds one instruction set's kernels for one arithmetic type, under the name KERNEL_SET. */
#pragma once

#include "../simd/common.h"

#include "../rules/all.h"
#include "runs.h"

/* Each rule's loop, to inline and to call. It copies its inputs so that stores cannot alias them.
 */
#define DEFINE_LOOP(name)                                                                          \
    INLINE vec name##_element(const void *k, element *e) {                                         \
        return name##_step(*(const name##_constants *)k, e);                                       \
    }                                                                                              \
    INLINE bool name##_inlined(loop_shape shape, const step_constants *shared, const operands *x,  \
                               int n) {                                                            \
        name##_constants own;                                                                      \
        memcpy(&own, shared->rule, sizeof own);                                                    \
        step_constants k = *shared;                                                                \
        k.rule = &own;                                                                             \
        operands arrays = *x;                                                                      \
        return update_in_shape(name##_element, &name##_traits, shape, &k, &arrays, n);             \
    }                                                                                              \
    static bool name##_loop(loop_shape shape, const step_constants *k, const operands *x, int n) { \
        return name##_inlined(shape, k, x, n);                                                     \
    }                                                                                              \
    static void name##_prepare_into(preparation_cache *cache) {                                    \
        name##_constants own = name##_prepare(cache->rule, cache->clock, cache->tiny);             \
        _Static_assert(sizeof own <= sizeof cache->constants, "the cache is too small");           \
        memcpy(cache->constants, &own, sizeof own);                                                \
    }
#define DEFINE_NOTHING(name, formula)
EACH_RULE(DEFINE_LOOP, DEFINE_NOTHING)

#define TRAITS(name) &name##_traits,
#define OWN_TRAITS(name, formula) TRAITS(name)
static const rule_traits *const traits[] = {EACH_RULE(TRAITS, OWN_TRAITS)};

#define CODE(name) {name##_prepare_into, name##_loop},
#define SHARED_CODE(name, formula) CODE(formula)
static const struct {
    void (*prepare)(preparation_cache *cache);
    rule_loop loop;
} code[] = {EACH_RULE(CODE, SHARED_CODE)};

#include "pairings.h"

static storage storage_of(const fastopt_param *p, rule_needs needs) {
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

static conditioning conditioning_of(const fastopt_rule *rule, const step_extras *extras) {
    double factor = rule->maximize ? -extras->factor : extras->factor;
    double first = extras->factor < 0x1p-100 ? 0x1p-64 : 1;
    conditioning k = {
        .first_factor = (real)first,
        .second_factor = (real)(factor / first),
        .max_value = (real)extras->max_value,
        .l2 = rule->decoupled_weight_decay ? 0 : (real)rule->weight_decay,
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
    for (int s = needs_of(traits[p->rule->kind], p->rule).state_count; s-- > 0;)
        narrow |= p->state_dtype[s] != WIDE;
    return narrow;
}

static real_bits guard_margin(const preparation_cache *cache) {
    real limit = (real)(2 / cache->tiny); /* half of the largest float */
    return SIGN_BIT - ((bitvec)splat(limit))[0];
}

static void refresh(preparation_cache *cache, const fastopt_param *p) {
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

static prepared prepare(const fastopt_param *p, storage f, const step_extras *extras,
                        const preparation_cache *cache) {
    const fastopt_rule *rule = p->rule;
    double decay = rule->decoupled_weight_decay ? 1 - rule->lr * rule->weight_decay : 1;
    int64_t step = p->clock->step + 1;
    double ema_noise = p->ema ? average_noise(extras->seed, p, step) : 0;
    return (prepared){
        .param = p,
        .k = {conditioning_of(rule, extras), (real)decay, guard_margin(cache), cache->constants},
        .noise =
            is_wide(f) ? (noise_phases){0} : phases_at(extras->seed, p, step, f.shape.state_count),
        .ema_rate = (real)(1 - rule->ema_decay),
        .ema_dither = (real)ema_noise * EPSILON,
        .earlier_steps = cache->needs.earlier_steps,
        .zero_grads = extras->zero_grads,
        .has_extras = p->ema || p->copy || extras->zero_grads,
    };
}

static bool update_slice(const slice *s, const step_extras *extras, preparation_cache *cache) {
    refresh(cache, s->param);
    storage f = storage_of(s->param, cache->needs);
    prepared step = prepare(s->param, f, extras, cache);
    rule_loop loop = code[s->param->rule->kind].loop;
    if (s->rows || walks_rows(cache->needs)) return row_loop_for(loop, f)(loop, &step, f, s);

    bool held = false;
    int64_t at = s->begin;
    if (!is_wide(f) || step.has_extras) {
        at += (s->end - s->begin) / TILE * TILE;
        held = tile_loop_for(loop, f)(loop, &step, f, s->begin, at);
    }
    return held | update_run(loop, &step, f, (run){at, s->end - at, {.start = at}}, 0);
}

static void widen_weights(const fastopt_param *p, void *copy) {
    for (int64_t at = 0; at < p->size; at += TILE) {
        int n = (int)smaller(TILE, p->size - at);
        tile t;
        write_floats(read_floats(&t, p->weights, p->weight_dtype, at, n), copy, WIDE, at, n);
    }
}

const kernel_set KERNEL_SET = {update_slice, measure_slice, widen_weights, traits, LENGTH(traits)};
