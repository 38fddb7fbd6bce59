/* Argument checks. All of them run before a call writes anything. */
#include "internal.h"

#define REQUIRE(condition, status) \
    if (UNLIKELY(!(condition))) return status
#define TRY(call) \
    for (fastopt_status status_ = (call); UNLIKELY(status_);) return status_

/* Keeps every product of a size, a window and an element size inside 64 bits. */
#define MAX_SIZE ((int64_t)1 << 48)

INLINE bool all_zero(const uint64_t *words, size_t count) {
    uint64_t any = 0;
    for (size_t i = 0; i < count; i++) any |= words[i];
    return any == 0;
}

#define RESERVED_IS_ZERO(object) all_zero((object)->reserved, LENGTH((object)->reserved))

static bool is_amount(double x) { return x >= 0 && x <= DBL_MAX; }
static bool is_decay(double x) { return x >= 0 && x < 1; }
static bool is_fraction(double x) { return x >= 0 && x <= 1; }
static bool is_float(int dtype) { return dtype <= FASTOPT_BFLOAT16; }
static bool is_aligned(const void *array, size_t size) {
    return ((uintptr_t)array & (size - 1)) == 0;
}

/* An option of another rule would be ignored in silence. */
static bool sets_only_its_own_options(const fastopt_rule *r, const rule_traits *traits) {
#define OWN(option) (r->option == 0 || traits->defaults.option != 0 || traits->optional.option != 0)
    return OWN(window) && OWN(eps) && OWN(beta1) && OWN(beta2) && OWN(momentum) && OWN(dampening) &&
           OWN(lr_decay) && OWN(initial_accumulator_value) && OWN(alpha) && OWN(rho) &&
           OWN(gamma) && OWN(momentum_decay) && OWN(nesterov) && OWN(averaged_momentum) &&
           OWN(eps_inside_sqrt) && OWN(rowwise) && OWN(centered) && OWN(amsgrad);
#undef OWN
}

static fastopt_status check_rule(const fastopt_rule *r) {
    REQUIRE(r, FASTOPT_NULL_POINTER);
    REQUIRE(RESERVED_IS_ZERO(r), FASTOPT_RESERVED_FIELD);
    const rule_traits *traits = fastopt_traits(r->kind);
    REQUIRE(traits && sets_only_its_own_options(r, traits), FASTOPT_BAD_RULE);
    bool has_window = traits->optional_statistic == WINDOW_SUM;
    REQUIRE(is_amount(r->lr) && is_amount(r->weight_decay) && is_amount(r->eps) &&
                is_amount(r->lr_decay) && is_amount(r->initial_accumulator_value) &&
                is_amount(r->momentum_decay) && is_decay(r->beta1) && is_decay(r->beta2) &&
                is_decay(r->momentum) && is_decay(r->alpha) && is_decay(r->rho) &&
                is_fraction(r->dampening) && is_fraction(r->gamma) && is_fraction(r->ema_decay),
            FASTOPT_BAD_HYPERPARAMETER);
    REQUIRE(!has_window || (r->window >= 1 && r->window <= FASTOPT_MAX_WINDOW),
            FASTOPT_BAD_HYPERPARAMETER);
    REQUIRE(!r->nesterov || r->momentum > 0, FASTOPT_BAD_HYPERPARAMETER);
    REQUIRE(r->dampening == 0 || !(r->nesterov || r->averaged_momentum),
            FASTOPT_BAD_HYPERPARAMETER);
    return FASTOPT_OK;
}

static fastopt_status check_size(const fastopt_param *p, bool has_rows) {
    REQUIRE(RESERVED_IS_ZERO(p), FASTOPT_RESERVED_FIELD);
    REQUIRE(p->size >= 0 && p->size <= MAX_SIZE, FASTOPT_BAD_SIZE);
    REQUIRE(!has_rows || p->size == 0 || (p->row_width > 0 && p->size % p->row_width == 0),
            FASTOPT_BAD_SIZE);
    return FASTOPT_OK;
}

static fastopt_status check_weights(const fastopt_param *p) {
    TRY(check_size(p, p->rule->rowwise));
    REQUIRE(is_float(p->weight_dtype), FASTOPT_BAD_DTYPE);
    REQUIRE(is_aligned(p->weights, dtype_size(p->weight_dtype)), FASTOPT_BAD_ALIGNMENT);
    return FASTOPT_OK;
}

fastopt_status fastopt_check_description(const fastopt_param *p) {
    REQUIRE(p, FASTOPT_NULL_POINTER);
    TRY(check_rule(p->rule));
    return check_weights(p);
}

static fastopt_status check_rows(const fastopt_param *p) {
    REQUIRE(p->row_count >= 0 && p->row_count <= INT32_MAX, FASTOPT_BAD_SIZE);
    if (p->row_count == 0) return FASTOPT_OK;
    /* An empty table has either no columns, or no rows to name. */
    if (p->size == 0) return p->row_width == 0 ? FASTOPT_OK : FASTOPT_BAD_ROW;
    REQUIRE(p->row_count <= MAX_SIZE / p->row_width, FASTOPT_BAD_SIZE);
    REQUIRE(p->rows, FASTOPT_NULL_POINTER);
    REQUIRE(is_aligned(p->rows, sizeof *p->rows), FASTOPT_BAD_ALIGNMENT);
    /* An index outside [0, last] sets the top bit of itself or of its distance from the end. */
    uint64_t last = (uint64_t)(p->size / p->row_width) - 1, outside = 0;
    for (int64_t i = 0; i < p->row_count; i++)
        outside |= (uint64_t)p->rows[i] | (last - (uint64_t)p->rows[i]);
    return outside >> 63 ? FASTOPT_BAD_ROW : FASTOPT_OK;
}

static fastopt_status check_gradient(const fastopt_param *p) {
    TRY(check_size(p, p->sparse));
    REQUIRE(is_float(p->grad_dtype), FASTOPT_BAD_DTYPE);
    REQUIRE(is_aligned(p->grad, dtype_size(p->grad_dtype)), FASTOPT_BAD_ALIGNMENT);
    return p->sparse ? check_rows(p) : FASTOPT_OK;
}

static fastopt_status check_state(const fastopt_param *p, state_layout layout) {
    int wide = wide_dtype(p);
    bool empty = p->size == 0;
    REQUIRE(p->clock && (empty || (p->weights && (p->history || p->rule->window <= 1))),
            FASTOPT_NULL_POINTER);
    REQUIRE(is_aligned(p->clock, sizeof(int64_t)) && is_aligned(p->low_bits, sizeof *p->low_bits) &&
                is_aligned(p->history, dtype_size(wide)) && is_aligned(p->ema, dtype_size(wide)) &&
                is_aligned(p->copy, dtype_size(p->copy_dtype)),
            FASTOPT_BAD_ALIGNMENT);
    REQUIRE(p->clock->step >= 0 && p->clock->step < INT64_MAX && is_fraction(p->clock->mu_product),
            FASTOPT_BAD_CLOCK);
    REQUIRE(is_float(p->copy_dtype) && (!p->low_bits || dtype_size(p->weight_dtype) == 2),
            FASTOPT_BAD_DTYPE);
    REQUIRE(!(p->sparse && p->ema), FASTOPT_UNSUPPORTED_WITH_ROWS);
    for (int s = 0; s < layout.count; s++) {
        int dtype = p->state_dtype[s];
        bool coded = dtype == FASTOPT_INT8, narrow = coded || dtype == FASTOPT_BFLOAT16;
        REQUIRE((dtype == wide || narrow) && dtype_size(dtype) >= layout.min_bytes,
                FASTOPT_BAD_DTYPE);
        REQUIRE(empty || (p->state[s] && (p->scales[s] || !coded)), FASTOPT_NULL_POINTER);
        REQUIRE(is_aligned(p->state[s], dtype_size(dtype)) &&
                    is_aligned(p->scales[s], sizeof(float)),
                FASTOPT_BAD_ALIGNMENT);
        REQUIRE(!(p->sparse && coded), FASTOPT_UNSUPPORTED_WITH_ROWS);
    }
    return FASTOPT_OK;
}

fastopt_status fastopt_check_options(const fastopt_options *o) {
    REQUIRE(RESERVED_IS_ZERO(o), FASTOPT_RESERVED_FIELD);
    REQUIRE(is_amount(o->grad_scale) && o->max_grad_norm >= 0 && o->max_grad_value >= 0 &&
                o->threads >= 0 && !(o->squared_norm && *o->squared_norm < 0),
            FASTOPT_BAD_OPTION);
    REQUIRE(!o->steps_taken || *o->steps_taken < INT64_MAX, FASTOPT_BAD_CLOCK);
    return FASTOPT_OK;
}

/* Checks each parameter that has a gradient, and leaves the first at fault in `culprit`. */
INLINE fastopt_status check_each(const fastopt_param *params, int64_t count, bool gradients_only,
                                 int64_t *culprit) {
    REQUIRE(count >= 0, FASTOPT_BAD_SIZE);
    REQUIRE(params || count == 0, FASTOPT_NULL_POINTER);
    const fastopt_rule *checked = NULL;
    state_layout layout = {0};
    for (int64_t i = 0; i < count; i++) {
        const fastopt_param *p = &params[i];
        if (!p->grad) continue;
        *culprit = i;
        TRY(check_gradient(p));
        if (gradients_only) continue;
        if (!checked || p->rule != checked) {
            TRY(check_rule(p->rule));
            checked = p->rule;
            layout = fastopt_traits(checked->kind)->layout(checked);
        }
        TRY(check_weights(p));
        TRY(check_state(p, layout));
    }
    *culprit = -1;
    return FASTOPT_OK;
}

fastopt_status fastopt_check_gradients(const fastopt_param *params, int64_t count,
                                       int64_t *culprit) {
    return check_each(params, count, true, culprit);
}

fastopt_status fastopt_check_params(const fastopt_param *params, int64_t count, int64_t *culprit) {
    return check_each(params, count, false, culprit);
}
