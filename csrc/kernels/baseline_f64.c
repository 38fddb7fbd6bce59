#define REAL_BITS 64
#define KERNEL_SET fastopt_baseline_f64
#include "baseline.h"
