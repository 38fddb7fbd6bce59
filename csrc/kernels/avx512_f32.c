#define REAL_BITS 32
#define KERNEL_SET fastopt_avx512_f32
#include "avx512.h"
