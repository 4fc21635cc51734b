"""The steps that choose experts and mix their results. Their products are ordinary ones."""

from collections.abc import Callable
from typing import Any

from pyllama.backends.cpu.plan import KernelCall, Lowering
from pyllama.ggml.ops import expert_ops
from pyllama.ggml.tensor import Op, Tensor


def _softmax(to: Lowering, node: Tensor, op: expert_ops.Softmax) -> KernelCall:
    x = to.address(node.sources[0])
    return to.over_rows("routing.softmax", None, node, x=x, width=node.shape[1], out=to.address(node))


def _sparse_mixer(to: Lowering, node: Tensor, op: expert_ops.SparseMixer) -> KernelCall:
    x, out = to.address(node.sources[0]), to.address(node)
    return to.over_rows("routing.sparse_mixer", None, node, x=x, width=node.shape[1], margin=op.margin, out=out)


def _top_k(to: Lowering, node: Tensor, op: expert_ops.TopK) -> KernelCall:
    [x], (groups, kept, best) = node.sources, op.groups
    sizes = {"width": x.shape[1], "k": node.shape[1], "groups": groups, "kept": kept, "best": best}
    return to.over_rows(
        "routing.top_k", None, x, 4 * (x.shape[1] + groups), x=to.address(x), out=to.address(node), **sizes
    )


def _sort_choices(to: Lowering, node: Tensor, op: expert_ops.SortChoices) -> KernelCall:
    [chosen] = node.sources
    sizes = {"count": chosen.size, "k": chosen.shape[1], "limit": chosen.limit}
    results = dict.fromkeys(expert_ops.SortedChoices._fields, to.address(None)) | {op.part: to.address(node)}
    return to.call(
        "routing.sort_choices", None, 1, 4 * (chosen.limit + 1), chosen=to.address(chosen), **sizes, **results
    )


def _mix_experts(to: Lowering, node: Tensor, op: expert_ops.MixExperts) -> KernelCall:
    _, _, scores, chosen = node.sources
    places = dict(zip(("y", "places", "scores", "chosen", "out"), map(to.address, (*node.sources, node)), strict=True))
    sizes = {"width": node.shape[1], "experts": scores.shape[1], "k": chosen.shape[1]}
    return to.over_rows(
        "routing.mix_experts", None, node, normalize=int(op.normalize), scale=op.scale, **places, **sizes
    )


RULES: dict[type[Op], Callable[[Lowering, Tensor, Any], KernelCall]] = {
    expert_ops.Softmax: _softmax,
    expert_ops.SparseMixer: _sparse_mixer,
    expert_ops.TopK: _top_k,
    expert_ops.SortChoices: _sort_choices,
    expert_ops.MixExperts: _mix_experts,
}
