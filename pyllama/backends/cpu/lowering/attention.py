"""Steps for RoPE, the KV cache, and dense and sparse attention."""

from pyllama.backends.cpu import specs
from pyllama.backends.cpu.fusion import AttendChunks, MergeChunks, partials_nbytes
from pyllama.backends.cpu.plan import KernelCall, Lowering, Rules
from pyllama.errors import UnsupportedError
from pyllama.ggml import ops
from pyllama.ggml.ops.attention_ops import PAGE_CELLS, Attention, IndexScores, SparseAttention, StoreCells, TopBlocks
from pyllama.ggml.tensor import Tensor
from pyllama.ggml.types import ceil_div, round_up

_QUERY_ROWS = 48  # that walk the cache together
_GATHERING_ROWS = 128  # that share what sparse attention gathers
_WIDEST_HEAD = 1280  # kernels are unrolled along a head, so a far wider one would compile for minutes


def _head(width: int) -> int:
    if width > _WIDEST_HEAD:
        raise UnsupportedError(f"an attention head has a width of {width}, but the limit is {_WIDEST_HEAD}")
    return width


def _rope_table(to: Lowering, node: Tensor, op: ops.RopeTable) -> KernelCall:
    positions, frequencies = node.sources
    places = {"positions": positions, "frequencies": frequencies, "out": node}
    return to.over_rows("rope.rope_table", None, node, pairs=node.shape[2], **vars(op), **places)


def _rope(to: Lowering, node: Tensor, op: ops.Rope) -> KernelCall:
    x, table = node.sources
    spec = specs.RopeSpec(table.shape[2], _head(x.shape[2]), op.interleaved, op.trailing)
    return to.over_rows("rope.rope", spec, x, x=x, table=table, heads=x.shape[1], out=node)


def _store_cells(to: Lowering, node: Tensor, op: StoreCells) -> KernelCall:
    cache, x, cell_ids = node.sources
    spec = specs.CellSpec(_head(x.shape[2]), op.transposed, cache.type)
    return to.over_rows("cells.store_cells", spec, x, cache=cache, x=x, cell_ids=cell_ids, heads=x.shape[1])


def _attention(to: Lowering, node: Tensor, op: Attention) -> KernelCall:
    queries, keys, values, tables, table, last = node.sources[:6]
    (tokens, heads, width), kv_heads = queries.shape, keys.shape[1]
    group, spec = heads // kv_heads, specs.AttentionSpec(_head(width), _head(values.shape[3]), keys.type, values.type)
    per_task = min(to.share(tokens * kv_heads), tokens, max(1, _QUERY_ROWS // group))
    is_split = isinstance(op, AttendChunks | MergeChunks) and partials_nbytes(node, to.threads) > 0
    partials = None if not is_split else node if isinstance(op, AttendChunks) else node.sources[-1]
    shares = ceil_div(specs.TASKS_PER_THREAD * to.threads, tokens * kv_heads) if partials is node else 1
    per_task = 1 if partials else per_task
    (first, sinks), bias = op.optional(node.sources), op.bias(node.sources)
    weights, query_positions, cell_positions = bias or (None, None, None)
    return to.call(
        "attention.attention",
        spec,
        0 if isinstance(op, AttendChunks) and not is_split else ceil_div(tokens, per_task) * kv_heads * shares,
        spec.tile_bytes + per_task * group * spec.row_bytes,
        queries=queries,
        keys=keys,
        values=values,
        tables=tables,
        table_pages=tables.shape[1],
        table=table,
        last=last,
        tokens=tokens,
        per_task=per_task,
        kv_heads=kv_heads,
        group=group,
        first=first,
        sinks=sinks,
        n_sinks=sinks.size if sinks else 1,
        scale=op.scale,
        soft_cap=op.soft_cap,
        weights=weights,
        query_positions=query_positions,
        cell_positions=cell_positions,
        reach=-1 if bias is None or bias.reach is None else bias.reach,
        extent=(bias.extent or 0) if bias else 0,
        shares=shares,
        partials=partials,
        out=None if partials is node else node,
    )


def _gathering(*caches: Tensor) -> specs.AttentionSpec:
    gathered = tuple(specs.CellSpec(_head(cache.shape[3]), False, cache.type) for cache in caches)
    return specs.AttentionSpec(gathered[0].width, gathered[-1].width, ops.F32, ops.F32, gathered)


def _index_scores(to: Lowering, node: Tensor, op: IndexScores) -> KernelCall:
    queries, keys, tables, table, last = node.sources[:5]
    (tokens, heads, _), (weights, within), spec = queries.shape, op.optional(node.sources), _gathering(keys)
    per_task = min(tokens, _GATHERING_ROWS // 4)
    runs = ceil_div(tokens, per_task)
    shares = min(ceil_div(specs.TASKS_PER_THREAD * to.threads, runs), ceil_div(tables.shape[1], op.ratio))
    return to.call(
        "indexer.index_scores",
        spec,
        runs * shares if node.shape[2] > op.top_k else 0,
        spec.gather_bytes + 4 * PAGE_CELLS * heads,
        queries=queries,
        keys=keys,
        tables=tables,
        table_pages=tables.shape[1],
        table=table,
        last=last,
        weights=weights,
        within=within,
        within_k=within.shape[2] if within else 0,
        **{name: getattr(op, name) for name in ("within_block", "ratio", "block", "top_k")},
        tokens=tokens,
        heads=heads,
        per_task=per_task,
        shares=shares,
        n_blocks=node.shape[2],
        out=node,
    )


def _top_blocks(to: Lowering, node: Tensor, op: TopBlocks) -> KernelCall:
    scores, last = node.sources
    sizes = {"groups": node.shape[1], "n_blocks": scores.shape[2], "k": node.shape[2], **vars(op)}
    rows = scores.reshape(scores.shape[0] * scores.shape[1], scores.shape[2])
    return to.over_rows("indexer.top_blocks", None, rows, scores=scores, last=last, out=node, **sizes)


def _sparse_attention(to: Lowering, node: Tensor, op: SparseAttention) -> KernelCall:
    queries, keys, values, tables, table, last = node.sources[:6]
    (tokens, heads, _), kv_heads = queries.shape, keys.shape[1]
    (first, sinks), blocks, entries = op.optional(node.sources), op.blocks(node.sources), op.entries(node.sources)
    group, spec = heads // kv_heads, _gathering(*dict.fromkeys((keys, values)))
    # Each part of a group gathers for itself, so a group is divided only to give every thread a task.
    together = round_up(ceil_div(group, ceil_div(to.threads, tokens * kv_heads)), specs.ATTENTION_ROWS)
    together = min(together, group)
    per_task = min(to.share(tokens * kv_heads), tokens, max(1, _GATHERING_ROWS // together))
    return to.call(
        "sparse_attention.sparse_attention",
        spec,
        ceil_div(tokens, per_task) * kv_heads * ceil_div(group, together),
        spec.gather_bytes + spec.tile_bytes + per_task * together * spec.row_bytes,
        queries=queries,
        keys=keys,
        values=values,
        tables=tables,
        table_pages=tables.shape[1],
        table=table,
        last=last,
        first=first,
        sinks=sinks,
        blocks=blocks,
        groups=blocks.shape[1] if blocks else 1,
        k=blocks.shape[2] if blocks else 0,
        entries=entries.cache if entries else None,
        entry_tables=entries.tables if entries else None,
        **{name: getattr(op, name) for name in ("ratio", "block", "tail", "scale")},
        tokens=tokens,
        per_task=per_task,
        kv_heads=kv_heads,
        group=group,
        together=together,
        width=values.shape[3],
        out=node,
    )


RULES: Rules = {
    ops.RopeTable: _rope_table,
    ops.Rope: _rope,
    StoreCells: _store_cells,
    Attention: _attention,
    AttendChunks: _attention,
    MergeChunks: _attention,
    IndexScores: _index_scores,
    TopBlocks: _top_blocks,
    SparseAttention: _sparse_attention,
}
