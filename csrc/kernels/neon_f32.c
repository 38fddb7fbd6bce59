#define REAL_BITS 32
#define KERNEL_SET fastopt_neon_f32
#include "neon.h"
