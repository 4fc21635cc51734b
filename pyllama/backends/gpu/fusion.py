"""Rewrites a graph into nodes that are one kernel each, and finds those that can share a launch."""

from collections.abc import Hashable, Sequence

from pyllama.backends.gpu import attention, candidates, heads, matmul, routing
from pyllama.backends.gpu.tuning import Target
from pyllama.backends.products import Product, ProductFuser
from pyllama.ggml import ops
from pyllama.ggml.graph import Graph
from pyllama.ggml.ops import expert_ops
from pyllama.ggml.ops.attention_ops import Attention, SparseAttention, StoreCells
from pyllama.ggml.ops.candidate_ops import TopCandidates
from pyllama.ggml.tensor import Tensor

_MAX_BUNDLED = 3  # as for queries, keys and values. Each makes the kernel longer.


def fuse(graph: Graph, target: Target) -> Graph:
    products, routes, inputs = ProductFuser(graph), routing.RouteFuser(graph), matmul.InputFuser(target)

    def rule(old: Tensor, node: Tensor) -> Tensor:
        match node.op:
            case Attention() | SparseAttention():
                return attention.expanded(node, node.op)
            case TopCandidates():
                return candidates.expanded(node)
            case ops.Rope():
                return heads.fused_rope(node, node.op)
            case StoreCells():
                return heads.fused_store(node, node.op)
        routed = routes(old, node)
        return products(old, node) if routed is node else routed

    # A product takes in what follows it first, since a gate's two must be seen to have one input.
    return graph.rewrite(rule).rewrite(lambda _, node: inputs(node, node.op) if type(node.op) is Product else node)


def launch_groups(level: Sequence[Tensor]) -> list[tuple[Tensor, ...]]:
    """The nodes of a level, in groups for `steps_of`."""
    open_groups: dict[Hashable, list[Tensor]] = {}
    groups: list[list[Tensor]] = []
    for node in level:
        key: Hashable
        match op := node.op:
            case routing.RouterResult() | expert_ops.SortChoices():
                key = getattr(op, "router", None), node.sources
                is_full = any(other.op == op for other in open_groups.get(key, ()))
            case _:
                is_head = isinstance(op, heads.PrepareHeads | heads.StoreHeads)
                key = "heads" if is_head else ("product", node.sources[0]) if isinstance(op, Product) else node
                is_full = len(open_groups.get(key, ())) == _MAX_BUNDLED
        if is_full or key not in open_groups:
            groups.append([])
            open_groups[key] = groups[-1]
        open_groups[key].append(node)
    return [*map(tuple, groups)]
