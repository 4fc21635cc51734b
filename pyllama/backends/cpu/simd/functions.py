"""Elementary functions of float32 values. Each lane's result is the same at any vector width."""

import math

from pyllama.backends.cpu.simd.forms import fma
from pyllama.backends.cpu.simd.values import F32, I32, Value, intrinsic, maximum, minimum, target, where
from pyllama.ggml.ops import Activation

_ROUNDER = 1.5 * 2**23  # adding it leaves the nearest integer in the low bits
_ROUNDER_BITS = 0x4B400000
_LN2_HIGH = 355 / 512  # few enough bits that its multiples are exact


def nearest_integer(x: Value) -> Value:
    """Ties go to even. |x| is under 2**22."""
    return (x + _ROUNDER).view(I32) - _ROUNDER_BITS


def rounded(x: Value) -> Value:
    """`nearest_integer`, as a float."""
    if target().is_portable:
        return x + _ROUNDER - _ROUNDER
    return Value(intrinsic(f"llvm.roundeven.v{x.lanes}f32", x.raw.type, x.raw))


def sqrt(x: Value) -> Value:
    return Value(intrinsic(f"llvm.sqrt.v{x.lanes}f32" if x.lanes else "llvm.sqrt.f32", x.raw.type, x.raw))


def inverse(x: Value) -> Value:
    """`1 / x`, or zero where that would be infinite or nearly so."""
    return where(abs(x) > 1e-33, 1.0 / x, 0.0)


def exp(x: Value) -> Value:
    """Within 2e-7 of e**x. Zero below -80, which keeps slow subnormals out of sums; flat above 88. NaN stays NaN."""
    x = minimum(x, 88.0)
    shifted = fma(x, 1 / math.log(2), _ROUNDER)
    doublings = shifted - _ROUNDER
    rest = fma(doublings, _LN2_HIGH - math.log(2), fma(doublings, -_LN2_HIGH, x))
    series = fma(rest, 1 / math.factorial(7), 1 / math.factorial(6))
    for power in range(5, -1, -1):
        series = fma(series, rest, 1 / math.factorial(power))
    return where(x < -80.0, 0.0, series * (shifted.view(I32) + 127 << 23).view(F32))


def _normal_tail(x: Value) -> Value:
    """The chance that a standard normal exceeds |x|, within 1e-7: Abramowitz and Stegun's 7.1.26."""
    t = 1.0 / fma(abs(x), 0.3275911 / math.sqrt(2), 1.0)
    series = t * 1.061405429
    for coefficient in (-1.453152027, 1.421413741, -0.284496736, 0.254829592):
        series = (series + coefficient) * t
    return series * 0.5 * exp(x * x * -0.5)


def _softplus(x: Value) -> Value:
    """`max(x, 0) + log(1 + u)` for u = exp(-|x|). The logarithm is 2 atanh(s), for an s of at most 1/3."""
    u = exp(-abs(x))
    s = u / (u + 2.0)
    series = fma(s * s, 2 / 13, 2 / 11)
    for power in range(9, 0, -2):
        series = fma(series, s * s, 2 / power)
    return fma(series, s, maximum(x, 0.0))


def activate(x: Value, function: Activation) -> Value:
    if function in ("exp", "softplus"):
        return exp(x) if function == "exp" else _softplus(x)
    if function == "tanh":
        return 1.0 - 2.0 / (exp(x + x) + 1.0)
    if function == "sigmoid":
        return 1.0 / (1.0 + exp(-x))
    if function in ("relu", "relu_squared"):
        positive = maximum(x, 0.0)
        return positive if function == "relu" else positive * positive
    if function == "gelu_erf":
        tail = _normal_tail(x)
        return x * where(x < 0.0, tail, 1.0 - tail)
    # The others are `x * sigmoid(...)`, since (1 + tanh(u)) / 2 is sigmoid(2u).
    slope = 2 * math.sqrt(2 / math.pi)
    inner = x if function == "silu" else x * fma(x * x, slope * 0.044715, slope)
    return x / (1.0 + exp(-inner))
