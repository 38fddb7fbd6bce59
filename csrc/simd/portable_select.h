/* maximum and minimum give `b` when either is NaN, as x86 does, so that all processors agree. */
#pragma once

INLINE vec maximum(vec a, vec b) { return choose((bitvec)(a > b), a, b); }
INLINE vec minimum(vec a, vec b) { return choose((bitvec)(a < b), a, b); }
