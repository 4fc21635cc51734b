"""DeepSeek-V4.1 Flash: V4 with Engram, and with compressed entries and indexer choices that later layers reuse."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from pyllama.core.builder import GraphBuilder
from pyllama.core.layers.compressed import Compressor
from pyllama.core.layers.engram import Engram
from pyllama.core.layers.ngrams import TABLE
from pyllama.core.spec import AttentionConfig, EntryConfig
from pyllama.core.weights import Layer, Matrix, Vector, Weights
from pyllama.errors import ModelFileError
from pyllama.ggml import Tensor, constant
from pyllama.ggml.gguf.metadata import Metadata
from pyllama.ggml.ops.stream_ops import sum_streams
from pyllama.ggml.types import Shape
from pyllama.models.deepseek4 import DeepSeek4


class DeepSeek41(DeepSeek4):
    name = "deepseek41"
    hf_classes = ()
    has_hyper_head = False

    def __init__(self, metadata: Metadata) -> None:
        super().__init__(metadata)
        key = f"{self.name}.attention"
        self.n_hashed, self.engram = 0, Engram.read(metadata, self.name, self.hparams)
        self._keepers = self._sources(metadata, f"{key}.kv_source_layers")
        self._choosers = self._sources(metadata, f"{key}.indexer.source_layers")
        if any(self._choosers[layer] < keeper for layer, keeper in self._keepers.items()):
            raise ModelFileError(f"{key}.indexer.source_layers lacks a layer that keeps compressed entries")
        # This layer's indexer also chooses the blocks within which all later ones look.
        self._shortlister = metadata.integer(f"{key}.indexer.candidate_source_layer", -1)
        if self._shortlister >= 0:
            later = {self.ratios[layer] for layer in self._choosers if layer >= self._shortlister}
            if self._choosers.get(self._shortlister) != self._shortlister or len(later) > 1:
                raise ModelFileError(f"{key}.indexer.candidate_source_layer needs an indexer, and later layers' ratio")
            names = ("top_k_blocks", "block_size")
            self._n_blocks, self._block = (metadata.count(f"{key}.indexer.candidate_{name}") for name in names)
        self.moe.routings = [
            one and replace(one, normalize=one.normalize and one.used > 1) for one in self.moe.routings
        ]

    def _sources(self, metadata: Metadata, key: str) -> dict[int, int]:
        """For each layer that has compressed entries, the latest that the key lists."""
        listed = metadata.numbers(key).tolist()
        layers = [layer for layer, ratio in enumerate(self.ratios) if ratio]
        latest = {layer: max((one for one in layers if one in listed and one <= layer), default=-1) for layer in layers}
        if set(listed) - set(layers) or any(
            one < 0 or self.ratios[one] != self.ratios[at] for at, one in latest.items()
        ):
            raise ModelFileError(f"{key} must give each compressing layer a source with its ratio, but is {listed}")
        return latest

    @classmethod
    def keys_from_tensors(cls, metadata: Metadata, tensors: Mapping[str, Tensor]) -> dict[str, Any]:
        table = tensors.get(f"{TABLE}.weight")  # which may be padded
        return super().keys_from_tensors(metadata, tensors) | ({"ple.row_count": table.shape[0]} if table else {})

    def compressors(self, layer: int) -> dict[str, Compressor]:
        own = Compressor("attn_compressor", self.attending.width, self.ratios[layer], has_position_bias=False)
        return {"compressed": own} if self._keepers.get(layer) == layer else {}

    def attention(self, layer: int) -> AttentionConfig:
        own = super().attention(layer)
        if own.compressed:
            return replace(own, indexer=EntryConfig(self.attending.indexer_width, self.ratios[layer]))
        return replace(own, entry_source=self._keepers.get(layer))

    def states(self, layer: int) -> dict[str, Shape]:
        return super().states(layer) | (self.engram.states(layer) if self.engram else {})

    def model_weights(self) -> Weights:
        return super().model_weights() | (self.engram.table_weights() if self.engram else {})

    def attention_weights(self, layer: int) -> Weights:
        weights, own, n_embd = super().attention_weights(layer), self.attending, self.hparams.n_embd
        if self._keepers.get(layer) == layer:
            weights["indexer.attn_k"] = Matrix(own.indexer_width, own.width)
            weights["indexer.k_norm"] = Vector(own.indexer_width)
        if self._choosers.get(layer) == layer:
            weights |= own.indexer_weights(n_embd, "attn.indexer")
        return weights | (self.engram.weights(layer, self.hyper.count, n_embd) if self.engram else {})

    def embed(self, g: GraphBuilder, w: Layer) -> Tensor:
        g.kept["read"] = constant(np.eye(1, self.hyper.count, dtype=np.float32)[0])
        if self.engram:
            self.engram.look_up(g)
        return super().embed(g, w)

    def block(self, g: GraphBuilder, w: Layer, x: Tensor) -> Tensor:
        """A sublayer reads the streams with weights that the one before it computed."""
        x = self.engram.added(g, w, x) if self.engram else x
        for sublayer, compute in (("attn", self.self_attention), ("ffn", self.feed_forward)):
            mixing = self.hyper.mixing(g, w, sublayer, x)
            y = compute(g, w, g.norm(sum_streams(x, g.kept["read"]), w.get(f"{sublayer}_norm")))
            x, g.kept["read"] = mixing.written(x, y), mixing.read
        return x

    def final_norm(self, g: GraphBuilder, w: Layer, x: Tensor) -> Tensor:
        return g.norm(sum_streams(x, g.kept["read"]), w.output_norm)

    def self_attention(self, g: GraphBuilder, w: Layer, x: Tensor) -> Tensor:
        own, latent = self.attending, self.attending.query_latent(g, w, x)
        if compressor := self.compressors(g.layer).get("compressed"):
            entries = compressor(g, w, x)
            keys = g.norm(g.linear(entries, getattr(w, "indexer.attn_k")), w.get("indexer.k_norm"))
            compressor.store(g, "compressed", entries)
            compressor.store(g, "indexer", keys)
        if self._choosers.get(g.layer) == g.layer:
            queries = own.indexer_queries(g, w, x, latent)
            g.selections["entries"] = g.select(*queries, own.top_k, within=g.selections.get("blocks"))
            if g.layer == self._shortlister:
                g.selections["blocks"] = g.select(*queries, self._n_blocks, block=self._block, local=1)
        chosen = g.selections["entries"] if self.ratios[g.layer] else None
        return own.attend(g, w, x, g.linear(latent, w.attn_q_b), chosen)
