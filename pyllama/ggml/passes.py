"""Graph rewrites that help every backend."""

from collections.abc import Callable

import numpy as np

from pyllama.ggml import ops
from pyllama.ggml.graph import Graph, ancestry
from pyllama.ggml.ops import expert_ops
from pyllama.ggml.tensor import Add, Mul, Op, Reshape, Tensor, row_constant
from pyllama.ggml.types import GgmlType


def _is_uniform(indices: Tensor) -> bool:
    """Whether they are a constant, and all the same."""
    is_constant = indices.type == GgmlType.I32 and indices.buffer is not None and not indices.buffer.writable
    return is_constant and not np.ptp(indices.numpy())


def _row_sources(node: Tensor) -> tuple[int, ...] | None:
    """The sources whose row i alone gives row i of `node`, if it is such a node."""
    match node.op:
        case ops.Matmul() if len(node.sources) == 2:
            return (0,)
        case ops.Matmul() if _is_uniform(node.sources[2]):
            return (0, 2)
        case expert_ops.Softmax() | expert_ops.SparseMixer() | expert_ops.ArgTopK():
            return (0,)
        case ops.Affine() if len(node.shape) > 1:
            return (0,)
        case ops.Norm() | ops.Columns() | ops.Activate() | ops.Rope() | Add() | Mul() if len(node.shape) > 1:
            return tuple(i for i, source in enumerate(node.sources) if len(source.shape) > 1)
        case Op(by_token=True):
            return tuple(i for i, source in enumerate(node.sources) if len(source.shape) > 1)
        case Reshape() if node.type == GgmlType.F32 and node.shape[0] == node.sources[0].shape[0]:
            return (0,)
    return None


def _by_choice(mixture: Tensor, order: list[Tensor]) -> list[Tensor]:
    """If this node mixes experts, those of `order` that lead to it and have a row for each choice of each token."""
    if not isinstance(mixture.op, expert_ops.MixExperts):
        return []
    y, places, _, chosen = mixture.sources
    if not isinstance(chosen.op, expert_ops.ArgTopK) or chosen not in order:
        return []
    found: dict[Tensor, None] = {}
    for node in order[: order.index(mixture)]:
        if isinstance(node.op, expert_ops.SortChoices) and node.sources[0] is chosen:
            found[node] = None
        elif inside := tuple(i for i, source in enumerate(node.sources) if source in found):
            is_indexed = (type(node.op), inside) in ((ops.GetRows, (1,)), (ops.Matmul, (0, 2)))
            if not is_indexed and inside != _row_sources(node):
                return []
            found[node] = None
    return list(found) if y in found and places in found else []


def _gathers_tokens(node: Tensor) -> bool:
    return isinstance(node.op, ops.GetRows) and node.sources[1].op == expert_ops.SortChoices("tokens")


def _remixed(mixture: Tensor, by_choice: list[Tensor], select: Callable[[Tensor], Tensor]) -> Tensor:
    """The same mixture, for the selected tokens alone."""
    y, places, scores, chosen = mixture.sources
    parts, new = expert_ops.sort_choices(select(chosen)), {}
    for node in by_choice:
        if isinstance(node.op, expert_ops.SortChoices):
            new[node] = getattr(parts, node.op.part)
        elif _gathers_tokens(node):
            new[node] = ops.get_rows(select(node.sources[0]), parts.tokens)
        else:
            sources = tuple(new.get(source, source) for source in node.sources)
            new[node] = Tensor((parts.experts.size, *node.shape[1:]), node.type, node.op, sources)
    sources = (new[y], new[places], select(scores), select(chosen))
    return Tensor((parts.places.shape[0], y.shape[1]), mixture.type, mixture.op, sources)


def select_rows(output: Tensor, rows: Tensor, graph_effects: list[Tensor]) -> Graph:
    """The graph of `output[rows]`, with the selection moved up to where the effects stop needing every row."""
    whole = set(ancestry(graph_effects))
    needed = {output}
    order = [tensor for tensor in ancestry([output]) if tensor not in whole]
    mixtures: dict[Tensor, list[Tensor]] = {}
    for node in reversed(order):
        if node in needed and (by_choice := _by_choice(node, order)):
            mixtures[node] = by_choice
            needed.update(node.sources[2:], (one.sources[0] for one in by_choice if _gathers_tokens(one)))
        elif node in needed:
            needed.update(node.sources[i] for i in _row_sources(node) or ())

    selected: dict[Tensor, Tensor] = {}

    def select(tensor: Tensor) -> Tensor:
        if tensor not in selected and _is_uniform(tensor):
            selected[tensor] = row_constant(np.full(rows.shape[0], tensor.numpy()[0]), rows.shape[0], tensor.limit)
        if tensor not in selected:
            flat = ops.get_rows(tensor.reshape(tensor.shape[0], -1), rows)
            selected[tensor] = flat.reshape(-1, *tensor.shape[1:])
        return selected[tensor]

    for node in order:
        if node in mixtures:
            selected[node] = _remixed(node, mixtures[node], select)
        elif node in needed and (by_row := _row_sources(node)):
            sources = tuple(select(source) if i in by_row else source for i, source in enumerate(node.sources))
            selected[node] = Tensor((rows.shape[0], *node.shape[1:]), node.type, node.op, sources, limit=node.limit)
    return Graph([select(output)], graph_effects)
