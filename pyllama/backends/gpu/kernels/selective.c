// Mamba's scan, with a thread for each channel. Options: SIZE, BY_CHANNEL (each number of a state has its own rate).
#include "flow.h"

KERNEL(32) selective_scan(const float *x, const float *steps, const float *rates, const float *b, const float *c,
                          const float *skip, float *states, const int *source, const int *target, float *out,
                          int tokens, int channels, int heads, int groups, int strip) {
    if (ITEM >= channels) return;
    const int head = ITEM / (channels / heads), group = ITEM / (channels / groups);
    GLOBAL float *own = states + ITEM / strip * SIZE * strip + ITEM % strip;
    float state[SIZE];
    for (int token = 0; token < tokens; token++) {
        enter_state(state, own, SIZE * channels, strip, source, target, token);
        const int shared_at = (token * groups + group) * SIZE;
        const float value = x[token * channels + ITEM], delta = steps[token * heads + head];
        const float head_fade = BY_CHANNEL ? 0.0f : exp(delta * rates[head]);
        float sum = skip[head] * value;
        UNROLL for (int i = 0; i < SIZE; i++) {
            const float fade = BY_CHANNEL ? exp(delta * rates[head * SIZE + i]) : head_fade;
            state[i] = state[i] * fade + delta * value * b[shared_at + i];
            sum += state[i] * c[shared_at + i];
        }
        out[token * channels + ITEM] = sum;
        leave_state(state, own, SIZE * channels, strip, source, target, token, tokens);
    }
}
