"""Hyper-connections: the residual is several streams, which each sublayer reads and writes with weights of its own."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np

from pyllama.core.builder import GraphBuilder, RowBuilder
from pyllama.core.layers.transformer import Transformer
from pyllama.core.weights import Layer, Matrix, Values, Weights
from pyllama.errors import ModelFileError
from pyllama.ggml import Tensor, constant, ops
from pyllama.ggml.gguf.metadata import Metadata
from pyllama.ggml.ops.stream_ops import (
    MAX_SINKHORN_STREAMS,
    Sinkhorn,
    StreamGates,
    mix_streams,
    stream_weights,
    sum_streams,
)

MAX_STREAMS = 64
_MAX_ITERATIONS = 1000


def copies(x: Tensor, count: int) -> Tensor:
    """Streams that all start as `x`: (tokens, count, width)."""
    return reduce(ops.concat, [x] * count).reshape(x.shape[0], count, -1)


def mean(streams: Tensor) -> Tensor:
    return sum_streams(streams, constant(np.full(streams.shape[1], 1 / streams.shape[1], np.float32)))


class Mixing(NamedTuple):
    """Each token's weights around one sublayer."""

    read: Tensor  # of each stream in the sublayer's input
    write: Tensor  # of its output in each stream
    matrix: Tensor | None  # of each stream in each

    def written(self, streams: Tensor, output: Tensor) -> Tensor:
        return mix_streams(streams, output, self.write, self.matrix)


@dataclass(frozen=True)
class HyperConnections:
    """Weights that each token computes from its streams. With Sinkhorn iterations, this is DeepSeek's mHC."""

    count: int
    epsilon: float
    iterations: int  # with 0, the streams do not mix with each other
    read_shift: float
    write_factor: float = 2.0
    write_shift: float = 0.0
    rows_are_sources: bool = True  # in the matrix's logits
    limit: float = math.inf  # on their size

    @classmethod
    def read(cls, metadata: Metadata, name: str, *, sinkhorn: bool = True) -> Self:
        prefix = f"{name}.hyper_connection"
        count = metadata.count(f"{prefix}.count", limit=MAX_SINKHORN_STREAMS if sinkhorn else MAX_STREAMS)
        epsilon = metadata.number(f"{prefix}.epsilon")
        if not 0 <= epsilon < 1:
            raise ModelFileError(f"{prefix}.epsilon is {epsilon}, but must be at least 0 and less than 1")
        if sinkhorn:
            return cls(count, epsilon, metadata.count(f"{prefix}.sinkhorn_iterations", limit=_MAX_ITERATIONS), epsilon)
        return cls(count, epsilon, 0, epsilon, metadata.number(f"{prefix}.magnitude"), epsilon)

    def weights(self, n_embd: int, sublayer: str, hf: str | None = None) -> Weights:
        """`hf` is what precedes "fn", "base" and "scale" in a checkpoint."""
        parts = (3, self.count * (2 + self.count)) if self.iterations else (2, 2 * self.count)
        return self._weights(n_embd, sublayer, hf, *parts)

    def head_weights(self, n_embd: int, hf: str | None = None) -> Weights:
        return self._weights(n_embd, "head", hf, 1, self.count)

    def _weights(self, n_embd: int, sublayer: str, hf: str | None, scales: int, rows: int) -> Weights:
        return {
            f"{_prefix(sublayer)}_fn": Matrix(rows, self.count * n_embd, hf=hf and f"{hf}fn", hf_suffix=""),
            f"{_prefix(sublayer)}_base.weight": Values((rows,), hf=hf and f"{hf}base", hf_suffix=""),
            f"{_prefix(sublayer)}_scale.weight": Values((scales,), hf=hf and f"{hf}scale", hf_suffix=""),
        }

    def _logits(self, g: RowBuilder, w: Layer, sublayer: str, streams: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """With their scales and bases."""
        name = _prefix(sublayer)
        logits = g.linear(g.norm(streams.reshape(streams.shape[0], -1), None), getattr(w, f"{name}_fn"))
        return logits, w.values(f"{name}_scale.weight"), w.values(f"{name}_base.weight")

    def mixing(self, g: RowBuilder, w: Layer, sublayer: str, streams: Tensor) -> Mixing:
        logits = self._logits(g, w, sublayer, streams)
        matrix = Sinkhorn(self.count, self.iterations, self.epsilon, self.rows_are_sources, self.limit)
        return Mixing(
            stream_weights(*logits, StreamGates(self.count, 0, 1.0, self.read_shift)),
            stream_weights(*logits, StreamGates(self.count, 1, self.write_factor, self.write_shift)),
            stream_weights(*logits, matrix) if self.iterations else None,
        )

    def around(
        self, g: RowBuilder, w: Layer, sublayer: str, streams: Tensor, compute: Callable[[Tensor], Tensor]
    ) -> Tensor:
        """The streams after a sublayer, which `compute` is."""
        mixing = self.mixing(g, w, sublayer, streams)
        return mixing.written(streams, compute(sum_streams(streams, mixing.read)))

    def head(self, g: RowBuilder, w: Layer, streams: Tensor) -> Tensor:
        """One state for each token: a learned sum of its streams if the model has the weights, or else their mean."""
        if not w.get(f"{_prefix('head')}_fn"):
            return mean(streams)
        gates = StreamGates(self.count, 0, 1.0, self.read_shift)
        return sum_streams(streams, stream_weights(*self._logits(g, w, "head", streams), gates))


def _prefix(sublayer: str) -> str:
    return "output_hc" if sublayer == "head" else f"hc_{sublayer}"


def hyper_keys_from_hf(config: Metadata, *, sinkhorn: bool = True) -> dict[str, Any]:
    keys = {"hyper_connection.count": config.count("hc_mult"), "hyper_connection.epsilon": config.number("hc_eps")}
    if sinkhorn:
        return keys | {"hyper_connection.sinkhorn_iterations": config.count("hc_sinkhorn_iters")}
    return keys | {"hyper_connection.magnitude": config.number("hc_magnitude")}


class HyperTransformer(Transformer):
    """A transformer whose sublayers are joined by hyper-connections. An MTP layer has the plain residual."""

    hyper: HyperConnections
    has_hyper_head: ClassVar[bool] = False
    hf_hyper: ClassVar[dict[str, str]] = {"attn": "attn_hc.", "ffn": "ffn_hc.", "head": "hc_head.hc_"}

    def model_weights(self) -> Weights:
        head = self.hyper.head_weights(self.hparams.n_embd, self.hf_hyper["head"]) if self.has_hyper_head else {}
        return super().model_weights() | head

    def layer_weights(self, layer: int) -> Weights:
        weights = super().layer_weights(layer)
        for sublayer in ("attn", "ffn") if layer < self.hparams.n_layer else ():
            weights |= self.hyper.weights(self.hparams.n_embd, sublayer, self.hf_hyper[sublayer])
        return weights

    def embed(self, g: GraphBuilder, w: Layer) -> Tensor:
        return copies(super().embed(g, w), self.hyper.count)

    def block(self, g: GraphBuilder, w: Layer, x: Tensor) -> Tensor:
        if not w.get("hc_attn_fn"):
            return super().block(g, w, x)
        x = self.hyper.around(g, w, "attn", x, lambda h: self.self_attention(g, w, g.norm(h, w.attn_norm)))
        return self.hyper.around(g, w, "ffn", x, lambda h: self.feed_forward(g, w, g.norm(h, w.get(self.ffn_norm))))

    def final_norm(self, g: GraphBuilder, w: Layer, x: Tensor) -> Tensor:
        return super().final_norm(g, w, self.hyper.head(g, w, x))

    def forward(self, g: GraphBuilder) -> list[Tensor]:
        """A layer's input is given as the mean of its streams."""
        *inputs, final = super().forward(g)
        return [*map(mean, inputs), final]
