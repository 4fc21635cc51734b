"""Steps that choose experts, and mix their results."""

from pyllama.backends.cpu.plan import KernelCall, Lowering, Rules
from pyllama.ggml.ops import expert_ops
from pyllama.ggml.tensor import Tensor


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


RULES: Rules = {
    expert_ops.Softmax: _softmax,
    expert_ops.SparseMixer: _sparse_mixer,
    expert_ops.ArgTopK: _top_k,
    expert_ops.ToIndices: _to_indices,
    expert_ops.SortChoices: _sort_choices,
    expert_ops.MixExperts: _mix_experts,
}
