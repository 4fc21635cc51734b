"""Norms, and the quantization of activations. Each row is treated by itself."""

import operator
from collections.abc import Callable

from pyllama.backends.cpu.kernels.common import share
from pyllama.backends.cpu.simd.bridge import Float, kernel, staged
from pyllama.backends.cpu.simd.flow import Var, loop, steps, vectors, when
from pyllama.backends.cpu.simd.functions import nearest_integer, sqrt
from pyllama.backends.cpu.simd.values import F32, I8, I16, I32, Value, constant, fold, load, maximum, store, where
from pyllama.backends.cpu.specs import ActivationFormat, RowwiseSpec
from pyllama.ggml.ops import SPAN

_PARTIAL_SUMS = 32


def _mean(x: Value, width: Value, term: Callable[[Value], Value]) -> Value:
    sums = {count: Var(constant(0, F32, count)) for count in (_PARTIAL_SUMS, 1)}
    for start, count in steps(width, _PARTIAL_SUMS):
        sums[count].value += term(load(x + 4 * start, F32, count))
    return (fold(sums[_PARTIAL_SUMS].value, operator.add) + sums[1].value[0]) / width.to(F32)


def _normalize(x: Value, width: Value, weight: Value, bias: Value, epsilon: Value, out: Value, centered: bool) -> None:
    center = _mean(x, width, lambda v: v) if centered else constant(0, F32)
    factor = 1.0 / sqrt(_mean(x, width, lambda v: (v - center) * (v - center)) + epsilon.to(F32))
    for at, count in vectors(width):
        y = Var((load(x + at, F32, count) - center) * factor * load(weight + at, F32, count))
        with when(bias > 0):
            y.value += load(bias + at, F32, count)
        store(out + at, y.value)


def _quantize(form: ActivationFormat, x: Value, width: Value, out: Value) -> None:
    for span in loop(0, width // SPAN):
        values, at = load(x + 4 * SPAN * span, F32, SPAN), out + span * form.span_bytes
        # Compared as integers, a NaN is the largest, and so reaches the scale and the result.
        largest = fold(values.view(I32) & 0x7FFFFFFF, maximum).view(F32)
        scale = largest * (1 / 127)
        rounded = nearest_integer(values * where(largest > 1e-30, 127.0 / largest, 0.0))
        store(at, rounded.to(I8))
        store(at + SPAN, scale)
        for group in range(SPAN // form.group):
            members = range(group * form.group, (group + 1) * form.group)
            total = fold(rounded.pick(members), operator.add)
            if form.paired:
                first = fold(rounded.pick([index for index in members if index % 4 < 2]), operator.add)
                for half, part in enumerate((first, total - first)):
                    store(at + form.zero_term(group) + 2 * half, (part * -form.zero).to(I16))
            elif form.zero:
                store(at + form.zero_term(group), total * -form.zero)
            if form.has_offset:
                store(at + form.offset_term(group), total.to(F32) * scale)


@staged
def transform_row(
    spec: RowwiseSpec, x: Value, width: Value, weight: Value, bias: Value, epsilon: Float, out: Value, scratch: Value
) -> None:
    if spec.normalize:
        _normalize(x, width, weight, bias, epsilon, scratch if spec.quantize else out, spec.centered)
    if spec.quantize:
        _quantize(spec.quantize, scratch if spec.normalize else x, width, out)


@kernel
def transform_rows(
    task: int,
    scratch: int,
    rows: int,
    per_task: int,
    x: int,
    width: int,
    out: int,
    out_stride: int,
    weight: int,
    bias: int,
    epsilon: float,
) -> None:
    for row in share(task, per_task, rows):
        transform_row(x + 4 * width * row, width, weight, bias, epsilon, out + out_stride * row, scratch)
