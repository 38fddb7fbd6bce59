/* Argument checks. All of them run before a call writes anything. */
#include "internal.h"

#define REQUIRE(condition, status) \
    if (UNLIKELY(!(condition))) return status
#define TRY(call) \
    for (fastopt_status status_ = (call); UNLIKELY(status_);) return status_

/* Keeps every product of a size, a window and an element size inside 64 bits. */
#define MAX_SIZE ((int64_t)1 << 48)

#define RESERVED_IS_ZERO(object) all_zero((object)->reserved, sizeof((object)->reserved))

static bool is_float(int dtype) { return dtype <= FASTOPT_BFLOAT16; }
static bool is_aligned(const void *array, size_t size) {
    return ((uintptr_t)array & (size - 1)) == 0;
}

static fastopt_status check_size(const fastopt_param *p, bool has_rows) {
    REQUIRE(RESERVED_IS_ZERO(p), FASTOPT_RESERVED_FIELD);
    REQUIRE(p->size >= 0 && p->size <= MAX_SIZE, FASTOPT_BAD_SIZE);
    REQUIRE(!has_rows || p->size == 0 || (p->row_width > 0 && p->size % p->row_width == 0),
            FASTOPT_BAD_SIZE);
    return FASTOPT_OK;
}

static fastopt_status check_matrices(const fastopt_param *p, rule_needs needs) {
    const int64_t lengths[] = {p->matrices, p->matrix_rows, p->matrix_columns};
    int64_t product = 1; /* of those that are not zero, since an empty matrix still has state */
    for (size_t i = 0; i < LENGTH(lengths); i++) {
        REQUIRE(lengths[i] >= 0 && lengths[i] <= MAX_SIZE / product, FASTOPT_BAD_SIZE);
        if (lengths[i]) product *= lengths[i];
    }
    REQUIRE(needs.reductions & FACTORED && lengths[0] * lengths[1] * lengths[2] == p->size,
            FASTOPT_BAD_SIZE);
    return FASTOPT_OK;
}

static fastopt_status check_weights(const fastopt_param *p, rule_needs needs) {
    TRY(check_size(p, walks_rows(needs)));
    if (is_matrix(p)) TRY(check_matrices(p, needs));
    REQUIRE(is_float(p->weight_dtype), FASTOPT_BAD_DTYPE);
    REQUIRE(is_aligned(p->weights, dtype_size(p->weight_dtype)), FASTOPT_BAD_ALIGNMENT);
    return FASTOPT_OK;
}

fastopt_status fastopt_check_description(const fastopt_param *p) {
    REQUIRE(p, FASTOPT_NULL_POINTER);
    TRY(fastopt_check_rule(p->rule, false));
    return check_weights(p, needs_of(fastopt_traits(p->rule->kind), p->rule));
}

static bool is_count_of_rows(const fastopt_param *p, int64_t count) {
    return count >= 0 && count <= INT32_MAX && (p->size == 0 || count <= MAX_SIZE / p->row_width);
}

static fastopt_status check_rows(const fastopt_param *p) {
    REQUIRE(is_count_of_rows(p, p->row_count), FASTOPT_BAD_SIZE);
    if (p->row_count == 0) return FASTOPT_OK;
    /* An empty table has either no columns, or no rows to name. */
    if (p->size == 0) return p->row_width == 0 ? FASTOPT_OK : FASTOPT_BAD_ROW;
    REQUIRE(p->rows, FASTOPT_NULL_POINTER);
    REQUIRE(is_aligned(p->rows, sizeof *p->rows), FASTOPT_BAD_ALIGNMENT);
    /* An index outside [0, last] sets the top bit of itself or of its distance from the end. */
    uint64_t last = (uint64_t)(p->size / p->row_width) - 1, outside = 0;
    for (int64_t i = 0; i < p->row_count; i++)
        outside |= (uint64_t)p->rows[i] | (last - (uint64_t)p->rows[i]);
    return outside >> 63 ? FASTOPT_BAD_ROW : FASTOPT_OK;
}

static fastopt_status check_bags(const fastopt_param *p) {
    size_t weight_size = p->grad_dtype == FASTOPT_FLOAT64 ? sizeof(double) : sizeof(float);
    REQUIRE(is_aligned(p->row_weights, weight_size) && is_aligned(p->offsets, sizeof *p->offsets),
            FASTOPT_BAD_ALIGNMENT);
    if (!p->offsets) return p->bag_count ? FASTOPT_NULL_POINTER : FASTOPT_OK;
    REQUIRE(is_count_of_rows(p, p->bag_count), FASTOPT_BAD_SIZE);
    bool rises = p->offsets[0] == 0 && p->offsets[p->bag_count] == p->row_count;
    for (int64_t b = 0; b < p->bag_count; b++) rises &= p->offsets[b] <= p->offsets[b + 1];
    return rises ? FASTOPT_OK : FASTOPT_BAD_OFFSETS;
}

static fastopt_status check_factors(const fastopt_param *p) {
    REQUIRE(is_aligned(p->left, dtype_size(p->grad_dtype)), FASTOPT_BAD_ALIGNMENT);
    REQUIRE(is_count_of_rows(p, p->row_count) &&
                (p->size == 0 || p->row_count <= MAX_SIZE / height_of(p)),
            FASTOPT_BAD_SIZE);
    bool is_one_matrix = p->matrices == 1 && p->matrix_columns == p->row_width;
    return !is_matrix(p) || is_one_matrix ? FASTOPT_OK : FASTOPT_BAD_SIZE;
}

static fastopt_status check_gradient(const fastopt_param *p) {
    TRY(check_size(p, p->sparse || p->left));
    REQUIRE(is_float(p->grad_dtype), FASTOPT_BAD_DTYPE);
    REQUIRE(is_aligned(p->grad, dtype_size(p->grad_dtype)), FASTOPT_BAD_ALIGNMENT);
    if (p->sparse && !p->mask && !p->left) {
        TRY(check_rows(p));
        return check_bags(p);
    }
    REQUIRE(!p->rows && !p->offsets && !p->bag_count && !p->row_weights &&
                p->sparse == (p->mask != NULL) && (p->left ? !p->sparse : !p->row_count),
            FASTOPT_BAD_ROW);
    REQUIRE(!p->mask || p->size == 0 || height_of(p) <= INT32_MAX, FASTOPT_BAD_SIZE);
    return p->left ? check_factors(p) : FASTOPT_OK;
}

static fastopt_status check_sums(const fastopt_param *p) {
    size_t wide = dtype_size(wide_dtype(p));
    REQUIRE(p->sums && (p->row_var || p->matrices * p->matrix_rows == 0) &&
                (p->col_var || p->matrices * p->matrix_columns == 0),
            FASTOPT_NULL_POINTER);
    REQUIRE(is_aligned(p->sums, sizeof *p->sums) && is_aligned(p->row_var, wide) &&
                is_aligned(p->col_var, wide),
            FASTOPT_BAD_ALIGNMENT);
    REQUIRE(!p->sparse, FASTOPT_UNSUPPORTED_WITH_ROWS);
    return FASTOPT_OK;
}

static fastopt_status check_state(const fastopt_param *p, const rule_traits *traits,
                                  rule_needs needs) {
    int wide = wide_dtype(p);
    bool empty = p->size == 0, no_gradient = empty || has_no_values(p);
    REQUIRE(p->clock && (empty || (p->weights && (p->history || !needs.earlier_steps))),
            FASTOPT_NULL_POINTER);
    REQUIRE(is_aligned(p->clock, sizeof(int64_t)) && is_aligned(p->low_bits, sizeof *p->low_bits) &&
                is_aligned(p->history, dtype_size(wide)) && is_aligned(p->ema, dtype_size(wide)) &&
                is_aligned(p->copy, dtype_size(p->copy_dtype)),
            FASTOPT_BAD_ALIGNMENT);
    REQUIRE(p->clock->step >= 0 && p->clock->step < INT64_MAX && isfinite(p->clock->carried[0]) &&
                isfinite(p->clock->carried[1]),
            FASTOPT_BAD_CLOCK);
    REQUIRE(is_float(p->copy_dtype) && (!p->low_bits || dtype_size(p->weight_dtype) == 2),
            FASTOPT_BAD_DTYPE);
    REQUIRE(no_gradient || (p->grad != p->weights && p->left != p->weights), FASTOPT_SHARED_ARRAY);
    REQUIRE(!(p->sparse && (p->ema || traits->needs_dense)), FASTOPT_UNSUPPORTED_WITH_ROWS);
    if (traits->tensor_factor) TRY(check_sums(p));
    for (int s = 0; s < needs.state_count; s++) {
        int dtype = p->state_dtype[s];
        bool coded = dtype == FASTOPT_INT8, narrow = coded || dtype == FASTOPT_BFLOAT16;
        REQUIRE(dtype == wide ||
                    (narrow && dtype_size(dtype) >= min_bytes_of(&traits->states[s], needs)),
                FASTOPT_BAD_DTYPE);
        REQUIRE(empty || (p->state[s] && (p->scales[s] || !coded)), FASTOPT_NULL_POINTER);
        REQUIRE(is_aligned(p->state[s], dtype_size(dtype)) &&
                    is_aligned(p->scales[s], sizeof(float)),
                FASTOPT_BAD_ALIGNMENT);
        REQUIRE(no_gradient || p->grad != p->state[s], FASTOPT_SHARED_ARRAY);
        REQUIRE(!(p->sparse && coded), FASTOPT_UNSUPPORTED_WITH_ROWS);
    }
    return FASTOPT_OK;
}

fastopt_status fastopt_check_options(const fastopt_options *o) {
    REQUIRE(RESERVED_IS_ZERO(o), FASTOPT_RESERVED_FIELD);
    REQUIRE(o->grad_scale >= 0 && o->grad_scale <= DBL_MAX && o->max_grad_norm >= 0 &&
                o->max_grad_value >= 0 && o->threads >= 0 && o->phase <= FASTOPT_UPDATE &&
                !(o->squared_norm && *o->squared_norm < 0),
            FASTOPT_BAD_OPTION);
    REQUIRE(!o->steps_taken || *o->steps_taken < INT64_MAX, FASTOPT_BAD_CLOCK);
    return FASTOPT_OK;
}

/* Checks each parameter that has a gradient, and leaves the first at fault in `culprit`. With no
 * `reductions` to gather, it checks only the gradients. */
INLINE fastopt_status check_each(const fastopt_param *params, int64_t count, int64_t *culprit,
                                 int *reductions) {
    REQUIRE(count >= 0, FASTOPT_BAD_SIZE);
    REQUIRE(params || count == 0, FASTOPT_NULL_POINTER);
    const fastopt_rule *checked = NULL;
    const rule_traits *traits = NULL;
    rule_needs needs = {0};
    for (int64_t i = 0; i < count; i++) {
        const fastopt_param *p = &params[i];
        if (!p->grad) continue;
        *culprit = i;
        TRY(check_gradient(p));
        if (!reductions) continue;
        if (!checked || p->rule != checked) {
            TRY(fastopt_check_rule(p->rule, true));
            checked = p->rule;
            traits = fastopt_traits(checked->kind);
            needs = needs_of(traits, checked);
            *reductions |= needs.reductions | (traits->tensor_factor ? TENSOR_NORMS : 0);
        }
        TRY(check_weights(p, needs));
        TRY(check_state(p, traits, needs_for_shape(needs, p)));
    }
    *culprit = -1;
    return FASTOPT_OK;
}

fastopt_status fastopt_check_gradients(const fastopt_param *params, int64_t count,
                                       int64_t *culprit) {
    return check_each(params, count, culprit, NULL);
}

fastopt_status fastopt_check_params(const fastopt_param *params, int64_t count,
                                    const fastopt_options *options, int64_t *culprit,
                                    int *reductions) {
    TRY(check_each(params, count, culprit, reductions));
    *culprit = fastopt_find_shared_array(params, count, options);
    return *culprit < 0 ? FASTOPT_OK : FASTOPT_SHARED_ARRAY;
}
