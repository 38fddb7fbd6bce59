/* Formats add to rules: one general loop decodes any storage and calls any rule. The hottest
 * pairings are also compiled with their storage and rule as constants. */
#pragma once

#include "rows.h"

typedef bool (*tile_loop)(rule_loop loop, const prepared *step, const storage *f, int64_t begin,
                          int64_t end);

NOINLINE bool any_tiles(rule_loop loop, const prepared *step, const storage *f, int64_t begin,
                        int64_t end) {
    const storage own = *f;
    return update_whole_tiles(loop, step, &own, begin, end);
}

/* Under any rule. Choosing among formats would cost a short row as much as its arithmetic. */
INLINE bool short_rows_with_wide_state(rule_loop loop, const prepared *shared, const storage *f,
                                       const slice *s, uint8_t weights) {
    fastopt_param param = *shared->param;
    prepared step = *shared;
    step.param = &param;
    storage known = {weights, f->grad, {WIDE, WIDE, WIDE, WIDE}, weights != WIDE && f->has_low_bits,
                     {0},     f->shape};
    return update_short_rows(loop, &step, &known, s, param.row_width);
}

static bool any_rows(rule_loop loop, const prepared *step, const storage *f, const slice *s) {
    const storage own = *f;
    if (s->param->row_width > TILE || !has_wide_state(f)) return update_rows(loop, step, &own, s);
    if (REAL_BITS == 64 || f->weights == WIDE)
        return short_rows_with_wide_state(loop, step, f, s, WIDE);
    if (f->weights == FASTOPT_FLOAT16)
        return short_rows_with_wide_state(loop, step, f, s, FASTOPT_FLOAT16);
    return short_rows_with_wide_state(loop, step, f, s, FASTOPT_BFLOAT16);
}

#define F32 FASTOPT_FLOAT32
#define BF16 FASTOPT_BFLOAT16
#define INT8 FASTOPT_INT8
#define MOMENTS(weight_dtype, low_bits, state_dtype) \
    ((storage){weight_dtype,                         \
               weight_dtype,                         \
               {state_dtype, state_dtype},           \
               low_bits,                             \
               {true},                               \
               {.state_count = 2}})
#define ROW_SUMS        \
    ((storage){F32,     \
               F32,     \
               {F32},   \
               false,   \
               {false}, \
               {.state_count = 1, .reductions = ROW_MEAN, .row_states = 1}})

#define ROW_MOMENTS        \
    ((storage){F32,        \
               F32,        \
               {F32, F32}, \
               false,      \
               {true},     \
               {.state_count = 2, .reductions = ROW_MEAN, .row_states = 2}})

#if REAL_BITS == 32 && !defined(PORTABLE_VECTORS)
#include "unguarded.h"
#define EACH_ADAM_TILE_LOOP(X)                          \
    X(adam_with_extras, MOMENTS(F32, false, F32))       \
    X(adam_mixed, MOMENTS(BF16, true, F32))             \
    X(adam_mixed_bf16_state, MOMENTS(BF16, true, BF16)) \
    X(adam_mixed_int8_state, MOMENTS(BF16, true, INT8)) \
    X(adam_all_bf16, MOMENTS(BF16, false, BF16))        \
    X(adam_compact, MOMENTS(BF16, false, INT8))         \
    X(adam_bf16_state, MOMENTS(F32, false, BF16))       \
    X(adam_int8_state, MOMENTS(F32, false, INT8))
#define EACH_HOT_ROW_LOOP(X)                     \
    X(adam_rows, adam, MOMENTS(F32, false, F32)) \
    X(adam_row_moments, adam, ROW_MOMENTS)       \
    X(adagrad_row_sums, adagrad, ROW_SUMS)
#else
#define EACH_ADAM_TILE_LOOP(X)
#define EACH_HOT_ROW_LOOP(X)
#endif

/* No store can alias these copies, so their fields need no loading again. */
#define WITH_OWN_STEP(name)                               \
    name##_constants constants;                           \
    memcpy(&constants, shared->k.rule, sizeof constants); \
    fastopt_param param = *shared->param;                 \
    prepared step = *shared;                              \
    step.k.rule = &constants, step.param = &param;

#define DEFINE_TILE_LOOP(name, constant)                                                      \
    static bool name(rule_loop loop, const prepared *shared, const storage *f, int64_t begin, \
                     int64_t end) {                                                           \
        WITH_OWN_STEP(adam)                                                                   \
        bool held = false;                                                                    \
        for (int64_t at = begin; at < end; at += TILE)                                        \
            if (!try_unguarded(&step, &constant, at))                                         \
                held |= any_tiles(loop, shared, f, at, at + TILE);                            \
        return held;                                                                          \
    }
EACH_ADAM_TILE_LOOP(DEFINE_TILE_LOOP)

/* The same loop for each range of widths, in which the compiler can drop its inner loops. */
INLINE bool rows_by_width(rule_loop loop, const prepared *step, const storage *f, const slice *s) {
    int64_t width = step->param->row_width;
    if (width > TILE) return update_rows(loop, step, f, s);
    if (width < LANES) return update_short_rows(loop, step, f, s, width);
    return update_short_rows(loop, step, f, s, width);
}

/* The usual sparse step gets a copy of the loop that tests for no option. With few instructions in
 * a row, the processor can wait for several rows at once. */
INLINE bool hot_rows(rule_loop loop, const prepared *step, const storage *f, const slice *s) {
    const fastopt_param *p = step->param;
    if (!s->rows || p->mask || step->k.gradient.needed || step->k.has_bounds || has_extras(step))
        return rows_by_width(loop, step, f, s);
    prepared plain = *step;
    plain.k.gradient = (conditioning){0};
    distinct_rows rows = *s->rows;
    ASSUME(rows.next);
    slice own = {.param = p, .rows = &rows, .begin = s->begin, .end = s->end};
    return rows_by_width(loop, &plain, f, &own);
}

#define DEFINE_ROW_LOOP(name, rule, constant)                                                    \
    static bool name(rule_loop loop, const prepared *shared, const storage *f, const slice *s) { \
        (void)loop, (void)f;                                                                     \
        WITH_OWN_STEP(rule)                                                                      \
        return hot_rows(rule##_inlined, &step, &constant, s);                                    \
    }
EACH_HOT_ROW_LOOP(DEFINE_ROW_LOOP)

INLINE bool same_storage(storage a, storage b) {
    return a.weights == b.weights && a.grad == b.grad && a.has_low_bits == b.has_low_bits &&
           a.shape.state_count == b.shape.state_count && a.shape.reductions == b.shape.reductions &&
           memcmp(a.state, b.state, sizeof a.state) == 0;
}

#define RETURN_IF_MATCHING(name, rule, constant) \
    if (loop == rule##_loop && same_storage(*f, constant)) return name;
#define RETURN_IF_ADAM_MATCHES(name, constant) RETURN_IF_MATCHING(name, adam, constant)

static tile_loop tile_loop_for(rule_loop loop, const storage *f) {
    (void)loop, (void)f;
    EACH_ADAM_TILE_LOOP(RETURN_IF_ADAM_MATCHES)
    return any_tiles;
}

static row_loop row_loop_for(rule_loop loop, const storage *f) {
    (void)loop, (void)f;
    EACH_HOT_ROW_LOOP(RETURN_IF_MATCHING)
    return any_rows;
}

#undef F32
#undef BF16
#undef INT8
