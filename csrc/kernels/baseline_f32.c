#define REAL_BITS 32
#define KERNEL_SET fastopt_baseline_f32
#include "baseline.h"
