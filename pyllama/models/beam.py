"""Beam: sandwich norms, residuals scaled by depth, gated attention, and scaled queries in the layers without RoPE."""

import math
from dataclasses import replace
from typing import Any, ClassVar

from pyllama.core.builder import GraphBuilder
from pyllama.core.layers.classic import section
from pyllama.core.layers.hybrid import periodic_layers
from pyllama.core.layers.moe import MoeStyle, MoeTransformer, moe_keys_from_hf
from pyllama.core.layers.transformer import gated
from pyllama.core.layers.windows import read_window_base, typed_layers, window_pattern_keys
from pyllama.core.weights import Layer, Matrix, TensorSpec, Values, Weights
from pyllama.errors import ModelFileError
from pyllama.ggml import Tensor, constant, ops
from pyllama.ggml.gguf.metadata import Metadata

_PERIOD = 6  # the last layer of so many, and the last of all, have no window
_POWER, _LENGTH = 0.1, 2048  # of the queries' scale


class _Gate(Matrix):
    """Its bias is declared apart, as it has a number for each head and not for each row."""

    def tensor_specs(self, prefix: str, name: str, hf_prefix: str) -> list[TensorSpec]:
        return [spec for spec in super().tensor_specs(prefix, name, hf_prefix) if not spec.name.endswith(".bias")]


def _added(x: Tensor, y: Tensor, n_terms: int) -> Tensor:
    """The stream with one more term, at the same variance."""
    return ops.affine(x, math.sqrt(1 - 1 / n_terms)) + ops.affine(y, n_terms**-0.5)


class Beam(MoeTransformer):
    name = "beam"
    hf_classes = ("BeamForCausalLM",)
    hf_defaults: ClassVar = {
        "final_logit_softcapping": 30.0,
        "first_k_dense_replace": 3,
        "head_dim": 128,
        "max_position_embeddings": 8192,
        "n_group": 8,
        "norm_topk_prob": True,
        "num_experts_per_tok": 8,
        "routed_scaling_factor": 2.5,
        "sliding_window": 512,
        "topk_group": 4,
    }
    hf_ffn_norm = "pre_feedforward_layernorm"
    rope_style = "halves"
    head_norms = post_norms = True
    moe_style = MoeStyle("sigmoid")

    def __init__(self, metadata: Metadata) -> None:
        super().__init__(metadata)
        self.windows = self.rope_layers = self.read_windows(metadata, None, None)
        self.window_base = read_window_base(metadata, self.name)
        self.logit_cap = metadata.number(f"{self.name}.final_logit_softcapping", 0.0)
        self._length = metadata.count(f"{self.name}.attention.temperature_length", _LENGTH)
        self._power = metadata.number(key := f"{self.name}.attention.temperature_scale", _POWER)
        if abs(self._power) > 1:
            raise ModelFileError(f"{key} is {self._power:g}, but must be between -1 and 1")

    def query_scale(self, position: int) -> float:
        return math.pow(1 + (position + 1) / self._length, self._power)

    def attention_weights(self, layer: int) -> Weights:
        hp = self.hparams
        return super().attention_weights(layer) | {
            "attn_gate": _Gate(hp.n_head * hp.value_dim, hp.n_embd, hf="self_attn.gate_proj"),
            "attn_gate.bias": Values((hp.n_head,), hf="self_attn.gate_bias", hf_suffix=""),
        }

    def self_attention(self, g: GraphBuilder, w: Layer, x: Tensor) -> Tensor:
        q, k, v = g.qkv(w, x)
        q, k = g.rope(g.norm(q, w.attn_q_norm)), g.rope(g.norm(k, w.attn_k_norm))
        y = g.attend(q if self.windows[g.layer] else g.by_position(q), k, v)
        bias = constant(w.values("attn_gate.bias").numpy().repeat(self.hparams.value_dim))
        return g.linear(gated(y, g.linear(x, replace(w.attn_gate, bias=bias))), w.attn_output)

    def block(self, g: GraphBuilder, w: Layer, x: Tensor) -> Tensor:
        y = self.self_attention(g, w, g.norm(x, w.attn_norm))
        x = _added(x, g.norm(y, w.post_attention_norm), 2 * g.layer + 2)
        y = self.feed_forward(g, w, g.norm(x, w.ffn_norm))
        return _added(x, g.norm(y, w.post_ffw_norm), 2 * g.layer + 3)

    @classmethod
    def keys_from_hf(cls, config: Metadata) -> dict[str, Any]:
        rope = section(config, "rope_parameters")
        config = Metadata({**config, "rope_parameters": rope.get("sliding_attention", dict(rope))})
        keys = super().keys_from_hf(config) | moe_keys_from_hf(config)
        slides = typed_layers(config) or [*periodic_layers(keys["block_count"] - 1, _PERIOD), False]
        keys |= window_pattern_keys(config, slides)
        return keys | {
            "attention.temperature_scale": _POWER,
            "attention.temperature_length": _LENGTH,
            "rope.freq_base_swa": keys["rope.freq_base"],
            "expert_gating_func": 2,
            "final_logit_softcapping": config.number("final_logit_softcapping", 0.0),
        }
