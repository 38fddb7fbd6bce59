/* Lists a sparse gradient's distinct rows, in time and memory that follow their number. */
#include "sources.h"

/* A hash table this empty rarely probes twice, which keeps its branches predictable. */
static int table_bits(int64_t rows) { return 66 - __builtin_clzll((uint64_t)rows | 1); }

INLINE size_t slot_of(int64_t row, int bits) {
    return (uint64_t)row * 0x9E3779B97F4A7C15u >> (64 - bits);
}

/* Whether a row has come before is hard to predict, so no branch depends on it. */
static void chain_duplicates(const fastopt_param *p, distinct_rows *found, uint32_t *table) {
    enum { AHEAD = 24 }; /* a long list's table is larger than the cache */
    const int64_t *rows = p->rows;
    int32_t *first = found->first, *next = found->next;
    int bits = table_bits(p->row_count);
    size_t mask = ((size_t)1 << bits) - 1, count = 0;
    memset(table, -1, (mask + 1) * sizeof *table);
    for (uint32_t position = 0, end = (uint32_t)p->row_count; position < end; position++) {
        if (position + AHEAD < end)
            __builtin_prefetch(table + slot_of(rows[position + AHEAD], bits));
        size_t slot = slot_of(rows[position], bits);
        uint32_t last; /* the end of this row's chain, which for a new row is this position */
        while (last = table[slot] < position ? table[slot] : position,
               UNLIKELY(rows[last] != rows[position]))
            slot = (slot + 1) & mask;
        table[slot] = position;
        next[last] = first[count] = (int32_t)position;
        next[position] = 0;
        count += last == position;
    }
    found->count = (int64_t)count;
}

static void number_bags(const fastopt_param *p, int32_t *bag) {
    for (int32_t b = 0; b < p->bag_count; b++)
        for (int64_t position = p->offsets[b]; position < p->offsets[b + 1]; position++)
            bag[position] = b;
}

/* With no branch, since a mask is hard to predict. */
static distinct_rows list_mask(const fastopt_param *p, int32_t *first) {
    int64_t count = 0;
    for (int32_t row = 0, height = (int32_t)height_of(p); row < height; row++) {
        first[count] = row;
        count += p->mask[row] != 0;
    }
    return (distinct_rows){.count = count, .first = first};
}

source_bytes fastopt_rows_bytes(const fastopt_param *p) {
    if (p->mask) return (source_bytes){(size_t)height_of(p) * sizeof(int32_t), 0, 0};
    return (source_bytes){(p->offsets ? 3 : 2) * (size_t)p->row_count * sizeof(int32_t),
                          sizeof(int32_t) << table_bits(p->row_count), 0};
}

distinct_rows fastopt_find_rows(const fastopt_param *p, void *own, void *shared) {
    if (p->mask) return list_mask(p, own);
    /* Other cores may hold these lines from the last step. This takes them back in one stream. */
    memset(own, 0, fastopt_rows_bytes(p).own);
    distinct_rows found = {.first = own, .next = (int32_t *)own + p->row_count};
    chain_duplicates(p, &found, shared);
    if (p->offsets) number_bags(p, found.bag = found.next + p->row_count);
    return found;
}
