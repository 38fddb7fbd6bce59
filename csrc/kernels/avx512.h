#include "../internal.h"

#if defined(__x86_64__)
#include <immintrin.h>

#include "../simd/target.h"

BEGIN_TARGET("avx512f,avx512bw,avx512dq,avx512vl,prfchw")
#include "../simd/avx512.h"

#include "../loop/kernel_set.h"
END_TARGET
#endif
