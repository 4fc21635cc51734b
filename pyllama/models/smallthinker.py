"""SmallThinker 4B and 21B: ReGLU experts, whose router reads the layer's input, ahead of attention."""

from collections.abc import Callable

from pyllama.core.builder import GraphBuilder
from pyllama.core.layers.experts import mixture
from pyllama.core.layers.moe import MoeStyle, MoeTransformer
from pyllama.core.layers.windows import read_window_base
from pyllama.core.weights import Layer
from pyllama.ggml import Tensor
from pyllama.ggml.gguf.metadata import Metadata

_PERIOD = 4  # where there are windows, the first layer of so many has neither one nor RoPE


class SmallThinker(MoeTransformer):
    name = "smallthinker"
    rope_style = "halves"
    moe_style = MoeStyle(normalize="always")

    def __init__(self, metadata: Metadata) -> None:
        super().__init__(metadata)
        self.windows = self.read_windows(metadata, _PERIOD, full_first=True)
        self.window_base = read_window_base(metadata, self.name)
        if metadata.integer(f"{self.name}.attention.sliding_window", 0):
            self.rope_layers = [layer % _PERIOD for layer in range(self.hparams.n_layer)]

    def sparse_layers(self, metadata: Metadata) -> Callable[[int], bool]:
        return lambda _: True

    def block(self, g: GraphBuilder, w: Layer, x: Tensor) -> Tensor:
        logits, routing = g.linear(x, w.ffn_gate_inp), self.moe.routings[g.layer]
        assert routing
        x = x + self.self_attention(g, w, g.norm(x, w.attn_norm))
        return x + mixture(g, w, g.norm(x, w.ffn_norm), routing, "relu", logits)
