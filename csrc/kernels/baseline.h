#include "../internal.h"

#include "../simd/baseline.h"

#include "../loop/kernel_set.h"
