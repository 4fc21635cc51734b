"""Llama 4 Scout and Maverick: chunked attention, some layers without RoPE, and experts that weigh their input."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar

import numpy as np

from pyllama.core.builder import GraphBuilder
from pyllama.core.layers.experts import expert_ffn
from pyllama.core.layers.hybrid import layer_kinds, layer_values, listed_layers, periodic_layers
from pyllama.core.layers.moe import MoeNames, MoeStyle, MoeTransformer
from pyllama.core.layers.standard import attention_weights
from pyllama.core.layers.windows import read_rope_layers, read_window_base
from pyllama.core.positions.rope import DIVISORS, divisor_weights
from pyllama.core.spec import AttentionConfig
from pyllama.core.weights import Layer, Weights, transposed
from pyllama.ggml import Tensor, ops
from pyllama.ggml.gguf.metadata import Metadata
from pyllama.ggml.ops import expert_ops
from pyllama.ggml.ops.expert_ops import MixExperts
from pyllama.ggml.types import Floats

_PERIOD, _CHUNK = 4, 8192  # the last layer of each period has neither chunks nor RoPE
_MAVERICK_EXPERTS = 128  # it has no QK norm, which llama.cpp's files do not record
_HF = MoeNames(
    dense="feed_forward",
    router="feed_forward.router",
    experts="feed_forward.experts",
    shared="feed_forward.shared_expert",
)


def _half(columns: Floats, index: int) -> Floats:
    return np.split(columns.T, 2)[index]


class Llama4(MoeTransformer):
    name = "llama4"
    hf_classes = ("Llama4ForCausalLM", "Llama4ForConditionalGeneration")
    hf_defaults: ClassVar = {
        "attention_chunk_size": _CHUNK,
        "head_dim": 128,
        "max_position_embeddings": 131072,
        "num_experts_per_tok": 1,
        "rms_norm_eps": 1e-5,
        "rope_theta": 500000.0,
    }
    rope_style = "interleaved"
    moe_style = MoeStyle("sigmoid", n_shared=1, hf=_HF)

    def __init__(self, metadata: Metadata) -> None:
        super().__init__(metadata)
        key, n_layer = f"{self.name}.attention", self.hparams.n_layer
        has_chunks = bool(metadata.integer(f"{key}.sliding_window", _CHUNK))  # which gives no size
        self.windows = [0] * n_layer
        if has_chunks:
            size = metadata.count(f"{key}.chunk_size", _CHUNK)
            self.windows = [size * bool(window) for window in self.read_windows(metadata, _PERIOD, _CHUNK)]
        self.rope_layers = read_rope_layers(metadata, self.name, periodic_layers(n_layer, _PERIOD * has_chunks))
        self.window_base = read_window_base(metadata, self.name)
        is_maverick = metadata.integer(f"{self.name}.expert_count", 0) == _MAVERICK_EXPERTS
        self._has_qk_norm = metadata.flag(f"{key}.qk_norm", not is_maverick)
        self._temperature_scale = metadata.number(f"{key}.temperature_scale", 0.1)
        self._temperature_length = abs(metadata.integer(f"{key}.temperature_length", 0)) or _CHUNK

    def sparse_layers(self, metadata: Metadata) -> Callable[[int], bool]:
        step = metadata.integer(f"{self.name}.interleave_moe_layer_step")
        return super().sparse_layers(metadata) or (lambda layer: step > 0 and (layer + 1) % step == 0)

    def attention(self, layer: int) -> AttentionConfig | None:
        own = super().attention(layer)
        return own and replace(own, chunked=bool(own.window))

    def query_scale(self, position: int) -> float:
        return 1 + self._temperature_scale * math.log1p((position + 1) // self._temperature_length)

    def model_weights(self) -> Weights:
        return super().model_weights() | divisor_weights(self.rope, DIVISORS)

    def attention_weights(self, layer: int) -> Weights:
        return attention_weights(self.hparams, "self_attn")

    def ffn_weights(self, layer: int) -> Weights:
        """A checkpoint has each expert's matrices transposed, and the gate beside the up matrix.

        One that was quantized, as to FP8, has the usual module for each expert.
        """
        weights = super().ffn_weights(layer)
        if routing := self.moe.routings[layer]:
            count, width, n_embd = routing.count, routing.width, self.hparams.n_embd
            for name, hf, shape, from_hf in (
                ("ffn_gate_exps", "gate_up_proj", (count, n_embd, 2 * width), partial(_half, index=0)),
                ("ffn_up_exps", "gate_up_proj", (count, n_embd, 2 * width), partial(_half, index=1)),
                ("ffn_down_exps", "down_proj", (count, width, n_embd), transposed),
            ):
                stack = replace(weights[name], hf=f"{_HF.experts}.{hf}", hf_suffix="", hf_shape=shape, from_hf=from_hf)
                weights[name] = replace(weights[name], otherwise=replace(stack, otherwise=None))
        return weights

    def attend(self, g: GraphBuilder, w: Layer, x: Tensor) -> Tensor:
        q, k, v = g.qkv(w, x)
        if not self.rope_layers[g.layer]:
            return g.attend(g.by_position(q), k, v)
        q, k = (g.rope(g.norm(heads, None) if self._has_qk_norm else heads) for heads in (q, k))
        return g.attend(q, k, v)

    def feed_forward(self, g: GraphBuilder, w: Layer, x: Tensor) -> Tensor:
        if (routing := self.moe.routings[g.layer]) is None:
            return super().feed_forward(g, w, x)
        logits = g.linear(x, w.ffn_gate_inp)
        scores, chosen = ops.activate(logits, "sigmoid"), expert_ops.top_k(logits, routing.used)
        experts, tokens, places = expert_ops.sort_choices(chosen)
        # Each choice's row is a mixture of one term: its token, times that token's score for its expert.
        choice = ops.get_rows(scores, tokens), experts.reshape(-1, 1)
        rows = expert_ops.mix_experts(x, tokens.reshape(-1, 1), *choice, MixExperts(False, routing.scale))
        y, ones = expert_ffn(g, w, rows, experts, "silu"), ops.affine(scores, 0, 1)
        return self.moe.with_shared(g, w, x, expert_ops.mix_experts(y, places, ones, chosen, MixExperts(False, 1.0)))

    @classmethod
    def keys_from_hf(cls, config: Metadata) -> dict[str, Any]:
        keys, n_layer = super().keys_from_hf(config), config.count("num_hidden_layers")
        rotates: Sequence[int] = periodic_layers(n_layer, config.count("no_rope_layer_interval", _PERIOD))
        if config.get("no_rope_layers"):  # despite its name, 1 means RoPE
            rotates = layer_values(config, "no_rope_layers", n_layer, Metadata.integer)
        chunks = [bool(own) and "attention_chunk_size" in config for own in rotates]
        if "layer_types" in config:
            kinds = layer_kinds(config, "layer_types", ("chunked_attention", "full_attention"), n_layer)
            chunks = [kind == "chunked_attention" for kind in kinds]
        if any(chunks):
            keys["attention.chunk_size"] = config.count("attention_chunk_size")
            keys["attention.sliding_window_pattern"] = np.array(chunks)
        else:
            keys["attention.sliding_window"] = 0
        if "moe_layers" in config:
            keys["expert_layers"] = np.array(listed_layers(config, "moe_layers", n_layer, False))
        tunes = config.get("attn_temperature_tuning", True)  # the first checkpoints have a number
        return keys | {
            "feed_forward_length": config.count("intermediate_size_mlp"),
            "expert_count": config.integer("num_local_experts"),
            "expert_used_count": config.integer("num_experts_per_tok"),
            "expert_feed_forward_length": config.count("intermediate_size"),
            "interleave_moe_layer_step": config.integer("interleave_moe_layer_step", 1),
            "attention.rope_pattern": np.array(rotates, bool),
            "attention.qk_norm": config.flag("use_qk_norm", True),
            "attention.temperature_scale": config.number("attn_scale", 0.1) if tunes else 0.0,
            "attention.temperature_length": config.count("floor_scale", _CHUNK),
        }
