"""jina-embeddings-v2 and jina-reranker-v1: BERT with ALiBi and a gated feed-forward. The code model has more norms."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from pyllama.core.builder import GraphBuilder
from pyllama.core.layers.encoder import PostNormEncoder
from pyllama.core.spec import AttentionConfig
from pyllama.core.weights import Layer, Matrix, Table, Vector, Weights
from pyllama.ggml import Tensor, ops
from pyllama.ggml.gguf.metadata import Metadata


class JinaBertV2(PostNormEncoder):
    name = "jina-bert-v2"
    classifier = "cls"  # of one row; its files have no cls.output

    def __init__(self, metadata: Metadata) -> None:
        super().__init__(metadata)
        self._table_of_types, self.n_token_types = self.n_token_types, 1  # the texts of a pair are of one type
        self._up_has_gate, self.n_cls_out = metadata.flag(f"{self.name}.joined_ffn_gate", False), 1

    @classmethod
    def keys_from_tensors(cls, metadata: Metadata, tensors: Mapping[str, Tensor]) -> dict[str, Any]:
        up, down = (tensors.get(f"blk.0.ffn_{part}.weight") for part in ("up", "down"))
        return {"joined_ffn_gate": True} if up and down and up.size == 2 * down.size else {}

    def attention(self, layer: int) -> AttentionConfig:
        return replace(self.full_attention(layer), max_alibi_bias=8.0)

    def model_weights(self) -> Weights:
        n_embd = self.hparams.n_embd
        types = Table(self._table_of_types, n_embd, keep_f32=True)
        return super().model_weights() | {"token_types": types, "cls": Matrix(1, n_embd, optional=True)}

    def layer_weights(self, layer: int) -> Weights:
        hp = self.hparams
        widths = {"attn_q_norm": hp.n_head * hp.head_dim, "attn_k_norm": hp.n_head_kv * hp.head_dim}
        widths["attn_norm_2"] = hp.n_embd
        norms = {name: Vector(width, bias=True, optional=True) for name, width in widths.items()}
        return super().layer_weights(layer) | norms

    def ffn_weights(self, layer: int) -> Weights:
        hp, weights = self.hparams, super().ffn_weights(layer)
        if self._up_has_gate:
            return weights | {"ffn_up": Matrix(2 * hp.n_ff, hp.n_embd)}
        return weights | {"ffn_gate": Matrix(hp.n_ff, hp.n_embd, optional=True)}

    def self_attention(self, g: GraphBuilder, w: Layer, x: Tensor) -> Tensor:
        y = super().self_attention(g, w, x)
        return g.norm(y + x, second) if (second := w.get("attn_norm_2")) else y

    def feed_forward(self, g: GraphBuilder, w: Layer, x: Tensor) -> Tensor:
        if self._up_has_gate and w.get("attn_norm_2"):  # the code model's gate is the second half
            both, n_ff = g.linear(x, w.ffn_up), self.hparams.n_ff
            up, gate = ops.columns(both, 0, n_ff), ops.columns(both, n_ff, 2 * n_ff)
            return g.linear(ops.activate(gate, self.activation, up), w.ffn_down)
        if self._up_has_gate or w.get("ffn_gate"):
            return g.gated_ffn(w, x, self.activation)
        return super().feed_forward(g, w, x)
