/* The sizing and initialising of state. */
#include "float_mode.h"
#include "sums.h"

/* Hands out arrays from one block, or only counts their bytes while `memory` is NULL. */
typedef struct {
    char *memory;
    size_t used;
} arena;

static void *take(arena *a, int64_t count, size_t element_size) {
    void *array = a->memory ? a->memory + a->used : NULL;
    /* The extra cache line keeps arrays of a power-of-two size out of each other's cache sets. */
    a->used += ((size_t)count * element_size + 127) / 64 * 64;
    return array;
}

static int64_t state_length(const fastopt_param *p, const state_array *state, rule_needs needs) {
    return state->per_row && walks_rows(needs) && p->size > 0 ? p->size / p->row_width : p->size;
}

/* The type that was asked for, or else the narrowest that has enough bytes. */
static int state_dtype(int asked, int wide, size_t min_bytes) {
    if (dtype_size(asked) >= min_bytes) return asked;
    return min_bytes <= dtype_size(FASTOPT_BFLOAT16) ? FASTOPT_BFLOAT16 : wide;
}

static void lay_out(fastopt_param *p, fastopt_storage storage, arena *a) {
    const fastopt_rule *rule = p->rule;
    const rule_traits *traits = fastopt_traits(rule->kind);
    rule_needs needs = needs_for_shape(needs_of(traits, rule), p);
    int wide = wide_dtype(p), asked = storage.state_dtype ? storage.state_dtype : wide;
    int dtype = asked; /* unused entries repeat the last one */
    p->clock = take(a, 1, sizeof *p->clock);
    for (int s = 0; s < FASTOPT_MAX_STATES; s++) {
        const state_array *state = &traits->states[s];
        bool used = s < needs.state_count;
        if (used) dtype = state_dtype(asked, wide, min_bytes_of(state, needs));
        bool coded = used && dtype == FASTOPT_INT8;
        p->state_dtype[s] = (uint8_t)dtype;
        p->state[s] = used ? take(a, state_length(p, state, needs), dtype_size(dtype)) : NULL;
        p->scales[s] = coded ? take(a, divide_up(p->size, FASTOPT_BLOCK), sizeof(float)) : NULL;
    }
    bool has_low_bits = dtype_size(p->weight_dtype) == 2 && !storage.stochastic_rounding;
    p->history =
        needs.earlier_steps ? take(a, p->size * needs.earlier_steps, dtype_size(wide)) : NULL;
    p->low_bits = has_low_bits ? take(a, p->size, sizeof *p->low_bits) : NULL;
    p->ema = rule->ema_decay > 0 ? take(a, p->size, dtype_size(wide)) : NULL;
    p->row_var = is_matrix(p) ? take(a, p->matrices * p->matrix_rows, dtype_size(wide)) : NULL;
    p->col_var = is_matrix(p) ? take(a, p->matrices * p->matrix_columns, dtype_size(wide)) : NULL;
    p->sums = traits->tensor_factor ? take(a, scratch_of(p).end, sizeof *p->sums) : NULL;
}

/* Sets the `length` values of state array `s` to one that is rounded to nearest. */
static void fill_state(const fastopt_param *p, int s, int64_t length, double value) {
    float single = (float)value;
    uint32_t bits;
    memcpy(&bits, &single, sizeof bits);
    uint16_t half = (uint16_t)((bits + 0x7FFF + (bits >> 16 & 1)) >> 16);
    uint32_t scale = (bits + 0x80000) & ~0xFFFFFu; /* which code 0 stands for */

    int dtype = p->state_dtype[s];
    bool coded = dtype == FASTOPT_INT8;
    const void *const patterns[] = {[FASTOPT_FLOAT32] = &single,
                                    [FASTOPT_FLOAT64] = &value,
                                    [FASTOPT_BFLOAT16] = &half,
                                    [FASTOPT_INT8] = &scale};
    char *array = coded ? (void *)p->scales[s] : p->state[s];
    size_t size = coded ? sizeof scale : dtype_size(dtype);
    if (coded) length = divide_up(length, FASTOPT_BLOCK);
    for (int64_t i = 0; i < length; i++) memcpy(array + (size_t)i * size, patterns[dtype], size);
}

static bool starts_from_weights(const fastopt_rule *rule) {
    const rule_traits *traits = fastopt_traits(rule->kind);
    bool any = rule->ema_decay > 0;
    for (int s = 0; s < needs_of(traits, rule).state_count; s++)
        any |= traits->states[s].starts_as_weights;
    return any;
}

/* Gives their first values to the arrays that do not start as zero. */
static void start_state(const fastopt_param *p) {
    const kernel_set *kernels = fastopt_kernels(p->weight_dtype);
    const rule_traits *traits = fastopt_traits(p->rule->kind);
    rule_needs needs = needs_of(traits, p->rule);
    for (int s = 0; s < needs.state_count; s++) {
        const state_array *state = &traits->states[s];
        double value = state->starts_as.size ? read_place(p->rule, state->starts_as) : 0;
        if (value != 0) fill_state(p, s, state_length(p, state, needs), value);
        if (state->starts_as_weights) kernels->widen_weights(p, p->state[s]);
    }
    if (p->ema) kernels->widen_weights(p, p->ema);
}

/* This and `initialise` are not inlined, so that no comparison moves outside the float mode. */
NOINLINE fastopt_status count_bytes(const fastopt_param *param, fastopt_storage storage,
                                    size_t *bytes) {
    fastopt_status status = bytes ? fastopt_check_description(param) : FASTOPT_NULL_POINTER;
    if (status) return status;
    if (storage.reserved[0] || storage.reserved[1]) return FASTOPT_RESERVED_FIELD;
    if (storage.state_dtype && storage.state_dtype != FASTOPT_BFLOAT16 &&
        storage.state_dtype != FASTOPT_INT8)
        return FASTOPT_BAD_DTYPE;
    fastopt_param trial = *param;
    arena counter = {0};
    lay_out(&trial, storage, &counter);
    *bytes = counter.used;
    return FASTOPT_OK;
}

NOINLINE fastopt_status initialise(fastopt_param *param, fastopt_storage storage, void *memory) {
    size_t bytes;
    fastopt_status status = count_bytes(param, storage, &bytes);
    if (status) return status;
    if (!memory || (starts_from_weights(param->rule) && param->size > 0 && !param->weights))
        return FASTOPT_NULL_POINTER;
    if ((uintptr_t)memory % sizeof(double)) return FASTOPT_BAD_ALIGNMENT;

    memset(memory, 0, bytes);
    lay_out(param, storage, &(arena){memory, 0});
    start_state(param);
    return FASTOPT_OK;
}

fastopt_status fastopt_state_size(const fastopt_param *param, const fastopt_storage *storage,
                                  size_t *bytes) {
    float_mode host = swap_float_mode(KERNEL_FLOAT_MODE);
    fastopt_status status = count_bytes(param, storage ? *storage : (fastopt_storage){0}, bytes);
    swap_float_mode(host);
    return status;
}

fastopt_status fastopt_state_init(fastopt_param *param, const fastopt_storage *storage,
                                  void *memory) {
    float_mode host = swap_float_mode(KERNEL_FLOAT_MODE);
    fastopt_status status = initialise(param, storage ? *storage : (fastopt_storage){0}, memory);
    swap_float_mode(host);
    return status;
}
