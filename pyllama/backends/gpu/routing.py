"""The steps that choose and mix experts."""

from pyllama.backends.gpu.steps import Call, Step
from pyllama.ggml import expert_ops
from pyllama.ggml.tensor import Tensor

MOST_SCORES = 2048  # in a row of top_k


def _call(kernel: str) -> Call:
    return Call(f"routing.{kernel}", MOST_SCORES=MOST_SCORES, LEAST_TOTAL=expert_ops.LEAST_TOTAL)


def top_k(node: Tensor, op: expert_ops.TopK) -> Step:
    [x], (groups, kept, best) = node.sources, op.groups
    return _call("top_k").in_groups(
        x.shape[0], x=x, out=node, width=x.shape[1], k=node.shape[1], groups=groups, kept=kept, best=best
    )


def sort_choices(node: Tensor, op: expert_ops.SortChoices) -> Step:
    [chosen], parts = node.sources, {part: node if part == op.part else None for part in expert_ops.Sorted._fields}
    return _call("sort_choices").for_each(chosen.size, chosen=chosen, k=chosen.shape[1], **parts)


def sparse_mixer(node: Tensor, op: expert_ops.SparseMixer) -> Step:
    return _call("sparse_mixer").for_each(node.size, x=node.sources[0], out=node, width=node.shape[1], margin=op.margin)


def mix_experts(node: Tensor, op: expert_ops.MixExperts) -> Step:
    y, places, scores, chosen = node.sources
    return _call("mix_experts").for_each(
        node.size,
        y=y,
        places=places,
        scores=scores,
        chosen=chosen,
        out=node,
        width=node.shape[1],
        k=chosen.shape[1],
        experts=scores.shape[1],
        normalizes=op.normalize,
        scale=op.scale,
    )
