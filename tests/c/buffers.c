#define _DEFAULT_SOURCE
#include "buffers.h"

#include <string.h>

#include "check.h"

#if defined(_WIN32)
#include <windows.h>

#define ASAN_POISON_MEMORY_REGION(start, bytes)
#define ASAN_UNPOISON_MEMORY_REGION(start, bytes)

static size_t page_size(void) { return 4096; }

static char *map_before_guard_page(size_t bytes) {
    char *start = VirtualAlloc(NULL, bytes + page_size(), MEM_RESERVE, PAGE_NOACCESS);
    CHECK(start && VirtualAlloc(start, bytes, MEM_COMMIT, PAGE_READWRITE));
    return start;
}

static void unmap(char *start, size_t bytes) {
    (void)bytes;
    VirtualFree(start, 0, MEM_RELEASE);
}
#else
#include <sanitizer/asan_interface.h>
#include <sys/mman.h>
#include <unistd.h>

static size_t page_size(void) { return (size_t)sysconf(_SC_PAGESIZE); }

static char *map_before_guard_page(size_t bytes) {
    size_t page = page_size();
    char *start =
        mmap(NULL, bytes + page, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    CHECK(start != MAP_FAILED && mprotect(start + bytes, page, PROT_NONE) == 0);
    return start;
}

static void unmap(char *start, size_t bytes) { munmap(start, bytes + page_size()); }
#endif

enum { MARGIN = 64, MARK = 0x5A };

/* Mappings are kept for the next test case, since making them costs more than a step. */
static struct mapping {
    char *start, *buffer;
    size_t capacity, bytes, slack;
} mappings[1024];
static int used;

static void grow(struct mapping *m, size_t bytes) {
    if (m->start) unmap(m->start, m->capacity);
    m->capacity = (bytes / page_size() + 1) * page_size();
    m->start = map_before_guard_page(m->capacity);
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
