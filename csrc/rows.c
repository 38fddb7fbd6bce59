/* Finds the duplicates among sparse rows, in time and memory that follow their number. */
#include <stdlib.h>

#include "internal.h"

static bool has_rows(const fastopt_param *p) { return p->grad && p->sparse && p->size > 0; }

/* A hash table this empty rarely probes twice, which keeps its branches predictable. */
static int table_bits(int64_t rows) { return 66 - __builtin_clzll((uint64_t)rows | 1); }

static void chain_duplicates(const fastopt_param *p, distinct_rows *found, int32_t *table) {
    int bits = table_bits(p->row_count);
    size_t mask = ((size_t)1 << bits) - 1;
    memset(table, -1, (mask + 1) * sizeof *table);
    memset(found->next, 0, (size_t)p->row_count * sizeof *found->next);
    for (int32_t position = 0; position < p->row_count; position++) {
        int64_t row = p->rows[position];
        size_t slot = (uint64_t)row * 0x9E3779B97F4A7C15u >> (64 - bits);
        while (table[slot] >= 0 && p->rows[table[slot]] != row) slot = (slot + 1) & mask;
        if (table[slot] < 0)
            found->first[found->count++] = position;
        else
            found->next[table[slot]] = position;
        table[slot] = position; /* the end of this row's chain */
    }
}

fastopt_status fastopt_find_distinct_rows(const fastopt_param *params, int64_t count,
                                          distinct_rows **rows) {
    int64_t total = 0, most = -1;
    for (int64_t i = 0; i < count; i++) {
        const fastopt_param *p = &params[i];
        if (!has_rows(p)) continue;
        total += p->row_count;
        if (p->row_count > most) most = p->row_count;
    }
    *rows = NULL;
    if (most < 0) return FASTOPT_OK;

    size_t slots = (size_t)1 << table_bits(most);
    distinct_rows *found =
        malloc((size_t)count * sizeof *found + (slots + 2 * (size_t)total) * sizeof(int32_t));
    if (!found) return FASTOPT_OUT_OF_MEMORY;
    int32_t *table = (int32_t *)(found + count), *positions = table + slots;
    for (int64_t i = 0; i < count; i++) {
        if (!has_rows(&params[i])) continue;
        found[i] = (distinct_rows){0, positions, positions + params[i].row_count};
        positions += 2 * params[i].row_count;
        chain_duplicates(&params[i], &found[i], table);
    }
    *rows = found;
    return FASTOPT_OK;
}
