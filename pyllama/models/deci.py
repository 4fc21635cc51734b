"""DeciLM, and Llama-Nemotron Super, Ultra and 51B: Llama blocks of differing sizes, some with a part left out."""

from pyllama.core.builder import GraphBuilder
from pyllama.core.layers.transformer import Transformer
from pyllama.core.positions.rope import divisor_weights
from pyllama.core.weights import Layer, Matrix, Vector, Weights
from pyllama.ggml import Tensor


class Deci(Transformer):
    """A layer without heads has no attention. One with heads but none for keys has a single matrix in its place."""

    name = "deci"
    rope_style = "interleaved"
    sizes_vary = True

    def model_weights(self) -> Weights:
        return super().model_weights() | divisor_weights(self.rope)

    def layer_weights(self, layer: int) -> Weights:
        hp, weights = self.hparams.of_layer(layer), Weights()
        if hp.n_head:
            weights["attn_norm"] = Vector(hp.n_embd)
            weights |= self.attention_weights(layer) if hp.n_head_kv else {"attn_output": Matrix(hp.n_embd, hp.n_embd)}
        if hp.n_ff:
            weights |= {"ffn_norm": Vector(hp.n_embd), **self.ffn_weights(layer)}
        return weights

    def block(self, g: GraphBuilder, w: Layer, x: Tensor) -> Tensor:
        if norm := w.get("attn_norm"):
            y = g.norm(x, norm)
            x = x + (self.self_attention(g, w, y) if g.layer in self.attentions else g.linear(y, w.attn_output))
        if norm := w.get("ffn_norm"):
            x = x + self.feed_forward(g, w, g.norm(x, norm))
        return x
