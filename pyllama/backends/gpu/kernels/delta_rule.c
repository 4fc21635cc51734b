// The gated delta rule, with a thread for each column of each value head's state.
// Options: SIZE (a key's width), LENGTH_EPSILON.
#include "flow.h"

KERNEL(32) delta_rule(const float *qkv, const float *log_decays, const float *rates, float *states, const int *source,
                      const int *target, float *out, int tokens, int key_heads, int value_heads, int value_width,
                      int run, int strip) {
    const int channels = value_heads * value_width, n_keys = key_heads * SIZE, head = ITEM / value_width;
    if (ITEM >= channels) return;
    GLOBAL float *own = states + ITEM / strip * SIZE * strip + ITEM % strip;
    float state[SIZE];
    for (int token = 0; token < tokens; token++) {
        enter_state(state, own, SIZE * channels, strip, source, target, token);
        GLOBAL const float *row = qkv + token * (2 * n_keys + channels);
        GLOBAL const float *q = row + head / run % key_heads * SIZE, *k = q + n_keys;
        float q_squares = LENGTH_EPSILON, k_squares = LENGTH_EPSILON, recalled = 0.0f, sum = 0.0f;
        UNROLL for (int i = 0; i < SIZE; i++) k_squares += k[i] * k[i], recalled += k[i] * state[i];
        const float fade = exp(log_decays[token * value_heads + head]), k_scale = 1.0f / sqrt(k_squares);
        const float error = row[2 * n_keys + ITEM] - recalled * fade * k_scale;
        const float gain = rates[token * value_heads + head] * error * k_scale;
        UNROLL for (int i = 0; i < SIZE; i++) {
            state[i] = state[i] * fade + k[i] * gain;
            q_squares += q[i] * q[i], sum += q[i] * state[i];
        }
        out[token * channels + ITEM] = sum / sqrt(q_squares * SIZE);
        leave_state(state, own, SIZE * channels, strip, source, target, token, tokens);
    }
}
