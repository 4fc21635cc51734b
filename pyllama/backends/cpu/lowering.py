"""Turns each node into a step: a kernel, its arguments, and its division into tasks."""

from collections.abc import Callable
from typing import Any

from pyllama.backends.cpu import expert_lowering, scan_lowering, specs
from pyllama.backends.cpu.fusion import AttendChunks, MergeChunks, partials_nbytes
from pyllama.backends.cpu.panels import PanelBuffer
from pyllama.backends.cpu.plan import MIN_TASK, KernelCall, Lowering
from pyllama.backends.products import Product, Quantize
from pyllama.errors import UnsupportedError
from pyllama.ggml import ops
from pyllama.ggml.ops.attention_ops import Attention, StoreCells
from pyllama.ggml.ops.candidate_ops import TopCandidates, checked_rows
from pyllama.ggml.tensor import Add, Mul, Op, Tensor
from pyllama.ggml.types import ceil_div, round_up

_SMALLEST_STREAM = 32 << 10  # bytes of weights; each task starts its streams cold
_STAGING_BYTES = 256 << 10  # unpacked weights should stay in a core's second-level cache
_QUERY_ROWS = 48  # that walk the cache together
_WIDEST_HEAD = 1024  # kernels are unrolled along a head, so a far wider one would compile for minutes
_LINE_FLOATS = specs.CACHE_LINE // 4  # two threads should not both write one line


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
    second = to.address(rest[0]) if op.gate else to.address(matrix) + second_row * row_bytes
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
        first=to.address(matrix),
        second=second,
        second_row=second_row,
        rows=rows,
        columns=columns,
        pairs=pairs,
        per_task=per_task,
        x=to.address(x),
        x_stride=x.nbytes // tokens,
        tokens=tokens,
        out=to.address(node),
        gate=ops.GATES.index(op.gate),
        bias=to.address(rest[0] if op.bias else None),
        residual=to.address(rest[-1] if op.residual else None),
        experts=to.address(experts),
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
        x=to.address(x),
        width=x.shape[1],
        out=to.address(node),
        out_stride=node.nbytes // x.shape[0],
        weight=to.address(weight),
        bias=to.address(bias),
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
        y=to.address(y),
        y_stride=4 if by_row else 4 * width if y and y.shape == node.shape else 0,
        width=width,
        out=to.address(node),
    )


def _affine(to: Lowering, node: Tensor, op: ops.Affine) -> KernelCall:
    x, out = to.address(node.sources[0]), to.address(node)
    return to.over_rows("elementwise.affine", None, _as_rows(node), x=x, width=node.shape[-1], out=out, **vars(op))


def _concat(to: Lowering, node: Tensor, op: ops.Concat) -> KernelCall:
    x, y = node.sources
    places = {"x": to.address(x), "y": to.address(y), "out": to.address(node)}
    sizes = {"x_bytes": 4 * x.shape[-1], "y_bytes": 4 * y.shape[-1]}
    return to.over_rows("elementwise.concat", None, _as_rows(node), **places, **sizes)


def _get_rows(to: Lowering, node: Tensor, op: ops.GetRows) -> KernelCall:
    table, indices = map(to.address, node.sources)
    spec, out = _weights(node.sources[0]), to.address(node)
    return to.over_rows("gather.get_rows", spec, node, table=table, indices=indices, width=node.shape[1], out=out)


def _rope_table(to: Lowering, node: Tensor, op: ops.RopeTable) -> KernelCall:
    positions, frequencies = map(to.address, node.sources)
    return to.over_rows(
        "rope.rope_table",
        None,
        node,
        positions=positions,
        frequencies=frequencies,
        pairs=node.shape[2],
        magnitude=op.magnitude,
        out=to.address(node),
    )


def _rope(to: Lowering, node: Tensor, op: ops.Rope) -> KernelCall:
    x, table = node.sources
    return to.over_rows(
        "rope.rope",
        specs.RopeSpec(table.shape[2], _head(x.shape[2]), op.interleaved),
        x,
        x=to.address(x),
        table=to.address(table),
        heads=x.shape[1],
        out=to.address(node),
    )


def _store_cells(to: Lowering, node: Tensor, op: StoreCells) -> KernelCall:
    cache, x, cell_ids = node.sources
    return to.over_rows(
        "cells.store_cells",
        specs.CellSpec(_head(x.shape[2]), op.transposed, cache.type),
        x,
        cache=to.address(cache),
        x=to.address(x),
        cell_ids=to.address(cell_ids),
        heads=x.shape[1],
    )


def _add_column_squares(to: Lowering, node: Tensor, op: ops.AddColumnSquares) -> KernelCall:
    sums, x, which = *node.sources[:2], (*node.sources, None)[2]
    rows, width = x.shape
    per_task = round_up(max(to.share(width), ceil_div(MIN_TASK, rows)), _LINE_FLOATS)
    return to.call(
        "squares.add_column_squares",
        None,
        ceil_div(width, per_task),
        sums=to.address(sums),
        which=to.address(which),
        x=to.address(x),
        rows=rows,
        width=width,
        per_task=per_task,
    )


def _attention(to: Lowering, node: Tensor, op: Attention) -> KernelCall:
    queries, keys, values, tables, table, last = node.sources[:6]
    (tokens, heads, width), kv_heads = queries.shape, keys.shape[1]
    group, spec = heads // kv_heads, specs.AttentionSpec(_head(width), _head(values.shape[3]), keys.type, values.type)
    per_task = min(to.share(tokens * kv_heads), tokens, max(1, _QUERY_ROWS // group))
    is_split = isinstance(op, AttendChunks | MergeChunks) and partials_nbytes(node, to.threads) > 0
    partials = None if not is_split else node if isinstance(op, AttendChunks) else node.sources[-1]
    shares = ceil_div(specs.TASKS_PER_THREAD * to.threads, tokens * kv_heads) if partials is node else 1
    per_task = 1 if partials else per_task
    first, sinks = op.optional(node.sources)
    weights, query_positions, cell_positions = op.bias(node.sources) or (None, None, None)
    return to.call(
        "attention.attention",
        spec,
        0 if isinstance(op, AttendChunks) and not is_split else ceil_div(tokens, per_task) * kv_heads * shares,
        spec.tile_bytes + per_task * group * spec.row_bytes,
        queries=to.address(queries),
        keys=to.address(keys),
        values=to.address(values),
        tables=to.address(tables),
        table_pages=tables.shape[1],
        table=to.address(table),
        last=to.address(last),
        tokens=tokens,
        per_task=per_task,
        kv_heads=kv_heads,
        group=group,
        first=to.address(first),
        sinks=to.address(sinks),
        scale=op.scale,
        soft_cap=op.soft_cap,
        weights=to.address(weights),
        query_positions=to.address(query_positions),
        cell_positions=to.address(cell_positions),
        reach=weights.shape[0] // 2 if weights and len(weights.shape) == 2 else -1,
        shares=shares,
        partials=to.address(partials),
        out=to.address(None if partials is node else node),
    )


def _top_candidates(to: Lowering, node: Tensor, op: TopCandidates) -> KernelCall:
    (x, store), k = checked_rows(node).sources, node.shape[2]
    places = {"x": to.address(x), "kept": to.address(store), "out": to.address(node)}
    return to.over_rows("candidates.top_candidates", None, node, 4 * (k + 1), width=x.shape[1], k=k, **places)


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
    **expert_lowering.RULES,
    **scan_lowering.RULES,
}


def lower(to: Lowering, node: Tensor) -> KernelCall:
    return _RULES[type(node.op)](to, node, node.op)


def can_lower(op: Op) -> bool:
    return type(op) in _RULES or isinstance(op, ops.Matmul)
