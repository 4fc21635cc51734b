"""Hyper-connections: weighted sums of a token's streams, and the gates and matrices that weigh them."""

import operator
from collections.abc import Callable, Iterator
from functools import reduce

from pyllama.backends.cpu.kernels.common import share
from pyllama.backends.cpu.simd.bridge import Float, kernel, staged
from pyllama.backends.cpu.simd.flow import Var, loop, steps
from pyllama.backends.cpu.simd.forms import fma
from pyllama.backends.cpu.simd.functions import activate, exp
from pyllama.backends.cpu.simd.values import F32, Value, constant, load, maximum, minimum, store, target
from pyllama.backends.cpu.specs import MixSpec, SinkhornSpec

_VECTORS = 4  # that share each load of a weight


def _spans(width: Value) -> Iterator[tuple[Value, int]]:
    """Cover a row with (start, length): long steps, and then short ones, as some rows are only a few wide."""
    long = _VECTORS * target().lanes
    whole = width // long * long
    for start in loop(0, whole, long):
        yield start, long
    for start, count in steps(width - whole, 4):
        yield whole + start, count


@staged
def mix_token(
    spec: MixSpec,
    x: Value,
    streams: Value,
    results: Value,
    width: Value,
    matrix: Value,
    update: Value,
    gains: Value,
    out: Value,
) -> None:
    row = 4 * width
    for start, count in _spans(width):
        at = 4 * start
        for result in loop(0, results):
            total = Var(constant(0, F32, count) if spec.has_matrix else load(x + row * result + at, F32, count))
            for source in loop(0, streams) if spec.has_matrix else ():
                weight = load(matrix + 4 * (result * streams + source), F32)
                total.value = fma(load(x + row * source + at, F32, count), weight, total.value)
            if spec.has_update:
                total.value = fma(load(update + at, F32, count), load(gains + 4 * result, F32), total.value)
            store(out + row * result + at, total.value)


@kernel
def mix_streams(
    task: int,
    _: int,
    rows: int,
    per_task: int,
    x: int,
    streams: int,
    results: int,
    width: int,
    matrix: int,
    matrix_stride: int,
    update: int,
    gains: int,
    gains_stride: int,
    out: int,
) -> None:
    for row in share(task, per_task, rows):
        own, own_matrix = x + 4 * streams * width * row, matrix + matrix_stride * row
        own_update, own_gains = update + 4 * width * row, gains + gains_stride * row
        mix_token(own, streams, results, width, own_matrix, own_update, own_gains, out + 4 * results * width * row)


def _logits(x: Value, scale: Value, bases: Value, count: int) -> Value:
    return fma(load(x, F32, count), load(scale, F32), load(bases, F32, count))


@staged
def gate_row(streams: int, x: Value, scale: Value, bases: Value, factor: Float, shift: Float, out: Value) -> None:
    store(out, activate(_logits(x, scale, bases, streams), "sigmoid") * factor.to(F32) + shift.to(F32))


@kernel
def gates(
    task: int,
    _: int,
    rows: int,
    per_task: int,
    x: int,
    x_stride: int,
    scale: int,
    bases: int,
    factor: float,
    shift: float,
    out: int,
    out_stride: int,
) -> None:
    for row in share(task, per_task, rows):
        gate_row(x + x_stride * row, scale, bases, factor, shift, out + out_stride * row)


@staged
def sinkhorn_row(
    spec: SinkhornSpec,
    x: Value,
    scale: Value,
    bases: Value,
    iterations: Value,
    epsilon: Float,
    limit: Float,
    out: Value,
) -> None:
    """The whole matrix is one vector."""
    n, small, large = spec.streams, epsilon.to(F32), limit.to(F32)
    cells = [divmod(at, n) for at in range(n * n)]

    def by_row(matrix: Value, combine: Callable[[Value, Value], Value] = operator.add) -> Value:
        return reduce(combine, (matrix.pick([row * n + other for row, _ in cells]) for other in range(n)))

    def by_column(matrix: Value) -> Value:
        return reduce(operator.add, (matrix.pick([other * n + column for _, column in cells]) for other in range(n)))

    logits = minimum(maximum(_logits(x, scale, bases, n * n), -large), large)
    weights = exp(logits - by_row(logits, maximum))
    weights = weights / by_row(weights) + small
    matrix = Var(weights / (by_column(weights) + small))
    for _ in loop(1, iterations):
        matrix.value /= by_row(matrix.value) + small
        matrix.value /= by_column(matrix.value) + small
    store(out, matrix.value.pick([column * n + row for row, column in cells]) if spec.transposed else matrix.value)


@kernel
def sinkhorn(
    task: int,
    _: int,
    rows: int,
    per_task: int,
    x: int,
    x_stride: int,
    scale: int,
    bases: int,
    iterations: int,
    epsilon: float,
    limit: float,
    out: int,
    out_stride: int,
) -> None:
    for row in share(task, per_task, rows):
        sinkhorn_row(x + x_stride * row, scale, bases, iterations, epsilon, limit, out + out_stride * row)
