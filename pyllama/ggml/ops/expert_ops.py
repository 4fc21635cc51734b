"""The ops of a mixture of experts. Each checks its arguments, and reference.py says what it means."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from pyllama.ggml.extent import same
from pyllama.ggml.ops import F32, I32, Matmul, indexes, is_kind, require, require_matrix
from pyllama.ggml.tensor import Op, Tensor

Scoring = Literal["softmax", "sigmoid", "sqrt_softplus"]  # of a router's logits


class Softmax(Op):
    pass


def softmax(x: Tensor) -> Tensor:
    """Of each row."""
    require(is_kind(x, F32, 2), "softmax", "F32 rows", x)
    return Tensor(x.shape, F32, Softmax(), (x,))


@dataclass(frozen=True)
class SparseMixer(Op):
    margin: float


def sparse_mixer(x: Tensor, margin: float) -> Tensor:
    """Each logit's share in a softmax with those of its row that rank just below it, as `top_k` ranks them.

    Logit b is just below a if `a - b <= margin * max(abs(b), a)`.
    """
    require(is_kind(x, F32, 2), "sparse_mixer", "F32 rows", x)
    return Tensor(x.shape, F32, SparseMixer(margin), (x,))


class Groups(NamedTuple):
    """Columns form `number` equal groups, of which only the best `kept` compete, by the sum of each one's `best`."""

    number: int = 1
    kept: int = 1
    best: int = 1


@dataclass(frozen=True)
class ArgTopK(Op):
    groups: Groups


def top_k(scores: Tensor, k: int, groups: Groups | None = None) -> Tensor:
    """The columns of each row's `k` largest scores, in falling order. Of equals the first wins, and NaN beats all."""
    groups = groups or Groups()
    require(is_kind(scores, F32, 2) and 1 <= groups.kept <= groups.number, "top_k", "F32 rows, and groups", scores)
    size, rest = divmod(scores.shape[1], groups.number)
    fits = not rest and 1 <= groups.best <= size and 1 <= k <= groups.kept * size
    require(fits, "top_k", f"rows from which {k} can be chosen in {groups}", scores)
    return Tensor((scores.shape[0], k), I32, ArgTopK(groups), (scores,), limit=scores.shape[1])


class ToIndices(Op):
    pass


def to_indices(x: Tensor, limit: int) -> Tensor:
    """The whole part of each number, held within `range(limit)`. NaN gives 0."""
    require(is_kind(x, F32, 2) and 0 < limit <= 1 << 24, "to_indices", "F32 rows, and a limit of at most 2**24", x)
    return Tensor(x.shape, I32, ToIndices(), (x,), limit=limit)


@dataclass(frozen=True)
class SortChoices(Op):
    part: Literal["experts", "tokens", "places"]


class SortedChoices(NamedTuple):
    """Every choice of every token, in a stable order by expert."""

    experts: Tensor  # (choices,)
    tokens: Tensor  # (choices,)
    places: Tensor  # (tokens, k): where each choice has gone


def sort_choices(chosen: Tensor) -> SortedChoices:
    require(indexes(chosen, 1 << 16, axes=2), "sort_choices", "rows of indices below 65536", chosen)
    return SortedChoices(
        Tensor((chosen.size,), I32, SortChoices("experts"), (chosen,), limit=chosen.limit),
        Tensor((chosen.size,), I32, SortChoices("tokens"), (chosen,), limit=chosen.shape[0]),
        Tensor(chosen.shape, I32, SortChoices("places"), (chosen,), limit=chosen.size),
    )


def expert_matmul(x: Tensor, weights: Tensor, experts: Tensor) -> Tensor:
    """Row i is `x[i] @ weights[experts[i]].T`. Neighbouring rows of one expert share the reading of its weights."""
    require_matrix("expert_matmul", weights, axes=3)
    fits = is_kind(x, F32, 2) and x.shape[1] == weights.shape[2]
    fits = fits and indexes(experts, weights.shape[0]) and same(experts.shape, x.shape[:1])
    require(fits, "expert_matmul", "F32 rows as wide as the weights', and an expert for each", x, weights, experts)
    return Tensor((x.shape[0], weights.shape[1]), F32, Matmul(), (x, weights, experts))


@dataclass(frozen=True)
class MixExperts(Op):
    normalize: bool
    scale: float


MIN_TOTAL = 1e-20


def mix_experts(y: Tensor, places: Tensor, scores: Tensor, chosen: Tensor, how: MixExperts) -> Tensor:
    """Row t is the sum, in order of j, of `y[places[t, j]] * scores[t, chosen[t, j]] * scale`.

    With `normalize`, a token's chosen scores are first divided by their sum.
    """
    fits = is_kind(y, F32, 2) and is_kind(scores, F32, 2) and indexes(places, y.shape[0], axes=2)
    fits = fits and indexes(chosen, scores.shape[1], axes=2) and same(places.shape, chosen.shape)
    fits = fits and same(chosen.shape[:1], scores.shape[:1])
    require(fits, "mix_experts", "indices that fit", y, places, scores, chosen)
    return Tensor((scores.shape[0], y.shape[1]), F32, how, (y, places, scores, chosen))
