"""Elementary functions of float32 values. Each lane's result is the same at any vector width."""

import math

from pyllama.backends.activations import Activations
from pyllama.backends.cpu.simd.forms import fma
from pyllama.backends.cpu.simd.values import F32, I32, Value, intrinsic, maximum, minimum, target, where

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


activate = Activations(exp, fma, maximum, where, sqrt)
