"""The graph pass that gives the CPU its own, larger nodes. None of them changes a bit of the result."""

from dataclasses import dataclass

from pyllama.backends.cpu.isa import Isa
from pyllama.backends.cpu.specs import ATTENTION_CHUNK, TASKS_PER_THREAD, AttentionSpec, activations_for
from pyllama.backends.products import ProductFuser
from pyllama.ggml.extent import Extent
from pyllama.ggml.graph import Graph
from pyllama.ggml.ops.attention_ops import PAGE_CELLS, Attention
from pyllama.ggml.tensor import Tensor
from pyllama.ggml.types import GgmlType, ceil_div


@dataclass(frozen=True)
class AttendChunks(Attention):
    """Attention's first step, where heads alone are too few to share out: a partial for each row and chunk."""


@dataclass(frozen=True)
class MergeChunks(Attention):
    """Its second step. The last source is the first's result. At counts that need no first, it does all the work."""


def partials_nbytes(attention: Tensor, threads: int) -> int:
    """The size of the first step's result, or 0 where one step is better."""
    queries, keys, values, tables, *_ = attention.sources
    (tokens, heads, width), chunks = map(int, queries.shape), ceil_div(tables.shape[1] * PAGE_CELLS, ATTENTION_CHUNK)
    if threads == 1 or chunks <= 2 or tokens * keys.shape[1] >= TASKS_PER_THREAD * threads:
        return 0
    return tokens * heads * chunks * AttentionSpec(width, values.shape[3]).partial_bytes


def nbytes_of(node: Tensor, threads: int) -> int:
    return partials_nbytes(node, threads) if isinstance(node.op, AttendChunks) else node.nbytes


def _along_the_context(node: Tensor, op: Attention, threads: int) -> Tensor:
    nbytes = partials_nbytes(node, threads)
    if not nbytes and Extent not in map(type, (node.shape[0], *node.sources[3].shape)):
        return node
    partials = Tensor((nbytes or 1,), GgmlType.I8, AttendChunks(**vars(op)), node.sources)
    return Tensor(node.shape, node.type, MergeChunks(**vars(op)), (*node.sources, partials))


def fuse(graph: Graph, isa: Isa, threads: int) -> Graph:
    products = ProductFuser(graph, lambda described: activations_for(described, isa))

    def rule(old: Tensor, node: Tensor) -> Tensor:
        return _along_the_context(node, node.op, threads) if isinstance(node.op, Attention) else products(old, node)

    return graph.rewrite(rule)
