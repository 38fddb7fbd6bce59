/* Parameters with random contents, each array in a buffer of its own exact size. */
#pragma once

#include "buffers.h"
#include "check.h"
#include "table.h"

typedef struct {
    int rule, format, extras; /* see table.h */
    int64_t rows, width;
    bool sparse;
    bool extreme;      /* values of any magnitude, infinities, and NaN among the gradients */
    bool exact_powers; /* the extreme values include powers of two */
    uint64_t seed;
} recipe;

/* The same recipe gives the same parameter. It lives until release_buffers. */
fastopt_param make_param(recipe r);
void draw_gradient(const fastopt_param *p, recipe r, int step);
void describe_recipe(recipe r);

/* Whether the library offers this combination. */
bool is_supported(recipe r);
recipe draw_recipe(uint64_t *seed, int most_rows, int most_width);

/* One of a parameter's arrays, at the size that the header's description gives it. */
typedef struct {
    size_t field; /* the offset of its pointer in fastopt_param */
    char *data;
    size_t bytes, element_size;
} array;

enum { MAX_ARRAYS = 20 };
int list_arrays(const fastopt_param *p, array found[MAX_ARRAYS]);
void set_array(fastopt_param *p, array a, void *data);

/* Moves the arrays of `old` to buffers that fit the description in `p`. */
void move_arrays(fastopt_param *p, const fastopt_param *old, int slack_elements);

size_t dtype_bytes(int dtype);

/* Of every array, and of every array but the gradient and its rows. */
uint64_t hash_params(const fastopt_param *params, int count);
uint64_t hash_results(const fastopt_param *p);
