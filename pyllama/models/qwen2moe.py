"""Qwen1.5's and Qwen2's mixture of experts, with a shared expert that has a gate of its own."""

from typing import Any

from pyllama.core.architecture import Architecture
from pyllama.core.layers.experts import Routing, expert_weights, shared_expert_weights
from pyllama.core.layers.standard import require_setting
from pyllama.core.layers.windows import typed_layers
from pyllama.core.weights import Weights
from pyllama.ggml.gguf.metadata import Metadata
from pyllama.models.qwen2 import Qwen2


def read_qwen_routing(metadata: Metadata, model: Architecture, *, normalize: bool) -> Routing:
    """Early files lack the experts' width, which is then a share of the feed-forward length."""
    width = model.hparams.n_ff // metadata.count(f"{model.name}.expert_used_count")
    return Routing.read(metadata, model.name, width, normalize=normalize)


def qwen_expert_weights(routing: Routing, n_embd: int, shared_width: int) -> Weights:
    shared = shared_expert_weights(n_embd, shared_width, "mlp.shared_expert", scaler="mlp.shared_expert_gate")
    return expert_weights(routing, n_embd, "mlp.gate", "mlp.experts") | shared


def qwen_expert_keys(config: Metadata) -> dict[str, Any]:
    require_setting(config, "decoder_sparse_step", 1)
    require_setting(config, "mlp_only_layers", [])
    return {
        "expert_count": config.count("num_local_experts" if "num_local_experts" in config else "num_experts"),
        "expert_used_count": config.count("num_experts_per_tok"),
        "expert_feed_forward_length": config.count("moe_intermediate_size"),
        "expert_weights_norm": config.flag("norm_topk_prob", False),
    }


class Qwen2Moe(Qwen2):
    name = "qwen2moe"
    hf_classes = ("Qwen2MoeForCausalLM",)
    routing: Routing

    def __init__(self, metadata: Metadata) -> None:
        super().__init__(metadata)
        self.routing = read_qwen_routing(metadata, self, normalize=False)
        self.shared_width = metadata.integer(f"{self.name}.expert_shared_feed_forward_length", 0) or self.hparams.n_ff

    def ffn_weights(self, layer: int) -> Weights:
        return qwen_expert_weights(self.routing, self.hparams.n_embd, self.shared_width)

    @classmethod
    def sliding_layers(cls, config: Metadata, n_layer: int) -> list[bool]:
        """Every other one of the first layers, where Qwen2 has the last."""
        end = config.integer("max_window_layers")
        return typed_layers(config) or [layer % 2 == 0 and layer < end for layer in range(n_layer)]

    @classmethod
    def keys_from_hf(cls, config: Metadata) -> dict[str, Any]:
        shared = {"expert_shared_feed_forward_length": config.count("shared_expert_intermediate_size")}
        return super().keys_from_hf(config) | qwen_expert_keys(config) | shared
