"""The ops of hyper-connections, whose residual is several streams: (tokens, streams, width)."""

import math
from dataclasses import dataclass

from pyllama.ggml.extent import same
from pyllama.ggml.ops import F32, is_kind, require
from pyllama.ggml.tensor import Op, Tensor

MAX_SINKHORN_STREAMS = 8  # its kernels keep the matrix in registers


@dataclass(frozen=True)
class MixStreams(Op):
    """The sources are the streams, then any matrix, then any update and its gains."""

    by_token = True
    has_matrix: bool
    has_update: bool

    def results(self, node: Tensor) -> int:
        """The rows that each token gets."""
        return node.shape[1] if len(node.shape) == 3 else 1

    def optional(self, node: Tensor) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
        """The matrix, the update and the gains."""
        update, gains = node.sources[-2:] if self.has_update else (None, None)
        return node.sources[1] if self.has_matrix else None, update, gains


def _is_by_token(weights: Tensor, tokens: int, count: int) -> bool:
    return weights.type == F32 and (weights.shape == (count,) or same(weights.shape, (tokens, count)))


def token_pitch(weights: Tensor | None) -> int:
    """The floats from one token's weights to the next's."""
    return math.prod(weights.shape[1:]) if weights and len(weights.shape) > 1 else 0


def sum_streams(x: Tensor, weights: Tensor) -> Tensor:
    """Each token's weighted sum of its streams. `weights` has a row for each token, or is one vector for all.

    With weights of (tokens, sums, streams), or (sums * streams,) for all, the result is (tokens, sums, width).
    """
    require(is_kind(x, F32, 3), "sum_streams", "F32 streams", x)
    tokens, streams, _ = x.shape
    if len(weights.shape) == 1:
        count, rest = divmod(weights.size, streams)
        sums, fits = (count,) * (count > 1), weights.type == F32 and not rest
    else:
        sums = weights.shape[1:-1][:1]
        fits = weights.type == F32 and same(weights.shape, (tokens, *sums, streams))
    require(fits, "sum_streams", "a weight for each stream", x, weights)
    return Tensor((x.shape[0], *sums, x.shape[2]), F32, MixStreams(has_matrix=True, has_update=False), (x, weights))


def mix_streams(x: Tensor, update: Tensor, gains: Tensor, matrix: Tensor | None = None) -> Tensor:
    """Each token's `matrix @ x + outer(gains, update)`. The matrix is given flat, and by default is the identity.

    The gains and the matrix have a row for each token, or are one vector for all.
    """
    require(is_kind(x, F32, 3), "mix_streams", "F32 streams", x)
    tokens, streams, width = x.shape
    fits = update.type == F32 and same(update.shape, (tokens, width)) and _is_by_token(gains, tokens, streams)
    fits = fits and (matrix is None or _is_by_token(matrix, tokens, streams * streams))
    require(fits, "mix_streams", "an update, gains and a matrix that fit the streams", x, update, gains, matrix)
    op = MixStreams(has_matrix=matrix is not None, has_update=True)
    return Tensor(x.shape, F32, op, (x, *filter(None, [matrix]), update, gains))


@dataclass(frozen=True)
class StreamGates(Op):
    """`factor * sigmoid(logits) + shift`."""

    by_token = True
    streams: int
    part: int
    factor: float
    shift: float


@dataclass(frozen=True)
class Sinkhorn(Op):
    """A nearly doubly stochastic matrix, from logits that are held within `limit`.

    Each row's softmax, plus `epsilon`, is normalized by columns, and then by rows and by columns in each further
    iteration. `epsilon` is added to every divisor.
    """

    by_token = True
    streams: int
    iterations: int
    epsilon: float
    transposed: bool
    limit: float = math.inf
    part: int = 2


def stream_weights(x: Tensor, scales: Tensor, bases: Tensor, op: StreamGates | Sinkhorn) -> Tensor:
    """Gates, or a flat matrix. Their logits are `x * scales[part] + bases`, from column `part * streams` on."""
    count = op.streams**2 if isinstance(op, Sinkhorn) else op.streams
    fits = is_kind(x, F32, 2) and is_kind(scales, F32, 1) and bases.type == F32 and bases.shape == x.shape[1:]
    fits = fits and 0 <= op.part < scales.shape[0] and op.part * op.streams + count <= x.shape[1]
    require(fits and op.streams > 0, "stream_weights", f"F32 rows, scales and bases that hold {op}", x, scales, bases)
    if isinstance(op, Sinkhorn):
        fits = op.streams <= MAX_SINKHORN_STREAMS and op.iterations > 0
        require(fits, "Sinkhorn", f"an iteration or more, and at most {MAX_SINKHORN_STREAMS} streams", x)
    return Tensor((x.shape[0], count), F32, op, (x, scales, bases))
