"""PLaMo 3: sliding windows, QK norms, and a norm before and after each part of the block."""

from dataclasses import replace

from pyllama.core.builder import GraphBuilder
from pyllama.core.layers.standard import gate_up_ffn_weights
from pyllama.core.layers.transformer import Transformer
from pyllama.core.layers.windows import read_window_base, read_windows
from pyllama.core.positions.rope import RopeConfig
from pyllama.core.weights import Layer, Matrix, Parameter, Values, Vector, Weights
from pyllama.ggml import Tensor
from pyllama.ggml.gguf.metadata import Metadata


class Plamo3(Transformer):
    name = "plamo3"
    rope_style = "halves"

    def __init__(self, metadata: Metadata) -> None:
        super().__init__(metadata)
        self.windows = read_windows(metadata, self.name, self.hparams.n_layer, period=8)
        self.window_base = read_window_base(metadata, self.name, 10000.0)

    def layer_rope(self, layer: int, rope: RopeConfig, n_ctx: int) -> RopeConfig | None:
        return super().layer_rope(layer, replace(rope, freq_scale=1.0) if self.windows[layer] else rope, n_ctx)

    def layer_weights(self, layer: int) -> Weights:
        hp = self.hparams
        return {
            "attn_norm": Vector(hp.n_embd),
            "attn_qkv": Matrix(hp.qkv_rows, hp.n_embd),
            **self.qk_norm_weights(hp.head_dim, hp.head_dim),
            "attn_output": Matrix(hp.n_embd, hp.n_head * hp.value_dim),
            "post_attention_norm": Values((hp.n_embd,)),  # these two names have no ".weight"
            "ffn_norm": Vector(hp.n_embd),
            **gate_up_ffn_weights(hp, hf="mlp"),
            "post_ffw_norm": Values((hp.n_embd,)),
        }

    def block(self, g: GraphBuilder, w: Layer, x: Tensor) -> Tensor:
        y = self.self_attention(g, w, g.norm(x, w.attn_norm))
        x = x + g.norm(y, Parameter(w.values("post_attention_norm"), None))
        y = self.feed_forward(g, w, g.norm(x, w.ffn_norm))
        return x + g.norm(y, Parameter(w.values("post_ffw_norm"), None))
