/* The memory floor: reads and writes the arrays of a float32 pass, with next to no arithmetic. */
#include "fastopt.h"

typedef struct {
    uint32_t *read[4], *written[4];
    int64_t size;
    int32_t reads, writes, threads;
} arrays;

/* A cache line at a time, since compilers do not reliably vectorise the loop below. */
typedef uint32_t line __attribute__((vector_size(64), aligned(4)));
enum { LANES = sizeof(line) / sizeof(uint32_t) };
#define EACH(a, count) _Pragma("GCC unroll 4") for (int a = 0; a < 4; a++) if (a < (count))

static volatile uint32_t sink; /* so that a pass which writes nothing still reads */

static inline __attribute__((always_inline)) void touch(arrays x, int64_t at, int64_t end,
                                                        int reads, int writes) {
    enum { AHEAD = 256 };
    line total = {0};
    for (int64_t i = at; i + LANES <= end; i += LANES) {
        EACH(a, reads) __builtin_prefetch(x.read[a] + i + AHEAD);
        EACH(a, writes) __builtin_prefetch(x.written[a] + i + AHEAD);
        /* All loads come first: one that follows a store to the same place in a page must wait. */
        line sum = (line){0} + 1, old[4];
        EACH(a, reads) sum += *(line *)(x.read[a] + i);
        EACH(a, writes) old[a] = *(line *)(x.written[a] + i);
        EACH(a, writes) * (line *)(x.written[a] + i) = old[a] + sum;
        if (!writes) total += sum;
    }
    for (int i = 0; i < LANES && !writes; i++) sink += total[i];
}

static void share(void *job, int32_t index) {
    const arrays *x = job;
    int64_t at = x->size * index / x->threads, end = x->size * (index + 1) / x->threads;
#pragma GCC unroll 16
    for (int form = 0; form < 15; form++)
        if (x->reads == form / 5 && x->writes == form % 5) touch(*x, at, end, form / 5, form % 5);
}

static fastopt_pool *pool(void) {
    static fastopt_pool *made;
    return made ? made : (made = fastopt_pool_create());
}

void floor_pass(arrays *x) {
    if (x->threads == 1) return share(x, 0);
    fastopt_pool_run(pool(), share, x, x->threads);
}

/* The same for scattered rows, which are distinct and known beforehand. */
typedef struct {
    uint32_t *grad, *written[3], *per_row; /* `per_row` may be NULL */
    const int64_t *rows, *grad_rows;
    int64_t count, width;
    int32_t writes, threads;
} scattered;

static void prefetch_row(const uint32_t *array, int64_t row, int64_t width) {
    const uint32_t *start = array + row * width;
    for (int64_t i = 0; i < width && i < 256; i += 16) __builtin_prefetch(start + i);
    __builtin_prefetch(start + width - 1);
}

static void share_rows(void *job, int32_t index) {
    enum { AHEAD = 16 };
    const scattered x = *(scattered *)job;
    int64_t end = x.count * (index + 1) / x.threads;
    for (int64_t i = x.count * index / x.threads; i < end; i++) {
        int64_t later = i + AHEAD < end ? i + AHEAD : i;
        if (x.grad_rows == x.rows) prefetch_row(x.grad, x.rows[later], x.width);
        for (int a = 0; a < x.writes; a++) prefetch_row(x.written[a], x.rows[later], x.width);
        if (x.per_row) __builtin_prefetch(x.per_row + x.rows[later]), x.per_row[x.rows[i]]++;
        const uint32_t *restrict grad = x.grad + x.grad_rows[i] * x.width;
        for (int a = 0; a < x.writes; a++) {
            uint32_t *restrict row = x.written[a] + x.rows[i] * x.width;
            for (int64_t j = 0; j < x.width; j++) row[j] += grad[j];
        }
    }
}

void floor_rows(scattered *x) { fastopt_pool_run(pool(), share_rows, x, x->threads); }

/* One exact square root and one division for each of `count` elements, which is the least that
 * Adam's arithmetic can take. */
void floor_roots(int64_t count) {
    static float values[1024], results[1024];
    for (int i = 0; i < 1024; i++) values[i] = 1.1f + (float)i;
    for (; count > 0; count -= 1024) {
        for (int i = 0; i < 1024; i++) results[i] = values[i] / __builtin_sqrtf(values[i]);
        __asm__ volatile("" : : "r"(values), "r"(results) : "memory");
    }
}
