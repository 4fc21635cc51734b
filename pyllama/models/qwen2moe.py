"""Qwen1.5's and Qwen2's mixture of experts, with a shared expert that has a gate of its own."""

from typing import Any

from pyllama.core.architecture import Architecture
from pyllama.core.builder import GraphBuilder
from pyllama.core.layers.experts import Routing, expert_weights, feed_forward, shared_expert_weights
from pyllama.core.layers.standard import attention_weights, embedding_weights, require_setting, standard_keys_from_hf
from pyllama.core.weights import Layer, Vector, Weights
from pyllama.ggml import Tensor
from pyllama.ggml.metadata import Metadata


def read_qwen_routing(metadata: Metadata, model: Architecture, *, normalize: bool) -> Routing:
    """Early files lack the experts' width, which is then a share of the feed-forward length."""
    width = model.hparams.n_ff // metadata.count(f"{model.name}.expert_used_count")
    return Routing.read(metadata, model.name, width, normalize=normalize)


def qwen_expert_keys(config: Metadata) -> dict[str, Any]:
    require_setting(config, "decoder_sparse_step", 1)
    require_setting(config, "mlp_only_layers", [])
    return {
        "expert_count": config.count("num_local_experts" if "num_local_experts" in config else "num_experts"),
        "expert_used_count": config.count("num_experts_per_tok"),
        "expert_feed_forward_length": config.count("moe_intermediate_size"),
        "expert_weights_norm": config.flag("norm_topk_prob", False),
    }


class Qwen2Moe(Architecture):
    name = "qwen2moe"
    hf_classes = ("Qwen2MoeForCausalLM",)
    rope_style = "halves"

    def __init__(self, metadata: Metadata) -> None:
        super().__init__(metadata)
        self.routing = read_qwen_routing(metadata, self, normalize=False)
        self.shared_width = metadata.integer(f"{self.name}.expert_shared_feed_forward_length", 0) or self.hparams.n_ff

    def model_weights(self) -> Weights:
        return embedding_weights(self.hparams)

    def layer_weights(self, layer: int) -> Weights:
        hp = self.hparams
        return {
            "attn_norm": Vector(hp.n_embd, hf="input_layernorm"),
            **attention_weights(hp, hf="self_attn"),
            "ffn_norm": Vector(hp.n_embd, hf="post_attention_layernorm"),
            **expert_weights(self.routing, hp.n_embd, "mlp.gate", "mlp.experts"),
            **shared_expert_weights(hp.n_embd, self.shared_width, "mlp.shared_expert", scaler="mlp.shared_expert_gate"),
        }

    def block(self, g: GraphBuilder, w: Layer, x: Tensor) -> Tensor:
        q, k, v = g.qkv(w, g.norm(x, w.attn_norm))
        x = x + g.linear(g.attend(g.rope(q), g.rope(k), v), w.attn_output)
        return x + feed_forward(g, w, g.norm(x, w.ffn_norm), self.routing, "silu")

    @classmethod
    def keys_from_hf(cls, config: Metadata) -> dict[str, Any]:
        require_setting(config, "hidden_act", "silu")
        require_setting(config, "use_sliding_window", False)
        shared = {"expert_shared_feed_forward_length": config.count("shared_expert_intermediate_size")}
        return standard_keys_from_hf(config) | qwen_expert_keys(config) | shared
