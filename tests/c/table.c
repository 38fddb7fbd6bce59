#include "table.h"

#include "check.h"

fastopt_rule rule_variant(int index) {
#define ADAM_FAMILY .lr = 0.01, .beta1 = 0.8, .beta2 = 0.9, .eps = 1e-6
#define RMSPROP .kind = FASTOPT_RMSPROP, .lr = 0.01, .alpha = 0.9, .eps = 1e-3
#define DECOUPLED .weight_decay = 0.1, .decoupled_weight_decay = true
    static const fastopt_rule variants[] = {
        {.kind = FASTOPT_SGD, .lr = 0.1, .momentum = 0.9, .dampening = 0.3, .maximize = true},
        {.kind = FASTOPT_SGD, .lr = 0.1, .momentum = 0.9, .nesterov = true, .weight_decay = 0.1},
        {.kind = FASTOPT_SGD, .lr = 0.1, .momentum = 0.9, .averaged_momentum = true, DECOUPLED},
        {.kind = FASTOPT_ADAGRAD, .lr = 0.1, .lr_decay = 0.1, .initial_accumulator_value = 0.3},
        {.kind = FASTOPT_ADAGRAD, .lr = 0.1, .rowwise = true, .eps_inside_sqrt = true},
        {.kind = FASTOPT_ADAGRAD, .lr = 0.1, .rowwise = true, .weight_decay = 0.1},
        {RMSPROP, .momentum = 0.5, .eps_inside_sqrt = true},
        {RMSPROP, .centered = true},
        {RMSPROP, .centered = true, .momentum = 0.9, .weight_decay = 0.1},
        {.kind = FASTOPT_ADADEC, .lr = 0.1, .gamma = 0.9, .window = 3, .eps = 1},
        {.kind = FASTOPT_ADAM, ADAM_FAMILY, .amsgrad = true, .weight_decay = 0.1},
        {.kind = FASTOPT_ADAMW, ADAM_FAMILY, DECOUPLED, .eps_inside_sqrt = true, .maximize = true},
        {.kind = FASTOPT_ADAMAX, ADAM_FAMILY, .weight_decay = 0.1},
        {.kind = FASTOPT_NADAM, ADAM_FAMILY, DECOUPLED, .momentum_decay = 0.1},
        {.kind = FASTOPT_RADAM, ADAM_FAMILY, DECOUPLED},
        {.kind = FASTOPT_LION, .lr = 0.01, .beta1 = 0.9, .beta2 = 0.5, DECOUPLED},
        {.kind = FASTOPT_ADAM, ADAM_FAMILY, .rowwise = true, .bounds = {-0.1, 0.3}},
        {.kind = FASTOPT_ADEMAMIX, ADAM_FAMILY, .alpha = 2, .slots = {0.99, 50}},
        {.kind = FASTOPT_ASGD, .lr = 0.1, .alpha = 0.6, .slots = {0.1, 0}, .bounds = {0, 1}},
        {.kind = FASTOPT_FTRL, .lr = 0.1, .slots = {0.5, 0.3, 0.2}},
        {.kind = FASTOPT_LARS, .lr = 0.1, .momentum = 0.5, .weight_decay = 0.1, .slots = {0.1}},
        {.kind = FASTOPT_ADAFACTOR, .lr = 0.1, .weight_decay = 0.1, .slots = {-0.5, 1e-30, 0, 2}},
    };
    _Static_assert(KINDS + LENGTH(variants) == RULES, "RULES is out of date");
    return index < KINDS ? fastopt_default_rule(index) : variants[index - KINDS];
}

bool takes_rows(int kind) { return kind < FASTOPT_SCHEDULEFREEADAMW && kind != FASTOPT_ASGD; }

format format_variant(int index) {
    static const uint8_t weights[] = {FASTOPT_FLOAT32,  FASTOPT_FLOAT64, FASTOPT_FLOAT16,
                                      FASTOPT_BFLOAT16, FASTOPT_FLOAT16, FASTOPT_BFLOAT16};
    static const uint8_t states[] = {0, FASTOPT_BFLOAT16, FASTOPT_INT8};
    return (format){
        .weights = weights[index % 6],
        .grad = (uint8_t)((weights[index % 6] + index / PLAIN_FORMATS) % 4),
        .storage = {.state_dtype = states[index / 6 % 3], .stochastic_rounding = index % 6 >= 4},
    };
}

fastopt_options options_for(int extras) {
    return (fastopt_options){
        .grad_scale = extras & UNSCALE ? 3 : 0,
        .max_grad_norm = extras & CLIP_NORM ? 1.5 : 0,
        .max_grad_value = extras & CLIP_VALUE ? 0.1 : 0,
        .skip_nonfinite = extras & SKIP,
        .zero_grads = extras & ZERO_GRADS,
        .seed = 7,
    };
}

bool next_isa(int *position) {
    static const char *const names[] = {"baseline", "avx2", "avx512", "neon"};
    while (*position < LENGTH(names))
        if (fastopt_set_isa(names[(*position)++]) == FASTOPT_OK) return true;
    return false;
}
