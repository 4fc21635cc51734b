"""DeepSeek Sparse Attention (DSA): a small indexer scores every earlier token, and attention reads only the best."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import numpy as np

from pyllama.core.builder import GraphBuilder, RowBuilder
from pyllama.core.hparams import layer_count, per_layer
from pyllama.core.layers.hybrid import layer_kinds
from pyllama.core.layers.latent import LatentTransformer
from pyllama.core.positions.rope import RopeStyle
from pyllama.core.spec import AttentionConfig, EntryConfig
from pyllama.core.weights import Layer, Matrix, Vector, Weights
from pyllama.errors import ModelFileError
from pyllama.ggml import Tensor, ops
from pyllama.ggml.gguf.metadata import Metadata
from pyllama.ggml.ops.attention_ops import Selection


@dataclass(frozen=True)
class Indexer:
    """The lightning indexer: `heads` queries share one key for each token."""

    heads: int
    width: int
    top_k: int
    rope: RopeStyle | None = None  # how the layer's RoPE rotates part of a head, if it does
    rotates_last: bool = False  # that part ends a head, and does not begin it
    epsilon: float = 1e-6  # of the key's layer norm

    @classmethod
    def read(cls, metadata: Metadata, arch: str, rope: RopeStyle | None = None, n_rot: int = 0) -> Self:
        key = f"{arch}.attention.indexer"
        heads, width, top_k = (metadata.count(f"{key}.{name}") for name in ("head_count", "key_length", "top_k"))
        if width < n_rot:
            raise ModelFileError(f"{key}.key_length is {width}, which is less than the {n_rot} that RoPE rotates")
        return cls(heads, width, top_k, rope)

    @property
    def entries(self) -> EntryConfig:
        return EntryConfig(self.width, rope=self.rope)

    def weights(self, n_embd: int, query_rank: int, hf: str) -> Weights:
        """With a `query_rank` of 0, queries come from the layer's input."""
        return {
            "indexer.attn_q_b": Matrix(self.heads * self.width, query_rank or n_embd, hf=f"{hf}.wq_b"),
            "indexer.attn_k": Matrix(self.width, n_embd, hf=f"{hf}.wk"),
            "indexer.k_norm": Vector(self.width, hf=f"{hf}.k_norm", bias=True),
            "indexer.proj": Matrix(self.heads, n_embd, hf=f"{hf}.weights_proj", keep_f32=True),
        }

    def keys(self, g: RowBuilder, w: Layer, x: Tensor) -> Tensor:
        """Before RoPE."""
        norm = getattr(w, "indexer.k_norm")
        return ops.layer_norm(g.linear(x, getattr(w, "indexer.attn_k")), norm.weight, norm.bias, self.epsilon)

    def queries(self, g: RowBuilder, w: Layer, query_latent: Tensor) -> Tensor:
        """Before RoPE."""
        return g.linear(query_latent, getattr(w, "indexer.attn_q_b")).reshape(query_latent.shape[0], self.heads, -1)

    def _rotated(self, g: GraphBuilder, heads: Tensor) -> Tensor:
        """The rotated part goes first, where the K-shift finds it. That changes no score."""
        if not (self.rope and g.layer_rope):
            return heads
        if self.rotates_last and (plain := self.width - g.layer_rope.width):
            heads = ops.concat(ops.columns(heads, plain, self.width), ops.columns(heads, 0, plain))
        return g.rope(heads, self.rope)

    def select(self, g: GraphBuilder, w: Layer, x: Tensor, queries: Tensor) -> Selection:
        """Store the batch's keys, and choose each token's cells."""
        g.store_entries("indexer", self._rotated(g, self.keys(g, w, x).reshape(x.shape[0], 1, -1)))
        return g.select(self._rotated(g, queries), g.linear(x, getattr(w, "indexer.proj")), self.top_k)


def read_indexed_layers(metadata: Metadata, arch: str, usual: Sequence[int]) -> list[int]:
    """Whether each layer has an indexer of its own."""
    key = f"{arch}.attention.indexer.types"
    return per_layer(metadata, key, len(usual)) if key in metadata else list(usual)


def indexer_keys_from_hf(config: Metadata) -> dict[str, Any]:
    names = {"head_count": "index_n_heads", "key_length": "index_head_dim", "top_k": "index_topk"}
    return {f"attention.indexer.{key}": config.count(name) for key, name in names.items()}


def indexer_types_from_hf(config: Metadata, period: int = 1, offset: int = 2) -> dict[str, Any]:
    """Layers with an indexer are "full": by default the first `offset`, and then one in each `period`."""
    n_layer, given = layer_count(config, "num_hidden_layers"), config.get("index_topk_pattern")
    if "indexer_types" not in config and given:
        spelled = [{"F": "full", "S": "shared"}.get(kind, kind) for kind in given] if isinstance(given, str) else given
        config = Metadata({"indexer_types": spelled})
    if "indexer_types" in config:
        own = [kind == "full" for kind in layer_kinds(config, "indexer_types", ("full", "shared"), n_layer)]
    else:
        period, offset = config.count("index_topk_freq", period), config.integer("index_skip_topk_offset", offset)
        own = [max(layer - offset + 1, 0) % period == 0 for layer in range(n_layer)]
    return {"attention.indexer.types": np.array(own)}


class SparseTransformer(LatentTransformer):
    """A `LatentTransformer` with DSA. A layer with no indexer reuses the last choice. An MTP layer is dense."""

    indexer_rope: ClassVar[RopeStyle] = "interleaved"

    def __init__(self, metadata: Metadata) -> None:
        super().__init__(metadata)
        self.indexed = self.indexed_layers(metadata)
        self.indexer = self.read_indexer(metadata) if self.indexed else None
        if self.is_sparse(0) and not self.indexed[0]:
            raise ModelFileError(f"{self.name}.attention.indexer.types gives the first layer no indexer")

    def indexed_layers(self, metadata: Metadata) -> list[int]:
        """Whether each layer has an indexer. Empty if the model attends densely."""
        return read_indexed_layers(metadata, self.name, [1] * self.hparams.n_layer)

    def read_indexer(self, metadata: Metadata) -> Indexer:
        return Indexer.read(metadata, self.name, self.indexer_rope, self.latent.n_rot)

    def is_sparse(self, layer: int) -> bool:
        return layer < len(self.indexed)

    def _has_indexer(self, layer: int) -> bool:
        return self.is_sparse(layer) and bool(self.indexed[layer])

    def attention(self, layer: int) -> AttentionConfig:
        entries = self.indexer.entries if self.indexer and self._has_indexer(layer) else None
        own = self.latent_of(layer).attention(entries, sparse=self.is_sparse(layer))
        return replace(own, window=self.windows[layer]) if self.windows else own

    def indexer_weights(self, indexer: Indexer) -> Weights:
        return indexer.weights(self.hparams.n_embd, self.latent.query_rank, "self_attn.indexer")

    def attention_weights(self, layer: int) -> Weights:
        """Files may have an indexer's weights in layers that do not use them."""
        own, is_unused = self.indexer_weights(self.indexer) if self.indexer else {}, not self._has_indexer(layer)
        return super().attention_weights(layer) | {name: replace(one, optional=is_unused) for name, one in own.items()}

    def indexer_queries(self, g: GraphBuilder, w: Layer, indexer: Indexer, query_latent: Tensor) -> Tensor:
        return indexer.queries(g, w, query_latent)

    def attend(self, g: GraphBuilder, w: Layer, x: Tensor) -> Tensor:
        latent = self.latent_of(g.layer)
        shared = latent.query_latent(g, w, x)
        if self.indexer and self._has_indexer(g.layer):
            g.selections["latest"] = self.indexer.select(g, w, x, self.indexer_queries(g, w, self.indexer, shared))
        chosen = g.selections["latest"] if self.is_sparse(g.layer) else None
        return latent.attend(g, w, x, lambda q: self.scaled_queries(g, w, q), chosen, query_latent=shared)

    @classmethod
    def keys_from_hf(cls, config: Metadata) -> dict[str, Any]:
        return super().keys_from_hf(config) | indexer_keys_from_hf(config)
