"""The ops. Each function checks its arguments and returns a lazy tensor; reference.py says what it means.

Kernels trust these checks, and have none of their own.
"""

import math
from dataclasses import dataclass
from typing import Literal, get_args

from pyllama.errors import ArgumentError, UnsupportedError
from pyllama.ggml.extent import same, within
from pyllama.ggml.quants import FORMATS
from pyllama.ggml.tensor import Alias, Op, Tensor
from pyllama.ggml.types import GgmlType

F32, F16, I32 = GgmlType.F32, GgmlType.F16, GgmlType.I32

Activation = Literal[
    "silu",
    "gelu",
    "gelu_erf",
    "tanh",
    "sigmoid",
    "relu",
    "relu_squared",
    "softplus",
    "sqrt_softplus",
    "exp",
    "log",
    "signed_sqrt",
]
GATES: tuple[Activation | None, ...] = (None, "silu", "gelu")  # that matmul kernels apply, by their index here
MIN_SQRT_INPUT = 1e-6  # "signed_sqrt" is flat between 0 and this, and likewise below 0
MIN_LOG_INPUT = 1e-37  # "log" is flat below it
SPAN = 32  # activations that share a scale, when they are rounded to 8 bits
BELOW_HALF = 0.5 - 2**-25  # adding it to a float32 and truncating rounds ties away from zero, as Q8_0 does


def require(condition: bool, op: str, rule: str, *tensors: Tensor | None) -> None:
    if not condition:
        raise ArgumentError(f"{op} needs {rule}, but got {', '.join(str(t) for t in tensors if t is not None)}")


def is_kind(tensor: Tensor, type: GgmlType, axes: int) -> bool:
    return tensor.type == type and len(tensor.shape) == axes


def is_writable(tensor: Tensor) -> bool:
    return tensor.base.buffer is not None and tensor.base.buffer.writable


def indexes(indices: Tensor, extent: int, axes: int = 1) -> bool:
    return is_kind(indices, I32, axes) and indices.limit > 0 and within(indices.limit, extent)


def require_matrix(op: str, matrix: Tensor, axes: int = 2) -> None:
    if matrix.type not in FORMATS:
        raise UnsupportedError(f"{op} cannot read {matrix}: type {matrix.type.name} is not supported")
    require(len(matrix.shape) == axes, op, "a matrix" if axes == 2 else "a stack of matrices", matrix)


class Matmul(Op):
    """A third source, if there is one, gives each row's matrix in a stack: see expert_ops.py."""


def matmul(x: Tensor, weight: Tensor) -> Tensor:
    """`x @ weight.T`. Against quantized weights, a backend may round `x` to 8 bits in spans of 32."""
    require_matrix("matmul", weight)
    require(
        is_kind(x, F32, 2) and x.shape[1] == weight.shape[1], "matmul", "F32 rows as wide as the weight's", x, weight
    )
    return Tensor((x.shape[0], weight.shape[0]), F32, Matmul(), (x, weight))


class GetRows(Op):
    pass


def get_rows(table: Tensor, rows: Tensor) -> Tensor:
    """`table[rows]`, as float32."""
    require_matrix("get_rows", table)
    require(indexes(rows, table.shape[0]), "get_rows", "indices limited to the table", table, rows)
    return Tensor((rows.shape[0], table.shape[1]), F32, GetRows(), (table, rows))


@dataclass(frozen=True)
class Columns(Op):
    start: int


def columns(x: Tensor, start: int, stop: int) -> Tensor:
    """`x[..., start:stop]`."""
    require(x.type == F32 and 0 <= start < stop <= x.shape[-1], "columns", f"F32 rows that hold {start}:{stop}", x)
    return Tensor((*x.shape[:-1], stop - start), F32, Columns(start), (x,))


class Concat(Op):
    pass


def concat(x: Tensor, y: Tensor) -> Tensor:
    """Along the last axis."""
    require(x.type == y.type == F32 and same(x.shape[:-1], y.shape[:-1]), "concat", "as many F32 rows in each", x, y)
    return Tensor((*x.shape[:-1], x.shape[-1] + y.shape[-1]), F32, Concat(), (x, y))


@dataclass(frozen=True)
class Affine(Op):
    factor: float
    shift: float
    low: float
    high: float


def affine(x: Tensor, factor: float, shift: float = 0.0, low: float = -math.inf, high: float = math.inf) -> Tensor:
    """`x * factor + shift`, held between `low` and `high`. NaN stays NaN."""
    require(x.type == F32, "affine", "F32", x)
    op = Affine(factor, shift, low, high)
    return x if op == Affine(1, 0, -math.inf, math.inf) else Tensor(x.shape, F32, op, (x,))


@dataclass(frozen=True)
class Activate(Op):
    function: Activation


def activate(x: Tensor, function: Activation, times: Tensor | None = None) -> Tensor:
    """`function(x)`, or the gated form `function(x) * times`. "gelu" is the tanh form; "exp" is flat past 88."""
    if function not in get_args(Activation):
        raise UnsupportedError(f"unknown activation {function!r}")
    sources = (x,) if times is None else (x, times)
    require(all(t.type == F32 and same(t.shape, x.shape) for t in sources), "activate", "F32 of one shape", *sources)
    return Tensor(x.shape, F32, Activate(function), sources)


@dataclass(frozen=True)
class Norm(Op):
    epsilon: float
    centered: bool


def rms_norm(x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    return _norm(Norm(epsilon, centered=False), x, weight)


def layer_norm(x: Tensor, weight: Tensor, bias: Tensor | None, epsilon: float) -> Tensor:
    return _norm(Norm(epsilon, centered=True), x, weight, *([] if bias is None else [bias]))


def _norm(op: Norm, x: Tensor, *vectors: Tensor) -> Tensor:
    fits = x.type == F32 and all(v.type == F32 and v.shape == x.shape[-1:] for v in vectors)
    require(fits, "a norm", "F32 rows, and F32 vectors of their width", x, *vectors)
    return Tensor(x.shape, F32, op, (x, *vectors))


@dataclass(frozen=True)
class RopeTable(Op):
    magnitude: float
    lag: int = 0


def rope_table(positions: Tensor, frequencies: Tensor, magnitude: float = 1.0, lag: int = 0) -> Tensor:
    """The cosines and sines of `positions * frequencies`, times `magnitude`: (tokens, 2, pairs).

    `lag` is first taken from each position, which does not fall below 0.
    """
    fits = is_kind(positions, I32, 1) and is_kind(frequencies, F32, 1)
    require(fits, "rope_table", "I32 positions and F32 frequencies", positions, frequencies)
    op = RopeTable(magnitude, lag)
    return Tensor((positions.shape[0], 2, frequencies.shape[0]), F32, op, (positions, frequencies))


@dataclass(frozen=True)
class Rope(Op):
    interleaved: bool
    trailing: bool = False


def rope(x: Tensor, table: Tensor, *, interleaved: bool, trailing: bool = False) -> Tensor:
    """Rotate the leading pairs, or else the `trailing` ones, of each head of `x` (tokens, heads, width).

    A pair is two neighbours if `interleaved`, and otherwise element i of each half of the rotated part.
    """
    fits = is_kind(x, F32, 3) and is_kind(table, F32, 3) and same(table.shape[:2], (x.shape[0], 2))
    require(fits and 2 * table.shape[2] <= x.shape[2], "rope", "heads, and a rope_table that fits them", x, table)
    return Tensor(x.shape, F32, Rope(interleaved, trailing), (x, table))


class AddColumnSquares(Alias):
    pass


def add_column_squares(sums: Tensor, x: Tensor, which: Tensor | None = None) -> Tensor:
    """`sums += (x * x).sum(axis=0)`, in place. Read the sums through the result.

    With `which`, there are several vectors of sums, and row i is added to `sums[which[i]]`.
    """
    fits = is_writable(sums) and is_kind(sums, F32, 2 if which else 1)
    fits = fits and is_kind(x, F32, 2) and sums.shape[-1] == x.shape[1]
    fits = fits and (which is None or (indexes(which, sums.shape[0]) and same(which.shape, x.shape[:1])))
    require(fits, "add_column_squares", "F32 rows, and a writable F32 vector of their width for each", sums, x, which)
    return Tensor(sums.shape, F32, AddColumnSquares(), (sums, x, *filter(None, [which])))
