"""The operands of every matmul kernel, and what follows the product."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from pyllama.backends.gpu.kernels.elementwise import activated
from pyllama.backends.gpu.language import (
    Buffer,
    Int,
    Operands,
    Value,
    Var,
    Weights,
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
    chosen: Buffer  # for each token
    nbytes: Int  # of one's matrix
    reach: Range | None


@dataclass(frozen=True)
class Matmul(Operands):
    """`gate(x @ matrix.T) * (x @ second.T)`, or `x @ matrix.T + bias + residual`."""

    matrix: Weights
    second: Weights | None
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

    def finish(self, token: Value, row: Value, sums: Sequence[Value], expert: Value | None, is_due: Value) -> None:
        """Write a result, from its sum with each matrix."""
        if self.experts and self.experts.reach and expert is not None:
            is_due &= self.experts.reach.has(expert)
        with when(is_due & (row < self.rows)):
            result, at = activated(sums[0], self.gate), token * self.out_pitch + row
            if self.second:
                result *= sums[1]
            if self.bias:
                result += self.bias.floats[row]
            self.out.floats[at] = result + self.residual.floats[at] if self.residual else result


class Held:
    """Weights that are read some time before they are used, from one of a gate's two matrices if there are two."""

    def __init__(self, matrices: Sequence[Buffer], is_second: Value | None = None) -> None:
        self._matrices, self._is_second = matrices, is_second
        self._variables: list[Var] = []

    def read(self, read: Callable[[Buffer], list[Value]], is_due: Value | bool = True) -> None:
        """The first call must be due, and come outside any loop or branch that `values` is used after."""
        with when(is_due):
            if self._is_second is None or not self._matrices[1:]:
                self._keep(read(self._matrices[0]))
                return
            if not self._variables:  # this reading only gives the types, and is never printed
                self._keep([zero(value.type) for value in read(self._matrices[0])])
            with when(self._is_second):
                self._keep(read(self._matrices[1]))
            with otherwise():
                self._keep(read(self._matrices[0]))

    def _keep(self, values: Sequence[Value]) -> None:
        if not self._variables:
            self._variables = [Var("weights", value) for value in values]
            return
        for variable, value in zip(self._variables, values, strict=True):
            variable.value = value

    @property
    def values(self) -> list[Value]:
        return [variable.value for variable in self._variables]
