"""Qwen3's mixture of experts."""

from typing import Any

from pyllama.core.layers.experts import Routing, expert_weights
from pyllama.core.weights import Weights
from pyllama.ggml.gguf.metadata import Metadata
from pyllama.models.qwen2moe import qwen_expert_keys, read_qwen_routing
from pyllama.models.qwen3 import Qwen3


class Qwen3Moe(Qwen3):
    name = "qwen3moe"
    hf_classes = ("Qwen3MoeForCausalLM",)
    routing: Routing

    def __init__(self, metadata: Metadata) -> None:
        super().__init__(metadata)
        self.routing = read_qwen_routing(metadata, self, normalize=True)

    def ffn_weights(self, layer: int) -> Weights:
        return expert_weights(self.routing, self.hparams.n_embd, "mlp.gate", "mlp.experts")

    @classmethod
    def sliding_layers(cls, config: Metadata, n_layer: int) -> list[bool]:
        return [True] * n_layer

    @classmethod
    def keys_from_hf(cls, config: Metadata) -> dict[str, Any]:
        return super().keys_from_hf(config) | qwen_expert_keys(config)
