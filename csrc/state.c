/* Default rules, and the sizing and initialising of state. */
#include "float_mode.h"

fastopt_rule fastopt_default_rule(int32_t kind) {
    const rule_traits *traits = fastopt_traits(kind);
    fastopt_rule rule = traits ? traits->defaults : (fastopt_rule){0};
    rule.kind = kind;
    return rule;
}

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

static int64_t state_length(const fastopt_param *p) {
    return p->rule->rowwise && p->size > 0 ? p->size / p->row_width : p->size;
}

static void lay_out(fastopt_param *p, fastopt_storage storage, arena *a) {
    const fastopt_rule *rule = p->rule;
    state_layout layout = fastopt_traits(rule->kind)->layout(rule);
    int wide = wide_dtype(p);
    int dtype = storage.state_dtype ? storage.state_dtype : wide;
    if (dtype_size(dtype) < layout.min_bytes)
        dtype = layout.min_bytes <= dtype_size(FASTOPT_BFLOAT16) ? FASTOPT_BFLOAT16 : wide;
    p->clock = take(a, 1, sizeof *p->clock);
    for (int s = 0; s < FASTOPT_MAX_STATES; s++) {
        bool used = s < layout.count, coded = used && dtype == FASTOPT_INT8;
        p->state_dtype[s] = (uint8_t)dtype;
        p->state[s] = used ? take(a, state_length(p), dtype_size(dtype)) : NULL;
        p->scales[s] = coded ? take(a, divide_up(p->size, FASTOPT_BLOCK), sizeof(float)) : NULL;
    }
    bool has_low_bits = dtype_size(p->weight_dtype) == 2 && !storage.stochastic_rounding;
    p->history = rule->window > 1 ? take(a, p->size * (rule->window - 1), dtype_size(wide)) : NULL;
    p->low_bits = has_low_bits ? take(a, p->size, sizeof *p->low_bits) : NULL;
    p->ema = rule->ema_decay > 0 ? take(a, p->size, dtype_size(wide)) : NULL;
}

/* Sets Adagrad's accumulator to the initial value, rounded to nearest. */
static void fill_accumulator(const fastopt_param *p) {
    double value = p->rule->initial_accumulator_value;
    float single = (float)value;
    uint32_t bits;
    memcpy(&bits, &single, sizeof bits);
    uint16_t half = (uint16_t)((bits + 0x7FFF + (bits >> 16 & 1)) >> 16);
    uint32_t scale = (bits + 0x80000) & ~0xFFFFFu; /* which code 0 stands for */

    int dtype = p->state_dtype[0];
    bool coded = dtype == FASTOPT_INT8;
    const void *const patterns[] = {[FASTOPT_FLOAT32] = &single,
                                    [FASTOPT_FLOAT64] = &value,
                                    [FASTOPT_BFLOAT16] = &half,
                                    [FASTOPT_INT8] = &scale};
    char *array = coded ? (void *)p->scales[0] : p->state[0];
    size_t size = coded ? sizeof scale : dtype_size(dtype);
    int64_t length = coded ? divide_up(p->size, FASTOPT_BLOCK) : state_length(p);
    for (int64_t i = 0; i < length; i++) memcpy(array + (size_t)i * size, patterns[dtype], size);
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
    if (!memory || (param->rule->ema_decay > 0 && param->size > 0 && !param->weights))
        return FASTOPT_NULL_POINTER;
    if ((uintptr_t)memory % sizeof(double)) return FASTOPT_BAD_ALIGNMENT;

    memset(memory, 0, bytes);
    lay_out(param, storage, &(arena){memory, 0});
    if (param->rule->kind == FASTOPT_ADAGRAD && param->rule->initial_accumulator_value > 0)
        fill_accumulator(param);
    if (param->ema) fastopt_kernels(param->weight_dtype)->start_average(param);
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
