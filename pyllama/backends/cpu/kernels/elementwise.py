"""Sums, products, activations and copies of rows."""

from pyllama.backends.cpu.kernels.common import share
from pyllama.backends.cpu.simd.bridge import kernel, staged
from pyllama.backends.cpu.simd.flow import vectors
from pyllama.backends.cpu.simd.functions import activate
from pyllama.backends.cpu.simd.values import F32, Value, load, store
from pyllama.backends.cpu.specs import Elementwise


@staged
def map_row(spec: Elementwise, x: Value, y: Value, width: Value, out: Value) -> None:
    for at, count in vectors(width):
        value = load(x + at, F32, count)
        if spec.function:
            value = activate(value, spec.function)
        if spec.combine:
            other = load(y + at, F32, count)
            value = value + other if spec.combine == "add" else value * other
        store(out + at, value)


@kernel
def map_rows(
    task: int, _: int, rows: int, per_task: int, x: int, x_stride: int, y: int, y_stride: int, width: int, out: int
) -> None:
    for row in share(task, per_task, rows):
        map_row(x + x_stride * row, y + y_stride * row, width, out + 4 * width * row)
