"""OLMoE: a mixture of experts, with an RMS norm over all the query heads and another over all the key heads."""

from typing import Any, ClassVar

from pyllama.core.architecture import Architecture
from pyllama.core.builder import GraphBuilder
from pyllama.core.layers.experts import Routing, expert_weights, mixture
from pyllama.core.layers.standard import attention_weights, embedding_weights, require_setting, standard_keys_from_hf
from pyllama.core.weights import Layer, Vector, Weights
from pyllama.ggml import Tensor
from pyllama.ggml.gguf.metadata import Metadata


class Olmoe(Architecture):
    name = "olmoe"
    hf_classes = ("OlmoeForCausalLM",)
    hf_defaults: ClassVar = {"max_position_embeddings": 4096, "rms_norm_eps": 1e-5}
    rope_style = "halves"

    def __init__(self, metadata: Metadata) -> None:
        super().__init__(metadata)
        self.routing = Routing.read(metadata, self.name, self.hparams.n_ff, normalize=False)

    def model_weights(self) -> Weights:
        return embedding_weights(self.hparams)

    def layer_weights(self, layer: int) -> Weights:
        hp = self.hparams
        return {
            "attn_norm": Vector(hp.n_embd, hf="input_layernorm"),
            **attention_weights(hp, hf="self_attn"),
            "attn_q_norm": Vector(hp.n_head * hp.head_dim, hf="self_attn.q_norm"),
            "attn_k_norm": Vector(hp.n_head_kv * hp.head_dim, hf="self_attn.k_norm"),
            "ffn_norm": Vector(hp.n_embd, hf="post_attention_layernorm"),
            **expert_weights(self.routing, hp.n_embd, "mlp.gate", "mlp.experts"),
        }

    def block(self, g: GraphBuilder, w: Layer, x: Tensor) -> Tensor:
        q, k, v = g.qkv(w, g.norm(x, w.attn_norm))
        q, k = (
            g.rope(g.norm(heads.reshape(x.shape[0], -1), norm).reshape(*heads.shape))
            for heads, norm in ((q, w.attn_q_norm), (k, w.attn_k_norm))
        )
        x = x + g.linear(g.attend(q, k, v), w.attn_output)
        return x + mixture(g, w, g.norm(x, w.ffn_norm), self.routing, "silu")

    @classmethod
    def keys_from_hf(cls, config: Metadata) -> dict[str, Any]:
        require_setting(config, "hidden_act", "silu")
        require_setting(config, "clip_qkv", None)
        return standard_keys_from_hf(config) | {
            "expert_count": config.count("num_experts", 64),
            "expert_used_count": config.count("num_experts_per_tok", 8),
            "expert_weights_norm": config.flag("norm_topk_prob", False),
        }
