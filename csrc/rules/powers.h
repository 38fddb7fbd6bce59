/* libm's functions round differently from one processor to the next, so these are our own. */
#pragma once

/* By squaring. `low` carries the rounding errors, which fma gives exactly everywhere. */
static double power(double base, uint64_t exponent) {
    double high = 1, low = 0;
    for (int bit = 63 - __builtin_clzll(exponent | 1); bit >= 0; bit--) {
        double factor = exponent >> bit & 1 ? base : 1, square = high * high;
        low = fma(high, high, -square) + 2 * high * low;
        high = square * factor;
        low = fma(square, factor, -high) + low * factor;
    }
    return high + low;
}

#define LOG_2_HIGH 0x1.62e42feep-1 /* short, so that its small multiples are exact */
#define LOG_2_LOW 0x1.a39ef35793c76p-33

/* From the series of atanh, on a mantissa that lies around 1. */
static double logarithm(double x) {
    if (!(x > 0 && x <= DBL_MAX)) return x == 0 ? -INFINITY : x < 0 ? NAN : x;
    int exponent;
    frexp(x * 0.7071067811865476, &exponent);
    double mantissa = ldexp(x, -exponent), s = (mantissa - 1) / (mantissa + 1), series = 0;
    for (int odd = 23; odd > 0; odd -= 2) series = series * s * s + 1.0 / odd;
    return exponent * LOG_2_HIGH + (exponent * LOG_2_LOW + 2 * s * series);
}

static double exponential(double x) {
    if (!(fabs(x) < 750)) return x < 0 ? 0 : x * INFINITY;
    int exponent = (int)(x / LOG_2_HIGH + (x < 0 ? -0.5 : 0.5));
    double rest = x - exponent * LOG_2_HIGH - exponent * LOG_2_LOW, series = 1;
    for (int term = 14; term > 0; term--) series = 1 + series * (rest / term);
    return ldexp(series, exponent);
}

INLINE double real_power(double base, double exponent) {
    return exponential(exponent * logarithm(base));
}
