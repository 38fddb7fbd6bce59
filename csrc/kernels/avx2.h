#include "../internal.h"

#if defined(__x86_64__)
#include <immintrin.h>

#include "../simd/target.h"

BEGIN_TARGET("avx2,f16c,fma")
#include "../simd/avx2.h"

#include "../loop/kernel_set.h"
END_TARGET
#endif
