"""Zyphra's ZAYA1: compressed convolutional attention, and an MLP router that picks one expert or none."""

from dataclasses import replace
from typing import Any

import numpy as np

from pyllama.core.architecture import Architecture
from pyllama.core.builder import GraphBuilder
from pyllama.core.layers.experts import Routing, expert_weights, mix_chosen
from pyllama.core.layers.hybrid import layer_kinds
from pyllama.core.layers.latent import by_head
from pyllama.core.layers.mamba import conv_weights, split
from pyllama.core.layers.standard import attention_weights, embedding_weights, require_setting, standard_keys_from_hf
from pyllama.core.positions.rope import hf_rope_parameters, rotated_width
from pyllama.core.weights import ExpertStack, Layer, Matrix, Parameter, Values, Vector, Weights
from pyllama.errors import UnsupportedError
from pyllama.ggml import Tensor, constant, ops
from pyllama.ggml.gguf.metadata import Metadata
from pyllama.ggml.ops import expert_ops
from pyllama.ggml.ops.scan_ops import causal_conv
from pyllama.ggml.ops.stream_ops import sum_streams
from pyllama.ggml.types import Floats, Shape

_HF_RESIDUALS = {"attn": "post_attention_residual_scale", "ffn": "post_mlp_residual_scale"}


def _joined_bias(parts: Floats) -> Floats:
    """A checkpoint adds a bias to each side before it scales it."""
    total: Floats = parts[0] * parts[1] + parts[2] * parts[3]
    return total


def _scaled_sum(w: Layer, sublayer: str, y: Tensor, residual: Tensor) -> Tensor:
    kept = residual * w.values(f"{sublayer}_resid_scale.weight") + w.values(f"{sublayer}_resid_scale.bias")
    return y * w.values(f"{sublayer}_res_scale_hs.weight") + kept


class Zaya1(Architecture):
    name = "zaya1"
    hf_classes = ("ZayaForCausalLM",)
    hf_defaults = {
        "head_dim": 128,
        "num_key_value_heads": 2,
        "num_experts": 16,
        "moe_intermediate_size": 2048,
        "router_hidden_size": 256,
        "rms_norm_eps": 1e-5,
        "max_position_embeddings": 131072,
        "rope_parameters": {"hybrid": {"rope_theta": 5e6, "partial_rotary_factor": 0.5}},
    }
    rope_style = "halves"

    def __init__(self, metadata: Metadata) -> None:
        super().__init__(Metadata({f"{self.name}.feed_forward_length": 1, **metadata}))  # it has no dense block
        hp = self.hparams
        require_setting(metadata, f"{self.name}.ssm.conv_kernel", 2)
        self.routing = Routing.read(metadata, self.name, hp.n_ff, normalize=False)
        if (hp.n_head_kv, hp.value_dim, self.routing.used) != (2, hp.head_dim, 1):
            raise UnsupportedError(f"{self.name} needs two KV heads, values as wide as keys, and one expert a token")
        self.routing = replace(self.routing, normalize=False, scale=1.0)
        self._router_width = metadata.count(f"{self.name}.router_hidden_size")
        self._heads = hp.n_head + hp.n_head_kv  # that are convolved

    def states(self, layer: int) -> dict[str, Shape]:
        width = self.hparams.head_dim
        return {"conv": (1, self._heads * width), "delay": (1, (self._heads + 1) * width)}

    def model_weights(self) -> Weights:
        row = Values((self.hparams.n_embd,), hf_suffix="")
        return embedding_weights(self.hparams) | {
            "res_scale_in.weight": replace(row, hf="input_hidden_states_scale"),
            "res_scale_in.bias": replace(row, hf="input_hidden_states_bias"),
        }

    def layer_weights(self, layer: int) -> Weights:
        weights = self._attention_weights() | self._expert_weights(layer)
        row = Values((self.hparams.n_embd,), hf_suffix="")
        for sublayer, hf in _HF_RESIDUALS.items():
            parts = [f"{hf}.{side}_{kind}" for side in ("hidden_states", "residual") for kind in ("scale", "bias")]
            weights |= {
                f"{sublayer}_res_scale_hs.weight": replace(row, hf=parts[0]),
                f"{sublayer}_resid_scale.weight": replace(row, hf=parts[2]),
                f"{sublayer}_resid_scale.bias": replace(row, hf=parts[0], hf_more=(*parts[1:],), from_hf=_joined_bias),
            }
        return weights

    def _attention_weights(self) -> Weights:
        hp, hf, heads, width = self.hparams, "self_attn.qkv_proj", self._heads, self.hparams.head_dim
        weights = attention_weights(hp, hf)
        values = replace(weights["attn_v"], hf=f"{hf}.v_proj_current", hf_more=(f"{hf}.v_proj_delayed",))
        return weights | {
            "attn_norm": Vector(hp.n_embd, hf="input_layernorm"),
            "attn_v": replace(values, hf_shape=(width, hp.n_embd), from_hf=lambda both: both.reshape(-1, hp.n_embd)),
            "attn_output": replace(weights["attn_output"], hf="self_attn.o_proj"),
            **conv_weights("ssm_conv1d", heads * width, 2, f"{hf}.conv_qk_depthwise"),
            "ssm_conv1d.bias": Values((heads * width,), hf=f"{hf}.conv_qk_depthwise", hf_suffix=".bias"),
            "cca_conv_grp.weight": Values(
                (2, heads, width, width),
                hf=f"{hf}.conv_qk_grouped",
                hf_shape=(heads * width, width, 2),
                from_hf=lambda taps: taps.transpose(2, 0, 1),
            ),
            "cca_conv_grp.bias": Values((heads * width,), hf=f"{hf}.conv_qk_grouped", hf_suffix=".bias"),
            "cca_temp.weight": Values((2,), hf="self_attn.qk_norm.temp", hf_suffix=""),
        }

    def _expert_weights(self, layer: int) -> Weights:
        n_embd, width, routing, hf = self.hparams.n_embd, self._router_width, self.routing, "mlp.gate.router_mlp"
        both = ExpertStack(routing.count, 2 * routing.width, n_embd, hf="mlp.experts.gate_up_proj", hf_suffix="")
        return {
            "ffn_norm": Vector(n_embd, hf="post_attention_layernorm"),
            "ffn_gate_inp": Matrix(width, n_embd, hf="mlp.gate.down_proj", bias=True, keep_f32=True),
            "ffn_router_eda": Vector(width, hf="mlp.gate.router_states_scale", hf_suffix="", optional=layer == 0),
            "ffn_router_norm": Vector(width, hf=f"{hf}.norm"),
            "ffn_router_fc1": Matrix(width, width, hf=f"{hf}.fc1", bias=True, keep_f32=True),
            "ffn_router_fc2": Matrix(width, width, hf=f"{hf}.fc2", bias=True, keep_f32=True),
            "ffn_router_out": Matrix(routing.count + 1, width, hf=f"{hf}.out_proj", keep_f32=True),
            "exp_probs_b.bias": Values((routing.count + 1,), hf="mlp.gate.balancing_biases", hf_suffix=""),
            "ffn_gate_up_exps": both,
            "ffn_down_exps": expert_weights(routing, n_embd, "", "mlp.experts")["ffn_down_exps"],
        }

    def embed(self, g: GraphBuilder, w: Layer) -> Tensor:
        return (super().embed(g, w) + w.values("res_scale_in.bias")) * w.values("res_scale_in.weight")

    def block(self, g: GraphBuilder, w: Layer, x: Tensor) -> Tensor:
        x = _scaled_sum(w, "attn", g.linear(self._attend(g, w, g.norm(x, w.attn_norm)), w.attn_output), x)
        return _scaled_sum(w, "ffn", self._experts(g, w, g.norm(x, w.ffn_norm)), x)

    def _attend(self, g: GraphBuilder, w: Layer, x: Tensor) -> Tensor:
        """Queries and keys pass two convolutions of two taps. The second value head is the previous token's."""
        tokens, hp, width = x.shape[0], self.hparams, self.hparams.head_dim
        q, k, v = (part.reshape(tokens, -1) for part in g.qkv(w, x))
        qk, (own, late), channels = ops.concat(q, k), split(v, width, width), self._heads * width
        now = g.carried(causal_conv(qk, w.ssm_conv1d.weight, None, g.state("conv"), g.flow))
        delay = constant(np.tile(np.array([1, 0], np.float32), (channels + width, 1)))
        delayed = g.carried(causal_conv(ops.concat(now, late), delay, None, g.state("delay"), g.flow))
        before, late = split(delayed, channels, width)
        taps = ops.concat(before, now).reshape(tokens, 2, -1) + w.values("ssm_conv1d.bias")
        stack = Parameter(w.cca_conv_grp.weight.reshape(-1, width, width), None)
        taps = by_head(g, taps.reshape(tokens, -1, width), stack).reshape(tokens, 2, -1)
        mixed = sum_streams(taps, constant(np.ones(2, np.float32))) + w.values("cca_conv_grp.bias")
        mixed += self._means(qk.reshape(tokens, self._heads, -1))
        heads = ops.rms_norm(mixed.reshape(tokens, -1, width), constant(np.ones(width, np.float32)), 1e-12 / width)
        q, k = split(heads.reshape(tokens, -1), hp.n_head * width, 2 * width)
        by_channel = constant(np.eye(2, dtype=np.float32).repeat(width, axis=0))
        k *= ops.matmul(w.cca_temp.weight.reshape(1, 2), by_channel).reshape(-1)
        q, k, v = (part.reshape(tokens, -1, width) for part in (q, k, ops.concat(own, late)))
        return g.attend(g.rope(q), g.rope(k), v)

    def _means(self, heads: Tensor) -> Tensor:
        """Each query head's mean with its key head, and for each key head the mean of those."""
        n_head = self.hparams.n_head
        groups = np.eye(2, dtype=np.float32).repeat(n_head // 2, axis=0)
        queries = np.hstack([np.eye(n_head), groups]) / 2
        matrix = np.vstack([queries, groups.T @ queries / (n_head // 2)])
        return sum_streams(heads, constant(matrix.ravel())).reshape(heads.shape[0], -1)

    def _experts(self, g: GraphBuilder, w: Layer, x: Tensor) -> Tensor:
        """The router's state passes from layer to layer. Its last class is for skipping the experts."""
        state, count = g.linear(x, w.ffn_gate_inp), self.routing.count
        g.kept["router"] = state = state + g.kept["router"] * w.ffn_router_eda.weight if g.layer else state
        hidden = g.norm(state, w.ffn_router_norm)
        for step in (w.ffn_router_fc1, w.ffn_router_fc2):
            hidden = ops.activate(g.linear(hidden, step), "gelu_erf")
        probabilities = expert_ops.softmax(g.linear(hidden, w.ffn_router_out))
        biased, skipping = split(probabilities + w.values("exp_probs_b.bias"), count, 1)
        beats_skipping = ops.affine(biased + ops.affine(skipping, -1), 1e30, 1, low=0, high=1)
        choice = ops.columns(probabilities, 0, count) * beats_skipping, expert_ops.top_k(biased, 1)
        return mix_chosen(g, w, x, self.routing, "silu", choice)

    def declared_name(self, hf_name: str) -> str | None:
        return None if hf_name.startswith("diffusion_") else super().declared_name(hf_name)  # a head for drafting

    @classmethod
    def keys_from_hf(cls, config: Metadata) -> dict[str, Any]:
        settings = {"hidden_act": "silu", "attention_bias": False, "cca_time0": 2, "cca_time1": 2}
        for key, value in settings.items():
            require_setting(config, key, value)
        if "layer_types" in config:
            layer_kinds(config, "layer_types", ("hybrid",))
        width, rope = config.count("moe_intermediate_size"), dict(hf_rope_parameters(config, "hybrid")[1])
        config = Metadata({**config, "intermediate_size": width, "rope_parameters": rope})
        keys = standard_keys_from_hf(config)
        return keys | {
            "rope.dimension_count": rotated_width(config, keys["attention.key_length"]),
            "expert_count": config.count("num_experts"),
            "expert_used_count": config.count("num_experts_per_tok", 1),
            "expert_feed_forward_length": width,
            "ssm.conv_kernel": 2,
            "router_hidden_size": config.count("router_hidden_size"),
        }
