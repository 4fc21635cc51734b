"""Turns the nodes of a fused graph into steps. Those follow from the ops, shapes and types alone."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from pyllama.backends.gpu import (
    attention,
    candidates,
    elementwise,
    heads,
    indexer,
    matmul,
    routing,
    rowwise,
    scans,
    streams,
)
from pyllama.backends.gpu.language.kernel import Step, Window, bundled
from pyllama.backends.gpu.tuning import Target
from pyllama.ggml import ops
from pyllama.ggml.ops import expert_ops, scan_ops, stream_ops
from pyllama.ggml.ops.attention_ops import Attention, IndexScores, SparseAttention, StoreCells, TopBlocks
from pyllama.ggml.ops.candidate_ops import TopCandidates
from pyllama.ggml.ops.pooling_ops import SoftmaxPool
from pyllama.ggml.ops.scan_ops import DeltaRule
from pyllama.ggml.tensor import Add, Mul, Op, Tensor

_MAX_ELEMENTS = 2**31 - 2**10  # kernels count what they compute in an int, a whole group at a time
_ARENA_BINDINGS = 2  # that a launch is allowed, for an arena that is larger than one

_STEPS: dict[type[Op], Callable[[Tensor, Any, Target], Step]] = {
    Add: elementwise.combine,
    Mul: elementwise.combine,
    ops.Activate: elementwise.activate,
    ops.AddColumnSquares: elementwise.add_column_squares,
    ops.Affine: elementwise.affine,
    ops.Columns: elementwise.take_columns,
    ops.Concat: elementwise.take_columns,
    ops.Norm: rowwise.normalize,
    ops.RopeTable: heads.rope_table,
    heads.PrepareHeads: heads.prepare_heads,
    heads.StoreHeads: heads.prepare_heads,
    matmul.Encode: matmul.encode,
    attention.AttendPages: attention.attend_pages,
    IndexScores: indexer.index_scores,
    TopBlocks: indexer.top_blocks,
    attention.MergePartials: attention.merge_partials,
    expert_ops.MixExperts: routing.mix_experts,
    routing.MixAndAdd: routing.mix_experts,
    expert_ops.ToIndices: elementwise.to_indices,
    expert_ops.Softmax: rowwise.softmax,
    expert_ops.SparseMixer: routing.sparse_mixer,
    stream_ops.MixStreams: streams.mix_streams,
    stream_ops.StreamGates: streams.stream_weights,
    stream_ops.Sinkhorn: streams.stream_weights,
    scan_ops.CausalConv: scans.causal_conv,
    scan_ops.WkvScan: scans.wkv_scan,
    SoftmaxPool: scans.softmax_pool,
    scan_ops.SsmScan: scans.ssm_scan,
    DeltaRule: scans.gated_delta_rule,
    scan_ops.NgramHash: scans.ngram_hash,
    candidates.SortLists: candidates.sort_lists,
    candidates.MergeLists: candidates.merge_lists,
}
# These take all the nodes of a group, and may give any number of steps.
_GROUP_STEPS: dict[type[Op], Callable[[Sequence[Tensor], Target], Iterable[Step]]] = {
    ops.GetRows: elementwise.get_rows,
    matmul.FusedProduct: matmul.products,
    routing.RouterResult: routing.route,
    expert_ops.SortChoices: routing.sort_choices,
}


def can_lower(node: Tensor, target: Target) -> bool:
    """For a node of a graph that is not yet fused."""
    if isinstance(node.op, TopCandidates):  # it reads a few rows, however many the logits have room for
        return True
    if isinstance(node.op, IndexScores | TopBlocks):  # they count within a row of scores
        return True
    if any(tensor.size > _MAX_ELEMENTS for tensor in (node, *node.sources) if tensor.base.buffer is None):
        return False
    match node.op:
        case Attention() | SparseAttention():
            return max(node.sources[0].shape[2], node.sources[2].shape[3]) <= heads.WIDEST_HEAD
        case StoreCells() | ops.Rope():
            return node.sources[isinstance(node.op, StoreCells)].shape[2] <= heads.WIDEST_HEAD
        case expert_ops.ArgTopK():
            return routing.can_route(node.sources[0].shape[1], node.op.groups, target)
    return type(node.op) in _STEPS or type(node.op) in _GROUP_STEPS or isinstance(node.op, ops.Matmul)


def nbytes_of(node: Tensor, target: Target) -> int:
    """The bytes that a node's result takes."""
    return attention.partials_nbytes(node, target) if isinstance(node.op, attention.AttendPages) else node.nbytes


def steps_of(nodes: Sequence[Tensor], target: Target) -> list[Step]:
    """For one of `launch_groups`. There is usually one."""
    if rule := _GROUP_STEPS.get(type(nodes[0].op)):
        steps = list(rule(nodes, target))
    else:
        steps = [_STEPS[type(node.op)](node, node.op, target) for node in nodes]
    may_bundle = target.features.bundles and len(steps) == len(nodes) > 1
    if may_bundle and len({(step.unit.name, step.unit.threads) for step in steps}) == 1:
        whole = bundled(steps)
        tensors = [one.tensor if isinstance(one, Window) else one for one in whole.arguments]
        stored = sum(isinstance(one, Tensor) and one.base.buffer is not None for one in tensors)
        if stored + _ARENA_BINDINGS <= target.features.max_buffers:
            return [whole]
    return steps
