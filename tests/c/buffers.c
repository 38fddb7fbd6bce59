#define _DEFAULT_SOURCE
#include "buffers.h"

#include <sanitizer/asan_interface.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "check.h"

enum { MARGIN = 64, MARK = 0x5A };

/* Mappings are kept for the next test case, since making them costs more than a step. */
static struct mapping {
    char *start, *buffer;
    size_t capacity, bytes, slack;
} mappings[1024];
static int used;

static void grow(struct mapping *m, size_t bytes) {
    size_t page = (size_t)sysconf(_SC_PAGESIZE);
    if (m->start) munmap(m->start, m->capacity + page);
    m->capacity = (bytes / page + 1) * page;
    m->start =
        mmap(NULL, m->capacity + page, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    CHECK(m->start != MAP_FAILED && mprotect(m->start + m->capacity, page, PROT_NONE) == 0);
}

void *new_buffer(size_t bytes, size_t slack) {
    CHECK(used < LENGTH(mappings) && slack <= MARGIN);
    struct mapping *m = &mappings[used++];
    size_t total = MARGIN + bytes + slack;
    if (m->capacity < total) grow(m, total);
    m->bytes = bytes;
    m->slack = slack;
    m->buffer = m->start + m->capacity - slack - bytes;
    memset(m->buffer - MARGIN, MARK, total);
    ASAN_POISON_MEMORY_REGION(m->buffer - MARGIN, MARGIN);
    ASAN_POISON_MEMORY_REGION(m->buffer + bytes, slack);
    return m->buffer;
}

void release_buffers(void) {
    char marks[MARGIN];
    memset(marks, MARK, sizeof marks);
    while (used > 0) {
        const struct mapping *m = &mappings[--used];
        ASAN_UNPOISON_MEMORY_REGION(m->buffer - MARGIN, MARGIN + m->bytes + m->slack);
        CHECK(memcmp(m->buffer - MARGIN, marks, MARGIN) == 0);
        CHECK(memcmp(m->buffer + m->bytes, marks, m->slack) == 0);
    }
}
