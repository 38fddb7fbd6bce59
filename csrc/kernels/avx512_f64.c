#define REAL_BITS 64
#define KERNEL_SET fastopt_avx512_f64
#include "avx512.h"
