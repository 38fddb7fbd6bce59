/* Random bits for stochastic rounding: a pure function of seed, parameter, step and element.
 * Use the top bits of what these return. */
#pragma once

#define NOISE_STRIDE 0x9E3779B1u /* 2^32 over the golden ratio */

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

/* Weights get a fresh phase at each step. State advances by an irrational turn instead, so that a
 * slow decay crosses code steps at even intervals, and not in random bursts. */
INLINE noise_phases phases_at(uint64_t seed, const fastopt_param *param, int64_t step) {
    static const uint32_t turn[FASTOPT_MAX_STATES] = {0x6A09E667, 0x9E3779B9, 0xBB67AE85,
                                                      0xA54FF53A};
    uint64_t key = scramble(scramble(seed) + (uint64_t)param->id);
    uint32_t start = (uint32_t)param->offset * NOISE_STRIDE;
    noise_phases phases = {.weights = start + (uint32_t)scramble(key + (uint64_t)step)};
    for (int k = 0; k < FASTOPT_MAX_STATES; k++)
        phases.state[k] = start + (uint32_t)key + (uint32_t)step * turn[k];
    return phases;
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
