// Each keeps a NaN.

FUNCTION float sigmoid(float x) { return 1.0f / (1.0f + exp(-x)); }
FUNCTION float silu(float x) { return x * sigmoid(x); }
FUNCTION float gelu(float x) { return x * sigmoid(1.5957691216f * (x + 0.044715f * x * x * x)); }
FUNCTION float gelu_erf(float x) { return 0.5f * x * erfc(-0.7071067812f * x); }
FUNCTION float relu(float x) { return x < 0.0f ? 0.0f : x; }
FUNCTION float relu_squared(float x) { return relu(x) * relu(x); }
FUNCTION float softplus(float x) { return relu(x) + log1p(exp(-fabs(x))); }
FUNCTION float flat_exp(float x) { return exp(x > 88.0f ? 88.0f : x); }
FUNCTION float unchanged(float x) { return x; }
