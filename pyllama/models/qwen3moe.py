"""Qwen3's mixture of experts."""

from typing import Any

from pyllama.core.builder import GraphBuilder
from pyllama.core.layers.experts import expert_weights, mixture
from pyllama.core.weights import Layer, Weights
from pyllama.ggml import Tensor
from pyllama.ggml.gguf.metadata import Metadata
from pyllama.models.qwen2moe import qwen_expert_keys, read_qwen_routing
from pyllama.models.qwen3 import Qwen3


class Qwen3Moe(Qwen3):
    name = "qwen3moe"
    hf_classes = ("Qwen3MoeForCausalLM",)

    def __init__(self, metadata: Metadata) -> None:
        super().__init__(metadata)
        self.routing = read_qwen_routing(metadata, self, normalize=True)

    def ffn_weights(self, layer: int) -> Weights:
        return expert_weights(self.routing, self.hparams.n_embd, "mlp.gate", "mlp.experts")

    def ffn(self, g: GraphBuilder, w: Layer, x: Tensor) -> Tensor:
        return mixture(g, w, x, self.routing, "silu")

    @classmethod
    def sliding_layers(cls, config: Metadata, n_layer: int) -> list[bool]:
        return [True] * n_layer

    @classmethod
    def keys_from_hf(cls, config: Metadata) -> dict[str, Any]:
        return super().keys_from_hf(config) | qwen_expert_keys(config)
