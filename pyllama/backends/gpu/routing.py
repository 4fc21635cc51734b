"""Choosing and mixing experts: the nodes that this becomes, and their steps."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from pyllama.backends.gpu.kernels import routing
from pyllama.backends.gpu.language.features import MIN_THREADS
from pyllama.backends.gpu.language.kernel import Step
from pyllama.backends.gpu.tuning import MAX_FUSED, Target
from pyllama.ggml import ops
from pyllama.ggml.extent import batch_size
from pyllama.ggml.graph import Graph
from pyllama.ggml.ops import expert_ops
from pyllama.ggml.ops.expert_ops import Groups, MixExperts, Scoring, SortedChoices
from pyllama.ggml.tensor import Add, Op, Tensor


class Router(NamedTuple):
    scoring: Scoring | None
    k: int
    groups: Groups


@dataclass(frozen=True)
class RouterResult(Op):
    """One of a router's results. Those with the same sources, the logits and any bias, come from one launch."""

    router: Router
    part: str  # "scores", "chosen", or one of `SortedChoices`


@dataclass(frozen=True)
class MixAndAdd(MixExperts):
    """The last source is a residual."""


def _scoring(node: Tensor) -> Scoring | None:
    if isinstance(node.op, expert_ops.Softmax):
        return "softmax"
    return "sigmoid" if node.op == ops.Activate("sigmoid") and len(node.sources) == 1 else None


class RouteFuser:
    """A rule for `Graph.rewrite`."""

    def __init__(self, graph: Graph) -> None:
        self._uses = graph.uses()
        self._routers: dict[Tensor, tuple[Router, tuple[Tensor, ...]]] = {}  # and any bias, by the scores
        self._scores: dict[Tensor, Tensor] = {}  # by the choice
        self._fused: dict[Tensor, Tensor] = {}
        for node in graph.nodes:
            if isinstance(node.op, expert_ops.ArgTopK):
                scores, bias = node.sources[0], list[Tensor]()
                if isinstance(scores.op, Add) and len(scores.sources[1].shape) == 1 and not scores.sources[1].sources:
                    scores, *bias = scores.sources
                if _scoring(scores) and scores not in self._routers:
                    self._routers[scores] = Router(_scoring(scores), node.shape[1], node.op.groups), tuple(bias)
                    self._scores[node] = scores

    def __call__(self, old: Tensor, node: Tensor) -> Tensor:
        if old in self._routers:
            router, bias = self._routers[old]
            self._fused[old] = replace(node, op=RouterResult(router, "scores"), sources=node.sources + bias)
            return self._fused[old]
        if old in self._scores:
            return _part(node, self._fused[self._scores[old]], "chosen")
        if isinstance(node.op, expert_ops.ArgTopK):
            return replace(node, op=RouterResult(Router(None, node.shape[1], node.op.groups), "chosen"))
        if isinstance(node.op, expert_ops.SortChoices) and _is_sorted_at_once(node.sources[0]):
            return _part(node, node.sources[0], node.op.part)
        if isinstance(node.op, Add):
            for was, mixture, term in zip(old.sources, node.sources, node.sources[::-1], strict=True):
                if type(mixture.op) is MixExperts and self._uses[was] == 1 and mixture.shape == term.shape:
                    return replace(mixture, op=MixAndAdd(**vars(mixture.op)), sources=(*mixture.sources, term))
        return node


def _is_sorted_at_once(chosen: Tensor) -> bool:
    return (
        isinstance(chosen.op, RouterResult)
        and batch_size(chosen.shape[0]) <= MAX_FUSED
        and chosen.size <= routing.MAX_SORTED
    )


def _part(node: Tensor, sibling: Tensor, part: str) -> Tensor:
    assert isinstance(sibling.op, RouterResult)
    return replace(node, op=RouterResult(sibling.op.router, part), sources=sibling.sources)


def _capacity(width: int) -> int:
    return max(1 << (width - 1).bit_length(), 256)


def can_route(width: int, groups: Groups, target: Target) -> bool:
    return routing.route_shared_bytes(_capacity(width), groups) <= target.features.shared_bytes


def _by_part(nodes: Sequence[Tensor]) -> dict[str, Tensor]:
    return {node.op.part: node for node in nodes if isinstance(node.op, RouterResult | expert_ops.SortChoices)}


def route(nodes: Sequence[Tensor], target: Target) -> Iterator[Step]:
    (x, bias, *_), op, parts = (*nodes[0].sources, None), nodes[0].op, _by_part(nodes)
    assert isinstance(op, RouterResult)
    (tokens, width), order = x.shape, {part: parts.get(part) for part in SortedChoices._fields}
    sorts = any(order.values())
    yield routing.route.in_groups(
        1 if sorts else tokens,
        max(target.features.threads // 2, MIN_THREADS),
        x=x,
        bias=bias,
        scores=parts.get("scores"),
        chosen=parts.get("chosen"),
        order=order if sorts else None,
        tokens=tokens if sorts else 1,
        width=width,
        capacity=_capacity(width),
        **op.router._asdict(),
    )


def sort_choices(nodes: Sequence[Tensor], target: Target) -> Iterator[Step]:
    [chosen], order = nodes[0].sources, dict.fromkeys(SortedChoices._fields) | _by_part(nodes)
    yield routing.sort_choices.for_each(chosen.size, MIN_THREADS, chosen=chosen, order=order, k=chosen.shape[1])


def sparse_mixer(node: Tensor, op: expert_ops.SparseMixer, target: Target) -> Step:
    x, width = node.sources[0], node.shape[1]
    return routing.sparse_mixer.for_each(node.size, MIN_THREADS, x=x, out=node, width=width, margin=op.margin)


def mix_experts(node: Tensor, op: MixExperts, target: Target) -> Step:
    y, places, scores, chosen, *residual = node.sources
    return routing.mix_experts.for_each(
        node.size,
        MIN_THREADS,
        y=y,
        places=places,
        scores=scores,
        chosen=chosen,
        residual=residual[0] if residual else None,
        out=node,
        width=node.shape[1],
        k=chosen.shape[1],
        experts=scores.shape[1],
        normalizes=op.normalize,
        scale=op.scale,
    )
