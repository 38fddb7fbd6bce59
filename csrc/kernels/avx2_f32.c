#define REAL_BITS 32
#define KERNEL_SET fastopt_avx2_f32
#include "avx2.h"
