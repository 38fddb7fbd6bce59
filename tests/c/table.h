/* The rules, formats, extras and instruction sets that tests run through. */
#pragma once

#include "fastopt.h"

/* Each kind at its defaults, then with every option that changes its arithmetic. */
enum { KINDS = FASTOPT_ADAFACTOR + 1, RULES = KINDS + 22 };
fastopt_rule rule_variant(int index);
bool takes_rows(int kind);

/* The first PLAIN_FORMATS have gradients of the weights' own type. */
enum { PLAIN_FORMATS = 18, FORMATS = 4 * PLAIN_FORMATS };
typedef struct {
    uint8_t weights, grad;
    fastopt_storage storage;
} format;
format format_variant(int index);

enum {
    UNSCALE = 1,
    CLIP_NORM = 2,
    CLIP_VALUE = 4,
    SKIP = 8,
    ZERO_GRADS = 16,
    AVERAGE = 32,
    COPY = 64,
    ALL_EXTRAS = 127
};
fastopt_options options_for(int extras);

/* Runs the statement that follows under each instruction set that the processor has. */
#define ON_EVERY_ISA for (int isa_ = 0; next_isa(&isa_);)
bool next_isa(int *position);
