/* The test runner, and the seeded randomness and hashing that tests share. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define LENGTH(array) ((int)(sizeof(array) / sizeof *(array)))

#define TEST(name)                                                                       \
    static void name(void);                                                              \
    __attribute__((constructor)) static void add_##name(void) { add_test(#name, name); } \
    static void name(void)

#define CHECK(condition) ((condition) ? (void)0 : fail(__FILE__, __LINE__, #condition))

void add_test(const char *name, void (*body)(void));
_Noreturn void fail(const char *file, int line, const char *condition);

/* Names the case in hand, for the message of a failure. */
__attribute__((format(printf, 1, 2))) void describe(const char *format, ...);

/* Adds to the digest that the test prints, which must be the same in every configuration. */
void record(uint64_t result);

static inline uint64_t mix(uint64_t hash, uint64_t word) {
    hash = (hash ^ word) * 0xD6E8FEB86659FD93u + 1;
    return hash ^ hash >> 32;
}

static inline uint64_t draw(uint64_t *seed) { return mix(mix(++*seed, 1), 2); }
static inline int draw_below(uint64_t *seed, int end) { return (int)(draw(seed) % (uint64_t)end); }

uint64_t hash_bytes(uint64_t hash, const void *bytes, size_t count);
