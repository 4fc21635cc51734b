// A thread for each channel. Options: SIZE (the earlier tokens that a state holds), ACTIVATION.
#include "activations.h"
#include "flow.h"

KERNEL(64) causal_conv(const float *x, const float *weight, const float *bias, float *states, const int *source,
                       const int *target, float *out, int tokens, int channels) {
    if (ITEM >= channels) return;
    GLOBAL const float *taps = weight + ITEM * (SIZE + 1);
    float state[SIZE];
    for (int token = 0; token < tokens; token++) {
        enter_state(state, states + ITEM, SIZE * channels, channels, source, target, token);
        const float latest = x[token * channels + ITEM];
        float sum = latest * taps[SIZE] + (bias ? bias[ITEM] : 0.0f);
        UNROLL for (int i = 0; i < SIZE; i++) sum += state[i] * taps[i];
        UNROLL for (int i = 1; i < SIZE; i++) state[i - 1] = state[i];
        state[SIZE - 1] = latest;
        out[token * channels + ITEM] = ACTIVATION(sum);
        leave_state(state, states + ITEM, SIZE * channels, channels, source, target, token, tokens);
    }
}
