#include "internal.h"

int32_t fastopt_abi_version(void) { return FASTOPT_ABI_VERSION; }

const char *fastopt_status_message(int32_t status) {
    static const char *const messages[] = {
        [FASTOPT_OK] = "success",
        [FASTOPT_NONFINITE_GRADIENT] =
            "a gradient is NaN, infinite, or large enough to overflow the state",
        [FASTOPT_NULL_POINTER] =
            "a required pointer is NULL: the rule, weights, clock, rows or state",
        [FASTOPT_BAD_RULE] = "the rule's kind is unknown, or lacks a hyperparameter that was given",
        [FASTOPT_BAD_HYPERPARAMETER] =
            "a hyperparameter is not finite, out of its range, or at odds with another",
        [FASTOPT_BAD_OPTION] = "an option is negative, NaN or unknown, or grad_scale is infinite",
        [FASTOPT_BAD_SIZE] =
            "a size or count is out of range, or the rows or matrices do not make up the size",
        [FASTOPT_BAD_DTYPE] = "a dtype is unknown, or not one that its array can have",
        [FASTOPT_BAD_ALIGNMENT] = "an array is not aligned to its element",
        [FASTOPT_BAD_CLOCK] = "a clock's step, or a number that it carries, is out of range",
        [FASTOPT_BAD_ROW] =
            "a row index is out of range, or `sparse`, `rows`, `mask` and `left` disagree",
        [FASTOPT_UNSUPPORTED_WITH_ROWS] =
            "sparse rows do not work with this rule, with int8 state, or with a weight average",
        [FASTOPT_RESERVED_FIELD] =
            "a reserved field is not zero: the caller may need a newer library",
        [FASTOPT_UNKNOWN_ISA] = "the instruction set is unknown, or this processor lacks it",
        [FASTOPT_OUT_OF_MEMORY] = "out of memory",
        [FASTOPT_SHARED_ARRAY] = "an array or a clock is given twice: each parameter needs its own",
        [FASTOPT_BAD_OFFSETS] =
            "the offsets of bags must start at 0, never fall, and end at row_count",
    };
    return status >= 0 && (size_t)status < LENGTH(messages) ? messages[status] : "unknown status";
}
