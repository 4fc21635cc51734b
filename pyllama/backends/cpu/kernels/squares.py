"""Sums of squares down the columns of a matrix."""

from pyllama.backends.cpu.kernels.common import index_at
from pyllama.backends.cpu.simd.bridge import kernel, staged
from pyllama.backends.cpu.simd.flow import vectors
from pyllama.backends.cpu.simd.values import F32, Value, load, store


@staged
def add_squares(spec: None, sums: Value, x: Value, width: Value) -> None:
    for at, count in vectors(width):
        value = load(x + at, F32, count)
        store(sums + at, load(sums + at, F32, count) + value * value)


@kernel
def add_column_squares(task: int, _: int, sums: int, which: int, x: int, rows: int, width: int, per_task: int) -> None:
    """A task takes some columns of every row, in order, so the sums do not depend on how rows are batched."""
    start = task * per_task
    for row in range(rows):
        own = index_at(which, row) if which else 0
        add_squares(sums + 4 * (width * own + start), x + 4 * (width * row + start), min(per_task, width - start))
