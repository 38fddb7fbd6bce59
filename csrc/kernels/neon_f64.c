#define REAL_BITS 64
#define KERNEL_SET fastopt_neon_f64
#include "neon.h"
