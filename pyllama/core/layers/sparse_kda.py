"""Hybrids of Kimi Delta Attention and latent attention that an indexer makes sparse."""

from dataclasses import replace
from typing import ClassVar

from pyllama.core.builder import GraphBuilder
from pyllama.core.layers.indexer import Indexer, read_indexed_layers
from pyllama.core.layers.kda import KdaTransformer
from pyllama.core.spec import AttentionConfig, EntryConfig
from pyllama.core.weights import Layer, Weights
from pyllama.errors import ModelFileError
from pyllama.ggml import Tensor
from pyllama.ggml.gguf.metadata import Metadata
from pyllama.ggml.ops.attention_ops import Selection


class SparseKdaTransformer(KdaTransformer):
    """A layer with no indexer of its own reuses the last choice. As a mixin it goes first."""

    unquantized: ClassVar[tuple[str, ...]] = (".indexer",)  # rounding would change which tokens are chosen
    indexer_epsilon: ClassVar[float] = 1e-6  # of the keys' layer norm, for a file that does not say
    sees_tail = False  # a token also sees those after the last whole group, where the indexer's keys are pooled

    def __init__(self, metadata: Metadata) -> None:
        super().__init__(metadata)
        epsilon = metadata.number(key := f"{self.name}.attention.layer_norm_epsilon", 0.0) or self.indexer_epsilon
        if epsilon < 0:
            raise ModelFileError(f"{key} is {epsilon}, but must not be negative")
        self.indexer = replace(Indexer.read(metadata, self.name), epsilon=epsilon)
        self._indexed = read_indexed_layers(metadata, self.name, [1] * self.hparams.n_layer)
        if not next((own for layer, own in enumerate(self._indexed) if self.attends(layer)), True):
            raise ModelFileError(f"{self.name}.attention.indexer.types gives the first latent layer no indexer")

    def has_indexer(self, layer: int) -> bool:
        return self.attends(layer) and bool(self._indexed[layer])

    def indexer_entries(self) -> EntryConfig:
        return self.indexer.entries

    def attention(self, layer: int) -> AttentionConfig | None:
        entries = self.indexer_entries() if self.has_indexer(layer) else None
        return self.latent.attention(entries, sparse=True) if self.attends(layer) else None

    def indexer_weights(self) -> Weights:
        return self.indexer.weights(self.hparams.n_embd, self.latent.query_rank, "self_attn.indexer")

    def latent_weights(self, layer: int) -> Weights:
        """Files may have an indexer's weights in layers that do not use them."""
        own = {name: replace(one, optional=not self.has_indexer(layer)) for name, one in self.indexer_weights().items()}
        return super().latent_weights(layer) | own

    def select(self, g: GraphBuilder, w: Layer, x: Tensor, queries: Tensor) -> Selection:
        return self.indexer.select(g, w, x, queries)

    def attend(self, g: GraphBuilder, w: Layer, x: Tensor) -> Tensor:
        shared = self.latent.query_latent(g, w, x)
        if self.has_indexer(g.layer):
            g.selections["latest"] = self.select(g, w, x, self.indexer.queries(g, w, shared))
        return self.latent.attend(g, w, x, chosen=g.selections["latest"], tail=self.sees_tail, query_latent=shared)
