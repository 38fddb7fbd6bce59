#include "../internal.h"

#if defined(__aarch64__)
#include <arm_neon.h>

#include "../simd/neon.h"

#include "../loop/kernel_set.h"
#endif
