"""Phi-3.5-MoE: Phi-3's attention, with layer norms, and with experts that are weighed by SparseMixer."""

from typing import Any, ClassVar

from pyllama.core.builder import GraphBuilder
from pyllama.core.layers.experts import Routing, chosen_experts, expert_weights
from pyllama.core.layers.standard import attention_weights, require_setting
from pyllama.core.positions.rope import hf_rope_parameters
from pyllama.core.weights import Layer, Weights
from pyllama.errors import UnsupportedError
from pyllama.ggml import Tensor
from pyllama.ggml.gguf.metadata import Metadata
from pyllama.ggml.ops import expert_ops
from pyllama.models.phi3 import Phi3

_JITTER = 0.01


class PhiMoe(Phi3):
    name = "phimoe"
    hf_classes = ("PhiMoEForCausalLM", "PhimoeForCausalLM")
    hf_defaults: ClassVar = {**Phi3.hf_defaults, "max_position_embeddings": 131072, "rope_theta": 1e6}
    centered_norms = norm_biases = True
    routing: Routing

    def __init__(self, metadata: Metadata) -> None:
        epsilon = metadata.number("phimoe.attention.layer_norm_rms_epsilon")  # llama.cpp takes these for RMS norms
        super().__init__(Metadata({**metadata, "phimoe.attention.layer_norm_epsilon": epsilon}))
        self.routing = Routing.read(metadata, self.name, self.hparams.n_ff, normalize=False)

    def attention_weights(self, layer: int) -> Weights:
        return attention_weights(self.hparams, hf="self_attn")

    def ffn_weights(self, layer: int) -> Weights:
        n_embd, moe = self.hparams.n_embd, "block_sparse_moe"
        return expert_weights(self.routing, n_embd, f"{moe}.gate", f"{moe}.experts", ("w1", "w3", "w2"))

    def feed_forward(self, g: GraphBuilder, w: Layer, x: Tensor) -> Tensor:
        logits = g.linear(x, w.ffn_gate_inp)
        chosen, shares = expert_ops.top_k(logits, self.routing.used), expert_ops.sparse_mixer(logits, 2 * _JITTER)
        y, places = chosen_experts(g, w, x, chosen, "silu")
        return expert_ops.mix_experts(y, places, shares, chosen, expert_ops.MixExperts(normalize=False, scale=1.0))

    @classmethod
    def keys_from_hf(cls, config: Metadata) -> dict[str, Any]:
        require_setting(config, "router_jitter_noise", _JITTER)
        require_setting(config, "num_experts_per_tok", 2)
        keys, rope = super().keys_from_hf(config), hf_rope_parameters(config)[1]
        if rope.get("short_mscale") != rope.get("long_mscale"):
            raise UnsupportedError("short_mscale and long_mscale differ, but a GGUF file has one magnitude for both")
        if "short_mscale" in rope:
            keys["rope.scaling.attn_factor"] = rope.number("short_mscale")
        return keys | {"expert_count": config.count("num_local_experts", 16), "expert_used_count": 2}
