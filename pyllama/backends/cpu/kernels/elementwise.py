"""Sums, products, activations and copies of rows."""

from pyllama.backends.cpu.kernels.common import copy_bytes, share
from pyllama.backends.cpu.simd.bridge import Float, kernel, staged
from pyllama.backends.cpu.simd.flow import vectors
from pyllama.backends.cpu.simd.functions import activate
from pyllama.backends.cpu.simd.values import F32, I32, Value, load, maximum, minimum, store, where
from pyllama.backends.cpu.specs import ElementwiseSpec


@staged
def map_row(spec: ElementwiseSpec, x: Value, y: Value, width: Value, out: Value) -> None:
    for at, count in vectors(width):
        value = load(x + at, F32, count)
        if spec.function:
            value = activate(value, spec.function)
        if spec.combine:
            other = load(y, F32) if spec.by_row else load(y + at, F32, count)
            value = value + other if spec.combine == "add" else value * other
        store(out + at, value)


@kernel
def map_rows(
    task: int, _: int, rows: int, per_task: int, x: int, x_stride: int, y: int, y_stride: int, width: int, out: int
) -> None:
    for row in share(task, per_task, rows):
        map_row(x + x_stride * row, y + y_stride * row, width, out + 4 * width * row)


@staged
def stretch(
    spec: None, x: Value, count: Value, factor: Float, shift: Float, low: Float, high: Float, out: Value
) -> None:
    for at, lanes in vectors(count):
        value = load(x + at, F32, lanes) * factor.to(F32) + shift.to(F32)
        store(out + at, minimum(maximum(value, low.to(F32)), high.to(F32)))


@kernel
def affine(
    task: int,
    _: int,
    rows: int,
    per_task: int,
    x: int,
    width: int,
    factor: float,
    shift: float,
    low: float,
    high: float,
    out: int,
) -> None:
    for row in share(task, per_task, rows):
        stretch(x + 4 * width * row, width, factor, shift, low, high, out + 4 * width * row)


@kernel
def concat(task: int, _: int, rows: int, per_task: int, x: int, x_bytes: int, y: int, y_bytes: int, out: int) -> None:
    for row in share(task, per_task, rows):
        copy_bytes(x + x_bytes * row, out + (x_bytes + y_bytes) * row, x_bytes)
        copy_bytes(y + y_bytes * row, out + (x_bytes + y_bytes) * row + x_bytes, y_bytes)


@staged
def truncate(spec: None, x: Value, count: Value, limit: Value, out: Value) -> None:
    for at, lanes in vectors(count):
        value = load(x + at, F32, lanes)
        store(out + at, where(value > 0.0, minimum(value, (limit - 1).to(F32)), 0.0).to(I32))


@kernel
def to_indices(task: int, _: int, rows: int, per_task: int, x: int, width: int, limit: int, out: int) -> None:
    for row in share(task, per_task, rows):
        truncate(x + 4 * width * row, width, limit, out + 4 * width * row)
