"""Turns each node into a step: a kernel, its arguments, and its division into tasks."""

from collections.abc import Callable
from typing import Any

from pyllama.backends.cpu import specs
from pyllama.backends.cpu.fusion import AttendChunks, MergeChunks, partials_nbytes
from pyllama.backends.cpu.panels import PanelBuffer
from pyllama.backends.cpu.plan import MIN_TASK, KernelCall, Lowering
from pyllama.backends.products import Product, Quantize
from pyllama.errors import UnsupportedError
from pyllama.ggml import ops
from pyllama.ggml.ops import expert_ops, scan_ops, stream_ops
from pyllama.ggml.ops.attention_ops import PAGE_CELLS, Attention, IndexScores, SparseAttention, StoreCells, TopBlocks
from pyllama.ggml.ops.candidate_ops import TopCandidates, checked_rows
from pyllama.ggml.ops.pooling_ops import SoftmaxPool
from pyllama.ggml.ops.scan_ops import DeltaRule
from pyllama.ggml.tensor import Add, Mul, Op, Tensor
from pyllama.ggml.types import ceil_div, round_up

_SMALLEST_STREAM = 32 << 10  # bytes of weights; each task starts its streams cold
_STAGING_BYTES = 256 << 10  # unpacked weights should stay in a core's second-level cache
_QUERY_ROWS = 48  # that walk the cache together
_GATHERING_ROWS = 128  # that share what sparse attention gathers
_WIDEST_HEAD = 1280  # kernels are unrolled along a head, so a far wider one would compile for minutes
_LINE_FLOATS = specs.CACHE_LINE // 4  # two threads should not both write one line
_CONV_CHANNELS = range(256, 1025, 16)  # of a task: whole cache lines, worth handing out, and within the nearest cache


def _weights(matrix: Tensor) -> specs.Weights:
    return specs.Weights(matrix.type, isinstance(matrix.base.buffer, PanelBuffer))


def _as_rows(tensor: Tensor) -> Tensor:
    return tensor.reshape(-1, tensor.shape[-1])


def _head(width: int) -> int:
    if width > _WIDEST_HEAD:
        raise UnsupportedError(f"an attention head has a width of {width}, but the limit is {_WIDEST_HEAD}")
    return width


def _product(to: Lowering, node: Tensor, op: Product) -> KernelCall:
    x, matrix, *rest = node.sources
    experts = rest.pop(0) if op.by_expert else None
    (rows, columns), tokens, lanes = matrix.shape[-2:], node.shape[0], to.kernels.isa.lanes
    weights, row_bytes = _weights(matrix), matrix.type.nbytes(columns)
    # A tile takes a panel from each of two streams: the gate's matrices, or else the halves of one.
    pairs = ceil_div(rows, lanes if op.gate else 2 * lanes)
    second_row = 0 if op.gate else pairs * lanes
    second = rest[0] if op.gate else to.address(matrix) + second_row * row_bytes
    staged_pair = 2 * lanes * weights.staged_row_bytes(columns)
    together = max(1, _STAGING_BYTES // staged_pair)
    worthwhile = min(ceil_div(_SMALLEST_STREAM, lanes * row_bytes), ceil_div(pairs, to.threads))
    is_direct = tokens <= weights.max_direct_tokens
    share = min(pairs, to.share(pairs * min(tokens, matrix.shape[0]))) if experts else to.share(pairs)
    per_task = max(share, worthwhile) if is_direct else min(together, share)
    return to.call(
        "matmul.matmul",
        weights,
        ceil_div(pairs, per_task) * (tokens if experts else 1),
        specs.RESULT_BYTES + 2 * lanes * row_bytes + 64 + together * staged_pair,
        first=matrix,
        second=second,
        second_row=second_row,
        rows=rows,
        columns=columns,
        pairs=pairs,
        per_task=per_task,
        x=x,
        x_stride=x.nbytes // tokens,
        tokens=tokens,
        out=node,
        gate=ops.GATES.index(op.gate),
        bias=rest[0] if op.bias else None,
        residual=rest[-1] if op.residual else None,
        experts=experts,
    )


def _norm_or_quantize(to: Lowering, node: Tensor, op: ops.Norm | Quantize[specs.ActivationFormat]) -> KernelCall:
    norm, form = (op, None) if isinstance(op, ops.Norm) else (op.norm, op.form)
    x = _as_rows(node.sources[0])
    weight, bias = (*node.sources[1:], None, None)[:2]
    return to.over_rows(
        "rowwise.transform_rows",
        specs.RowwiseSpec(norm is not None, norm is not None and norm.centered, form),
        x,
        4 * x.shape[1],
        x=x,
        width=x.shape[1],
        out=node,
        out_stride=node.nbytes // x.shape[0],
        weight=weight,
        bias=bias,
        epsilon=norm.epsilon if norm else 0.0,
    )


def _elementwise(to: Lowering, node: Tensor, op: Add | Mul | ops.Activate | ops.Columns) -> KernelCall:
    x, y = node.sources[0], (*node.sources, None)[1]
    function = op.function if isinstance(op, ops.Activate) else None
    width = node.shape[-1]
    by_row = y is not None and y.shape not in (node.shape, (width,))
    return to.over_rows(
        "elementwise.map_rows",
        specs.ElementwiseSpec(function, "add" if isinstance(op, Add) else "mul" if y else None, by_row),
        _as_rows(node),
        x=to.address(x) + (4 * op.start if isinstance(op, ops.Columns) else 0),
        x_stride=4 * x.shape[-1],
        y=y,
        y_stride=4 if by_row else 4 * width if y and y.shape == node.shape else 0,
        width=width,
        out=node,
    )


def _affine(to: Lowering, node: Tensor, op: ops.Affine) -> KernelCall:
    [x] = node.sources
    return to.over_rows("elementwise.affine", None, _as_rows(node), x=x, width=node.shape[-1], out=node, **vars(op))


def _concat(to: Lowering, node: Tensor, op: ops.Concat) -> KernelCall:
    x, y = node.sources
    sizes = {"x_bytes": 4 * x.shape[-1], "y_bytes": 4 * y.shape[-1]}
    return to.over_rows("elementwise.concat", None, _as_rows(node), x=x, y=y, out=node, **sizes)


def _get_rows(to: Lowering, node: Tensor, op: ops.GetRows) -> KernelCall:
    table, indices = node.sources
    return to.over_rows(
        "gather.get_rows", _weights(table), node, table=table, indices=indices, width=node.shape[1], out=node
    )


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


def _add_column_squares(to: Lowering, node: Tensor, op: ops.AddColumnSquares) -> KernelCall:
    sums, x, which = *node.sources[:2], (*node.sources, None)[2]
    rows, width = x.shape
    per_task = round_up(max(to.share(width), ceil_div(MIN_TASK, rows)), _LINE_FLOATS)
    sizes = {"rows": rows, "width": width, "per_task": per_task}
    return to.call("squares.add_column_squares", None, ceil_div(width, per_task), sums=sums, which=which, x=x, **sizes)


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


def _top_candidates(to: Lowering, node: Tensor, op: TopCandidates) -> KernelCall:
    (x, store), k = checked_rows(node).sources, node.shape[2]
    return to.over_rows(
        "candidates.top_candidates", None, node, 4 * (k + 1), width=x.shape[1], k=k, x=x, kept=store, out=node
    )


def _softmax(to: Lowering, node: Tensor, op: expert_ops.Softmax) -> KernelCall:
    return to.over_rows("routing.softmax", None, node, x=node.sources[0], width=node.shape[1], out=node)


def _sparse_mixer(to: Lowering, node: Tensor, op: expert_ops.SparseMixer) -> KernelCall:
    [x] = node.sources
    return to.over_rows("routing.sparse_mixer", None, node, x=x, width=node.shape[1], margin=op.margin, out=node)


def _top_k(to: Lowering, node: Tensor, op: expert_ops.ArgTopK) -> KernelCall:
    [x], (groups, kept, best) = node.sources, op.groups
    sizes = {"width": x.shape[1], "k": node.shape[1], "groups": groups, "kept": kept, "best": best}
    return to.over_rows("routing.top_k", None, x, 4 * (x.shape[1] + groups), x=x, out=node, **sizes)


def _to_indices(to: Lowering, node: Tensor, op: expert_ops.ToIndices) -> KernelCall:
    sizes = {"width": node.shape[1], "limit": node.limit}
    return to.over_rows("elementwise.to_indices", None, node, x=node.sources[0], out=node, **sizes)


def _sort_choices(to: Lowering, node: Tensor, op: expert_ops.SortChoices) -> KernelCall:
    [chosen] = node.sources
    sizes = {"count": chosen.size, "k": chosen.shape[1], "limit": chosen.limit}
    results = dict.fromkeys(expert_ops.SortedChoices._fields) | {op.part: node}
    return to.call("routing.sort_choices", None, 1, 4 * (chosen.limit + 1), chosen=chosen, **sizes, **results)


def _mix_experts(to: Lowering, node: Tensor, op: expert_ops.MixExperts) -> KernelCall:
    _, _, scores, chosen = node.sources
    places = dict(zip(("y", "places", "scores", "chosen", "out"), (*node.sources, node), strict=True))
    sizes = {"width": node.shape[1], "experts": scores.shape[1], "k": chosen.shape[1]}
    return to.over_rows(
        "routing.mix_experts", None, node, normalize=int(op.normalize), scale=op.scale, **places, **sizes
    )


def _mix_streams(to: Lowering, node: Tensor, op: stream_ops.MixStreams) -> KernelCall:
    x, (matrix, update, gains) = node.sources[0], op.optional(node)
    return to.over_rows(
        "streams.mix_streams",
        specs.MixSpec(op.has_matrix, op.has_update),
        x,
        x=x,
        streams=x.shape[1],
        results=op.results(node),
        width=x.shape[2],
        matrix=matrix,
        matrix_stride=4 * stream_ops.token_pitch(matrix),
        update=update,
        gains=gains,
        gains_stride=4 * stream_ops.token_pitch(gains),
        out=node,
    )


def _stream_weights(to: Lowering, node: Tensor, op: stream_ops.StreamGates | stream_ops.Sinkhorn) -> KernelCall:
    (x, scales, bases), start = map(to.address, node.sources), 4 * op.part * op.streams
    own: dict[str, Any] = {"x": x + start, "scale": scales + 4 * op.part, "bases": bases + start, "out": node}
    own |= {"x_stride": 4 * node.sources[0].shape[1], "out_stride": 4 * node.shape[1]}
    if isinstance(op, stream_ops.StreamGates):
        return to.over_rows("streams.gates", op.streams, node, factor=op.factor, shift=op.shift, **own)
    own |= {"iterations": op.iterations, "epsilon": op.epsilon, "limit": op.limit}
    return to.over_rows("streams.sinkhorn", specs.SinkhornSpec(op.streams, op.transposed), node, **own)


def _scan_arguments(node: Tensor) -> dict[str, int | Tensor]:
    """Those that every scan's kernel takes. Its task has some channels or heads of every token, in order."""
    states, source, target = node.sources[-3:]
    return {"states": states, "source": source, "target": target, "tokens": node.shape[0], "out": node}


def _causal_conv(to: Lowering, node: Tensor, op: scan_ops.CausalConv) -> KernelCall:
    x, weight, *bias = node.sources[:-3]
    channels, width = weight.shape
    per_task = round_up(to.share(channels), _CONV_CHANNELS.step)
    per_task = min(max(per_task, _CONV_CHANNELS[0]), _CONV_CHANNELS[-1])
    return to.call(
        "convolution.causal_conv",
        specs.ConvolutionSpec(width, bool(bias), op.then, op.dilation),
        ceil_div(channels, per_task),
        4 * width * per_task,
        x=x,
        weight=weight,
        bias=bias[0] if bias else None,
        channels=channels,
        per_task=per_task,
        **_scan_arguments(node),
    )


def _softmax_pool(to: Lowering, node: Tensor, op: SoftmaxPool) -> KernelCall:
    (values, scores, cells, bias, *_), channels = (*node.sources[:-3], None), node.shape[1]
    per_task = round_up(to.share(channels), 4 * _LINE_FLOATS)
    return to.call(
        "pooling.softmax_pool",
        specs.PoolSpec(op.overlaps, bias is not None),
        ceil_div(channels, per_task),
        values=values,
        scores=scores,
        cells=cells,
        bias=bias,
        ratio=op.ratio,
        channels=channels,
        per_task=per_task,
        **_scan_arguments(node),
    )


def _ssm_scan(to: Lowering, node: Tensor, op: scan_ops.SsmScan) -> KernelCall:
    _, steps, _, b, _, _, states = node.sources[:-2]
    (strips, size, strip), heads = states.shape[1:], steps.shape[1]
    spec, per_task = specs.SsmSpec(strip, size if heads == node.shape[1] else 0), to.share(strips)
    return to.call(
        "ssm_scan.ssm_scan",
        spec,
        ceil_div(strips, per_task),
        4 * spec.own_rates * strip,
        strips=strips,
        per_task=per_task,
        heads=heads,
        groups=b.shape[1],
        size=size,
        **dict(zip(("x", "steps", "rates", "b", "c", "skip"), node.sources, strict=False)),
        **_scan_arguments(node),
    )


def _wkv_scan(to: Lowering, node: Tensor, op: scan_ops.WkvScan) -> KernelCall:
    sources, (heads, width) = node.sources[:-3], node.shape[1:]
    places = dict(zip(("r", "k", "v", "decay", "a", "b"), (*sources, None, None), strict=False))
    return to.call(
        "wkv.wkv_scan",
        specs.WkvSpec(width, erases=len(sources) == 6),
        ceil_div(heads, to.share(heads)),
        heads=heads,
        per_task=to.share(heads),
        **places,
        **_scan_arguments(node),
    )


def _delta_rule(to: Lowering, node: Tensor, op: DeltaRule) -> KernelCall:
    (q, k, v, log_decays, rates), spec = node.sources[:-3], specs.DeltaSpec(op.state_shape[-1], op.by_channel)
    key_start, value_start = op.starts(q)
    return to.call(
        "delta_rule.delta_rule",
        spec,
        op.value_heads,
        4 * specs.DELTA_BLOCK * (specs.DELTA_NUMBERS + spec.vectors * op.key_width),
        **{size: getattr(op, size) for size in ("key_heads", "value_heads", "key_width", "value_width", "run")},
        queries=q,
        keys=to.address(k) + 4 * key_start,
        values=to.address(v) + 4 * value_start,
        key_stride=4 * k.shape[1],
        value_stride=4 * v.shape[1],
        log_decays=log_decays,
        rates=rates,
        **_scan_arguments(node),
    )


def _ngram_hash(to: Lowering, node: Tensor, op: scan_ops.NgramHash) -> KernelCall:
    spec = specs.NgramSpec(**vars(op))
    return to.call("ngram_hash.ngram_hash", spec, 1, ids=node.sources[0], **_scan_arguments(node))


_RULES: dict[type[Op], Callable[[Lowering, Tensor, Any], KernelCall]] = {
    Product: _product,
    Quantize: _norm_or_quantize,
    ops.Norm: _norm_or_quantize,
    Add: _elementwise,
    Mul: _elementwise,
    ops.Activate: _elementwise,
    ops.Columns: _elementwise,
    ops.Affine: _affine,
    ops.Concat: _concat,
    ops.GetRows: _get_rows,
    ops.RopeTable: _rope_table,
    ops.Rope: _rope,
    StoreCells: _store_cells,
    ops.AddColumnSquares: _add_column_squares,
    TopCandidates: _top_candidates,
    Attention: _attention,
    AttendChunks: _attention,
    MergeChunks: _attention,
    IndexScores: _index_scores,
    TopBlocks: _top_blocks,
    SparseAttention: _sparse_attention,
    expert_ops.Softmax: _softmax,
    expert_ops.SparseMixer: _sparse_mixer,
    expert_ops.ArgTopK: _top_k,
    expert_ops.ToIndices: _to_indices,
    expert_ops.SortChoices: _sort_choices,
    expert_ops.MixExperts: _mix_experts,
    stream_ops.MixStreams: _mix_streams,
    stream_ops.StreamGates: _stream_weights,
    stream_ops.Sinkhorn: _stream_weights,
    scan_ops.CausalConv: _causal_conv,
    SoftmaxPool: _softmax_pool,
    scan_ops.SsmScan: _ssm_scan,
    scan_ops.WkvScan: _wkv_scan,
    DeltaRule: _delta_rule,
    scan_ops.NgramHash: _ngram_hash,
}


def lower(to: Lowering, node: Tensor) -> KernelCall:
    return _RULES[type(node.op)](to, node, node.op)


def can_lower(op: Op) -> bool:
    return type(op) in _RULES or isinstance(op, ops.Matmul)
