/* Usage: c-tests [WORD]... [-WORD]...
 * Runs all tests, or those with a WORD in their names, except those with a -WORD. Prints each
 * test's name and digest, and stops at the first failure. */
#include "check.h"

#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "buffers.h"
#include "fastopt.h"

static struct {
    const char *name;
    void (*body)(void);
} tests[64];
static int test_count;

static const char *running;
static char description[256];
static uint64_t digest;

void add_test(const char *name, void (*body)(void)) {
    CHECK(test_count < LENGTH(tests));
    tests[test_count].name = name;
    tests[test_count++].body = body;
}

void fail(const char *file, int line, const char *condition) {
    fprintf(stderr, "%s:%d: FAILED %s on %s\n  %s\n  %s\n", file, line, running, fastopt_isa(),
            condition, description);
    _Exit(1);
}

void describe(const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(description, sizeof description, format, arguments);
    va_end(arguments);
}

/* With TRACE set every result is printed, so that diff finds the case that changed a digest. */
void record(uint64_t result) {
    if (getenv("TRACE")) fprintf(stderr, "%s: %016" PRIx64 "\n", description, result);
    digest = mix(digest, result);
}

uint64_t hash_bytes(uint64_t hash, const void *bytes, size_t count) {
    const unsigned char *next = bytes;
    for (uint64_t word; count >= sizeof word; next += sizeof word, count -= sizeof word) {
        memcpy(&word, next, sizeof word);
        hash = mix(hash, word);
    }
    while (count--) hash = mix(hash, *next++);
    return hash;
}

static bool is_chosen(const char *name, char **words) {
    bool chosen = words[0][0] == '-';
    for (; *words; words++) {
        bool excludes = **words == '-';
        if (strstr(name, *words + excludes)) chosen = !excludes;
    }
    return chosen;
}

int main(int argc, char **argv) {
    int ran = 0;
    for (int i = 0; i < test_count; i++) {
        if (argc > 1 && !is_chosen(tests[i].name, argv + 1)) continue;
        running = tests[i].name;
        description[0] = 0;
        digest = 0;
        fastopt_set_isa(NULL);
        tests[i].body();
        release_buffers();
        printf("%s %016" PRIx64 "\n", running, digest);
        fflush(stdout);
        ran++;
    }
    fastopt_set_isa(NULL);
    fprintf(stderr, "%s: %d tests passed, up to %s\n", argv[0], ran, fastopt_isa());
    return ran == 0;
}
