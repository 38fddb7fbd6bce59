/* Defaults, checks and access by name, from each rule's table of hyperparameters. */
#include "float_mode.h"

static const hyperparameter every_rule_has[] = {
    FIELD(weight_decay, 0, AMOUNT),
    FIELD(decoupled_weight_decay, false, FLAG),
    FIELD(maximize, false, FLAG),
    FIELD(ema_decay, 0, FRACTION),
    {0},
};

INLINE void write_place(fastopt_rule *rule, place at, double value) {
    void *member = (char *)rule + at.offset;
    if (at.size == sizeof(double))
        *(double *)member = value;
    else if (at.size == sizeof(int32_t))
        *(int32_t *)member = (int32_t)value;
    else
        *(bool *)member = value != 0;
}

INLINE bool in_range(const range *range, bool at_step, double value) {
    interval allowed = at_step ? range->at_step : range->at_start;
    return value >= allowed.low && value <= allowed.high &&
           (!range->is_integer || value == (double)(int64_t)value);
}

int32_t fastopt_kind_named(const char *name) {
    for (int32_t kind = 0; name && fastopt_traits(kind); kind++)
        if (strcmp(fastopt_traits(kind)->name, name) == 0) return kind;
    return -1;
}

fastopt_rule fastopt_default_rule(int32_t kind) {
    fastopt_rule rule = {.kind = kind};
    const rule_traits *traits = fastopt_traits(kind);
    if (!traits) return rule;
    for (const hyperparameter *h = traits->hyperparameters; h->name; h++)
        write_place(&rule, h->place, h->default_value);
    return rule;
}

static const hyperparameter *find_in(const hyperparameter *table, const char *name) {
    while (table->name && strcmp(table->name, name) != 0) table++;
    return table->name ? table : NULL;
}

static const hyperparameter *find(const fastopt_rule *rule, const char *name) {
    const rule_traits *traits = fastopt_traits(rule->kind);
    if (!traits) return NULL;
    const hyperparameter *own = find_in(traits->hyperparameters, name);
    return own ? own : find_in(every_rule_has, name);
}

fastopt_status fastopt_get_hyperparameter(const fastopt_rule *rule, const char *name,
                                          double *value) {
    if (!rule || !name || !value) return FASTOPT_NULL_POINTER;
    const hyperparameter *h = find(rule, name);
    if (h) *value = read_place(rule, h->place);
    return h ? FASTOPT_OK : FASTOPT_BAD_RULE;
}

/* Not inlined, so that no comparison moves outside the float mode, where a NaN could trap. */
NOINLINE fastopt_status set(fastopt_rule *rule, const hyperparameter *h, double value) {
    if (!h) return FASTOPT_BAD_RULE;
    if (!in_range(&h->range, true, value)) return FASTOPT_BAD_HYPERPARAMETER;
    write_place(rule, h->place, value);
    return FASTOPT_OK;
}

fastopt_status fastopt_set_hyperparameter(fastopt_rule *rule, const char *name, double value) {
    if (!rule || !name) return FASTOPT_NULL_POINTER;
    float_mode host = swap_float_mode(KERNEL_FLOAT_MODE);
    fastopt_status status = set(rule, find(rule, name), value);
    swap_float_mode(host);
    return status;
}

/* Returns whether all of a table's hyperparameters are in range, and zeroes them in `rest`. */
INLINE bool take_out(const hyperparameter *table, const fastopt_rule *rule, bool at_step,
                     fastopt_rule *rest) {
    bool all_in_range = true;
    for (const hyperparameter *h = table; h->name; h++) {
        all_in_range &= in_range(&h->range, at_step, read_place(rule, h->place));
        write_place(rest, h->place, 0);
    }
    return all_in_range;
}

fastopt_status fastopt_check_rule(const fastopt_rule *rule, bool at_step) {
    if (!rule) return FASTOPT_NULL_POINTER;
    const rule_traits *traits = fastopt_traits(rule->kind);
    if (!traits) return FASTOPT_BAD_RULE;
    fastopt_rule rest = *rule;
    rest.kind = 0;
    bool valid = take_out(traits->hyperparameters, rule, at_step, &rest);
    valid &= take_out(every_rule_has, rule, at_step, &rest);

    valid &= has_bounds(rule) || (rule->bounds[0] == 0 && rule->bounds[1] == 0);

    /* What is left belongs to another rule or to a later version, and would be ignored. */
    if (!all_zero(rest.slots, sizeof rest.slots)) return FASTOPT_RESERVED_FIELD;
    if (!all_zero(&rest, offsetof(fastopt_rule, slots))) return FASTOPT_BAD_RULE;
    if (!at_step && traits->is_consistent) valid &= traits->is_consistent(rule);
    return valid ? FASTOPT_OK : FASTOPT_BAD_HYPERPARAMETER;
}
