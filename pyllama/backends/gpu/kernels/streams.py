"""Hyper-connections: weighted sums of a token's streams, and the gates and matrices that weigh them."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import reduce

from pyllama.backends.gpu.kernels.elementwise import activated
from pyllama.backends.gpu.language import (
    Buffer,
    Float,
    Int,
    Operand,
    Operands,
    Value,
    Var,
    fma,
    item,
    kernel,
    loop,
    maximum,
    when,
    where,
)
from pyllama.backends.gpu.language.functions import exp


@kernel
def mix_streams(
    x: Buffer,
    matrix: Buffer | None,
    update: Buffer | None,
    gains: Buffer | None,
    out: Buffer,
    count: Int,
    streams: Int,
    results: Int,
    width: Int,
    matrix_pitch: Int,
    gains_pitch: Int,
) -> None:
    """A thread for each result. A pitch is in floats, and is 0 if all tokens have the same."""
    row, column = item() // width, item() % width
    token, result = row // results, row % results
    with when(item() < count):
        total = Var("total", 0.0 if matrix else x.floats[item()])
        if matrix:
            for source in loop("source", 0, streams):
                weight = matrix.floats[token * matrix_pitch + result * streams + source]
                total.value = fma(x.floats[(token * streams + source) * width + column], weight, total.value)
        if update and gains:
            gain = gains.floats[token * gains_pitch + result]
            total.value = fma(update.floats[token * width + column], gain, total.value)
        out.floats[item()] = total.value


@dataclass(frozen=True)
class StreamLogits(Operands):
    x: Buffer
    scales: Buffer
    bases: Buffer
    width: Int
    part: Int
    start: Int

    def at(self, token: Value, index: Operand) -> Value:
        column = self.start + index
        return fma(self.x.floats[token * self.width + column], self.scales.floats[self.part], self.bases.floats[column])


@kernel
def stream_gates(logits: StreamLogits, out: Buffer, count: Int, streams: Int, factor: Float, shift: Float) -> None:
    with when(item() < count):
        out.floats[item()] = fma(activated(logits.at(item() // streams, item() % streams), "sigmoid"), factor, shift)


def _normalize(lines: Iterable[Sequence[Var]], epsilon: Operand) -> None:
    for line in lines:
        factor = 1.0 / (reduce(Value.__add__, (one.value for one in line)) + epsilon)
        for one in line:
            one.value *= factor


@kernel
def sinkhorn(
    logits: StreamLogits,
    out: Buffer,
    count: Int,
    iterations: Int,
    epsilon: Float,
    limit: Float,
    streams: int,
    transposed: bool,
) -> None:
    """A thread for each token."""
    with when(item() < count):
        rows = []
        for row in range(streams):
            own = [logits.at(item(), row * streams + column) for column in range(streams)]
            own = [where(one < -limit, -limit, where(one > limit, limit, one)) for one in own]
            peak = reduce(maximum, own)
            weights = [exp(one - peak) for one in own]
            total = reduce(Value.__add__, weights)
            rows.append([Var("weight", one / total + epsilon) for one in weights])
        columns = [list(column) for column in zip(*rows, strict=True)]
        _normalize(columns, epsilon)
        for _ in loop("iteration", 1, iterations, unroll=1):
            _normalize(rows + columns, epsilon)
        for at, one in enumerate(one for line in (columns if transposed else rows) for one in line):
            out.floats[item() * streams**2 + at] = one.value
