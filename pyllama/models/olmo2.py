"""OLMo 2 and 3: norms after attention and feed-forward, and on queries and keys. OLMo 3 has windows in most layers."""

from dataclasses import replace
from typing import Any

from pyllama.core.builder import GraphBuilder
from pyllama.core.layers.classic import Classic, section
from pyllama.core.layers.windows import read_windows, window_keys_from_hf
from pyllama.core.positions.rope import RopeConfig, hf_rope_parameters
from pyllama.core.weights import Layer, Vector, Weights
from pyllama.errors import UnsupportedError
from pyllama.ggml import Tensor
from pyllama.ggml.gguf.metadata import Metadata

_PERIOD = 4  # the last layer of so many has no window


class Olmo2(Classic):
    name = "olmo2"
    hf_classes = ("Olmo2ForCausalLM", "Olmo3ForCausalLM")
    rope_style = "halves"
    has_own_output = True

    def __init__(self, metadata: Metadata) -> None:
        super().__init__(metadata)
        self.windows = read_windows(metadata, self.name, self.hparams.n_layer, _PERIOD)

    def layer_rope(self, layer: int, rope: RopeConfig, n_ctx: int) -> RopeConfig | None:
        """A window needs no stretching."""
        return replace(rope, scaling="none", ext_factor=0.0, attn_factor=1.0) if self.windows[layer] else rope

    def layer_weights(self, layer: int) -> Weights:
        hp = self.hparams
        return {
            **self.attention_weights(layer),
            **self.qk_norm_weights(hp.n_head * hp.head_dim, hp.n_head_kv * hp.head_dim),
            "post_attention_norm": Vector(hp.n_embd, hf="post_attention_layernorm"),
            **self.ffn_weights(layer),
            "post_ffw_norm": Vector(hp.n_embd, hf="post_feedforward_layernorm"),
        }

    def block(self, g: GraphBuilder, w: Layer, x: Tensor) -> Tensor:
        x = x + g.norm(self.self_attention(g, w, x), w.post_attention_norm)
        return x + g.norm(self.feed_forward(g, w, x), w.post_ffw_norm)

    @classmethod
    def keys_from_hf(cls, config: Metadata) -> dict[str, Any]:
        if "Olmo3ForCausalLM" not in config["architectures"]:
            return super().keys_from_hf(config)
        config = Metadata({"rope_theta": 500000.0, "sliding_window": 4096, **config})
        keys = super().keys_from_hf(config)
        if "sliding_attention" in section(config, "rope_parameters"):
            kind, given = hf_rope_parameters(config, "sliding_attention")
            if (kind, given.number("rope_theta")) != ("default", keys["rope.freq_base"]):
                raise UnsupportedError("rope_parameters must give sliding_attention the same base, and no scaling")
        return keys | window_keys_from_hf(config, _PERIOD)
