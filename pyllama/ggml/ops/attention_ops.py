"""Attention, dense and sparse, and the stores that fill its paged caches."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

from pyllama.ggml.extent import same
from pyllama.ggml.ops import F16, F32, I32, indexes, is_kind, is_writable, require
from pyllama.ggml.tensor import Alias, Op, Tensor
from pyllama.ggml.types import GgmlType, ceil_div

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

    def require_fit(self, tokens: int, pages: int) -> None:
        fits = (
            indexes(self.tables, pages, axes=2)
            and indexes(self.table, self.tables.shape[0])
            and indexes(self.last, self.tables.shape[1] * PAGE_CELLS)
            and same(self.table.shape, (tokens,))
            and same(self.last.shape, (tokens,))
        )
        require(fits, "attention", "indices limited to the cache", self.tables, self.table, self.last)
        if first := self.first:
            fits = is_kind(first, I32, 1) and same(first.shape, (tokens,)) and first.limit > 0
            require(fits, "attention", "a first cell for each token", first)


def _sinks_fit(sinks: Tensor | None, heads: int) -> bool:
    return sinks is None or (sinks.type == F32 and sinks.shape == (heads,))


class PositionBias(NamedTuple):
    """ALiBi or a relative bias: a term of each score that follows from d, the cell's position less the query's.

    `weights` of (heads,) are ALiBi's slopes, and give `-slope * abs(d)`. Those of (2 * reach + 1, heads) are T5's
    terms for d from `-reach` to `reach`, and the outermost also serve beyond. Those of (tokens, heads, extent) are each
    query's own terms for d from 0 down to `1 - extent`, and other cells get none.
    """

    weights: Tensor
    query_positions: Tensor  # (tokens,)
    cell_positions: Tensor  # (sequences, cells), for the cells of each of the tables

    @property
    def reach(self) -> int | None:
        return self.weights.shape[0] // 2 if len(self.weights.shape) == 2 else None

    @property
    def extent(self) -> int | None:
        return self.weights.shape[2] if len(self.weights.shape) == 3 else None

    def fits(self, heads: int, sees: Visibility) -> bool:
        shape, (sequences, pages) = self.weights.shape, sees.tables.shape
        is_by_query = same(shape[:-1], (*sees.last.shape, heads))
        return (
            self.weights.type == F32
            and (is_by_query or shape == (heads,) or (shape[1:] == (heads,) and shape[0] % 2 == 1))
            and indexes(self.query_positions, 2**31)
            and indexes(self.cell_positions, 2**31, axes=2)
            and same(self.query_positions.shape, sees.last.shape)
            and same(self.cell_positions.shape, (sequences, pages * PAGE_CELLS))
        )


class _Attends(Op):
    """The sources are the queries, keys, values, tables, table and last, and then any `first` and sinks."""

    has_first: bool
    has_sinks: bool

    def optional(self, sources: Sequence[T]) -> tuple[T | None, T | None]:
        """`first`, and the sinks."""
        return sources[6] if self.has_first else None, sources[6 + self.has_first] if self.has_sinks else None


@dataclass(frozen=True)
class Attention(_Attends):
    """Any bias follows the other sources."""

    scale: float
    soft_cap: float = 0.0
    has_first: bool = False
    has_sinks: bool = False
    has_bias: bool = False

    def bias(self, sources: Sequence[Tensor]) -> PositionBias | None:
        return PositionBias(*sources[6 + self.has_first + self.has_sinks :][:3]) if self.has_bias else None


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
    becomes `c * tanh(s / c)`. A sink is one more score, whose value is zero: `sinks` is (heads,) or (tokens, heads).
    """
    fits = is_kind(queries, F32, 3) and len(keys.shape) == len(values.shape) == 4
    fits = fits and _is_cache(keys, keys.shape[2]) and _is_cache(values, values.shape[3])
    require(fits, "attention", "F32 heads, and stored caches of CELL_TYPES", queries, keys, values)
    tokens, heads, width = queries.shape
    pages, kv_heads = keys.shape[:2]
    fits = keys.shape[2:] == (width, PAGE_CELLS) and values.shape[:3] == (pages, kv_heads, PAGE_CELLS)
    require(fits and heads % kv_heads == 0, "attention", "caches that match the heads", queries, keys, values)
    sees.require_fit(tokens, pages)
    is_by_query = sinks is not None and sinks.type == F32 and same(sinks.shape, (tokens, heads))
    fits = soft_cap >= 0 and (is_by_query or _sinks_fit(sinks, heads))
    require(fits, "attention", "a sink for each head, and no negative cap", sinks)
    if bias:
        require(bias.fits(heads, sees), "attention", "a bias that fits its heads, tokens and tables", *bias)
    optional = filter(None, (sees.first, sinks, *(bias or ())))
    sources = (queries, keys, values, sees.tables, sees.table, sees.last, *optional)
    op = Attention(scale, soft_cap, sees.first is not None, sinks is not None, bias is not None)
    return Tensor((tokens, heads * values.shape[3]), F32, op, sources)


def entry_stride(ratio: int) -> int:
    """The cells for each row of a cache of `Entries`."""
    return math.gcd(ratio, PAGE_CELLS)


class Entries(NamedTuple):
    """A cache with one entry for each `ratio` cells of a sequence: an indexer's keys, or compressed keys and values.

    `cache` is laid out as values of one head. An entry belongs to the last of its cells, and is seen with it.
    Its row is that cell's id divided by `entry_stride`.
    """

    cache: Tensor
    tables: Tensor  # (sequences, pages), of the cells
    ratio: int

    def require_fit(self, width: int, sees: Visibility) -> None:
        cache = self.cache
        fits = self.ratio > 0 and cache.shape[1:] == (1, PAGE_CELLS, width) and _is_cache(cache, width)
        fits = fits and indexes(self.tables, cache.shape[0] * entry_stride(self.ratio), axes=2)
        fits = fits and same(self.tables.shape, sees.tables.shape)
        require(fits, "sparse attention", "entries that match the queries and the tables", cache, self.tables)


class Selection(NamedTuple):
    """The blocks that an indexer chose for each query. A block is `block` entries, of `ratio` cells each.

    A row lists them in ascending order. If the query sees fewer blocks than it has places, zeros follow.
    """

    blocks: Tensor  # (tokens, 1 or KV heads, top k)
    ratio: int
    block: int

    def fits(self, tokens: int, groups: int, last: Tensor) -> bool:
        """Only `select_blocks` keeps to the blocks that a query sees."""
        op, shape = self.blocks.op, self.blocks.shape
        is_chosen = isinstance(op, TopBlocks) and (op.ratio, op.block) == self[1:] and self.blocks.sources[1] is last
        return is_chosen and same(shape[:1], (tokens,)) and shape[1] in (1, groups)


@dataclass(frozen=True)
class IndexScores(Op):
    """Each block's score, as an integer in the order of the floats: (tokens, groups, blocks).

    Only the blocks that a query sees are written, and none if those are no more than `top_k`.
    The sources are the queries, keys, tables, table and last, and then any weights and the blocks of `within`.
    """

    ratio: int
    block: int
    top_k: int
    has_weights: bool
    within_block: int  # 0 without `within`

    def optional(self, sources: Sequence[T]) -> tuple[T | None, T | None]:
        """The weights, and the blocks of `within`."""
        return sources[5] if self.has_weights else None, sources[-1] if self.within_block else None


@dataclass(frozen=True)
class TopBlocks(Op):
    """The sources are `IndexScores`, and each query's last cell."""

    ratio: int
    block: int
    local: int


LOWEST_SCORE, HIGHEST_SCORE = -(2**31) + 1, 2**31 - 1  # of `IndexScores`


def select_blocks(
    queries: Tensor,
    weights: Tensor | None,
    keys: Entries,
    sees: Visibility,
    top_k: int,
    *,
    block: int = 1,
    local: int = 0,
    within: Selection | None = None,
) -> Selection:
    """An indexer: the `top_k` best blocks of entries for each of `queries` (tokens, heads, width).

    With `weights` (tokens, heads), an entry scores `sum(weights * relu(queries @ key))`. Without, each head chooses
    alone, by `query @ key`. A block scores as its best entry, but the last `local` blocks come first, and entries
    outside the blocks of `within` come last. Of equal blocks, the earliest wins.
    """
    require(is_kind(queries, F32, 3), "an indexer", "F32 heads", queries)
    tokens, heads, width = queries.shape
    keys.require_fit(width, sees)
    sees.require_fit(tokens, sees.tables.limit)
    fits = keys.cache.type.block_size == 1 and sees.first is None and min(top_k, block) > 0 and local >= 0
    require(fits, "an indexer", "keys that are not quantized, no window, and positive counts", keys.cache, sees.first)
    fits = weights is None or (weights.type == F32 and same(weights.shape, (tokens, heads)))
    require(fits, "an indexer", "a weight for each head of each token", weights)
    if within:
        fits = within.fits(tokens, 1, sees.last) and within.ratio == keys.ratio
        require(fits, "an indexer", "candidates that were chosen for the same queries and entries", within.blocks)
    n_blocks = sees.tables.shape[1] * ceil_div(PAGE_CELLS, keys.ratio * block)
    top_k, groups = min(top_k, int(n_blocks)), 1 if weights else heads
    op = IndexScores(keys.ratio, block, top_k, weights is not None, within.block if within else 0)
    optional = filter(None, (weights, within.blocks if within else None))
    scores = Tensor((tokens, groups, n_blocks), I32, op, (queries, *keys[:2], sees.table, sees.last, *optional))
    top = TopBlocks(keys.ratio, block, min(local, top_k))
    return Selection(Tensor((tokens, groups, top_k), I32, top, (scores, sees.last), limit=n_blocks), keys.ratio, block)


@dataclass(frozen=True)
class SparseAttention(_Attends):
    """Any blocks follow the other sources, and then any entries and their tables."""

    scale: float
    has_first: bool
    has_sinks: bool
    has_entries: bool
    ratio: int  # of the entries and the selection
    block: int  # 0 without a selection
    tail: bool

    def blocks(self, sources: Sequence[T]) -> T | None:
        return sources[6 + self.has_first + self.has_sinks] if self.block else None

    def entries(self, sources: Sequence[Tensor]) -> Entries | None:
        return Entries(sources[-2], sources[-1], self.ratio) if self.has_entries else None


def sparse_attention(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    sees: Visibility,
    scale: float,
    chosen: Selection | None,
    *,
    tail: bool = False,
    entries: Entries | None = None,
    sinks: Tensor | None = None,
) -> Tensor:
    """As `attention`, over the cells of the chosen blocks. Keys are laid out as values, and may be the same cache.

    `tail` adds the cells after the last whole entry. A query that sees nothing gives zeros.
    With `entries`, each both a key and a value, a query sees all its cells and the chosen entries, by default all.
    """
    fits = is_kind(queries, F32, 3) and len(keys.shape) == len(values.shape) == 4
    fits = fits and _is_cache(keys, keys.shape[3]) and _is_cache(values, values.shape[3])
    require(fits, "sparse attention", "F32 heads, and stored caches of CELL_TYPES", queries, keys, values)
    (tokens, heads, width), (pages, kv_heads) = queries.shape, keys.shape[:2]
    fits = keys.shape[2:] == (PAGE_CELLS, width) and values.shape[:3] == keys.shape[:3] and heads % kv_heads == 0
    fits = fits and _sinks_fit(sinks, heads)
    require(fits, "sparse attention", "caches and sinks that match the heads", queries, keys, values, sinks)
    sees.require_fit(tokens, pages)
    if entries:
        entries.require_fit(width, sees)
        fits = values is keys and kv_heads == 1 and entries.cache.type == keys.type
        require(fits, "sparse attention", "entries like its one head of shared keys and values", entries.cache, keys)
    if chosen:
        fits = chosen.fits(tokens, kv_heads, sees.last)
        fits = fits and (entries.ratio == chosen.ratio if entries else sees.first is None)
        require(fits, "sparse attention", "blocks that were chosen for the same queries and cells", chosen.blocks)
    ratio, block = chosen[1:] if chosen else (entries.ratio if entries else 1, 0)
    op = SparseAttention(scale, sees.first is not None, sinks is not None, entries is not None, ratio, block, tail)
    optional = filter(None, (sees.first, sinks, chosen.blocks if chosen else None, *(entries[:2] if entries else ())))
    sources = (queries, keys, values, sees.tables, sees.table, sees.last, *optional)
    return Tensor((tokens, heads * values.shape[3]), F32, op, sources)
