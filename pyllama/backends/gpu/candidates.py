"""A sampler's top candidates: the two nodes that they become, and their steps."""

from dataclasses import replace

from pyllama.backends.gpu.kernels import candidates
from pyllama.backends.gpu.language.kernel import Step
from pyllama.backends.gpu.tuning import Target
from pyllama.ggml.ops.candidate_ops import checked_rows
from pyllama.ggml.tensor import Op, Tensor
from pyllama.ggml.types import GgmlType, ceil_div


class SortLists(Op):
    """(rows, k, lists, 2), from the logits and the store."""


class MergeLists(Op):
    """From the logits and their sorted lists."""


def expanded(node: Tensor) -> Tensor:
    (rows, _, k), logits = node.shape, node.sources[0]
    shape = rows, k, ceil_div(logits.shape[1], candidates.LIST_SIZE), 2
    return replace(node, op=MergeLists(), sources=(logits, Tensor(shape, GgmlType.I32, SortLists(), node.sources)))


def sort_lists(node: Tensor, op: SortLists, target: Target) -> Step:
    (x, store), (rows, k, lists, _) = checked_rows(node).sources, node.shape
    threads = min(target.features.threads, candidates.LIST_SIZE // 2)
    return candidates.sort_lists.in_groups(
        rows * lists, threads, x=x, store=store, out=node, width=x.shape[1], lists=lists, k=k
    )


def merge_lists(node: Tensor, op: MergeLists, target: Target) -> Step:
    x, entries = node.sources
    rows, k, lists, _ = entries.shape
    return candidates.merge_lists.in_groups(
        rows * lists, target.features.threads, x=x, entries=entries, out=node, width=x.shape[1], lists=lists, k=k
    )
