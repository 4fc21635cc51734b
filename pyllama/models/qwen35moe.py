"""Qwen3.5 and 3.6 with experts, and a shared expert that has a gate of its own."""

from typing import Any, ClassVar

from pyllama.core.layers.experts import Routing
from pyllama.core.weights import Weights
from pyllama.ggml.gguf.metadata import Metadata
from pyllama.models.qwen2moe import qwen_expert_keys, qwen_expert_weights, read_qwen_routing
from pyllama.models.qwen35 import Qwen35


class Qwen35Moe(Qwen35):
    name = "qwen35moe"
    hf_classes: ClassVar[tuple[str, ...]] = ("Qwen3_5MoeForConditionalGeneration", "Qwen3_5MoeForCausalLM")
    routing: Routing

    def __init__(self, metadata: Metadata) -> None:
        shared, dense = f"{self.name}.expert_shared_feed_forward_length", f"{self.name}.feed_forward_length"
        super().__init__(metadata if dense in metadata else Metadata({**metadata, dense: metadata.count(shared)}))
        self.routing = read_qwen_routing(metadata, self, normalize=True)
        self._shared_width = metadata.integer(shared, 0) or self.hparams.n_ff

    def ffn_weights(self, layer: int) -> Weights:
        return qwen_expert_weights(self.routing, self.hparams.n_embd, self._shared_width)

    @classmethod
    def keys_from_hf(cls, config: Metadata) -> dict[str, Any]:
        shared = config.count("shared_expert_intermediate_size", 512)
        config = Metadata({"intermediate_size": shared, "norm_topk_prob": True, **config})
        return super().keys_from_hf(config) | qwen_expert_keys(config) | {"expert_shared_feed_forward_length": shared}
