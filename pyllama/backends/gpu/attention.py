"""Attention: the two nodes that it becomes, and the choice of kernel."""

from dataclasses import dataclass

from pyllama.backends.gpu.heads import mixed_for
from pyllama.backends.gpu.kernels import attention, attention_tiles, flash_attention, sparse_attention
from pyllama.backends.gpu.kernels.attention_tiles import SLAB, AttentionTile
from pyllama.backends.gpu.kernels.flash_attention import FlashTile
from pyllama.backends.gpu.language.features import MIN_THREADS, Element
from pyllama.backends.gpu.language.kernel import Step
from pyllama.backends.gpu.language.matrices import LINES
from pyllama.backends.gpu.tuning import Target
from pyllama.ggml.extent import EXACT_ROWS, batch_size
from pyllama.ggml.ops.attention_ops import Attention, Entries, SparseAttention, entry_stride
from pyllama.ggml.tensor import Op, Tensor
from pyllama.ggml.types import GgmlType, Shape, ceil_div, round_up

_TILE_ROWS = 32
_FLASH_SHAPES = ((8, 1, 2), (4, 1, 1), (2, 2, 1), (1, 4, 1))  # warps by rows and by cells, and stages
_USUAL_PAGES = 64  # a group that walks so many does about a matmul's work for each result
_MAX_SUMS = 64  # of values, that a thread keeps in registers


@dataclass(frozen=True)
class AttendPages(Op):
    """Gives its shape for each split: see kernels/attention.py. The sources are those of `whole`."""

    whole: Attention | SparseAttention


@dataclass(frozen=True)
class MergePartials(Op):
    """The sources are the partials, the page tables, whose shape alone is read, and any sinks."""

    kv_heads: int


def expanded(node: Tensor, op: Attention | SparseAttention) -> Tensor:
    queries, keys, values, tables, *_ = node.sources
    (tokens, heads, _), width = queries.shape, values.shape[3]
    sources = (mixed_for(queries, keys, transposed=isinstance(op, Attention)), *node.sources[1:])
    partials = Tensor((tokens, heads, width + 2), node.type, AttendPages(op), sources)
    sources = (partials, tables, *filter(None, op.optional(sources)[1:]))
    merged = Tensor((tokens, heads, width), node.type, MergePartials(keys.shape[1]), sources)
    return mixed_for(merged, values, transposed=False).reshape(*node.shape)


def _is_by_token(tokens: int, tables: Shape) -> bool:
    """Whether a group keeps to one token: so that its bits depend on no other, or since each may have its own cells."""
    return batch_size(tokens) <= max(EXACT_ROWS, tables[0])


def _splits(partials: Shape, kv_heads: int, tables: Shape, target: Target) -> int:
    """In a short pass they follow from the model and the device alone; fewer pages only leave some out."""
    (tokens, heads, _), tuning = partials, target.tuning
    groups = ceil_div(heads // kv_heads, attention.MAX_ROWS)
    if batch_size(tokens) > EXACT_ROWS:
        groups = groups * tokens if _is_by_token(tokens, tables) else ceil_div(tokens * heads // kv_heads, _TILE_ROWS)
    return min(ceil_div(tuning.groups_per_unit * target.units, groups * kv_heads), tables[1], tuning.max_splits)


def partials_nbytes(node: Tensor, target: Target) -> int:
    return node.nbytes * _splits(node.shape, node.sources[1].shape[1], node.sources[3].shape, target)


def _takes_tensor_cores(keys: Tensor, values: Tensor, target: Target) -> bool:
    is_half = keys.type == values.type == GgmlType.F16
    return is_half and values.shape[3] % 8 == 0 and "f16" in target.features.matrix_elements


def _flash_tile(keys: Tensor, values: Tensor, rows: int, by_token: bool, target: Target) -> FlashTile | None:
    """The best that fits, for so many rows of a key head. Very wide heads have none."""
    features, key_width, width = target.features, keys.shape[2], values.shape[3]
    if not _takes_tensor_cores(keys, values, target) or width > flash_attention.MAX_VALUE_WIDTH:
        return None
    for tile in (FlashTile(*shape, by_token) for shape in (_FLASH_SHAPES[-1:] if by_token else _FLASH_SHAPES)):
        is_filled = tile.rows == LINES or tile.rows <= min(target.tuning.attention_rows or rows, rows)
        fits = tile.threads <= features.threads and tile.shared_bytes(key_width, width) <= features.shared_bytes
        if is_filled and fits:
            return tile
    return None


def _tile(keys: Tensor, values: Tensor, target: Target) -> AttentionTile | None:
    """The largest that fits. Very wide heads have none."""
    features, key_width, width = target.features, keys.shape[2], values.shape[3]
    is_half = _takes_tensor_cores(keys, values, target)
    element: Element = "f16" if is_half else "f32"
    for rows in (_TILE_ROWS, _TILE_ROWS // 2) if features.threads >= attention_tiles.THREADS else ():
        for lines in (64, 32, 16) if is_half else (32, 16, 8):
            tile = AttentionTile(element, rows, lines)
            fits = rows * round_up(width, SLAB) <= _MAX_SUMS * attention_tiles.THREADS
            if (
                fits
                and rows <= (target.tuning.attention_rows or rows)
                and tile.shared_bytes(key_width) <= features.shared_bytes
            ):
                return tile
    return None


def _rows_together(sharing: int, key_width: int, width: int, threads: int, target: Target, more: int = 0) -> int:
    """The most of one token's heads that fit in a group of `attend_rows`, beside `more` bytes of shared memory."""
    rows = min(sharing, target.tuning.attention_rows or sharing, attention.MAX_ROWS)
    while rows > 1 and (
        attention.rows_shared_bytes(rows, key_width, threads) + more > target.features.shared_bytes
        or 2 * rows * width > _MAX_SUMS * threads
    ):
        rows //= 2
    return rows


def paged_entries(entries: Entries) -> dict[str, object]:
    cache = {"data": entries.cache, "type": entries.cache.type, "width": entries.cache.shape[3]}
    return {"cache": cache, "tables": entries.tables, "stride": entry_stride(entries.ratio)}


def listed_of(blocks: Tensor | None, block: int) -> dict[str, object] | None:
    return {"blocks": blocks, "groups": blocks.shape[1], "k": blocks.shape[2], "block": block} if blocks else None


def attend_pages(node: Tensor, op: AttendPages, target: Target) -> Step:
    queries, keys, values, tables, table, last, *_ = node.sources
    (tokens, heads, key_width), kv_heads, whole = queries.shape, keys.shape[1], op.whole
    splits, bias = _splits(node.shape, kv_heads, tables.shape, target), None
    if isinstance(whole, Attention) and (own := whole.bias(node.sources)):
        bias = {
            "terms": own.weights,
            "query_positions": own.query_positions,
            "cell_positions": own.cell_positions,
            "reach": own.reach,
            "extent": own.extent,
        }
    of = {
        "queries": queries,
        "keys": {"data": keys, "type": keys.type, "width": key_width},
        "values": {"data": values, "type": values.type, "width": values.shape[3]},
        "tables": tables,
        "table": table,
        "last": last,
        "first": whole.optional(node.sources)[0],
        "bias": bias,
        "partials": node,
        "tokens": tokens,
        "heads": heads,
        "kv_heads": kv_heads,
        "table_pages": tables.shape[1],
        "splits": splits,
        "scale": whole.scale,
        "soft_cap": whole.soft_cap or None if isinstance(whole, Attention) else None,
    }
    sharing, by_token = heads // kv_heads, _is_by_token(tokens, tables.shape)
    threads = max(target.features.threads // 2, MIN_THREADS)
    if isinstance(whole, SparseAttention):
        rows = _rows_together(sharing, key_width, values.shape[3], threads, target, sparse_attention.ROW_LIST_BYTES)
        entries, listed = whole.entries(node.sources), listed_of(whole.blocks(node.sources), whole.block)
        step = sparse_attention.attend_selected.in_groups(
            tokens * kv_heads * ceil_div(sharing, rows) * splits,
            threads,
            of=of,
            listed=listed,
            entries=paged_entries(entries) if entries else None,
            ratio=whole.ratio,
            tail=int(whole.tail),
            rows=rows,
        )
    elif flash := _flash_tile(keys, values, tokens * sharing, by_token, target):
        tiles = tokens * ceil_div(sharing, flash.rows) if by_token else ceil_div(tokens * sharing, flash.rows)
        step = flash_attention.attend_flash.in_groups(tiles * kv_heads * splits, flash.threads, of=of, tile=flash)
    elif not by_token and (tile := _tile(keys, values, target)):
        groups = ceil_div(tokens * sharing, tile.rows) * kv_heads * splits
        step = attention_tiles.attend_tiles.in_groups(groups, attention_tiles.THREADS, of=of, tile=tile)
    else:
        rows = _rows_together(sharing, key_width, values.shape[3], threads, target)
        groups = tokens * kv_heads * ceil_div(sharing, rows) * splits
        step = attention.attend_rows.in_groups(groups, threads, of=of, rows=rows)
    return step._replace(effort=ceil_div(tables.shape[1], splits * _USUAL_PAGES))


def merge_partials(node: Tensor, op: MergePartials, target: Target) -> Step:
    partials, tables, sinks, *_ = *node.sources, None
    splits, width = _splits(partials.shape, op.kv_heads, tables.shape, target), node.shape[2]
    n_sinks = sinks.size if sinks else 1
    return attention.merge_partials.for_each(
        node.size, MIN_THREADS, partials=partials, sinks=sinks, out=node, n_sinks=n_sinks, width=width, splits=splits
    )
