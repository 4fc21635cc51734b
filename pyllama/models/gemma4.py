"""Gemma 4: Gemma 3 with normed values, and wider heads in the layers that have no window.

The small models add an embedding for each layer, and their last layers read the keys and values of earlier ones. The
large ones use keys as values, and may have experts beside each feed-forward block.
"""

import re
from dataclasses import replace
from typing import Any, ClassVar

import numpy as np

from pyllama.core.builder import GraphBuilder
from pyllama.core.layers.experts import Routing, expert_weights, mixture
from pyllama.core.layers.per_layer_embeddings import (
    per_layer_inputs,
    per_layer_model_weights,
    per_layer_update,
    per_layer_weights,
)
from pyllama.core.layers.standard import attention_weights, gated_ffn_weights
from pyllama.core.layers.windows import kv_source, sliding_layers
from pyllama.core.positions.rope import DIVISORS, RopeConfig, divisor_weights, read_width
from pyllama.core.spec import AttentionConfig
from pyllama.core.weights import ExpertStack, Layer, Parameter, Values, Vector, Weights
from pyllama.errors import UnsupportedError
from pyllama.ggml import Tensor, ops
from pyllama.ggml.gguf.metadata import Metadata
from pyllama.models.gemma3 import Gemma3

_OF_KEYS_AND_VALUES = re.compile(
    r"(?:blk|layers)\.([0-9]{1,9})\.(?:self_attn\.[kv]_(?:proj|norm)|attn_[kv](?:_norm)?)\."
)


def _global_heads(config: Metadata, slides: list[bool]) -> tuple[int, int]:
    """The number of key heads, and their width, in the layers that have no window."""
    count = config.count("num_key_value_heads")
    if not isinstance(listed := config.get("per_layer_config"), dict):
        own_count = config.count("num_global_key_value_heads", count) if config.flag("attention_k_eq_v") else count
        return own_count, config.count("global_head_dim")
    by_layer = {str(layer).lstrip("0") or "0": changes for layer, changes in listed.items()}
    found = [by_layer.get(str(layer), {}) for layer in range(len(slides))]
    first = found[slides.index(False)]
    fits = isinstance(first, dict) and first.keys() <= {"head_dim", "num_key_value_heads"}
    if not fits or found != [{} if one else first for one in slides]:
        raise UnsupportedError("per_layer_config may only give all layers of full_attention the same other heads")
    return Metadata(first).count("num_key_value_heads", count), Metadata(first).count("head_dim", config["head_dim"])


class Gemma4(Gemma3):
    name = "gemma4"
    hf_classes: ClassVar[tuple[str, ...]] = tuple(
        f"Gemma4{family}For{task}" for family in ("", "Unified") for task in ("CausalLM", "ConditionalGeneration")
    )
    hf_defaults: ClassVar = {
        "head_dim": 256,
        "global_head_dim": 512,
        "attention_k_eq_v": False,
        "max_position_embeddings": 131072,
        "sliding_window": 512,
        "rope_parameters": {
            "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6}
        },
        "tie_word_embeddings": True,
    }
    sizes_vary = True
    hf_norm_plus_one = False
    logit_cap, layers_of_27b = 30.0, None

    def __init__(self, metadata: Metadata) -> None:
        self._window_width = metadata.count(f"{self.name}.attention.key_length_swa")
        super().__init__(metadata)
        hp = self.hparams
        self.attention_scale = metadata.number(f"{self.name}.attention.scale", 0.0) or 1.0
        self._first_sharing = hp.n_layer - metadata.integer(f"{self.name}.attention.shared_kv_layers", 0)
        self._input_width = metadata.integer(f"{self.name}.embedding_length_per_layer_input", 0)
        has_experts = metadata.integer(f"{self.name}.expert_count", 0) > 0
        self.routing = Routing.read(metadata, self.name, hp.n_ff, normalize=True) if has_experts else None

    def window_rope(self, metadata: Metadata, rope: RopeConfig) -> RopeConfig:
        width = read_width(metadata, f"{self.name}.rope.dimension_count_swa", self._window_width)
        return replace(super().window_rope(metadata, rope), width=width)

    def attention(self, layer: int) -> AttentionConfig:
        window, source = self.windows[layer], kv_source(self.windows, layer, self._first_sharing)
        width = self._window_width if window else self.hparams.head_dim
        heads = self.hparams.of_layer(layer).n_head
        kv_heads = self.hparams.of_layer(layer if source is None else source).n_head_kv
        own = AttentionConfig(heads, kv_heads, width, width, self.attention_scale, window, source=source)
        return replace(own, stays_causal=self.causal and not window)

    def model_weights(self) -> Weights:
        weights = super().model_weights() | divisor_weights(self.rope, DIVISORS)
        return weights | (per_layer_model_weights(self.hparams, self._input_width) if self._input_width else {})

    def layer_weights(self, layer: int) -> Weights:
        hp, own, inputs = self.hparams, self.attentions[layer], self._input_width
        sizes = replace(hp, n_head=own.heads, n_head_kv=own.kv_heads, head_dim=own.key_width, value_dim=own.key_width)
        weights = super().layer_weights(layer) | attention_weights(sizes, hf="self_attn")
        weights |= gated_ffn_weights(hp, hf="mlp", width=hp.of_layer(layer).n_ff)
        weights["attn_v"] = replace(weights["attn_v"], optional=True)
        weights["layer_output_scale"] = Vector(1, hf="layer_scalar", hf_suffix="", optional=True)
        if own.source is not None:
            del weights["attn_k"], weights["attn_v"], weights["attn_k_norm"]
        if inputs:
            weights |= per_layer_weights(hp.n_embd, inputs)
        return weights | (self._expert_weights(self.routing) if self.routing else {})

    def _expert_weights(self, routing: Routing) -> Weights:
        usual = expert_weights(routing, self.hparams.n_embd, "router.proj", "experts")
        joined = replace(usual["ffn_gate_up_exps"], hf="experts.gate_up_proj", hf_suffix="", optional=False)
        down = usual["ffn_down_exps"]
        assert isinstance(down, ExpertStack)
        return usual | {
            **{name: replace(usual[name], hf=None, otherwise=None) for name in ("ffn_gate_exps", "ffn_up_exps")},
            "ffn_gate_up_exps": replace(joined, replaced_by="ffn_gate_exps"),
            "ffn_gate_inp.scale": Values((self.hparams.n_embd,), hf="router.scale", hf_suffix=""),
            "ffn_down_exps": replace(down, hf_scale="router.per_expert_scale"),
            "post_ffw_norm_1": self.norm_weight("post_feedforward_layernorm_1"),
            "pre_ffw_norm_2": self.norm_weight("pre_feedforward_layernorm_2"),
            "post_ffw_norm_2": self.norm_weight("post_feedforward_layernorm_2"),
        }

    def skips(self, tensor: str) -> bool:
        """The first checkpoints, and files of them, have keys and values in the layers that share."""
        match = _OF_KEYS_AND_VALUES.match(tensor)
        return bool(match and int(match[1]) >= self._first_sharing) or super().skips(tensor)

    def declared_name(self, hf_name: str) -> str | None:
        name = super().declared_name(hf_name)
        return None if name and self.skips(name) else name

    def forward(self, g: GraphBuilder) -> list[Tensor]:
        states, width = [self.embed(g, g.weights)], self._input_width
        inputs = per_layer_inputs(g, states[0]) if width else None
        for w in g.layers():
            x = self.block(g, w, states[-1])
            if inputs:
                x = x + per_layer_update(g, w, x, inputs)
            scale = w.get("layer_output_scale")
            states.append(g.steer(ops.affine(x, scale.weight.numpy().item()) if scale else x))
        return [*states[:-1], self.final_norm(g, g.weights, states[-1])]

    def attend(self, g: GraphBuilder, w: Layer, x: Tensor) -> Tensor:
        own = self.attentions[g.layer]

        def heads(parameter: Parameter | None) -> Tensor | None:
            return g.linear(x, parameter).reshape(x.shape[0], -1, own.key_width) if parameter else None

        q, k, v = g.qkv(w, x) if w.get("attn_qkv") else (heads(w.get(f"attn_{part}")) for part in "qkv")
        assert q
        q = g.rope(g.norm(q, w.attn_q_norm))
        if k is None or own.source is not None:
            return g.attend(q, None, None)
        return g.attend(q, g.rope(g.norm(k, w.attn_k_norm)), g.norm(v or k, None))

    def ffn(self, g: GraphBuilder, w: Layer, x: Tensor) -> Tensor:
        dense, scale = super().ffn(g, w, x), w.tensor("ffn_gate_inp.scale")
        if not (self.routing and scale):
            return dense
        routed = ops.affine(g.norm(x, Parameter(scale, None)), self.hparams.n_embd**-0.5)
        logits = g.linear(routed, replace(w.ffn_gate_inp, scale=None))  # this `scale` is the norm's, above
        routing = replace(self.routing, scales_are_trained=True)
        mixed = mixture(g, w, g.norm(x, w.pre_ffw_norm_2), routing, "gelu", logits)
        return g.norm(dense, w.post_ffw_norm_1) + g.norm(mixed, w.post_ffw_norm_2)

    @classmethod
    def keys_from_hf(cls, config: Metadata) -> dict[str, Any]:
        keys = super().keys_from_hf(config)
        slides = [*sliding_layers(config, cls.window_period)[:-1], False]  # as transformers has it
        (kv_heads, width), shared = _global_heads(config, slides), config.integer("num_kv_shared_layers", 0)
        for key in ("attention.key_length", "attention.value_length", "rope.dimension_count"):
            keys[f"{key}_swa"], keys[key] = keys[key], width
        if kv_heads != (usual := keys["attention.head_count_kv"]):
            keys["attention.head_count_kv"] = np.array([usual if one else kv_heads for one in slides], np.int32)
        if config.flag("use_double_wide_mlp", False):
            doubled = [layer >= len(slides) - shared for layer in range(len(slides))]
            widths = [keys["feed_forward_length"] * (1 + is_doubled) for is_doubled in doubled]
            keys["feed_forward_length"] = np.array(widths, np.int32)
        if config.flag("enable_moe_block", False):
            size = "expert_intermediate_size" if "expert_intermediate_size" in config else "moe_intermediate_size"
            keys["expert_count"], keys["expert_used_count"] = config.count("num_experts"), config.count("top_k_experts")
            keys["expert_feed_forward_length"] = config.count(size)
        return keys | {
            "attention.sliding_window_pattern": np.array(slides),
            "attention.shared_kv_layers": shared,
            "embedding_length_per_layer_input": config.integer("hidden_size_per_layer_input", 0),
        }
