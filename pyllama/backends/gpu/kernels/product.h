// What follows a matmul: a gate and a second product, or a bias and a residual. `gate` is an index in ops.GATES.
#include "activations.h"

FUNCTION float finished(float first, float second, int gate, GLOBAL const float *bias, GLOBAL const float *residual,
                        int row, int at) {
    if (gate) return (gate == 1 ? silu(first) : gelu(first)) * second;
    return first + (bias ? bias[row] : 0.0f) + (residual ? residual[at] : 0.0f);
}
