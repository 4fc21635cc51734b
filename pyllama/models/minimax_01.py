"""MiniMax-Text-01 and M1: lightning attention in most layers, experts, and residuals that are taken after the norms."""

from typing import Any, ClassVar

import numpy as np

from pyllama.core.builder import GraphBuilder
from pyllama.core.hparams import per_layer, require_setting
from pyllama.core.layers.hybrid import layer_kinds, layer_values, periodic_layers
from pyllama.core.layers.mamba import split
from pyllama.core.layers.moe import MoeNames, MoeStyle, MoeTransformer, moe_keys_from_hf
from pyllama.core.spec import AttentionConfig
from pyllama.core.weights import Layer, Matrix, Vector, Weights
from pyllama.ggml import Tensor, constant, ops
from pyllama.ggml.gguf.metadata import Metadata
from pyllama.ggml.ops.scan_ops import ssm_scan, ssm_state_shape
from pyllama.ggml.types import Shape

_NAMES = MoeNames(router="block_sparse_moe.gate", experts="block_sparse_moe.experts", projections=("w1", "w3", "w2"))
# The residuals' factors, as transformers and as the authors name them.
_FACTORS = (("full_attn", "linear_attn", "mlp"), ("full_attention", "linear_attention", "mlp"))


class MiniMax01(MoeTransformer):
    name = "minimax-01"
    hf_classes = ("MiniMaxForCausalLM", "MiniMaxText01ForCausalLM", "MiniMaxM1ForCausalLM")
    hf_defaults: ClassVar = {"max_position_embeddings": 131072, "rms_norm_eps": 1e-5, "rope_theta": 1e6}
    hf_ignored = (*MoeTransformer.hf_ignored, ".slope_rate", "_decay")
    rope_style = "halves"
    partial_rope = True
    moe_style = MoeStyle(normalize="always", hf=_NAMES)

    def __init__(self, metadata: Metadata) -> None:
        super().__init__(metadata)
        n_layer, key = self.hparams.n_layer, f"{self.name}.attention.recurrent_layers"
        usual = periodic_layers(n_layer, metadata.count(f"{self.name}.full_attention_interval", 8))
        self.is_linear = per_layer(metadata, key, n_layer) if key in metadata else usual
        self.residual_factor = metadata.number(f"{self.name}.residual_scale")
        self.linear_epsilon = metadata.number(f"{self.name}.attention.linear_norm_epsilon", self.norm_epsilon)
        self.inner = self.hparams.n_head * self.hparams.head_dim

    def attention(self, layer: int) -> AttentionConfig | None:
        return None if self.is_linear[layer] else super().attention(layer)

    def states(self, layer: int) -> dict[str, Shape]:
        hp = self.hparams
        return {"scan": ssm_state_shape(self.inner, hp.n_head, hp.head_dim)} if self.is_linear[layer] else {}

    def attention_weights(self, layer: int) -> Weights:
        if not self.is_linear[layer]:
            return super().attention_weights(layer)
        return {
            "attn_qkv": Matrix(3 * self.inner, self.hparams.n_embd, hf="self_attn.qkv_proj"),
            "attn_norm_2": Vector(self.inner, hf="self_attn.norm"),
            "attn_gate": Matrix(self.inner, self.hparams.n_embd, hf="self_attn.output_gate"),
            "attn_output": Matrix(self.hparams.n_embd, self.inner, hf="self_attn.out_proj"),
        }

    def block(self, g: GraphBuilder, w: Layer, x: Tensor) -> Tensor:
        x = g.norm(x, w.attn_norm)
        x = g.norm(ops.affine(x, self.residual_factor) + self.self_attention(g, w, x), w.ffn_norm)
        return ops.affine(x, self.residual_factor) + self.feed_forward(g, w, x)

    def attend(self, g: GraphBuilder, w: Layer, x: Tensor) -> Tensor:
        """Lightning attention is the SSM scan with steps of one, keys as B and queries as C."""
        if not self.is_linear[g.layer]:
            return super().attend(g, w, x)
        hp, tokens = self.hparams, x.shape[0]
        qkv = ops.activate(g.linear(x, w.attn_qkv), "silu")
        q, k, v = split(qkv.reshape(tokens, hp.n_head, -1), *[hp.head_dim] * 3)
        slopes = 2 ** (-8 * np.arange(1, hp.n_head + 1) / hp.n_head) * (1 - g.layer / max(hp.n_layer - 1, 1) + 1e-5)
        steps = ops.affine(ops.columns(qkv, 0, hp.n_head), 0, 1)
        rates, skip = constant(-slopes[:, None]), constant(0 * slopes)
        y = g.carried(ssm_scan(v.reshape(tokens, -1), steps, rates, k, q, skip, g.state("scan"), g.flow))
        return ops.rms_norm(y, w.attn_norm_2.weight, self.linear_epsilon)

    @classmethod
    def keys_from_hf(cls, config: Metadata) -> dict[str, Any]:
        for key, only in {"postnorm": True, "shared_intermediate_size": 0, "sliding_window": None}.items():
            require_setting(config, key, only)
        names = [f"{name}_{{}}_factor" for name in _FACTORS[0]] + [f"layernorm_{name}_{{}}" for name in _FACTORS[1]]
        given = [name.format("alpha") for name in names if name.format("alpha") in config]
        factor = config.number(given[0]) if given else 1.0
        for name in names:
            require_setting(config, name.format("alpha"), factor)
            require_setting(config, name.format("beta"), 1)
        keys = super().keys_from_hf(config) | moe_keys_from_hf(config)
        n_layer = keys["block_count"]
        if "attn_type_list" in config:
            is_linear = [not kind for kind in layer_values(config, "attn_type_list", n_layer, Metadata.integer)]
        else:
            kinds = layer_kinds(config, "layer_types", ("linear_attention", "full_attention"), n_layer)
            is_linear = [kind == "linear_attention" for kind in kinds]
        return keys | {
            "rope.dimension_count": config.count("rotary_dim", keys["rope.dimension_count"]),
            "attention.recurrent_layers": np.array(is_linear),
            "attention.linear_norm_epsilon": 1e-6,
            "residual_scale": factor,
        }
