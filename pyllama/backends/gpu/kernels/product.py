"""The operands of every matmul kernel, and what follows the product."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import reduce

from pyllama.backends.gpu.kernels.elementwise import activated
from pyllama.backends.gpu.language import (
    Buffer,
    Early,
    Int,
    Operands,
    Value,
    Var,
    maximum,
    minimum,
    otherwise,
    when,
)
from pyllama.backends.gpu.language.values import zero
from pyllama.ggml.ops import Activation
from pyllama.ggml.types import GgmlType


@dataclass(frozen=True)
class Range(Operands):
    """The part of a table or a stack that one launch can reach. Other launches write the other results."""

    first: Int
    count: Int

    def has(self, index: Value) -> Value:
        return (index >= self.first) & (index < self.first + self.count)

    def within(self, index: Value) -> Value:
        return minimum(maximum(index - self.first, 0), self.count - 1)


@dataclass(frozen=True)
class Experts(Operands):
    chosen: Early  # for each token
    nbytes: Int  # of one's matrix
    reach: Range | None


@dataclass(frozen=True)
class MatmulOperands(Operands):
    """`gate(x @ matrix.T) * (x @ second.T)`, or `x @ matrix.T + bias + residual`."""

    matrix: Early
    second: Early | None
    experts: Experts | None
    gather: Buffer | None  # for each token, its row of x
    bias: Buffer | None
    residual: Buffer | None
    out: Buffer
    tokens: Int
    rows: Int
    columns: Int
    out_pitch: Int  # floats from token to token
    type: GgmlType
    gate: Activation | None
    is_aligned: bool  # see floats.py

    def source(self, token: Value) -> Value:
        """The row of x for a token. Past the last, that one's."""
        own = minimum(token, self.tokens - 1)
        return self.gather.ints[own] if self.gather else own

    def expert(self, token: Value) -> Value | None:
        return self.experts.chosen.ints[token] if self.experts else None

    def matrices(self, expert: Value | None) -> list[Buffer]:
        stacks = [self.matrix, self.second] if self.second else [self.matrix]
        if not self.experts or expert is None:
            return stacks
        reach = self.experts.reach
        return [stack.at(reach.within(expert) if reach else expert, self.experts.nbytes) for stack in stacks]

    def either(self, expert: Value | None, is_second: Value | bool) -> Iterator[Buffer]:
        """A thread's own matrix. With a gate, the loop's body is traced in a branch for each."""
        first, *second = self.matrices(expert)
        if not second or isinstance(is_second, bool):
            yield second[0] if second and is_second else first
            return
        with when(is_second):
            yield second[0]
        with otherwise():
            yield first

    def addends(self, token: Value, row: Value) -> list[Value]:
        """Any bias and residual of a result. Reads that come between writes would wait for the memory one by one."""
        token, row = minimum(token, self.tokens - 1), minimum(row, self.rows - 1)
        places = (self.bias, row), (self.residual, token * self.out_pitch + row)
        return [buffer.floats[at] for buffer, at in places if buffer]

    def finish(
        self,
        token: Value,
        row: Value,
        sums: Sequence[Value],
        addends: Sequence[Value],
        expert: Value | None,
        is_due: Value,
    ) -> None:
        """Write a result, from its sum with each matrix."""
        if self.experts and self.experts.reach and expert is not None:
            is_due &= self.experts.reach.has(expert)
        with when(is_due & (row < self.rows)):
            result = activated(sums[0], self.gate) * (sums[1] if self.second else 1.0)
            self.out.floats[token * self.out_pitch + row] = reduce(Value.__add__, addends, result)


class Held:
    """Weights that are read some time before they are used."""

    def __init__(self, matrices: Callable[[], Iterable[Buffer]], like: Sequence[Value]) -> None:
        """`matrices` is as `MatmulOperands.either`. `like` gives only types, so its reads are never printed."""
        self._matrices, self._variables = matrices, [Var("weights", zero(value.type)) for value in like]

    def read(self, read: Callable[[Buffer], list[Value]], is_due: Value | bool = True) -> None:
        with when(is_due):
            for matrix in self._matrices():
                for variable, value in zip(self._variables, read(matrix), strict=True):
                    variable.value = value

    @property
    def values(self) -> list[Value]:
        return [variable.value for variable in self._variables]
