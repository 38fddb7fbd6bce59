#define REAL_BITS 64
#define KERNEL_SET fastopt_avx2_f64
#include "avx2.h"
