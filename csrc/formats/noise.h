/* Random bits for stochastic rounding: a pure function of seed, parameter, step and element.
 * Use the top bits of what these return. */
#pragma once

#define NOISE_STRIDE 0x9E3779B1u /* 2^32 over the golden ratio */
#define NOISE_SHUFFLER 0xB82F1E52u

typedef struct {
    uint32_t weights, state[FASTOPT_MAX_STATES];
} noise_phases;

/* SplitMix64's output function. */
INLINE uint64_t scramble(uint64_t x) {
    x += 0x9E3779B97F4A7C15u;
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9u;
    x = (x ^ x >> 27) * 0x94D049BB133111EBu;
    return x ^ x >> 31;
}

INLINE uint64_t noise_key(uint64_t seed, const fastopt_param *param) {
    return scramble(scramble(seed) + (uint64_t)param->id);
}

INLINE uint32_t reverse_bits(uint32_t x) {
    x = (x >> 1 & 0x55555555) | (x & 0x55555555) << 1;
    x = (x >> 2 & 0x33333333) | (x & 0x33333333) << 2;
    x = (x >> 4 & 0x0F0F0F0F) | (x & 0x0F0F0F0F) << 4;
    return __builtin_bswap32(x);
}

/* Noise that is stratified in time: each aligned run of 2^k steps puts one value into each 2^-k of
 * the range, so a slow decay crosses code steps at even intervals, and not in random bursts. The
 * order within a run is random, so steps that are any period apart see no pattern.
 *
 * Reversing the step's bits gives the strata. Adding, and multiplying by an even number, then flip
 * each bit by a hash of the lower ones alone, which shuffles the strata and keeps them. */
INLINE uint32_t stratified_noise(uint64_t key, int64_t step, int slot) {
    uint32_t x = reverse_bits((uint32_t)step) + (uint32_t)(key >> 8 * slot);
#pragma GCC unroll 4
    for (int round = 0; round < 4; round++) x ^= x * NOISE_SHUFFLER;
    return x;
}

/* Weights get an independent phase at each step, and state a stratified one. */
INLINE noise_phases phases_at(uint64_t seed, const fastopt_param *param, int64_t step,
                              int state_count) {
    uint64_t key = noise_key(seed, param);
    uint32_t start = (uint32_t)param->offset * NOISE_STRIDE;
    noise_phases phases = {.weights = start + (uint32_t)scramble(key + (uint64_t)step)};
    for (int k = 0; k < state_count; k++) phases.state[k] = start + stratified_noise(key, step, k);
    return phases;
}

/* In (-1/2, 1/2), for rounding the average. A parameter's elements share it, which leaves each
 * one's rounding unbiased and keeps it out of the loop. */
INLINE double average_noise(uint64_t seed, const fastopt_param *param, int64_t step) {
    return ((stratified_noise(noise_key(seed, param), step, FASTOPT_MAX_STATES) >> 9) + 0.5) *
               0x1p-23 -
           0.5;
}

/* Evenly spread noise for the vector that starts at `element`. */
INLINE u32v even_noise(uint32_t phase, int64_t element) {
    static const uint32_t lane[16] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    u32v lanes;
    memcpy(&lanes, lane, sizeof lanes);
    return lanes * NOISE_STRIDE + (phase + (uint32_t)element * NOISE_STRIDE);
}

/* Steps even noise on to the next vector. */
INLINE u32v next_noise(u32v noise) { return noise + FLOAT_LANES * NOISE_STRIDE; }

/* Removes the regularity between neighbouring elements. */
INLINE u32v hashed_noise(u32v noise) { return (noise ^ noise >> 15) * 0x2C1B3C6Du; }
