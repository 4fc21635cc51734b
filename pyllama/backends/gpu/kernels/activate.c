// Options: ACTIVATION.
#include "activations.h"

KERNEL(256) activate(const float *x, const float *times, float *out, int count) {
    if (ITEM < count) out[ITEM] = ACTIVATION(x[ITEM]) * (times ? times[ITEM] : 1.0f);
}
