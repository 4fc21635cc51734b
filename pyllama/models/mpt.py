"""MPT, Replit and SEA-LION: GPT-2's block, with ALiBi or learned positions, and most other things optional."""

from collections.abc import Mapping
from typing import Any

from pyllama.core.builder import GraphBuilder
from pyllama.core.layers.classic import Classic, fused_attention_weights, plain_ffn_weights, read_clamp, section
from pyllama.core.layers.standard import require_setting
from pyllama.core.weights import Layer, Table, Values, Vector, Weights
from pyllama.ggml import Tensor, constant, ops
from pyllama.ggml.gguf.metadata import Metadata


class Mpt(Classic):
    name = "mpt"
    hf_classes = ("MPTForCausalLM", "MptForCausalLM")
    hf_prefix, hf_layers = "transformer.", "blocks"
    centered_norms = True
    usual_activation = "gelu"
    hf_embedding = "wte"

    def __init__(self, metadata: Metadata) -> None:
        super().__init__(metadata)
        self.clamp = read_clamp(metadata, self.name)
        self.max_alibi_bias = metadata.number("mpt.attention.max_alibi_bias", 0.0)
        if not self.max_alibi_bias or metadata.flag("mpt.learned_positions", False):
            self.n_positions = self.hparams.n_ctx_train

    @classmethod
    def keys_from_tensors(cls, metadata: Metadata, tensors: Mapping[str, Tensor]) -> dict[str, Any]:
        has_both = "position_embd.weight" in tensors and metadata.number("mpt.attention.max_alibi_bias", 0.0)
        return {"learned_positions": True} if has_both else {}

    def model_weights(self) -> Weights:
        hp = self.hparams
        positions = Table(hp.n_ctx_train, hp.n_embd, keep_f32=True, hf="wpe", optional=True)
        return super().model_weights() | _norm("output_norm", hp.n_embd, "norm_f") | {"position_embd": positions}

    def layer_weights(self, layer: int) -> Weights:
        hp = self.hparams
        return {
            **_norm("attn_norm", hp.n_embd, "norm_1"),
            **fused_attention_weights(hp, "attn.Wqkv", "attn.out_proj"),
            **_norm("attn_q_norm", hp.n_head * hp.head_dim, "attn.q_ln", optional=True),
            **_norm("attn_k_norm", hp.n_head_kv * hp.head_dim, "attn.k_ln", optional=True),
            **_norm("ffn_norm", hp.n_embd, "norm_2"),
            **plain_ffn_weights(hp, "ffn.up_proj", "ffn.down_proj"),
            "ffn.act.scales": Values((hp.n_ff,), hf="ffn.act", hf_suffix=".scales", optional=True),  # from AWQ
        }

    def embed(self, g: GraphBuilder, w: Layer) -> Tensor:
        x, positions = super().embed(g, w), w.get("position_embd")
        return x + g.lookup(positions, g.inputs.positions) if positions else x

    def feed_forward(self, g: GraphBuilder, w: Layer, x: Tensor) -> Tensor:
        hidden, divisors = ops.activate(g.linear(x, w.ffn_up), self.activation), w.tensor("ffn.act.scales")
        return g.linear(hidden * constant(1 / divisors.numpy()) if divisors else hidden, w.ffn_down)

    @classmethod
    def keys_from_hf(cls, config: Metadata) -> dict[str, Any]:
        attention, ffn = section(config, "attn_config"), section(config, "ffn_config")
        require_setting(config, "norm_type", "low_precision_layernorm", "layernorm")
        require_setting(config, "logit_scale", 1)
        require_setting(ffn, "ffn_type", "mptmlp")
        require_setting(section(ffn, "ffn_act_fn"), "name", "gelu")
        require_setting(attention, "sliding_window_size", -1)
        for setting in ("prefix_lm", "qk_gn", "rope", "attn_logit_softcapping"):
            require_setting(attention, setting, False)
        keys = super().keys_from_hf(config)
        width = int(config.number("expansion_ratio", 4.0) * keys["embedding_length"])
        keys["feed_forward_length"] = ffn.count("ffn_hidden_size", width)
        kv_heads = 1 if attention.get("attn_type") == "multiquery_attention" else keys["attention.head_count"]
        keys["attention.head_count_kv"] = attention.count("kv_n_heads", kv_heads)
        keys["attention.max_alibi_bias"] = attention.number("alibi_bias_max", 8.0) * attention.flag("alibi", True)
        optional = {"attention.clamp_kqv": "clip_qkv", "attention.scale": "softmax_scale"}
        return keys | {key: attention.number(name) for key, name in optional.items() if name in attention}


def _norm(name: str, width: int, hf: str, *, optional: bool = False) -> Weights:
    """With or without a bias."""
    bias = Values((width,), hf=hf, hf_suffix=".bias", optional=True)
    return {name: Vector(width, hf=hf, optional=optional), f"{name}.bias": bias}
