"""Norms and softmax. A team of threads takes each row."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from typing import NamedTuple

from pyllama.backends.gpu.kernels.floats import floats_of, read_run
from pyllama.backends.gpu.language import (
    F32,
    Buffer,
    Early,
    Float,
    Int,
    Operand,
    Operands,
    Value,
    Var,
    ceil_div,
    features,
    fma,
    group,
    item,
    kernel,
    literal,
    loop,
    maximum,
    minimum,
    prefetch,
    thread,
    threads,
    when,
    where,
)
from pyllama.backends.gpu.language.functions import LOWEST, exp, sqrt
from pyllama.backends.gpu.language.teams import team_fold, team_max, team_sum
from pyllama.ggml.types import GgmlType

_THREADS_PER_READ = 16  # a larger team has a longer row, and each member asks for more of it at once


class Moments(NamedTuple):
    """Of a row: its mean if the norm is centered, and the inverse of its spread."""

    mean: Value
    factor: Value


@dataclass(frozen=True)
class NormOperands(Operands):
    """A row's bits depend on `team`, and not on which kernel applies this."""

    weight: Early
    bias: Buffer | None
    epsilon: Float
    centered: bool
    team: int

    def moments(self, rows: Sequence[Buffer], width: Operand, *, is_aligned: bool) -> list[Moments]:
        """Every thread of the group must call, and a team's threads give the same rows."""
        length, width = 4 if is_aligned else 1, literal(width)
        if is_aligned and features().prefetch:
            with when(group().equals(0)):
                prefetch(self.weight, 4 * width, thread(), threads())
        runs, together = width // length, max(self.team // _THREADS_PER_READ // len(rows), 1)

        def means(add: Callable[[int, Value, Value], Value]) -> list[Value]:
            totals = [Var("total", 0.0) for _ in rows]
            for first in loop("run", thread() % self.team, runs, together * self.team, unroll=1):
                own = [first + at * self.team for at in range(together)]
                read = [[row.pieces(4 * length)[minimum(run, runs - 1)] for row in rows] for run in own]
                for run, pieces in zip(own, read, strict=True):
                    for at, (piece, total) in enumerate(zip(pieces, totals, strict=True)):
                        grown = reduce(partial(add, at), piece.floats, total.value)
                        total.value = where(run is first or run < runs, grown, total.value)
            sums = team_fold([total.value for total in totals], self.team, Value.__add__)
            return [one / width.to(F32) for one in sums]

        centers = means(lambda _, total, x: total + x) if self.centered else [literal(0.0)] * len(rows)
        squares = means(lambda at, total, x: fma(x - centers[at], x - centers[at], total))
        return [Moments(mean, 1.0 / sqrt(one + self.epsilon)) for mean, one in zip(centers, squares, strict=True)]

    def applied(self, read: Callable[[Buffer], list[Value]], row: Buffer, moments: Moments) -> list[Value]:
        """`read` takes the same elements from the row and from each vector."""
        scaled, weights = [(x - moments.mean) * moments.factor for x in read(row)], read(self.weight)
        if self.bias:
            return [fma(*three) for three in zip(scaled, weights, read(self.bias), strict=True)]
        return [x * weight for x, weight in zip(scaled, weights, strict=True)]


@dataclass(frozen=True)
class Rows(Operands):
    """Floats that a kernel reads, through a norm if there is one."""

    data: Buffer
    pitch: Int  # bytes from row to row
    width: Int
    is_aligned: bool
    norm: NormOperands | None

    def row(self, index: Operand) -> Buffer:
        return self.data.at(index, self.pitch)

    def moments(self, indices: Sequence[Operand]) -> Sequence[Moments | None]:
        """Every thread of the group must call."""
        if not self.norm:
            return [None] * len(indices)
        return self.norm.moments([*map(self.row, indices)], self.width, is_aligned=self.is_aligned)

    def _read(self, read: Callable[[Buffer], list[Value]], index: Operand, moments: Moments | None) -> list[Value]:
        return self.norm.applied(read, self.row(index), moments) if self.norm and moments else read(self.row(index))

    def element(self, index: Operand, column: Value, moments: Moments | None) -> Value:
        return self._read(lambda row: [row.floats[column]], index, moments)[0]

    def run(self, index: Operand, run: Value, length: int, moments: Moments | None) -> list[Value]:
        """Elements `run * length` onwards of a row, with zeros past its end."""

        def read(row: Buffer) -> list[Value]:
            quads = read_run(GgmlType.F32, row, run, length, self.width, is_aligned=self.is_aligned)
            return floats_of(GgmlType.F32, quads)

        values = self._read(read, index, moments)
        return [where(self.is_aligned or run * length + at < self.width, x, 0.0) for at, x in enumerate(values)]

    def runs(self, length: int) -> Value:
        return ceil_div(self.width, length)


@kernel
def normalize_rows(x: Rows, out: Buffer, rows: Int, team: int) -> None:
    row = item() // team
    [moments] = x.moments([minimum(row, rows - 1)])
    with when(row < rows):
        for column in loop("column", thread() % team, x.width, team):
            out.floats[row * x.width + column] = x.element(row, column, moments)


def softmax_of(row: Buffer, width: Value, team: int) -> Callable[[Value], Value]:
    """Every thread of the group must call. Gives the function from a logit of the row to its share."""
    highest, total = Var("highest", LOWEST), Var("total", 0.0)
    for column in loop("column", thread() % team, width, team):
        highest.value = maximum(highest.value, row.floats[column])
    peak = team_max(highest.value, team)
    for column in loop("column", thread() % team, width, team):
        total.value += exp(row.floats[column] - peak)
    whole = team_sum(total.value, team)
    return lambda logit: exp(logit - peak) / whole


@kernel
def softmax(x: Buffer, out: Buffer, rows: Int, width: Int, team: int) -> None:
    row = item() // team
    own = x.at(minimum(row, rows - 1), 4 * width)
    share = softmax_of(own, width, team)
    with when(row < rows):
        for column in loop("column", thread() % team, width, team):
            out.floats[row * width + column] = share(own.floats[column])
