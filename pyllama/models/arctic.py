"""Snowflake Arctic: a small dense Llama block, with experts beside it that read the layer's input."""

from pyllama.core.builder import GraphBuilder
from pyllama.core.layers.experts import Routing, expert_weights, mixture
from pyllama.core.layers.standard import gated_ffn_weights
from pyllama.core.layers.transformer import Transformer
from pyllama.core.weights import Layer, Vector, Weights
from pyllama.ggml import Tensor
from pyllama.ggml.gguf.metadata import Metadata


class Arctic(Transformer):
    name = "arctic"
    rope_style = "interleaved"
    routing: Routing

    def __init__(self, metadata: Metadata) -> None:
        super().__init__(metadata)
        self.routing = Routing.read(metadata, self.name, self.hparams.n_ff, normalize="always")

    def ffn_weights(self, layer: int) -> Weights:
        n_embd = self.hparams.n_embd
        experts = expert_weights(self.routing, n_embd, "block_sparse_moe.gate", "block_sparse_moe.experts")
        return gated_ffn_weights(self.hparams, "residual_mlp", n_embd) | {"ffn_norm_exps": Vector(n_embd)} | experts

    def feed_forward(self, g: GraphBuilder, w: Layer, x: Tensor) -> Tensor:
        return g.gated_ffn(w, x, "silu")

    def block(self, g: GraphBuilder, w: Layer, x: Tensor) -> Tensor:
        return super().block(g, w, x) + mixture(g, w, g.norm(x, w.ffn_norm_exps), self.routing, "silu")
