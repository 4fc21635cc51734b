"""Graph rewrites that help every backend."""

from pyllama.ggml import ops
from pyllama.ggml.graph import Graph, ancestry
from pyllama.ggml.tensor import Add, Mul, Reshape, Tensor
from pyllama.ggml.types import GgmlType


def _row_sources(node: Tensor) -> tuple[int, ...] | None:
    """The sources whose row i alone gives row i of `node`, if it is such a node."""
    match node.op:
        case ops.Matmul() if len(node.sources) == 2:
            return (0,)
        case ops.Affine() if len(node.shape) > 1:
            return (0,)
        case ops.Norm() | ops.Columns() | ops.Activate() | ops.Rope() | Add() | Mul() if len(node.shape) > 1:
            return tuple(i for i, source in enumerate(node.sources) if len(source.shape) > 1)
        case Reshape() if node.type == GgmlType.F32 and node.shape[0] == node.sources[0].shape[0]:
            return (0,)
    return None


def select_rows(output: Tensor, rows: Tensor, graph_effects: list[Tensor]) -> Graph:
    """The graph of `output[rows]`, with the selection moved up to where the effects stop needing every row."""
    whole = set(ancestry(graph_effects))
    wanted = {output}
    order = [tensor for tensor in ancestry([output]) if tensor not in whole]
    for node in reversed(order):
        if node in wanted:
            wanted.update(node.sources[i] for i in _row_sources(node) or ())

    selected: dict[Tensor, Tensor] = {}

    def select(tensor: Tensor) -> Tensor:
        if tensor not in selected:
            flat = ops.get_rows(tensor.reshape(tensor.shape[0], -1), rows)
            selected[tensor] = flat.reshape(-1, *tensor.shape[1:])
        return selected[tensor]

    for node in order:
        if node in wanted and (by_row := _row_sources(node)):
            sources = tuple(select(source) if i in by_row else source for i, source in enumerate(node.sources))
            selected[node] = Tensor((rows.shape[0], *node.shape[1:]), node.type, node.op, sources)
    return Graph([select(output)], graph_effects)
