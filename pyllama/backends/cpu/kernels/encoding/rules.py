"""The formats whose scale follows from the weights by a fixed rule. The bytes are those that ggml writes."""

from collections.abc import Callable

from pyllama.backends.cpu.kernels.arithmetic import VectorArithmetic
from pyllama.backends.cpu.kernels.encoding.rounding import nearest_level
from pyllama.backends.cpu.kernels.encoding.workspace import Workspace, half_bits, zeros
from pyllama.backends.cpu.simd.flow import Var, loop
from pyllama.backends.cpu.simd.functions import inverse
from pyllama.backends.cpu.simd.values import F32, I32, Value, maximum, minimum, where
from pyllama.ggml.ops import BELOW_HALF
from pyllama.ggml.quants.nonlinear import MXFP4, NVFP4
from pyllama.ggml.types import GgmlType


def farther_from_zero(first: Value, second: Value) -> Value:
    return where(abs(first) < abs(second), second, first)


def _over_block(work: Workspace, start: Value, combine: Callable[[Value, Value], Value]) -> Value:
    result = Var(start)
    for index in work.whole_block():
        result.value = combine(result.value, work.source[index])
    return result.value


def _truncated(y: Value) -> Value:
    return y.to(I32).to(F32)


def _peak_is_lowest(work: Workspace) -> None:
    zero = work.described.zero
    d = _over_block(work, zeros(), farther_from_zero) / -zero
    work.parts["d"][0], factor = half_bits(d), inverse(d)
    for index in work.whole_block():
        work.levels[index] = minimum(_truncated(work.source[index] * factor + (zero + 0.5)) - zero, zero - 1)


def _from_least_to_most(work: Workspace) -> None:
    top = work.described.levels[-1]
    least, most = (_over_block(work, work.source[0], choose) for choose in (minimum, maximum))
    d = (most - least) / top
    work.parts["d"][0], work.parts["dmin"][0], factor = half_bits(d), half_bits(least), inverse(d)
    for index in work.whole_block():
        work.levels[index] = minimum(_truncated((work.source[index] - least) * factor + 0.5), top)


def _magnitude_is_highest(work: Workspace) -> None:
    """Of the levels that have both signs. So Q2_0 leaves its 2 unused."""
    levels = work.described.levels
    d = abs(_over_block(work, zeros(), farther_from_zero)) / min(levels[-1], -levels[0])
    work.parts["d"][0], factor = half_bits(d), inverse(d)
    for index in work.whole_block():
        y = work.source[index] * factor
        work.levels[index] = _truncated(where(y < 0, y - BELOW_HALF, y + BELOW_HALF))


def _signs(work: Workspace) -> None:
    total = _over_block(work, zeros(), lambda so_far, x: so_far + abs(x))
    work.parts["d"][0] = half_bits(total / work.described.weights)
    for index in work.whole_block():
        work.levels[index] = where(work.source[index] < 0, -1.0, zeros() + 1)


def _nearest_e4m3(x: Value) -> Value:
    normal = (x.view(I32) + (1 << 19) >> 20) - (120 << 3)
    return minimum(where(x < 2.0**-6, minimum((x * 512.0 + 0.5).to(I32), 7), normal), 0x7E)


def _small_floats(work: Workspace) -> None:
    described = work.described
    assert isinstance(described, MXFP4)
    for group in loop(0, described.groups):
        largest = Var(zeros())
        for index in work.members(group):
            largest.value = maximum(largest.value, abs(work.source[index]))
        if isinstance(described, NVFP4):
            e = _nearest_e4m3(largest.value / 6.0)
        else:
            e = maximum((largest.value.view(I32) >> 23) - 2, 0)
        work.parts["e"][group], factor = e, inverse(described.scale_of(e, VectorArithmetic()))
        for index in work.members(group):
            work.levels[index] = nearest_level(work.source[index] * factor, described.levels)


_ALWAYS = {
    GgmlType.Q8_0: _magnitude_is_highest,
    GgmlType.TQ1_0: _magnitude_is_highest,
    GgmlType.TQ2_0: _magnitude_is_highest,
    GgmlType.Q2_0: _magnitude_is_highest,
    GgmlType.Q1_0: _signs,
    GgmlType.MXFP4: _small_floats,
    GgmlType.NVFP4: _small_floats,
}
_WITHOUT_IMPORTANCE = {
    GgmlType.Q4_0: _peak_is_lowest,
    GgmlType.Q5_0: _peak_is_lowest,
    GgmlType.Q4_1: _from_least_to_most,
    GgmlType.Q5_1: _from_least_to_most,
}


def rule_for(type: GgmlType, has_importance: bool) -> Callable[[Workspace], None] | None:
    return _ALWAYS.get(type) or (None if has_importance else _WITHOUT_IMPORTANCE.get(type))
