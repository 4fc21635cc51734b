"""The first OLMo: the Llama block, with layer norms that have no weights, and a limit on queries, keys and values."""

from typing import Any

from pyllama.core.builder import GraphBuilder
from pyllama.core.layers.classic import Classic, read_clamp
from pyllama.core.weights import Layer, Weights
from pyllama.ggml import Tensor
from pyllama.ggml.gguf.metadata import Metadata


class Olmo(Classic):
    name = "olmo"
    hf_classes = ("OlmoForCausalLM", "OLMoForCausalLM")
    rope_style = "interleaved"
    centered_norms = True

    def __init__(self, metadata: Metadata) -> None:
        super().__init__(metadata)
        self.clamp = read_clamp(metadata, self.name)

    def model_weights(self) -> Weights:
        return {name: weight for name, weight in super().model_weights().items() if name != "output_norm"}

    def layer_weights(self, layer: int) -> Weights:
        return self.attention_weights(layer) | self.ffn_weights(layer)

    def final_norm(self, g: GraphBuilder, w: Layer, x: Tensor) -> Tensor:
        return g.norm(x, None)

    @classmethod
    def keys_from_hf(cls, config: Metadata) -> dict[str, Any]:
        keys = super().keys_from_hf(config) | {"attention.layer_norm_epsilon": 1e-5}  # fixed in the model's code
        return keys | ({"attention.clamp_kqv": config.number("clip_qkv")} if "clip_qkv" in config else {})
