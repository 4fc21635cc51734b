"""Qwen3.5 and 3.6: three layers of the gated delta rule to each of gated attention, and an MTP layer."""

from collections.abc import Collection
from dataclasses import replace
from typing import Any, ClassVar

from pyllama.core.builder import GraphBuilder
from pyllama.core.layers.delta_net import DeltaNet, delta_keys_from_hf
from pyllama.core.layers.mtp import joining_weights, with_mtp_layers
from pyllama.core.layers.standard import attention_weights, require_setting
from pyllama.core.layers.transformer import Transformer
from pyllama.core.positions.mrope import MRope, mrope_keys_from_hf
from pyllama.core.spec import AttentionConfig
from pyllama.core.weights import Layer, Matrix, Weights, plus_one
from pyllama.ggml import Tensor, ops
from pyllama.ggml.gguf.metadata import Metadata
from pyllama.ggml.types import Shape

_MTP_NAMES = {
    "mtp.layers.0.": "",
    "mtp.fc.": "eh_proj.",
    "mtp.pre_fc_norm_embedding.": "enorm.",
    "mtp.pre_fc_norm_hidden.": "hnorm.",
    "mtp.norm.": "shared_head.norm.",
}


class Qwen35(Transformer):
    name = "qwen35"
    hf_classes: ClassVar[tuple[str, ...]] = (
        "Qwen3_5ForConditionalGeneration",
        "Qwen3_5ForCausalLM",
        "Qwen3_5TextModel",
    )
    hf_defaults: ClassVar = {"head_dim": 256, "partial_rotary_factor": 0.25, "max_position_embeddings": 32768}
    rope_style = "halves"
    partial_rope = True
    hf_norm_plus_one = True
    rope_sections: ClassVar[tuple[int, ...]] = (11, 11, 10)  # of M-RoPE, unless config.json has others
    groups_heads = False  # of the delta rule
    projection = "cls.output"
    ffn_norm = "post_attention_norm"

    def __init__(self, metadata: Metadata) -> None:
        super().__init__(metadata)
        self._delta = DeltaNet.read(metadata, self.name, self.hparams, self.groups_heads)
        if self.rope_sections:
            self.mrope = MRope.read(metadata, self.name, interleaved=True)

    def attention(self, layer: int) -> AttentionConfig | None:
        return None if layer in self._delta.layers else super().attention(layer)

    def states(self, layer: int) -> dict[str, Shape]:
        return self._delta.states() if layer in self._delta.layers else {}

    def attention_weights(self, layer: int) -> Weights:
        hp = self.hparams
        if layer in self._delta.layers:
            return self._delta.weights(hp.n_embd)
        return {
            **attention_weights(replace(hp, n_head=2 * hp.n_head), hf="self_attn"),  # a gate after each query
            "attn_output": Matrix(hp.n_embd, hp.n_head * hp.value_dim, hf="self_attn.o_proj"),
            **self.qk_norm_weights(hp.head_dim, hp.head_dim),
        }

    def prediction_weights(self, layer: int) -> Weights:
        own = joining_weights(self.hparams)
        own |= {name: replace(weight, from_hf=plus_one) for name, weight in own.items() if name.endswith("norm")}
        return self.layer_weights(layer) | own

    def self_attention(self, g: GraphBuilder, w: Layer, x: Tensor) -> Tensor:
        if g.layer in self._delta.layers:
            return self._delta.mix(g, w, x)
        both, k, v = g.qkv(w, x)
        width = self.hparams.head_dim
        q, gate = ops.columns(both, 0, width), ops.columns(both, width, 2 * width)
        y = self.attend_heads(g, w, x, (g.rope(g.norm(q, w.attn_q_norm)), g.rope(g.norm(k, w.attn_k_norm)), v))
        return g.linear(ops.activate(gate.reshape(x.shape[0], -1), "sigmoid", y), w.attn_output)

    def attend_heads(self, g: GraphBuilder, w: Layer, x: Tensor, heads: tuple[Tensor, Tensor, Tensor]) -> Tensor:
        """Attention with the queries, keys and values that were made of `x`."""
        return g.attend(*heads)

    @classmethod
    def settings_from_hf_names(cls, names: Collection[str]) -> dict[str, Any]:
        """config.json may count an MTP layer that a fine-tune dropped, or leave out one that is there."""
        return {"mtp_num_hidden_layers": int(any(name.endswith("mtp.fc.weight") for name in names))}

    @classmethod
    def keys_from_hf(cls, config: Metadata) -> dict[str, Any]:
        require_setting(config, "attn_output_gate", True)
        require_setting(config, "output_gate_type", "silu", "swish")
        extra = config.integer("mtp_num_hidden_layers", 0)
        keys = with_mtp_layers(super().keys_from_hf(config), extra)
        if cls.rope_sections:
            keys |= mrope_keys_from_hf(config, cls.rope_sections)
        if config.get("architectures") == ["MiniCPMV4_7ForConditionalGeneration"]:
            keys["rope.section_order"] = "zyxt"  # as llama.cpp places that model's images
        return keys | delta_keys_from_hf(config, extra)

    def declared_name(self, hf_name: str) -> str | None:
        name = super().declared_name(hf_name)
        for theirs, ours in _MTP_NAMES.items():
            if name and name.startswith(theirs):
                return name.replace(theirs, f"layers.{self.hparams.n_layer}.{ours}")
        return name
