"""Rewrites a graph into nodes that are one kernel each, and turns those into steps."""

from collections.abc import Callable
from typing import Any, NamedTuple

from pyllama.backends.gpu import attention, matmul, routing, scans
from pyllama.backends.gpu.steps import Call, Step
from pyllama.backends.gpu.tuning import DEFAULT_TUNING, Tuning
from pyllama.backends.products import Product, ProductFuser, Quantize
from pyllama.ggml import expert_ops, ops, scan_ops
from pyllama.ggml.attention_ops import Attention, StoreCells
from pyllama.ggml.delta_rule import DeltaRule
from pyllama.ggml.graph import Graph
from pyllama.ggml.tensor import Add, Mul, Op, Tensor

_MOST_ELEMENTS = 2**31 - 2**10  # kernels count what they compute in an int, a whole group at a time


class _Records(NamedTuple):
    """8-bit activations, as rowwise.c writes them."""

    span_bytes: int = 48


def fuse(graph: Graph, units: int, tuning: Tuning = DEFAULT_TUNING) -> Graph:
    products = ProductFuser(graph, lambda described: _Records())

    def rule(old: Tensor, node: Tensor) -> Tensor:
        if isinstance(node.op, Attention):
            return attention.expanded_attention(node, node.op, units, tuning)
        return attention.expanded_store(node, node.op) if isinstance(node.op, StoreCells) else products(old, node)

    return graph.rewrite(rule)


def _combine(node: Tensor, op: Add | Mul) -> Step:
    x, y = node.sources
    repeats = 1 if y.shape in (x.shape, x.shape[-1:]) else x.shape[-1]
    return Call("elementwise.combine").for_each(
        node.size, x=x, y=y, out=node, repeats=repeats, period=y.size, multiplies=isinstance(op, Mul)
    )


def _affine(node: Tensor, op: ops.Affine) -> Step:
    return Call("elementwise.affine").for_each(node.size, x=node.sources[0], out=node, **vars(op))


def _take_columns(node: Tensor, op: ops.Columns | ops.Concat) -> Step:
    x, y, start = node.sources[0], node.sources[-1], op.start if isinstance(op, ops.Columns) else 0
    return Call("elementwise.take_columns").for_each(
        node.size, x=x, y=y, out=node, start=start, width=node.shape[-1], x_width=x.shape[-1], y_width=y.shape[-1]
    )


def _add_column_squares(node: Tensor, op: ops.AddColumnSquares) -> Step:
    sums, x, *which = node.sources
    return Call("elementwise.add_column_squares").in_threads(
        x.shape[1], sums=sums, x=x, which=which[0] if which else None, rows=x.shape[0], width=x.shape[1]
    )


def _activate(node: Tensor, op: ops.Activate) -> Step:
    x, times, *_ = *node.sources, None
    call = Call("activate.activate", ACTIVATION=scans.activation_function(op.function))
    return call.for_each(node.size, x=x, times=times, out=node)


def _team(width: int) -> int:
    """The threads that share a row."""
    return 32 if width <= 512 else 256


def _norm_or_quantize(node: Tensor, op: ops.Norm | Quantize[_Records], tuning: Tuning) -> Step:
    norm, x = op.norm if isinstance(op, Quantize) else op, node.sources[0]
    if norm is None:
        return Call("rowwise.quantize").for_each(x.size // ops.SPAN, x=x, out=node)
    width, is_rounded = x.shape[-1], isinstance(op, Quantize)
    team = tuning.norm_team or _team(width)
    return Call("rowwise.normalize_rows").in_threads(
        x.size // width * team,
        x=x,
        weight=node.sources[1],
        bias=node.sources[2] if node.sources[2:] else None,
        out=None if is_rounded else node,
        spans=node if is_rounded else None,
        rows=x.size // width,
        width=width,
        team=team,
        **vars(norm),
    )


def _softmax(node: Tensor, op: expert_ops.Softmax) -> Step:
    (rows, width), team = node.shape, _team(node.shape[1])
    return Call("rowwise.softmax").in_threads(
        rows * team, x=node.sources[0], out=node, rows=rows, width=width, team=team
    )


def _rope_table(node: Tensor, op: ops.RopeTable) -> Step:
    positions, frequencies = node.sources
    return Call("rope.rope_table").for_each(
        node.size // 2, positions=positions, frequencies=frequencies, out=node, pairs=frequencies.size, **vars(op)
    )


def _rope(node: Tensor, op: ops.Rope) -> Step:
    x, table = node.sources
    return Call("rope.rope").for_each(
        node.size, x=x, table=table, out=node, heads=x.shape[1], width=x.shape[2], pairs=table.shape[2], **vars(op)
    )


_TUNED_STEPS: dict[type[Op], Callable[[Tensor, Any, Tuning], Step]] = {
    Product: matmul.product,
    Quantize: _norm_or_quantize,
    ops.Norm: _norm_or_quantize,
}
_STEPS: dict[type[Op], Callable[[Tensor, Any], Step]] = {
    Add: _combine,
    Mul: _combine,
    ops.Activate: _activate,
    ops.AddColumnSquares: _add_column_squares,
    ops.Affine: _affine,
    ops.Columns: _take_columns,
    ops.Concat: _take_columns,
    ops.GetRows: matmul.get_rows,
    ops.Rope: _rope,
    ops.RopeTable: _rope_table,
    StoreCells: attention.store_cells,
    attention.AttendPages: attention.attend_pages,
    attention.Hadamard: attention.hadamard,
    attention.MergePartials: attention.merge_partials,
    expert_ops.MixExperts: routing.mix_experts,
    expert_ops.Softmax: _softmax,
    expert_ops.SortChoices: routing.sort_choices,
    expert_ops.SparseMixer: routing.sparse_mixer,
    expert_ops.TopK: routing.top_k,
    scan_ops.CausalConv: scans.causal_conv,
    scan_ops.KeyValueScan: scans.key_value_scan,
    scan_ops.SelectiveScan: scans.selective_scan,
    DeltaRule: scans.gated_delta_rule,
}


def can_lower(node: Tensor) -> bool:
    if any(tensor.size > _MOST_ELEMENTS for tensor in (node, *node.sources) if tensor.base.buffer is None):
        return False
    match node.op:
        case Attention():
            return max(node.sources[0].shape[2], node.sources[2].shape[3]) <= attention.WIDEST_HEAD
        case StoreCells():
            return node.sources[1].shape[2] <= attention.WIDEST_HEAD
        case expert_ops.TopK():
            return node.sources[0].shape[1] <= routing.MOST_SCORES
    return type(node.op) in _STEPS or type(node.op) in _TUNED_STEPS or isinstance(node.op, ops.Matmul)


def step_of(node: Tensor, tuning: Tuning = DEFAULT_TUNING) -> Step:
    """For a node of a fused graph."""
    if tuned := _TUNED_STEPS.get(type(node.op)):
        return tuned(node, node.op, tuning)
    return _STEPS[type(node.op)](node, node.op)
