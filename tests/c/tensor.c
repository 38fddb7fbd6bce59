#include "tensor.h"

#include <string.h>

size_t dtype_bytes(int dtype) {
    return dtype == FASTOPT_FLOAT64   ? 8
           : dtype == FASTOPT_FLOAT32 ? 4
           : dtype == FASTOPT_INT8    ? 1
                                      : 2;
}

/* Zero for a size that the library must refuse, so that accepting it is a fault. */
static int64_t area(int64_t rows, int64_t width) {
    enum { MOST = 1 << 22 };
    return rows >= 0 && rows <= MOST && width >= 0 && width <= MOST ? rows * width : 0;
}

int list_arrays(const fastopt_param *p, array found[MAX_ARRAYS]) {
    int count = 0;
#define ADD(member, length, size)                                                         \
    if (p->member)                                                                        \
    found[count++] = (array){(size_t)((char *)&p->member - (char *)p), (char *)p->member, \
                             (size_t)(length) * (size), size}
    int64_t size = area(1, p->size);
    int64_t rows = p->row_width > 0 ? size / p->row_width : 0;
    size_t wide = p->weight_dtype == FASTOPT_FLOAT64 ? sizeof(double) : sizeof(float);
    ADD(weights, size, dtype_bytes(p->weight_dtype));
    ADD(grad, p->sparse ? area(p->row_count, p->row_width) : size, dtype_bytes(p->grad_dtype));
    ADD(copy, size, dtype_bytes(p->copy_dtype));
    ADD(rows, area(1, p->row_count), sizeof(int64_t));
    ADD(clock, 3, sizeof(int64_t));
    for (int s = 0; s < FASTOPT_MAX_STATES; s++) {
        bool per_row = p->rule->rowwise && (s > 0 || p->rule->kind == FASTOPT_ADAGRAD);
        ADD(state[s], per_row ? rows : size, dtype_bytes(p->state_dtype[s]));
        ADD(scales[s], (size + FASTOPT_BLOCK - 1) / FASTOPT_BLOCK, sizeof(float));
    }
    ADD(history, area((int64_t)p->rule->window - 1, size), wide);
    ADD(low_bits, size, sizeof(int16_t));
    ADD(ema, size, wide);
    int64_t all_rows = area(p->matrices, p->matrix_rows);
    int64_t all_columns = area(p->matrices, p->matrix_columns);
    int64_t band_sums = area(all_columns, (area(1, p->matrix_rows) + 63) / 64);
    ADD(row_var, all_rows, wide);
    ADD(col_var, all_columns, wide);
    ADD(sums, 4 + all_columns + (size + 8191) / 8192 * 2 + all_rows + band_sums, sizeof(double));
    return count;
}

void set_array(fastopt_param *p, array a, void *data) {
    memcpy((char *)p + a.field, &data, sizeof data);
}

void move_arrays(fastopt_param *p, const fastopt_param *old, int slack_elements) {
    array from[MAX_ARRAYS], to[MAX_ARRAYS];
    int count = list_arrays(old, from);
    CHECK(list_arrays(p, to) == count);
    for (int i = 0; i < count; i++) {
        void *data = new_buffer(to[i].bytes, (size_t)slack_elements * to[i].element_size);
        memcpy(data, from[i].data, from[i].bytes < to[i].bytes ? from[i].bytes : to[i].bytes);
        set_array(p, to[i], data);
    }
}

/* Made of integers, so that no processor or compiler can change them. */
static void fill(void *data, int dtype, int64_t length, recipe r, bool allow_nan, uint64_t seed) {
    size_t size = dtype_bytes(dtype);
    int fraction_bits = (const int[]){23, 52, 10, 7}[dtype], sign_bit = 8 * (int)size - 1;
    uint64_t top = (1ull << (sign_bit - fraction_bits)) - 1;
    for (int64_t i = 0; i < length; i++) {
        uint64_t random = draw(&seed), fraction = random & ((1ull << fraction_bits) - 1);
        uint64_t exponent = top / 2 - (random >> 52 & 7);
        if (r.extreme && (random >> 55 & 3) == 0) {
            uint64_t edges[] = {0, 1, top - 2, top - 1, top, top / 4, top / 4 * 3, random % top};
            exponent = edges[random >> 57 & 7];
            if ((random >> 60 & 3) == 0 || (exponent == top && !allow_nan)) fraction = 0;
            if (!r.exact_powers && exponent > 0 && exponent < top) fraction |= 1;
        }
        uint64_t bits = random >> 63 << sign_bit | exponent << fraction_bits | fraction;
        if (size == 2) ((uint16_t *)data)[i] = (uint16_t)bits;
        if (size == 4) ((uint32_t *)data)[i] = (uint32_t)bits;
        if (size == 8) ((uint64_t *)data)[i] = bits;
    }
}

void draw_gradient(const fastopt_param *p, recipe r, int step) {
    uint64_t seed = mix(r.seed, (uint64_t)step);
    int64_t length = p->sparse ? p->row_count * p->row_width : p->size;
    fill(p->grad, p->grad_dtype, length, r, true, seed);
    for (int64_t i = 0; i < p->row_count; i++)
        ((int64_t *)p->rows)[i] = draw_below(&seed, (int)r.rows);
}

fastopt_param make_param(recipe r) {
    format f = format_variant(r.format);
    fastopt_rule *rule = new_buffer(sizeof *rule, 0);
    *rule = rule_variant(r.rule);
    rule->ema_decay = r.extras & AVERAGE && !r.sparse ? 0.9 : 0;
    fastopt_param p = {.rule = rule,
                       .size = r.rows * r.width,
                       .row_width = r.width,
                       .row_count = r.sparse ? r.rows : 0,
                       .sparse = r.sparse,
                       .id = (int64_t)(r.seed % 5),
                       .weight_dtype = f.weights,
                       .grad_dtype = f.grad,
                       .copy_dtype = (uint8_t)(r.seed % 4)};
    if (rule->kind == FASTOPT_ADAFACTOR && r.seed % 5 != 0) { /* or else a vector */
        p.matrices = r.rows % 3 == 0 && r.seed % 2 ? 3 : 1;
        p.matrix_rows = r.rows / p.matrices;
        p.matrix_columns = r.width;
    }
    p.weights = new_buffer((size_t)p.size * dtype_bytes(f.weights), 0);
    fill(p.weights, f.weights, p.size, r, false, ~r.seed);
    p.grad = new_buffer((size_t)p.size * dtype_bytes(f.grad), 0);
    if (r.sparse) p.rows = new_buffer((size_t)p.row_count * sizeof *p.rows, 0);
    if (r.extras & COPY) p.copy = new_buffer((size_t)p.size * dtype_bytes(p.copy_dtype), 0);

    size_t bytes;
    CHECK(fastopt_state_size(&p, &f.storage, &bytes) == FASTOPT_OK);
    CHECK(fastopt_state_init(&p, &f.storage, new_buffer(bytes, 0)) == FASTOPT_OK);
    fastopt_param packed = p;
    move_arrays(&p, &packed, r.seed % 3 ? 0 : (int)(r.seed / 3 % 8));
    draw_gradient(&p, r, 0);
    return p;
}

void describe_recipe(recipe r) {
    describe("rule %d, format %d, extras %d, %d x %d, sparse %d, extreme %d, seed %llu", r.rule,
             r.format, r.extras, (int)r.rows, (int)r.width, r.sparse, r.extreme,
             (unsigned long long)r.seed);
}

bool is_supported(recipe r) {
    return !r.sparse || (format_variant(r.format).storage.state_dtype != FASTOPT_INT8 &&
                         takes_rows(rule_variant(r.rule).kind));
}

recipe draw_recipe(uint64_t *seed, int most_rows, int most_width) {
    recipe r = {0};
    r.rule = draw_below(seed, RULES);
    r.format = draw_below(seed, FORMATS);
    r.extras = draw_below(seed, ALL_EXTRAS + 1);
    r.rows = 1 + draw_below(seed, most_rows);
    r.width = 1 + draw_below(seed, most_width);
    r.sparse = draw_below(seed, 3) == 0;
    r.sparse &= is_supported(r);
    r.seed = draw(seed) >> 32;
    return r;
}

uint64_t hash_params(const fastopt_param *params, int count) {
    uint64_t hash = 0;
    for (int i = 0; i < count; i++) {
        array arrays[MAX_ARRAYS];
        for (int a = list_arrays(&params[i], arrays); a-- > 0;)
            if (arrays[a].field != offsetof(fastopt_param, sums)) /* which is scratch */
                hash = hash_bytes(hash, arrays[a].data, arrays[a].bytes);
    }
    return hash;
}

uint64_t hash_results(const fastopt_param *p) {
    fastopt_param rest = *p;
    rest.grad = NULL;
    rest.rows = NULL;
    return hash_params(&rest, 1);
}
