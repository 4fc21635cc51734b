"""Gemma 3: Gemma 2 with a norm on each query and key head. Five layers in six have a window, and their own RoPE."""

from dataclasses import replace
from typing import Any, ClassVar

from pyllama.core.builder import GraphBuilder
from pyllama.core.positions.rope import RopeConfig, hf_rope_parameters, read_base
from pyllama.core.weights import Layer, Weights
from pyllama.errors import UnsupportedError
from pyllama.ggml import Tensor
from pyllama.ggml.gguf.metadata import Metadata
from pyllama.models.gemma2 import Gemma2

_WINDOW_BASE = 10000.0


def _window_base(config: Metadata) -> float:
    """An older config.json has no parameters by type of layer, and its rope_scaling is for the other layers."""
    base = config.number("rope_local_base_freq", _WINDOW_BASE)
    if "sliding_attention" not in (config.get("rope_parameters") or {}):
        return base
    kind, given = hf_rope_parameters(Metadata({**config, "rope_theta": base}), "sliding_attention")
    if kind != "default":
        raise UnsupportedError(f"RoPE scaling of type {kind!r} is not supported in the layers with a window")
    return given.number("rope_theta")


class Gemma3(Gemma2):
    name = "gemma3"
    hf_classes: ClassVar[tuple[str, ...]] = ("Gemma3ForCausalLM", "Gemma3ForConditionalGeneration")
    hf_defaults: ClassVar = {  # the published 4B, 12B and 27B leave many out
        "vocab_size": 262208,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "query_pre_attn_scalar": 256,
        "max_position_embeddings": 131072,
        "sliding_window": 4096,
        "rope_theta": 1e6,
        "tie_word_embeddings": True,
    }
    window_period, window_size = 6, 0
    attention_cap, logit_cap = 0.0, 0.0
    layers_of_27b: int | None = 62

    def window_rope(self, metadata: Metadata, rope: RopeConfig) -> RopeConfig:
        base = read_base(metadata, f"{self.name}.rope.freq_base_swa", _WINDOW_BASE)
        return replace(rope, base=base, scaling="none", ext_factor=0.0, attn_factor=1.0, divisors=None)

    def layer_weights(self, layer: int) -> Weights:
        width = self.attentions[layer].key_width
        return super().layer_weights(layer) | self.qk_norm_weights(width, width)

    def embed(self, g: GraphBuilder, w: Layer) -> Tensor:
        """Embeddings that are given, such as an image's, are not scaled."""
        return g.inputs.embeddings if g.takes_embeddings else super().embed(g, w)

    @classmethod
    def keys_from_hf(cls, config: Metadata) -> dict[str, Any]:
        return super().keys_from_hf(config) | {"rope.freq_base_swa": _window_base(config)}
