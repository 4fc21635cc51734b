"""The ops. Each function checks its arguments and returns a lazy tensor; reference.py says what it means.

Kernels trust these checks, and have none of their own.
"""

from dataclasses import dataclass
from typing import Literal, get_args

from pyllama.errors import ArgumentError, UnsupportedError
from pyllama.ggml.quants import FORMATS
from pyllama.ggml.tensor import Alias, Op, Tensor
from pyllama.ggml.types import GgmlType

F32, F16, I32 = GgmlType.F32, GgmlType.F16, GgmlType.I32

Activation = Literal["silu", "gelu", "gelu_erf", "tanh"]
PAGE_CELLS = 64  # tokens in one page of a key or value cache
CELL_TYPES = (F32, F16, GgmlType.BF16, GgmlType.Q8_0, GgmlType.Q4_0)  # that such a cache can have
BELOW_HALF = 0.5 - 2**-25  # adding it to a float32 and truncating rounds ties away from zero, as Q8_0 does


def _require(condition: bool, op: str, rule: str, *tensors: Tensor | None) -> None:
    if not condition:
        raise ArgumentError(f"{op} needs {rule}, but got {', '.join(str(t) for t in tensors if t is not None)}")


def _is(tensor: Tensor, type: GgmlType, axes: int) -> bool:
    return tensor.type == type and len(tensor.shape) == axes


def _indexes(indices: Tensor, extent: int, axes: int = 1) -> bool:
    return _is(indices, I32, axes) and 0 < indices.limit <= extent


def _require_matrix(op: str, matrix: Tensor) -> None:
    if matrix.type not in FORMATS:
        raise UnsupportedError(f"{op} cannot read {matrix}: type {matrix.type.name} is not supported")
    _require(len(matrix.shape) == 2, op, "a matrix", matrix)


class Matmul(Op):
    pass


def matmul(x: Tensor, weight: Tensor) -> Tensor:
    """`x @ weight.T`. Against quantized weights, a backend may round `x` to 8 bits in spans of 32."""
    _require_matrix("matmul", weight)
    _require(_is(x, F32, 2) and x.shape[1] == weight.shape[1], "matmul", "F32 rows as wide as the weight's", x, weight)
    return Tensor((x.shape[0], weight.shape[0]), F32, Matmul(), (x, weight))


class GetRows(Op):
    pass


def get_rows(table: Tensor, rows: Tensor) -> Tensor:
    """`table[rows]`, as float32."""
    _require_matrix("get_rows", table)
    _require(_indexes(rows, table.shape[0]), "get_rows", "indices limited to the table", table, rows)
    return Tensor((rows.shape[0], table.shape[1]), F32, GetRows(), (table, rows))


@dataclass(frozen=True)
class Columns(Op):
    start: int


def columns(x: Tensor, start: int, stop: int) -> Tensor:
    """`x[..., start:stop]`."""
    _require(x.type == F32 and 0 <= start < stop <= x.shape[-1], "columns", f"F32 rows that hold {start}:{stop}", x)
    return Tensor((*x.shape[:-1], stop - start), F32, Columns(start), (x,))


@dataclass(frozen=True)
class Activate(Op):
    function: Activation


def activate(x: Tensor, function: Activation, times: Tensor | None = None) -> Tensor:
    """`function(x)`, or the gated form `function(x) * times`. "gelu" is the tanh approximation."""
    if function not in get_args(Activation):
        raise UnsupportedError(f"unknown activation {function!r}")
    sources = (x,) if times is None else (x, times)
    _require(all(t.type == F32 and t.shape == x.shape for t in sources), "activate", "F32 of one shape", *sources)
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
    _require(fits, "a norm", "F32 rows, and F32 vectors of their width", x, *vectors)
    return Tensor(x.shape, F32, op, (x, *vectors))


@dataclass(frozen=True)
class RopeTable(Op):
    magnitude: float


def rope_table(positions: Tensor, frequencies: Tensor, magnitude: float = 1.0) -> Tensor:
    """The cosines and sines of `positions * frequencies`, times `magnitude`: (tokens, 2, pairs)."""
    fits = _is(positions, I32, 1) and _is(frequencies, F32, 1)
    _require(fits, "rope_table", "I32 positions and F32 frequencies", positions, frequencies)
    return Tensor((positions.shape[0], 2, frequencies.shape[0]), F32, RopeTable(magnitude), (positions, frequencies))


@dataclass(frozen=True)
class Rope(Op):
    interleaved: bool


def rope(x: Tensor, table: Tensor, *, interleaved: bool) -> Tensor:
    """Rotate the leading pairs of each head of `x` (tokens, heads, width).

    A pair is two neighbours if `interleaved`, and otherwise element i of each half of the rotated part.
    """
    fits = _is(x, F32, 3) and _is(table, F32, 3) and table.shape[:2] == (x.shape[0], 2)
    _require(fits and 2 * table.shape[2] <= x.shape[2], "rope", "heads, and a rope_table that fits them", x, table)
    return Tensor(x.shape, F32, Rope(interleaved), (x, table))


def hadamard_size(type: GgmlType, width: int, *, transposed: bool) -> int:
    """A cache of blocks holds a head after a Hadamard transform of each so many elements, as llama.cpp's does.

    That spreads outliers, which would set a block's scale. Attention undoes it. A size of 1 changes nothing.
    """
    if type.block_size == 1 or width % 64:
        return 1
    return width & -width if transposed else 64


@dataclass(frozen=True)
class StoreCells(Alias):
    transposed: bool


def store_keys(cache: Tensor, keys: Tensor, slots: Tensor) -> Tensor:
    """Write `keys` (tokens, heads, width) in place to `cache` (pages, heads, width, PAGE_CELLS).

    Slot s is cell `s % PAGE_CELLS` of page `s // PAGE_CELLS`. Read the cache through the result.
    Blocks run along the width, as paged.py says.
    """
    return _store_cells(StoreCells(transposed=True), cache, keys, slots)


def store_values(cache: Tensor, values: Tensor, slots: Tensor) -> Tensor:
    """As `store_keys`, for a cache of (pages, heads, PAGE_CELLS, width)."""
    return _store_cells(StoreCells(transposed=False), cache, values, slots)


def _is_cache(cache: Tensor, width: int) -> bool:
    return cache.type in CELL_TYPES and cache.base.buffer is not None and width % cache.type.block_size == 0


def _store_cells(op: StoreCells, cache: Tensor, x: Tensor, slots: Tensor) -> Tensor:
    _require(_is(x, F32, 3), "a cache store", "F32 heads", x)
    tokens, heads, width = x.shape
    page = (heads, width, PAGE_CELLS) if op.transposed else (heads, PAGE_CELLS, width)
    writable = cache.base.buffer is not None and cache.base.buffer.writable
    fits = writable and _is_cache(cache, width) and cache.shape[1:] == page
    _require(fits, "a cache store", f"a writable cache of one of CELL_TYPES, with pages of {page}", cache)
    fits = _indexes(slots, cache.shape[0] * PAGE_CELLS) and slots.shape == (tokens,)
    _require(fits, "a cache store", "one slot a token, limited to the cache", slots)
    return Tensor(cache.shape, cache.type, op, (cache, x, slots))


class AddColumnSquares(Alias):
    pass


def add_column_squares(sums: Tensor, x: Tensor) -> Tensor:
    """`sums += (x * x).sum(axis=0)`, in place. Read the sums through the result."""
    writable = sums.base.buffer is not None and sums.base.buffer.writable
    fits = writable and _is(x, F32, 2) and sums.type == F32 and sums.shape == x.shape[1:]
    _require(fits, "add_column_squares", "F32 rows, and a writable F32 vector of their width", sums, x)
    return Tensor(sums.shape, F32, AddColumnSquares(), (sums, x))


@dataclass(frozen=True)
class Visibility:
    """Which cells of a paged cache each query sees: cells 0 to `last[i]` of the pages in `tables[table[i]]`."""

    tables: Tensor  # (sequences, pages)
    table: Tensor  # (tokens,)
    last: Tensor  # (tokens,)


@dataclass(frozen=True)
class Attention(Op):
    scale: float


def attention(queries: Tensor, keys: Tensor, values: Tensor, sees: Visibility, scale: float) -> Tensor:
    """Softmax attention of `queries` (tokens, heads, width) over paged caches: (tokens, heads * value width).

    Each key and value head serves a group of neighbouring query heads.
    """
    fits = _is(queries, F32, 3) and len(keys.shape) == len(values.shape) == 4
    fits = fits and _is_cache(keys, keys.shape[2]) and _is_cache(values, values.shape[3])
    _require(fits, "attention", "F32 heads, and stored caches of CELL_TYPES", queries, keys, values)
    tokens, heads, width = queries.shape
    pages, kv_heads = keys.shape[:2]
    fits = keys.shape[2:] == (width, PAGE_CELLS) and values.shape[:3] == (pages, kv_heads, PAGE_CELLS)
    _require(fits and heads % kv_heads == 0, "attention", "caches that match the heads", queries, keys, values)
    fits = (
        _indexes(sees.tables, pages, axes=2)
        and _indexes(sees.table, sees.tables.shape[0])
        and _indexes(sees.last, sees.tables.shape[1] * PAGE_CELLS)
        and sees.table.shape == sees.last.shape == (tokens,)
    )
    _require(fits, "attention", "indices limited to the cache", sees.tables, sees.table, sees.last)
    sources = (queries, keys, values, sees.tables, sees.table, sees.last)
    return Tensor((tokens, heads * values.shape[3]), F32, Attention(scale), sources)
