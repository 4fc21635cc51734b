"""Gemma 2: a norm before and after each part of the block, a window in every other layer, and soft caps."""

from dataclasses import replace
from typing import Any, ClassVar

from pyllama.core.builder import GraphBuilder
from pyllama.core.layers.windows import read_windows, window_keys_from_hf
from pyllama.core.positions.rope import RopeConfig, read_base
from pyllama.core.weights import Layer, Weights
from pyllama.ggml import Tensor
from pyllama.ggml.gguf.metadata import Metadata
from pyllama.models.gemma import Gemma


class Gemma2(Gemma):
    name = "gemma2"
    hf_classes: ClassVar[tuple[str, ...]] = ("Gemma2ForCausalLM",)
    hf_defaults: ClassVar = Gemma.hf_defaults | {
        "query_pre_attn_scalar": 256,
        "sliding_window": 4096,
        "attn_logit_softcapping": 50.0,
        "final_logit_softcapping": 30.0,
    }
    hf_ffn_norm = "pre_feedforward_layernorm"
    # For the keys that a file lacks.
    window_period, window_size = 2, 4096
    attention_cap, logit_cap = 50.0, 30.0
    layers_of_27b: int | None = 46  # that model's scale is not by the width of its heads

    def __init__(self, metadata: Metadata) -> None:
        super().__init__(metadata)
        hp, name = self.hparams, self.name
        self.windows = read_windows(metadata, name, hp.n_layer, self.window_period, self.window_size)
        self.attention_cap = metadata.number(f"{name}.attn_logit_softcapping", self.attention_cap)
        self.logit_cap = metadata.number(f"{name}.final_logit_softcapping", self.logit_cap)
        if hp.n_layer == self.layers_of_27b and f"{name}.attention.scale" not in metadata:
            self.attention_scale = (hp.n_embd / hp.n_head) ** -0.5
        assert self.rope
        self._window_rope = self.window_rope(metadata, self.rope)

    def window_rope(self, metadata: Metadata, rope: RopeConfig) -> RopeConfig:
        """That of the layers with a window, which a context's settings do not change."""
        return replace(rope, base=read_base(metadata, f"{self.name}.rope.freq_base_swa", rope.base))

    def layer_rope(self, layer: int, rope: RopeConfig, n_ctx: int) -> RopeConfig:
        return self._window_rope if self.windows[layer] else rope

    def layer_weights(self, layer: int) -> Weights:
        return super().layer_weights(layer) | {
            "post_attention_norm": self.norm_weight("post_attention_layernorm"),
            "post_ffw_norm": self.norm_weight("post_feedforward_layernorm"),
        }

    def block(self, g: GraphBuilder, w: Layer, x: Tensor) -> Tensor:
        x = x + g.norm(self.self_attention(g, w, g.norm(x, w.attn_norm)), w.post_attention_norm)
        return x + g.norm(self.ffn(g, w, x), w.post_ffw_norm)

    def ffn(self, g: GraphBuilder, w: Layer, x: Tensor) -> Tensor:
        return g.gated_ffn(w, g.norm(x, w.ffn_norm), self.activation)

    @classmethod
    def keys_from_hf(cls, config: Metadata) -> dict[str, Any]:
        return super().keys_from_hf(config) | {
            **window_keys_from_hf(config, cls.window_period),
            "attention.scale": config.count("query_pre_attn_scalar", 1) ** -0.5,
            "attn_logit_softcapping": config.number("attn_logit_softcapping", 0.0),
            "final_logit_softcapping": config.number("final_logit_softcapping", 0.0),
        }
