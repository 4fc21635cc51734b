"""Talkie 1930: norms without weights, a gain for each query head, and the embeddings added again after every layer."""

import numpy as np

from pyllama.core.builder import GraphBuilder
from pyllama.core.layers.transformer import Transformer, normed_heads
from pyllama.core.weights import Layer, Matrix, Parameter, Table, Values, Vector, Weights
from pyllama.ggml import Tensor, constant, ops
from pyllama.ggml.gguf.metadata import Metadata


class Talkie(Transformer):
    name = "talkie"
    rope_style = "halves"

    def __init__(self, metadata: Metadata) -> None:
        super().__init__(metadata)
        self.logit_scale = metadata.number("talkie.logit_scale")

    def model_weights(self) -> Weights:
        hp = self.hparams
        return {"token_embd": Table(hp.n_vocab, hp.n_embd), "output": Matrix(hp.n_vocab, hp.n_embd)}

    def layer_weights(self, layer: int) -> Weights:
        own: Weights = {"attn_q_norm.weight": Values((self.hparams.n_head, 1)), "layer_output_scale": Vector(1)}
        return self.attention_weights(layer) | self.ffn_weights(layer) | own

    def embed(self, g: GraphBuilder, w: Layer) -> Tensor:
        g.kept["embeddings"] = g.norm(super().embed(g, w), None)
        return g.kept["embeddings"]

    def block(self, g: GraphBuilder, w: Layer, x: Tensor) -> Tensor:
        return super().block(g, w, x) + ops.affine(g.kept["embeddings"], w.layer_output_scale.weight.numpy().item())

    def attend(self, g: GraphBuilder, w: Layer, x: Tensor) -> Tensor:
        q, k, v = g.qkv(w, x)
        gains = constant(np.repeat(w.attn_q_norm.weight.numpy(), q.shape[2], axis=1))
        return g.attend(normed_heads(g, g.rope(q), Parameter(gains, None)), g.norm(g.rope(k), None), v)

    def final_norm(self, g: GraphBuilder, w: Layer, x: Tensor) -> Tensor:
        return g.norm(x, None)
