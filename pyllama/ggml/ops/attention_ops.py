"""Attention, and the stores that fill its paged caches."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

from pyllama.ggml.extent import same
from pyllama.ggml.ops import F16, F32, I32, indexes, is_kind, is_writable, require
from pyllama.ggml.tensor import Alias, Op, Tensor
from pyllama.ggml.types import GgmlType

T = TypeVar("T")
PAGE_CELLS = 64  # tokens in one page of a key or value cache
CELL_TYPES = (F32, F16, GgmlType.BF16, GgmlType.Q8_0, GgmlType.Q4_0)  # that such a cache can have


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


def store_keys(cache: Tensor, keys: Tensor, cell_ids: Tensor) -> Tensor:
    """Write `keys` (tokens, heads, width) in place to `cache` (pages, heads, width, PAGE_CELLS).

    Id i is cell `i % PAGE_CELLS` of page `i // PAGE_CELLS`. Read the cache through the result.
    Blocks run along the width, as paged.py says.
    """
    return _store_cells(StoreCells(transposed=True), cache, keys, cell_ids)


def store_values(cache: Tensor, values: Tensor, cell_ids: Tensor) -> Tensor:
    """As `store_keys`, for a cache of (pages, heads, PAGE_CELLS, width)."""
    return _store_cells(StoreCells(transposed=False), cache, values, cell_ids)


def _is_cache(cache: Tensor, width: int) -> bool:
    return cache.type in CELL_TYPES and cache.base.buffer is not None and width % cache.type.block_size == 0


def _store_cells(op: StoreCells, cache: Tensor, x: Tensor, cell_ids: Tensor) -> Tensor:
    require(is_kind(x, F32, 3), "a cache store", "F32 heads", x)
    tokens, heads, width = x.shape
    page = (heads, width, PAGE_CELLS) if op.transposed else (heads, PAGE_CELLS, width)
    fits = is_writable(cache) and _is_cache(cache, width) and cache.shape[1:] == page
    require(fits, "a cache store", f"a writable cache of one of CELL_TYPES, with pages of {page}", cache)
    fits = indexes(cell_ids, cache.shape[0] * PAGE_CELLS) and same(cell_ids.shape, (tokens,))
    require(fits, "a cache store", "one cell id a token, limited to the cache", cell_ids)
    return Tensor(cache.shape, cache.type, op, (cache, x, cell_ids))


@dataclass(frozen=True)
class Visibility:
    """What each query sees of a paged cache: cells `first[i]` to `last[i]` of the pages in `tables[table[i]]`."""

    tables: Tensor  # (sequences, pages)
    table: Tensor  # (tokens,)
    last: Tensor  # (tokens,)
    first: Tensor | None = None  # (tokens,); by default 0. A query always sees its last cell.


class PositionBias(NamedTuple):
    """ALiBi or T5's relative bias: a term of each score that follows from d, the cell's position less the query's.

    `weights` of (heads,) are ALiBi's slopes, and give `-slope * abs(d)`. Those of (2 * reach + 1, heads) are the terms
    for d from `-reach` to `reach`, and the outermost also serve beyond.
    """

    weights: Tensor
    query_positions: Tensor  # (tokens,)
    cell_positions: Tensor  # (sequences, cells), for the cells of each of the tables

    def fits(self, heads: int, sees: Visibility) -> bool:
        shape, (sequences, pages) = self.weights.shape, sees.tables.shape
        return (
            self.weights.type == F32
            and (shape == (heads,) or (shape[1:] == (heads,) and shape[0] % 2 == 1))
            and indexes(self.query_positions, 2**31)
            and indexes(self.cell_positions, 2**31, axes=2)
            and same(self.query_positions.shape, sees.last.shape)
            and same(self.cell_positions.shape, (sequences, pages * PAGE_CELLS))
        )


@dataclass(frozen=True)
class Attention(Op):
    """The sources are the queries, keys, values, tables, table and last, and then any `first`, sinks and bias."""

    scale: float
    soft_cap: float = 0.0
    has_first: bool = False
    has_sinks: bool = False
    has_bias: bool = False

    def bias(self, sources: Sequence[Tensor]) -> PositionBias | None:
        return PositionBias(*sources[6 + self.has_first + self.has_sinks :][:3]) if self.has_bias else None

    def optional(self, sources: Sequence[T]) -> tuple[T | None, T | None]:
        """`first`, and the sinks."""
        return sources[6] if self.has_first else None, sources[6 + self.has_first] if self.has_sinks else None


def attention(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    sees: Visibility,
    scale: float,
    *,
    soft_cap: float = 0.0,
    sinks: Tensor | None = None,
    bias: PositionBias | None = None,
) -> Tensor:
    """Softmax attention of `queries` (tokens, heads, width) over paged caches: (tokens, heads * value width).

    Each key and value head serves a group of neighbouring query heads. With a `soft_cap` c, a score s, with any bias,
    becomes `c * tanh(s / c)`. A head's sink is one more score, whose value is zero.
    """
    fits = is_kind(queries, F32, 3) and len(keys.shape) == len(values.shape) == 4
    fits = fits and _is_cache(keys, keys.shape[2]) and _is_cache(values, values.shape[3])
    require(fits, "attention", "F32 heads, and stored caches of CELL_TYPES", queries, keys, values)
    tokens, heads, width = queries.shape
    pages, kv_heads = keys.shape[:2]
    fits = keys.shape[2:] == (width, PAGE_CELLS) and values.shape[:3] == (pages, kv_heads, PAGE_CELLS)
    require(fits and heads % kv_heads == 0, "attention", "caches that match the heads", queries, keys, values)
    fits = (
        indexes(sees.tables, pages, axes=2)
        and indexes(sees.table, sees.tables.shape[0])
        and indexes(sees.last, sees.tables.shape[1] * PAGE_CELLS)
        and same(sees.table.shape, (tokens,))
        and same(sees.last.shape, (tokens,))
    )
    require(fits, "attention", "indices limited to the cache", sees.tables, sees.table, sees.last)
    fits = sees.first is None or (
        is_kind(sees.first, I32, 1) and same(sees.first.shape, (tokens,)) and sees.first.limit > 0
    )
    fits = fits and soft_cap >= 0 and (sinks is None or (sinks.type == F32 and sinks.shape == (heads,)))
    require(
        fits, "attention", "a first cell for each token, a sink for each head, and no negative cap", sees.first, sinks
    )
    if bias:
        require(bias.fits(heads, sees), "attention", "a bias that fits its heads, tokens and tables", *bias)
    optional = filter(None, (sees.first, sinks, *(bias or ())))
    sources = (queries, keys, values, sees.tables, sees.table, sees.last, *optional)
    op = Attention(scale, soft_cap, sees.first is not None, sinks is not None, bias is not None)
    return Tensor((tokens, heads * values.shape[3]), F32, op, sources)
